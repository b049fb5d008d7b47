"""The working parts of a scope, which `MetricCallback` shows to users and adapters drive directly."""

import functools
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any

from oscilloscope._abandon import abandon_job_if_fatal
from oscilloscope._alarm import Alarm
from oscilloscope._checks import as_step
from oscilloscope._combinators import ForwardingReporter
from oscilloscope._evaluate import Computed, Evaluator
from oscilloscope._logging import logging
from oscilloscope._monitor import Monitor
from oscilloscope._processes import current_process
from oscilloscope._remote import fetched, holds_remote
from oscilloscope._reporter import Reporter
from oscilloscope._schedule import Plan, Schedule
from oscilloscope._trigger import Trigger
from oscilloscope._triggers import never
from oscilloscope._values import Snapshot, nest
from oscilloscope._worker import Worker

_NOTHING_COMPUTED: Computed = {}
_MAX_REMOTE_STEPS = 10_000
_DEADLOCK = "the processes of this job would run different collectives and wait for each other for ever"


class _OneAtATime(ForwardingReporter):
    """Alarms report from their own thread, and a user's reporter need not be ready for two."""

    def __init__(self, *reporters: Reporter) -> None:
        super().__init__(*reporters)
        self._lock = threading.RLock()
        self.holder: int | None = None

    def _each_here(self, call: Callable[[Reporter], object]) -> None:
        with self._lock:
            outer, self.holder = self.holder, threading.get_ident()
            try:
                super()._each_here(call)
            finally:
                self.holder = outer


