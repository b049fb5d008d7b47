"""Runs the measurements of a plan, and turns their results into points."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from oscilloscope import arrays
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.state import Entries, Members, State
from oscilloscope._util.failures import Failures
from oscilloscope._util.logging import logging
from oscilloscope._values.points import Point, names_of, points_of
from oscilloscope._values.snapshot import Snapshot
from oscilloscope.arrays import Array, Scalars, Tree


class Outcome(NamedTuple):
    """What came of a plan.

    Attributes:
        stored: The values for the reporter, and `stored_names` their measurements.
        judged: The values for the alarms.
    """

    stored: Snapshot | None
    stored_names: frozenset[str]
    judged: Snapshot | None


class Computed(NamedTuple):
    """What an adapter supplies in place of some measurements. It is not copied, so it must be safe from donation.

    Attributes:
        functions: For an entry, a function that gives its sample, or raises what the measurement raised.
        points: For an entry whose values are all scalars, their places in `vectors`.
        outcomes: A cache for the scope, which lasts as long as `points` stays the same.
    """

    functions: Mapping[Entry, Callable[[], object]] = {}
    points: Mapping[Entry, list[Point]] = {}
    vectors: Sequence[Array] = ()
    outcomes: dict[Hashable, Outcome] | None = None


NOTHING_COMPUTED = Computed()


class Evaluator:
    """Evaluates entries, and keeps their costs and failures."""

    def __init__(self, static_state: Entries, warn: bool, clock: Callable[[], float]) -> None:
        self.static_state = static_state
        self.defaults: Entries = {}
        self.warn = warn
        self.failures = Failures()
        self.failure_counts: dict[str, int] = {}
        self._clock = clock
        self._costs: dict[str, float] = {}
        self._costs_view = MappingProxyType(self._costs)
        self._missing: dict[str, str] = {}
        self._last_failures: dict[str, tuple[int, str]] = {}
        self._owners: dict[str, str] = {}
        self._last_names: dict[str, object] = {}
        self._returned_none: set[str] = set()

    def state(self, step: int | Array, dynamic_state: Entries, reader: str = "") -> State:
        """Returns what the measurement `reader` gets: the dynamic state over the static one."""
        state = State(step, dynamic_state, self.static_state, self.defaults, costs=self._costs_view)
        state._reader, state._missing = reader, self._missing
        return state

    def fail(self, entry: Entry, step: int, error: Exception) -> None:
        """Raises the error, or under on_error="warn" logs and counts it."""
        others = [note for note in getattr(error, "__notes__", ()) if "In measurement " not in note]
        error.__notes__ = [*others, f"In measurement {entry.name!r} at step {step}."]
        if not self.warn:
            raise error
        self.failure_counts[entry.name] = self.failure_counts.get(entry.name, 0) + 1
        self._last_failures[entry.name] = (step, repr(error))
        self.failures.add(f"Measurement {entry.name!r}", error)

    def share_cost(self, entries: Sequence[Entry], seconds: float) -> None:
        """Divides the time of one call equally among the measurements that it computed."""
        for entry in entries:
            self._costs[entry.name] = self._costs.get(entry.name, 0.0) + seconds / len(entries)

    def why_no_value(self, name: str, step: int) -> tuple[str, bool]:
        """Returns why a measurement gave nothing on this step, and whether that was a failure."""
        failed_at, error = self._last_failures.get(name, (None, None))
        if failed_at == step:
            return f"the measurement failed with {error}.", True
        if name in self._returned_none and name not in self._last_names and name not in self._missing:
            return "the measurement returns None. Does the function lack a return?", True
        looked_for = f" It looked for {self._missing[name]}" if name in self._missing else ""
        return f"the measurement gives no value.{looked_for}", False

    def forget(self, name: str) -> None:
        for flat, owner in self._owners.copy().items():  # The loop may be adding to it on another thread.
            if owner == name:
                self._owners.pop(flat, None)
        for known in (self._costs, self._last_names, self._missing, self._last_failures):
            known.pop(name, None)
        self._returned_none.discard(name)

    def summarize(self) -> None:
        """Logs the failures' counts, and the functions that have returned nothing but None."""
        self.failures.summarize()
        if names := sorted(self._returned_none - self._last_names.keys()):
            logging.warning("These measurements only ever returned None. Does a function lack a return? %s", names)

    def run(
        self, plan: Plan, dynamic_state: Entries, computed: Computed
    ) -> tuple[dict[Entry, list[Point]], Exception | None]:
        """Returns the points of each entry that gave a value, and the first error, which costs no other value."""
        step, costs, last_names, clock = plan.step, self._costs, self._last_names, time.perf_counter
        state = self._states(step, dynamic_state)
        points: dict[Entry, list[Point]] = {}
        packed, first_error, start = computed.points, None, clock()
        for entry in plan.selection.entries:
            name = entry.name
            try:
                if entry in packed:
                    own = packed[entry]
                else:
                    if entry.trigger._timed:
                        value = self._timed_value(entry, plan, state, computed, dynamic_state)
                    elif entry.stateful is None:
                        value = _sample(entry, state, computed)
                    else:
                        value = _update_and_read(entry, plan, state, computed)
                    if value is None:
                        if entry.stateful is None:
                            self._returned_none.add(name)
                        continue
                    own = points_of(name, value)  # Now, before another measurement changes the value.
                names = own[0][0] if len(own) == 1 and type(own[0][2]) is not Scalars else names_of(own)
                if last_names.get(name) != names:
                    self._claim_names(entry, own)
                    last_names[name] = names
                points[entry] = own
            except Exception as error:
                try:
                    self.fail(entry, step, error)
                except Exception:
                    first_error = first_error or error
            finally:
                now = clock()
                costs[name], start = costs.get(name, 0.0) + now - start, now
        return points, first_error

    def _states(self, step: int, dynamic_state: Entries) -> State | Members:
        if type(dynamic_state) is Members:
            return Members({name: self.state(step, one) for name, one in dynamic_state.items()})
        return self.state(step, dynamic_state)

    def _claim_names(self, entry: Entry, points: list[Point]) -> None:
        """Refuses a name that another measurement has used."""
        for name in names_of(points):
            if (owner := self._owners.setdefault(name, entry.name)) != entry.name:
                raise ValueError(f"Measurements {owner!r} and {entry.name!r} both flatten to {name!r}. Rename one.")

    def _timed_value(
        self, entry: Entry, plan: Plan, state: State | Members, computed: Computed, inputs: Tree
    ) -> object:
        arrays.wait(inputs)
        start, compiling = self._clock(), arrays.compile_seconds()
        try:
            stateless = entry.stateful is None
            value = _sample(entry, state, computed) if stateless else _update_and_read(entry, plan, state, computed)
            arrays.wait(value)
            return value
        finally:
            now = self._clock()
            if entry in plan.selection.due and not plan.peek:
                entry.trigger._spent(max(0.0, now - start - (arrays.compile_seconds() - compiling)), now)


