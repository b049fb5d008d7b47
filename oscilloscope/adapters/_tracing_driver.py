"""What a driver adds for frameworks that compile their steps. The built-in adapters know a scope only through it."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from oscilloscope._replay.tape import Tape
from oscilloscope._reporting.signal_hold import SignalHold
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import NOTHING_COMPUTED, Computed
from oscilloscope._scope.last_state import ReadResults
from oscilloscope._scope.plan import Plan, Selection
from oscilloscope._scope.separate import SeparateMeasurements
from oscilloscope._scope.state import Entries, State
from oscilloscope._scope.vectors import Places, pack_scalars
from oscilloscope.adapters._driver import Driver
from oscilloscope.arrays import Array

__all__ = [
    "Computed",
    "Entry",
    "Places",
    "Plan",
    "Selection",
    "SignalHold",
    "TracingDriver",
    "cache_of",
    "pack_scalars",
    "step_reached",
]


def step_reached(scope: MetricCallback) -> int | None:
    """Returns the step that the scope itself has reached, which unlike `last_step` is never its reporter's."""
    return scope._engine.step


def cache_of(scope: MetricCallback) -> dict[Hashable, Any]:
    """Returns a dict that lives as long as the scope, for compiled code. What is no scope gets an empty one."""
    return scope._engine.adapter_cache if isinstance(scope, MetricCallback) else {}


