"""The working parts of a scope, which `MetricCallback` shows to users and adapters drive directly."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any

from oscilloscope._reporting.abandon import abandon_job_if_fatal
from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.reporter import ForwardingReporter, Reporter
from oscilloscope._reporting.shutdown import register_worker
from oscilloscope._scope.evaluate import Computed, Evaluator
from oscilloscope._scope.last_scalars import LastScalars
from oscilloscope._scope.remote import fetched, holds_remote
from oscilloscope._scope.schedule import PAUSE, Entry, Plan, Schedule
from oscilloscope._triggers.builtin import every, never
from oscilloscope._triggers.trigger import Trigger
from oscilloscope._util.logging import logging
from oscilloscope._util.worker import Worker
from oscilloscope._values.snapshot import Snapshot, nest
from oscilloscope._values.steps import as_step
from oscilloscope.alarms._alarm import Alarm
from oscilloscope.alarms._checks import AlarmChecks
from oscilloscope.alarms._monitor import Monitor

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

    Measurements and alarms may be changed from any thread, which the next plan takes up. All else that a thread other
    than the loop's asks for goes through `in_turn`.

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
        self.schedule = Schedule(clock, self._trigger_failed, self._check_triggers)
        self.turns = self.schedule.turns
        self.step: int | None = None
        self.last_state: Callable[[], Mapping[str, Any]] | None = None
        self.should_stop = False
        # Compiled code that adapters keep between calls, and that should die with the scope.
        self.adapter_cache: dict[Any, Any] = {}
        self.reporter = _OneAtATime(*([] if reporter is None else [reporter]))
        self.reporter._add_upstream(self)
        self._alarm_checks = AlarmChecks(self.reporter)
        self.monitor = Monitor(self.reporter, functools.partial(setattr, self, "should_stop", True), self._alarm_checks)
        self._changing = threading.RLock()
        self.last_scalars = LastScalars()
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
        with self.turns.lock:
            self.turns.note_loop()
            self.schedule.refresh()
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
        self.turns.in_step = False

    def in_turn(self, name: str, call: Callable[[], Any], needs_step: bool = False) -> Any:
        """Makes a call between two steps, and returns its result, or None if it is left to the loop's next step.

        An alarm's action never waits, since the loop may be waiting for the alarms. With `needs_step`, the call
        reads a state that only the loop has.
        """
        if self.monitor.is_judging_here() or (needs_step and not self._finished and self.turns.loop_is_elsewhere()):
            return self.turns.defer(name, call)
        return self.turns.call(name, call, insist=name == "finish")

    def run(
        self, plan: Plan, dynamic_state: Mapping[str, Any], computed: Computed = _NOTHING_COMPUTED, report: bool = True
    ) -> dict[str, Any] | None:
        """Evaluates a plan and reports what is due. A measurement's error is raised after the rest is reported."""
        turns = self.turns
        try:
            if turns.open_plan is plan and turns.loop_id != threading.get_ident():
                turns.note_loop()  # TensorFlow plans and runs a Probe's step on different threads.
            if plan.entries and plan.entries[-1] is PAUSE:
                values = self.run(dataclasses.replace(plan, entries=plan.entries[:-1]), dynamic_state, computed, report)
                self._serve(dynamic_state)
                return values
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
            if self._remote_error is not None:
                self._raise_remote_error()
            return values
        finally:
            if turns.open_plan is plan:
                turns.in_step, turns.open_plan = False, None

    def _serve(self, state: Mapping[str, Any] | None) -> None:
        """Makes the calls that other threads have left. Without an adapter, they borrow this step's state."""
        lends = self.last_state is None and state is not None
        if lends:
            self.last_state = lambda: state or {}
        try:
            self.turns.serve()
        finally:
            if lends:
                self.last_state = None

    def record_last_step(self, step: int, given: Mapping[str, Any] | None) -> None:
        """Records what `at_last_step()` selects, from what is left of that step."""
        if (plan := self.schedule.plan_last_step(step)) is None:
            return
        try:
            state: Mapping[str, Any] = self.last_scalars.of(step)
            if self.last_state is not None and step == self.step:
                state = self.last_state()
            if given is not None:
                state = {**state, **given} if type(state) is type(given) is dict else given
            self.run(plan, state)
        except Exception as error:
            logging.warning("The last step, %d, is not recorded in full: %r.", step, error, exc_info=error)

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
                for entry in plan.watched:
                    if own := points.get(entry):
                        self._alarm_checks.got(entry.name, plan.step, own)
                    elif outcome.error is None:
                        self._got_nothing(entry, plan.step, is_empty=own is not None)
                watched = [point for entry, own in points.items() if entry in plan.watched for point in own]
                self.monitor.submit(plan.step, watched, {entry.name for entry in plan.due if report})
            values = nest(due, {})
        if outcome.error is not None:
            abandon_job_if_fatal()
            raise outcome.error
        return values or None

    def _got_nothing(self, entry: Entry, step: int, is_empty: bool = False) -> None:
        failure, lack = self.evaluator.failure(entry.name, step), self.evaluator.lack(entry.name)
        why = "the measurement gives no value." + (f" It looked for {lack}" if lack else "")
        if failure is not None:
            why = f"the measurement failed with {failure}."
        self._alarm_checks.missed(entry.name, step, why, may_be_warming_up=not is_empty and failure is None)

    def _trigger_failed(self, entry: Entry, step: int, error: Exception) -> None:
        self.evaluator.fail(entry, step, error)
        self._got_nothing(entry, step)

    def _check_triggers(self, step: int) -> None:
        self._alarm_checks.check_triggers(self.schedule.entries, step)

    def _run_later(self, plan: Plan, state: Any) -> None:
        """Measures remote values on a thread, so that the caller goes on scheduling."""
        state = dict(state) if type(state) is dict else state

        def run() -> None:
            try:
                self._run_now(plan, fetched(state), _NOTHING_COMPUTED, True)
            except Exception as error:
                self.evaluator.failures.add("Measuring remote values", error)
                self._remote_error = self._remote_error or (None if self.evaluator.warn else error)

        self._remote = self._remote or Worker(_MAX_REMOTE_STEPS, register_worker)
        self._remote.submit(run)
        self._raise_remote_error()

    def _raise_remote_error(self) -> None:
        if (error := self._remote_error) is not None:
            self._remote_error = None
            raise error

    def finish(self, state: Mapping[str, Any] | None) -> None:
        """Waits for all work in the background, makes the calls that it has left, and flushes the reporter."""
        self._drain()
        self._serve(state)
        self._finished = True
        self.last_scalars.clear()
        self.turns.end_step()
        if self._remote is not None:
            self._remote.stop()
        self.monitor.worker.stop()
        self._alarm_checks.summarize()
        if self.step is not None:
            self.reporter._reached(self.step)
        self.reporter.flush()
        self.evaluator.failures.summarize()
        self.monitor.failures.summarize()
        self.turns.failures.summarize()
        self._raise_remote_error()

    def add_entry(self, entry: Entry, replace: bool) -> None:
        _check_trigger(entry.name, entry.trigger)
        with self._changing:
            entries = self.schedule.entries
            if entry.name in entries and not replace:
                raise ValueError(f"There is a measurement {entry.name!r} already. Pass replace=True to replace it.")
            self.evaluator.forget(entry.name)
            entry.watch = _watch(entry, self.monitor.alarms)
            self.schedule.entries = {**entries, entry.name: entry}
            self.schedule.changed()

    def remove_entry(self, name: str) -> None:
        """Removes a measurement, and the alarms on it."""
        with self._changing:
            gone = self.schedule.find(name)
            self.schedule.entries = {key: entry for key, entry in self.schedule.entries.items() if entry is not gone}
            self.evaluator.forget(name)
            self._set_alarms([alarm.without(name) for alarm in self.monitor.alarms if alarm.measurement != name])

    def add_alarm(self, alarm: Alarm) -> None:
        _check_alarm(alarm)
        with self._changing:
            for name in alarm.names:
                self.schedule.find(name)
            self._set_alarms([*self.monitor.alarms, alarm])

    def _set_alarms(self, alarms: list[Alarm]) -> None:
        """Arms exactly these alarms, and has the measurements that they name sampled."""
        self._alarm_checks.set_alarms(alarms)
        self.monitor.set_alarms(alarms)
        for entry in self.schedule.entries.values():
            entry.watch = _watch(entry, alarms)
        self.schedule.changed()

    def check_processes(self) -> None:
        """Refuses what would let the processes of a job run different measurements, and so wait for ever."""
        if self.evaluator.warn and current_process().world_size > 1:
            raise ValueError(f'on_error="warn" is refused: after a failure on one of them, {_DEADLOCK}.')
        for entry in self.schedule.entries.values():
            _check_trigger(entry.name, entry.trigger)
        for alarm in self.monitor.alarms:
            _check_alarm(alarm)
        self._checked_version = self.schedule.version

    def restart(self) -> None:
        """Forgets what was remembered of steps that no longer count."""
        self._drain()
        self.restarts += 1
        with self._changing:
            self.schedule.restart()
            self.monitor.set_alarms(self.monitor.alarms, keep_memory=False)
        self.last_state = None
        self.last_scalars.clear()
        self.should_stop = False

    def _drain(self) -> None:
        # A reporter may flush itself in the middle of a report, and the workers may be waiting to report next.
        if self.reporter.holder != threading.get_ident():
            if self._remote is not None:
                self._remote.drain()
            self.monitor.worker.drain()

    def _rewound(self, step: int) -> None:
        def go_back() -> None:
            self.restart()
            self.step = step

        self.in_turn("rewind", go_back)


def _watch(entry: Entry, alarms: list[Alarm]) -> Trigger | None:
    """The steps on which the alarms sample a measurement, besides those on which it is due."""
    triggers = [every(1) if alarm.sample is None else alarm.sample for alarm in alarms if entry.name in alarm.names]
    if triggers and entry.is_rate:
        return never()  # A rate over a step or two is noise, and under scan is not known at all.
    return functools.reduce(operator.or_, triggers)._fresh() if triggers else None


def _check_trigger(name: str, trigger: Trigger) -> None:
    if trigger.uses_clock and current_process().world_size > 1:
        raise ValueError(
            f"Measurement {name!r}: the trigger {trigger!r} reads the clock. Clocks differ, so {_DEADLOCK}. "
            "Use a trigger on steps, such as every(n)."
        )


def _check_alarm(alarm: Alarm) -> None:
    if alarm.sample is not None:
        _check_trigger(alarm.measurement, alarm.sample)
    if "stop" in alarm.actions and current_process().world_size > 1:
        raise ValueError(
            f'The alarm on {alarm.measurement!r} cannot "stop": each process would notice on a different step, so '
            f'{_DEADLOCK}. Use "warn", or stop on a replicated value in the loop itself.'
        )
