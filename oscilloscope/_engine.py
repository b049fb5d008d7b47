"""The working parts of a scope, which `MetricCallback` shows to users and adapters drive directly."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from oscilloscope._checks import as_step
from oscilloscope._combinators import ForwardingReporter
from oscilloscope._evaluate import Computed, Evaluator
from oscilloscope._processes import current_process
from oscilloscope._reporter import Reporter
from oscilloscope._schedule import Entry, Plan, Schedule
from oscilloscope._values import Snapshot, nest

_NOTHING_COMPUTED: Computed = {}
DEADLOCK = "the processes of this job would run different collectives and wait for each other for ever"


class Engine:
    """An adapter calls `begin` once; then, for each step, `schedule.plan`, `run` if there is a plan, and `reach`.

    Attributes:
        step: The last step reached, or None.
        last_state: Gives the dynamic state of that step, for calls that bring none.
        should_stop: Whether an alarm has asked to stop.
    """

    def __init__(
        self,
        static_state: Mapping[str, Any],
        reporter: Reporter | None,
        warn: bool,
        clock: Callable[[], float],
    ) -> None:
        self.evaluator = Evaluator(static_state, warn, clock)
        self.schedule = Schedule(clock, self.evaluator.fail)
        self.step: int | None = None
        self.last_state: Callable[[], Mapping[str, Any]] | None = None
        self.should_stop = False
        # Compiled code that adapters keep between calls, and that should die with the scope.
        self.adapter_cache: dict[Any, Any] = {}
        self.reporter = ForwardingReporter(*([] if reporter is None else [reporter]))
        self.reporter._add_feeder(self)
        self._reporting = threading.RLock()
        self._checked_version = -1

    @property
    def last_step(self) -> int | None:
        return self.reporter.last_step if self.step is None else self.step

    def begin(self, start_step: int | None, defaults: Mapping[str, Any] | None = None) -> int:
        """Starts an adapter's loop, and returns the number of steps already taken.

        `defaults` are state entries beneath the user's static state.
        """
        self.check_processes()
        self.evaluator.defaults = defaults or {}
        self.should_stop = False
        step = (self.last_step or 0) if start_step is None else as_step(start_step, "start_step")
        if self.step is not None and step < self.step:
            self.restart()
        self.step = step
        return step

    def reach(self, step: int, state: Callable[[], Mapping[str, Any]]) -> None:
        """Notes that training got to `step`. `state` is called only if a final measurement needs it."""
        self.step = step
        self.last_state = state

    def run(
        self,
        plan: Plan,
        dynamic_state: Mapping[str, Any],
        computed: Computed = _NOTHING_COMPUTED,
        report: bool = True,
    ) -> dict[str, Any] | None:
        """Evaluates a plan and reports what is due. A measurement's error is raised after the rest is reported."""
        if self._checked_version != self.schedule.version:
            self.check_processes()
        plan.commit()
        points, error = self.evaluator.run(plan, dynamic_state, computed)
        stored = [point for entry, own in points.items() if entry in plan.due for point in own]
        if stored and report:
            with self._reporting:
                self.reporter.report_all(plan.step, Snapshot(stored))
        if error is not None:
            raise error
        return nest(stored, {}) if stored else None

    def check_processes(self) -> None:
        """Refuses what would let the processes of a job run different measurements, and so wait for ever."""
        if self.evaluator.warn and current_process().world_size > 1:
            raise ValueError(f'on_error="warn" is refused: after a failure on one of them, {DEADLOCK}.')
        for entry in self.schedule.entries.values():
            self.check_entry(entry)
        self._checked_version = self.schedule.version

    def check_entry(self, entry: Entry) -> None:
        for trigger in (entry.trigger, entry.watch):
            if trigger is not None and trigger.uses_clock and current_process().world_size > 1:
                raise ValueError(
                    f"Measurement {entry.name!r}: the trigger {trigger!r} reads the clock. Clocks differ, "
                    f"so {DEADLOCK}. Use a trigger on steps, such as every(n)."
                )

    def restart(self) -> None:
        """Forgets what was remembered of steps that no longer count."""
        self.schedule.restart()
        self.last_state = None
        self.should_stop = False

    def _drain(self) -> None:
        pass

    def _rewound(self, step: int) -> None:
        self.restart()
        self.step = step