class TracingDriver(Driver):
    """A driver that shows the measurements, so that they can be traced, and takes their results from outside.

    Args:
        step_array: Makes the step an array of the framework. Given it, a `compiled` measurement for which the
            adapter brings no result is compiled apart from the step.
        only_own: Whether that holds only for the library's own measurements.
        weak: Whether the scope loses the last state once this driver is gone, so as not to keep a model alive.
    """

    def __init__(
        self,
        scope: MetricCallback,
        start_step: int | None,
        *,
        static_state: Entries | None = None,
        step_array: Callable[[int], Array] | None = None,
        only_own: bool = False,
        weak: bool = False,
    ) -> None:
        super().__init__(scope, start_step=start_step, static_state=static_state)
        self._separate: SeparateMeasurements | None = None
        if step_array is not None:
            self._separate = SeparateMeasurements(self._engine.evaluator, step_array, only_own)
            if only_own:  # These read nothing of the adapter's static state, so a later loop need not compile again.
                self._separate = self._engine.adapter_cache.setdefault(step_array, self._separate)
        self._engine.separate = None if self._separate is None else weakref.ref(self._separate)
        self._separate_version = -1
        self._read_state: Callable[[], Entries] = dict
        self._read_weakly = functools.partial(_state_if_alive, weakref.ref(self)) if weak else None
        # A cycle keeps it until the next collection, for a `finish` that follows the function that made the step.
        self._cycle = self if weak else None

    # What is registered.

    @property
    def entries(self) -> Collection[Entry]:
        return self._engine.schedule.entries.values()

    @property
    def version(self) -> int:
        """Grows, between two steps, after the measurements or alarms have changed."""
        return self._engine.schedule.version

    @property
    def has_event_measurements(self) -> bool:
        """Whether a step may be measured afterwards though nothing was due on it, as at the end of an epoch."""
        return any(entry.fires_on_events for entry in self.entries)

    @property
    def has_alarms(self) -> bool:
        return bool(self._engine.monitor.alarms)

    @property
    def may_stop(self) -> bool:
        """Whether some alarm ends training when it fires."""
        return any("stop" in alarm.actions for alarm in self._engine.monitor.alarms)

    @property
    def should_stop(self) -> bool:
        return self._engine.should_stop

    @property
    def tape(self) -> Tape:
        """Where a step's calls are kept for a replay, while its `memory` is not 0."""
        return self._engine.replayer.tape

    def has_failed(self, entry: Entry) -> bool:
        """Returns whether a measurement has ever failed under `on_error="warn"`."""
        return entry.name in self._engine.evaluator.failure_counts

    def is_static(self, key: str) -> bool:
        """Returns whether the user's static state has this entry."""
        return key in self._engine.evaluator.static_state

    def state_for(self, entry: Entry, step: int | Array, dynamic_state: Entries) -> State:
        """Returns the state to call `entry.sample` with. The step and the entries may be traced."""
        return self._engine.evaluator.state(step, dynamic_state, entry.name)

    # One step at a time.

    @property
    def planned(self) -> Plan | None:
        """What runs on the step that `plan` has begun."""
        return self._plan

    def continue_step(self) -> bool:
        """Begins a further micro-batch of the planned step. False if the scope has been rewound or moved since."""
        engine = self._engine
        engine.calls.begin_step()
        return self._planned == self.step + 1 and self._restarts == engine.restarts

    # The first half of `complete`: counts the step, and returns the plan that is then to be given to `record`.
    advance = Driver._advance

    def record(self, plan: Plan, state: Entries, computed: Computed = NOTHING_COMPUTED) -> None:
        """The second half of `complete`: runs the plan. Entries in `computed` do not read the state."""
        if self._separate is not None and len(computed.points) < len(self.entries):
            if self._separate_version != self.version:
                self._separate_version = self.version
                self._separate.keep_only(self.entries)
            state, computed = self._separate.run(plan, state, computed)
        self._engine.run(plan, state, computed, returns=False)

    def record_last_step(self, overrides: Entries | None) -> None:
        """Records what `at_last_step()` selects, for a loop that may change the weights before the scope finishes."""
        engine = self._engine
        engine.between_steps("finish", lambda: engine.run_last_step(self.step, overrides))

    def offer_last_results(self, read: ReadResults) -> None:
        """Names what gives the last step's own results, so that a measurement forced afterwards need not run again."""
        self._last_results = read

    def replace_last_state(self, read_state: Callable[[], Entries]) -> None:
        """Puts something smaller in the place of a weakly held last state, to free memory for the next step."""
        self._read_state = read_state

    def take_back_step(self) -> None:
        """Uncounts the last step, whose update the loop has dropped."""
        self._engine.step = self.step - 1

    # Many steps in one compiled call.

    def begin(self, start_step: int | None) -> None:
        """Starts another loop."""
        self._begin(start_step)

    def plan_ahead(self, first: int, stop: int) -> Iterator[Plan]:
        """Yields the plans of the steps from `first` up to `stop`. Each counts as fired, and must be recorded."""
        schedule = self._engine.schedule
        step, now = first, schedule.clock()
        while step < stop:
            if (plan := schedule.plan(step, now=now)) is None:
                step = int(min(stop, max(step + 1, schedule.next_busy(step))))
            else:
                plan.commit()
                step += 1
                yield plan

    def reach(self, step: int, read_state: Callable[[], Entries]) -> None:
        """Counts the steps up to this one, without recording anything."""
        self._keep(read_state)
        self._engine.step = step
        self._engine.calls.in_step = False

    def repeat(self, plans: Sequence[Plan], computed: Computed, rows: Sequence[Sequence[Array]]) -> bool:
        """Follows `record` with the vectors of the next steps, which select the same. False if each needs `record`."""
        return self._engine.repeat(plans, computed, rows)

    def wait_until_judged(self) -> None:
        """Returns once the alarms have seen every sample so far. It replays nothing."""
        if self.has_alarms:
            self._engine.monitor.drain()

    def wait_for_alarms(self) -> None:
        """Returns once all samples are judged, and the alarms that have fired are replayed."""
        self._engine.replayer.settle(waits=True)

    def set_compiled_loop(self, thread: int | None) -> None:
        """Names the thread that is inside a loop compiled whole, which goes on between its calls to the host."""
        self._engine.calls.compiled_loop_id = thread

    def _keep(self, read_state: Callable[[], Entries]) -> None:
        self._read_state = read_state
        last = self._engine.last_state
        last.read, last.results = self._read_weakly or read_state, self._last_results

    def _record(self, plan: Plan, state: Entries) -> None:
        self.record(plan, state)


def _state_if_alive(driver: "weakref.ref[TracingDriver]") -> Entries:
    alive = driver()
    return {} if alive is None else alive._read_state()
