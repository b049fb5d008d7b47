"""Runs a scope's plans, and keeps its place in training. `MetricCallback` and `Driver` are its two faces."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from oscilloscope._replay.replayer import Replayer
from oscilloscope._reporting.abandon import abandon_job_if_fatal
from oscilloscope._reporting.reporter import Reporter
from oscilloscope._reporting.scope_reporter import ScopeReporter
from oscilloscope._reporting.shutdown import is_terminating
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import NOTHING_COMPUTED, Computed, Evaluator, Outcome
from oscilloscope._scope.last_state import LastState, no_results
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.registry import Registry
from oscilloscope._scope.remote import RemoteSteps, fetched, holds_remote
from oscilloscope._scope.repeats import Repeats
from oscilloscope._scope.schedule import Schedule
from oscilloscope._scope.separate import SeparateMeasurements
from oscilloscope._scope.state import NO_STATE, Entries, MissingState
from oscilloscope._util.logging import logging
from oscilloscope._values.points import Point, nest
from oscilloscope._values.snapshot import Snapshot, settled, take_snapshot
from oscilloscope.alarms._monitor import Monitor
from oscilloscope.arrays import Array

# The values of one call by measurement, or None if there are none.
Measured = dict[str, Any] | None
_Result = TypeVar("_Result")
_MAX_OUTCOMES = 256


class Engine:
    """The working parts of a scope. All that a thread other than the loop's asks for goes through `between_steps`.

    Attributes:
        step: The last step reached, or None.
        should_stop: Whether an alarm has asked to stop.
        has_driver: Whether an adapter counts the steps.
        fired: The entries that have been due.
        restarts: How often training has gone back.
        adapter_cache: Compiled code that adapters keep between calls, and that should die with the scope.
        separate: What the adapter has compiled apart from its step, for as long as that lives.
    """

    def __init__(
        self, static_state: Entries, reporter: Reporter | None, warn: bool, clock: Callable[[], float]
    ) -> None:
        self.reporter = ScopeReporter(*([] if reporter is None else [reporter]))
        self.reporter._add_upstream(self)
        self.evaluator = Evaluator(static_state, warn, clock)
        self.schedule = Schedule(clock, self._trigger_failed, self._check_alarm_triggers)
        self.calls = self.schedule.calls
        self.replayer = Replayer(self.reporter, self.evaluator.state, self._pure_function, self.drain)
        self.monitor = Monitor(self.reporter, functools.partial(setattr, self, "should_stop", True), self.replayer)
        self.registry = Registry(self.schedule, self.evaluator, self.monitor)
        self._repeats = Repeats(self.reporter, self.monitor)
        self.last_state = LastState()
        self.step: int | None = None
        self.should_stop = self.has_driver = False
        self.restarts = 0
        self.fired: set[Entry] = set()
        self.adapter_cache: dict[Hashable, Any] = {}
        self.separate: weakref.ref[SeparateMeasurements] | None = None
        self._remote = RemoteSteps(self.evaluator.failures, raises=not warn)
        self._finished = self._warned = False
        self._checked_version = -1

    @property
    def last_step(self) -> int | None:
        return self.reporter.last_step if self.step is None else self.step

    def resume(self) -> None:
        """Notes that training continues. A request to stop holds until `finish`, so that no later epoch undoes it."""
        if self._finished:
            if self.should_stop:
                self.monitor.rearm()
            self.should_stop = self._finished = False

    def move_to(self, step: int) -> None:
        """Follows a loop that counts its own steps."""
        if self._finished:
            self.resume()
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
        self.step, self.last_state.read = step, None

    def restart(self) -> None:
        """Forgets what was remembered of steps that no longer count."""
        self._drain()
        self.restarts += 1
        self.replayer.restart()
        self.registry.restart()
        self.last_state.read = None
        self.last_state.forget_scalars()
        self.should_stop = False

    def between_steps(self, name: str, call: Callable[[], _Result], needs_step: bool = False) -> _Result | None:
        """Makes a call between two steps, and returns its result, or None if it is left to the loop's next step.

        An alarm's action never waits, since the loop may be waiting for the alarms. With `needs_step`, the call
        reads a state that only the loop has.
        """
        if self.monitor.is_judging_here() or (needs_step and not self._finished and self.calls.loop_is_elsewhere()):
            self.calls.defer(name, call)
            return None
        return self.calls.call(name, call, insist=name == "finish")

    def run(
        self,
        plan: Plan,
        state: Entries,
        computed: Computed = NOTHING_COMPUTED,
        report: bool = True,
        returns: bool = True,
    ) -> Measured:
        """Evaluates a plan, and reports what is due. A measurement's error is raised after the rest is reported."""
        calls, remote, values = self.calls, self._remote, None
        try:
            if calls.open_plan is plan and calls.loop_id != threading.get_ident():
                calls.note_loop()  # A compiled loop may plan and run a step on different threads.
            if self._checked_version != self.schedule.version:
                self.registry.check_processes()
                self.reporter.forget_process()
                self._checked_version = self.schedule.version
                self.fired &= set(self.schedule.entries.values())
            plan.commit()
            is_remote = state is not NO_STATE and holds_remote(state)
            if not is_remote and remote.worker is None:
                values = self._evaluate(plan, computed, report, returns, state)
            elif is_remote and report:
                remote.submit(functools.partial(self._evaluate, plan, computed, True, False), state)
                remote.raise_error()
            else:
                remote.drain()
                values = self._evaluate(plan, computed, report, returns, fetched(state) if is_remote else state)
                remote.raise_error()
            if plan.serves_calls:
                self._serve(state)
            return values
        finally:
            if calls.open_plan is plan:
                calls.end_step()

    def repeat(self, plans: Sequence[Plan], computed: Computed, rows: Sequence[Sequence[Array]]) -> bool:
        """Reports the steps after one that has just run, which select the same and differ only in their vectors.

        Returns False, having done nothing, if each has to be run.
        """
        outcome = (computed.outcomes or {}).get((plans[0].selection, self.schedule.version))
        if outcome is None or self._remote.worker is not None:
            return False
        try:
            self._repeats.send_following(plans[0].step - 1, outcome, rows)
        finally:
            if self.calls.open_plan is plans[-1]:
                self.calls.end_step()
        return True

    def state_at(self, step: int, plan: Plan | None = None) -> tuple[Entries, Computed] | None:
        """Returns an adapter's state and what its step has measured, if this is the last step."""
        last = self.last_state
        return None if last.read is None or step != self.step else (last.read(), last.results(plan))

    def run_last_step(self, step: int, given: Entries | None) -> None:
        """Records what `at_last_step()` selects, from what is left of that step."""
        if (plan := self.schedule.plan_last_step(step)) is None:
            return
        try:
            left = self.state_at(step, plan if given is None else None)
            state, computed = left or (self.last_state.scalars(step), NOTHING_COMPUTED)
            if given is not None:
                state = {**state, **given} if type(state) is dict and type(given) is dict else given
                computed = NOTHING_COMPUTED
            elif not (computed.points or computed.functions) and (separate := self.separate and self.separate()):
                state, computed = separate.run_known(plan, state)
            self.run(plan, state, computed, returns=False)
        except MissingState as error:
            where = " ".join(getattr(error, "__notes__", ()))
            advice = "at_last_step() gets only what is left of that step."
            logging.warning("The last step, %d, is not recorded in full: %s %s %s", step, error.cause, where, advice)
        except Exception as error:
            logging.warning("The last step, %d, is not recorded in full: %r.", step, error, exc_info=error)

    def finish(self, state: Entries | None) -> None:
        """Waits for all work in the background, makes the calls that it has left, and flushes the reporter."""
        self.drain()
        self.replayer.settle()
        self.replayer.tape.clear()
        self._serve(state)
        self._finished = True
        self.last_state.forget_scalars()
        self.calls.end_step()
        self._remote.stop()
        self.monitor.finish()
        if self.step is not None:
            self.reporter._reached(self.step)
        self.reporter.flush()
        self.evaluator.summarize()
        self.calls.failures.summarize()
        self._remote.raise_error()

    def _evaluate(self, plan: Plan, computed: Computed, report: bool, returns: bool, state: Entries) -> Measured:
        key, outcomes = (plan.selection, self.schedule.version), computed.outcomes
        if outcomes is not None and (outcome := outcomes.get(key)) is not None:
            self._repeats.send(plan.step, outcome, computed.vectors)
            return None
        points, error = self.evaluator.run(plan, state, computed)
        safe = [entry.name for entry in computed.functions if entry.stateful is None]
        snapshot, copies = take_snapshot(list(itertools.chain(*points.values())), computed.vectors, safe, returns)
        has_all = len(points) == len(plan.selection.entries)
        # Another thread may be forcing a measurement just now, and only the loop's steps repeat.
        is_loops = self.calls.open_plan is plan
        form = (key, snapshot.form()) if is_loops and report and has_all and all(points.values()) else None
        if form is None or not self._repeats.send_if_alike(plan.step, form, snapshot.vectors):
            outcome = self._outcome(plan, points, snapshot, report, error is not None)
            if outcome.stored is not None:
                self.reporter.report_snapshot(plan.step, outcome.stored)
            if outcome.judged is not None:
                self.monitor.submit(plan.step, outcome.judged, outcome.stored_names)
            if is_loops:
                self._repeats.note(None if snapshot.contents.held else form, outcome)
            is_packed = has_all and points and points.keys() <= computed.points.keys()
            if outcomes is not None and is_packed and len(outcomes) < _MAX_OUTCOMES:
                outcomes[key] = outcome
        if error is not None:
            abandon_job_if_fatal()
            raise error
        if not plan.selection.due.issuperset(points):
            copies = [point for point in copies if point[1][0] in plan.selection.due_names]
        return (nest(settled(copies, computed.vectors)) or None) if copies else None

    def _outcome(
        self, plan: Plan, points: dict[Entry, list[Point]], snapshot: Snapshot, report: bool, has_failed: bool
    ) -> Outcome:
        _, due, judged, _, names = plan.selection
        self.fired |= due
        stored, for_alarms = snapshot if due.issuperset(points) else snapshot.only(names), None
        if judged and not plan.peek:
            for_alarms = snapshot.only({entry.name for entry in judged})
            for entry in judged:
                if own := points.get(entry):
                    self.monitor.checks.note_value(entry.name, plan.step, snapshot)
                elif not has_failed:
                    self._note_no_value(entry, plan.step, is_empty=own is not None)
        if not report or stored.is_empty:
            return Outcome(None, frozenset(), for_alarms)
        return Outcome(stored, names, for_alarms)

    def _note_no_value(self, entry: Entry, step: int, is_empty: bool = False) -> None:
        self._repeats.forget()  # The next value has to be noted again.
        why, failed = self.evaluator.why_no_value(entry.name, step)
        self.monitor.checks.note_no_value(entry.name, step, why, may_be_warming_up=not is_empty and not failed)

    def _trigger_failed(self, entry: Entry, step: int, error: Exception) -> None:
        self.evaluator.fail(entry, step, error)
        self._note_no_value(entry, step)

    def _check_alarm_triggers(self, step: int) -> None:
        self.monitor.checks.check_triggers(self.schedule.entries, step)

    def _serve(self, state: Entries | None) -> None:
        """Makes the calls that other threads have left. Without an adapter, they borrow this step's state."""
        last = self.last_state
        lends = last.read is None and state is not None
        if lends:
            last.read, last.results = lambda: state or {}, no_results
        try:
            self.calls.serve()
        finally:
            if lends:
                last.read = None

    def drain(self) -> None:
        """Waits for the steps that are measured or judged in the background."""
        # A reporter may flush itself in the middle of a report, and the workers may be waiting to report next.
        if self.reporter.holder != threading.get_ident():
            self._remote.drain()
            self.monitor.drain()

    def _drain(self) -> None:
        """Comes before the reporter is flushed or closed, which may be the last chance of a replay."""
        self.drain()
        is_free = not (self.calls.loop_is_elsewhere() or self.reporter.holder == threading.get_ident())
        if self.replayer.is_pending and is_free and not (is_terminating() or self.monitor.is_judging_here()):
            self.replayer.settle()

    def _pure_function(self, name: str) -> Callable[..., object] | None:
        entry = self.schedule.entries.get(name)
        return entry.sample if entry is not None and entry.compiled and entry.stateful is None else None

    def _rewound(self, step: int) -> None:
        def go_back() -> None:
            self.restart()
            self.step = step

        self.between_steps("rewind", go_back)