def _update_and_read(entry: Entry, plan: Plan, state: State | Members, computed: Computed) -> object:
    """Updates a `Stateful`'s memory, and reads it if a value is wanted."""
    stateful = entry.stateful
    assert stateful is not None
    memories = dict(entry.memory) if plan.peek else entry.memory
    is_due = entry in plan.selection.due
    # A step is sampled once, even if it is then forced or finished.
    if entry.sampled_step != plan.step or (stateful.resamples and is_due):
        sample = _sample(entry, state, computed)
        samples: dict[str | None, Tree] = dict(sample.items()) if type(sample) is Members else {None: sample}
        for member, one in (samples if entry in computed.functions else arrays.snapshot(samples)).items():
            memory = memories[member] if member in memories else stateful.initial()
            memories[member] = stateful.update(memory, plan.step, one)
        if not plan.peek:
            entry.sampled_step = plan.step
    if not is_due and entry not in plan.selection.judged:
        return None
    values = {}
    for member, memory in list(memories.items()):
        value, memory = stateful.read(memory)
        if is_due:
            memories[member] = memory
        if value is not None:
            values[member] = value
    return values.get(None, values or None)


def _sample(entry: Entry, state: State | Members, computed: Computed) -> object:
    if entry in computed.functions:
        return computed.functions[entry]()
    if type(state) is not State:
        return Members({name: _sample(entry, one, computed) for name, one in state.items()})
    state._reader = entry.name
    return entry.sample(state)