class Engine:
    """An adapter calls `begin` once; then, for each step, `schedule.plan`, `run` if there is a plan, and `reach`.

    Attributes:
        step: The last step reached, or None.
        last_state: Gives the dynamic state of that step, for calls that bring none.
        should_stop: Whether an alarm has asked to stop.
        driven: Whether an adapter counts the steps.
        restarts: How often training has gone back.
    """

    def __init__(
        self, static_state: Mapping[str, Any], reporter: Reporter | None, warn: bool, clock: Callable[[], float]
    ) -> None:
        self.evaluator = Evaluator(static_state, warn, clock)
        self.schedule = Schedule(clock, self.evaluator.fail)
        self.step: int | None = None
        self.last_state: Callable[[], Mapping[str, Any]] | None = None
        self.should_stop = False
        # Compiled code that adapters keep between calls, and that should die with the scope.
        self.adapter_cache: dict[Any, Any] = {}
        self.reporter = _OneAtATime(*([] if reporter is None else [reporter]))
        self.reporter._add_feeder(self)
        self.monitor = Monitor(self.reporter, functools.partial(setattr, self, "should_stop", True))
        self._remote: Worker | None = None
        self._remote_error: Exception | None = None
        self.driven = False
        self.restarts = 0
        self._finished = self._warned = False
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
        self.driven = True
        self.go_on()
        step = (self.last_step or 0) if start_step is None else as_step(start_step, "start_step")
        if self.step is not None and step < self.step:
            self.restart()
        self.step = step
        return step

    def go_on(self) -> None:
        """Notes that training continues. A request to stop holds until `finish`, so that no later epoch undoes it."""
        if self._finished:
            if self.should_stop:
                self.monitor.rearm()
            self.should_stop = self._finished = False

    def move_to(self, step: int) -> None:
        """Follows a loop that counts its own steps."""
        if self._finished:
            self.go_on()
        if self.step is not None and step < self.step:
            if self.reporter._reporters and not self._warned:
                self._warned = True
                logging.warning(
                    "The step went back from %d to %d, so new values will hide those recorded at the same steps. "
                    "Count steps across epochs, or call scope.rewind if this is meant.",
                    self.step,
                    step,
                )
            self.restart()
        self.step, self.last_state = step, None

    def reach(self, step: int, state: Callable[[], Mapping[str, Any]]) -> None:
        """Notes that training got to `step`. `state` is called only if a final measurement needs it."""
        self.step = step
        self.last_state = state

    def run(
        self, plan: Plan, dynamic_state: Mapping[str, Any], computed: Computed = _NOTHING_COMPUTED, report: bool = True
    ) -> dict[str, Any] | None:
        """Evaluates a plan and reports what is due. A measurement's error is raised after the rest is reported."""
        if self._checked_version != self.schedule.version:
            self.check_processes()
        plan.commit()
        self.schedule.fired |= plan.due
        if holds_remote(dynamic_state):
            if report:
                self._run_later(plan, dynamic_state)
                return None
            dynamic_state = fetched(dynamic_state)
        if self._remote is not None:
            self._remote.drain()
        values = self._run_now(plan, dynamic_state, computed, report)
        self._raise_remote_error()
        return values

    def _run_now(self, plan: Plan, state: Mapping[str, Any], computed: Computed, report: bool) -> dict[str, Any] | None:
        evaluator = self.evaluator
        outcome = evaluator.run(plan, state, computed)
        scalars = evaluator.row(outcome, computed) if report and not plan.watched and outcome.values else None
        if scalars is not None:
            row, values = scalars
            self.reporter.report_all(plan.step, row)
        else:
            points = evaluator.points(outcome, plan.step, computed)
            due = [point for entry, own in points.items() if entry in plan.due for point in own]
            if due and report:
                self.reporter.report_all(plan.step, Snapshot(due))
            if plan.watched and not plan.peek:
                watched = [point for entry, own in points.items() if entry in plan.watched for point in own]
                self.monitor.submit(plan.step, watched, {entry.name for entry in plan.due if report})
            values = nest(due, {})
        if outcome.error is not None:
            abandon_job_if_fatal()
            raise outcome.error
        return values or None

    def _run_later(self, plan: Plan, state: Any) -> None:
        """Measures remote values on a thread, so that the caller goes on scheduling."""
        state = dict(state) if type(state) is dict else state

        def run() -> None:
            try:
                self._run_now(plan, fetched(state), _NOTHING_COMPUTED, True)
            except Exception as error:
                self.evaluator.failures.add("Measuring remote values", error)
                self._remote_error = self._remote_error or (None if self.evaluator.warn else error)

        self._remote = self._remote or Worker(_MAX_REMOTE_STEPS)
        self._remote.submit(run)
        self._raise_remote_error()

    def _raise_remote_error(self) -> None:
        if (error := self._remote_error) is not None:
            self._remote_error = None
            raise error

    def finish(self) -> None:
        """Waits for all work in the background, and flushes the reporter."""
        self._finished = True
        if self._remote is not None:
            self._remote.stop()
        self.monitor.worker.stop()
        if self.step is not None:
            self.reporter._reached(self.step)
        self.reporter.flush()
        self.evaluator.failures.summarize()
        self.monitor.failures.summarize()
        self._raise_remote_error()

    def set_alarms(self, alarms: list[Alarm]) -> None:
        """Arms exactly these alarms, and has the measurements that they name sampled."""
        for alarm in alarms:
            for name in alarm.names:
                self.schedule.find(name)
            _check_alarm(alarm)
        for entry in self.schedule.entries.values():
            triggers = [alarm.sample for alarm in alarms if entry.name in alarm.names]
            if triggers and entry.stateful is not None and entry.stateful.timed:
                triggers = [never()]  # A rate over a step or two is noise, and under scan is not known at all.
            entry.watch = functools.reduce(operator.or_, triggers)._fresh() if triggers else None
        self.monitor.set_alarms(alarms)
        self.schedule.changed()

    def check_processes(self) -> None:
        """Refuses what would let the processes of a job run different measurements, and so wait for ever."""
        if self.evaluator.warn and current_process().world_size > 1:
            raise ValueError(f'on_error="warn" is refused: after a failure on one of them, {_DEADLOCK}.')
        for entry in self.schedule.entries.values():
            check_trigger(entry.name, entry.trigger)
        for alarm in self.monitor.alarms:
            _check_alarm(alarm)
        self._checked_version = self.schedule.version

    def restart(self) -> None:
        """Forgets what was remembered of steps that no longer count."""
        self._drain()
        self.restarts += 1
        self.schedule.restart()
        self.monitor.set_alarms(self.monitor.alarms, keep_memory=False)
        self.last_state = None
        self.should_stop = False

    def _drain(self) -> None:
        # A reporter may flush itself in the middle of a report, and the workers may be waiting to report next.
        if self.reporter.holder != threading.get_ident():
            if self._remote is not None:
                self._remote.drain()
            self.monitor.worker.drain()

    def _rewound(self, step: int) -> None:
        self.restart()
        self.step = step


def check_trigger(name: str, trigger: Trigger) -> None:
    if trigger.uses_clock and current_process().world_size > 1:
        raise ValueError(
            f"Measurement {name!r}: the trigger {trigger!r} reads the clock. Clocks differ, so {_DEADLOCK}. "
            "Use a trigger on steps, such as every(n)."
        )


def _check_alarm(alarm: Alarm) -> None:
    check_trigger(alarm.measurement, alarm.sample)
    if "stop" in alarm.actions and current_process().world_size > 1:
        raise ValueError(
            f'The alarm on {alarm.measurement!r} cannot "stop": each process would notice on a different step, so '
            f'{_DEADLOCK}. Use "warn", or stop on a replicated value in the loop itself.'
        )
