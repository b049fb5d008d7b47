"""Learns which measurements read `updates`, the one entry that needs a copy of the weights before a step."""

from collections.abc import Callable

import tensorflow as tf

from oscilloscope._scope.state import Deferred, Entries, Lazy
from oscilloscope._util.logging import logging
from oscilloscope.adapters._tracing_driver import Entry, Plan, TracingDriver
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._tensorflow_graphs import step_tensor

ReadState = Callable[[], dict[str, Tree]]


class _ReadsUpdates(BaseException):
    """Ends the trace of a measurement. It is no Exception, so that no measurement catches it."""


class UpdateReaders:
    """Tells for which steps the weights must be copied."""

    def __init__(self, driver: TracingDriver) -> None:
        self._driver = driver
        # Pure array code reads the same entries every time, so one run shows that it needs no updates.
        self._ignoring: set[Entry] = set()
        # Those that ran on a step whose updates were read.
        self._suspected: set[Entry] = set()
        self._version = -1
        self._events: list[Entry] = []
        self._unexamined: list[Entry] = []

    @property
    def has_events(self) -> bool:
        """Whether a step may be measured afterwards, though nothing was due on it."""
        if self._version != self._driver.version:
            self._version = self._driver.version
            self._events = [entry for entry in self._driver.entries if entry.fires_on_events]
            self._unexamined = [entry for entry in self._events if entry.compiled]
        return bool(self._events)

    def may_read(self, plan: Plan | None) -> bool:
        """Returns whether anything may read the updates of the step with this plan."""
        if self.has_events and (self._unexamined or not self._suspected.isdisjoint(self._events)):
            return True
        return plan is not None and (plan.serves_calls or not self._ignoring.issuperset(plan.selection.entries))

    def record(self, plan: Plan, own: Entries, read_update: ReadState) -> None:
        """Runs a plan, and notes whether it read the updates. The optimizer's entries are made only if asked for."""
        reads, could_read = [], [True]

        def with_noted_updates() -> dict[str, Tree]:
            state = read_update()
            updates = state["updates"]
            could_read[0] = type(updates) is Lazy

            def read_updates() -> Tree:
                reads.append(True)
                return updates.compute()

            return state | {"updates": Lazy(read_updates)} if could_read[0] else state

        self._driver.record(plan, Deferred(own, with_noted_updates))
        if reads:
            self._suspected.update(entry for entry in plan.selection.entries if not entry.compiled)
        elif could_read[0]:
            self._ignoring.update(entry for entry in plan.selection.entries if entry.compiled)

    def examine_events(self, read_state: ReadState) -> None:
        """Traces the compiled measurements that wait for an event, without running them, to see what they read."""
        while self._unexamined:
            entry = self._unexamined.pop()
            if entry not in self._ignoring and entry not in self._suspected:
                (self._suspected if self._reads_updates(entry, read_state()) else self._ignoring).add(entry)

    def _reads_updates(self, entry: Entry, state: dict[str, Tree]) -> bool:
        def stop() -> None:
            raise _ReadsUpdates

        def sample() -> None:
            entry.sample(self._driver.state_for(entry, step_tensor(self._driver.step), state | {"updates": Lazy(stop)}))

        try:
            tf.function(sample, autograph=False).get_concrete_function()
        except _ReadsUpdates:
            return True
        except Exception as error:  # If it is the measurement's own, it is raised when that runs.
            logging.debug("Tracing %r failed with %r, so the updates of every step are kept.", entry.name, error)
            return True
        return False
