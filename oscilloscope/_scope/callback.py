"""`MetricCallback`, the scope that holds measurements."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal

from oscilloscope._reporting.reporter import Reporter
from oscilloscope._scope import checkpoint
from oscilloscope._scope.engine import Engine, Measured
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import NOTHING_COMPUTED
from oscilloscope._scope.measurement import Stateful, definition
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.remote import is_remote
from oscilloscope._scope.state import Entries, State
from oscilloscope._util.logging import logging
from oscilloscope._values.steps import MAX_STEP, as_step
from oscilloscope.alarms._alarm import Action, Condition, define_alarm
from oscilloscope.arrays import Array, Tree

# An integer of Python or of any framework.
Step = int | Array


class MetricCallback:
    """Holds named measurements, runs those that are due, and hands their values to a reporter.

    After an adapter has run, `step` and `dynamic_state` may be left out of any call: they are then those of the
    adapter's last step.

    Any thread may call it, and so may an alarm's action. A change to the measurements or alarms holds from the next
    step, and other calls are made between two steps.

    Args:
        static_state: Entries that every measurement can read, such as a test set.
        reporter: Where `record`, `end_epoch` and `finish` send values.
        on_error: With "raise", a measurement's exception reaches the caller once the step's other values are
            recorded. With "warn" it is logged once and counted in `failures`.
        clock: The seconds that time-based triggers see.

    Examples:
        >>> scope = osc.MetricCallback({"target": 3.0})
        >>> scope.add_measurement("error", osc.every(10), lambda state: state["w"] - state["target"])
        >>> scope.measure(9, {"w": 5.0}) is None
        True
        >>> scope.measure(10, {"w": 5.0})
        {'error': 2.0}
        >>> scope.measure(11, {"w": 4.0}, measurement_list=["error"])
        {'error': 1.0}
    """

    def __init__(
        self,
        static_state: Entries | None = None,
        *,
        reporter: Reporter | None = None,
        on_error: Literal["raise", "warn"] = "raise",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if on_error not in ("raise", "warn"):
            raise ValueError(f'on_error must be "raise" or "warn", not {on_error!r}.')
        self._reporter = reporter
        static_state = {} if static_state is None else check_state(static_state, "static_state")
        self._engine = Engine(static_state, reporter, on_error == "warn", clock)
        self._schedule = self._engine.schedule
        self._engine.registry.check_processes()

    @property
    def reporter(self) -> Reporter | None:
        """The reporter that it was given, or None."""
        return self._reporter

    @property
    def measurements(self) -> Mapping[str, Mapping[str, Any]]:
        """The definitions by name, in order, each with "name", "trigger", "function" and "compiled"."""
        return MappingProxyType({name: entry.spec for name, entry in self._schedule.entries.items()})

    @property
    def last_step(self) -> int | None:
        """The step that training has reached; before any, the reporter's last step, if it has one."""
        return self._engine.last_step

    @property
    def failures(self) -> Mapping[str, int]:
        """How often each measurement has failed under on_error="warn"."""
        return MappingProxyType(self._engine.evaluator.failure_counts)

    @property
    def should_stop(self) -> bool:
        """Whether an alarm has asked training to stop."""
        return self._engine.should_stop

    def add_measurement(
        self,
        name: str | Mapping[str, Any],
        trigger: Callable[[int], bool] | None = None,
        function: Callable[[State], object] | Stateful | None = None,
        *,
        compiled: bool | None = None,
        replace: bool = False,
    ) -> None:
        """Registers a measurement, from its three parts or from one mapping with these keys.

        Args:
            name: The name under which values are stored, or the mapping.
            trigger: A `Trigger`, or any pure `step -> bool`.
            function: A function from the state to a value, or a `Stateful`.
            compiled: Whether the function is pure array code, which an adapter may trace. By default its
                `compiled` attribute decides, which the built-ins set.
            replace: Whether it may take the place of a measurement of that name.
        """
        self._engine.registry.add_entry(Entry(definition(name, trigger, function, compiled)), replace)

    def remove_measurement(self, name: str) -> None:
        """Removes a measurement, and the alarms on it."""
        self._engine.registry.remove_entry(name)

    def add_alarm(
        self,
        name: str,
        condition: Condition | Callable[[Any], bool],
        *,
        before: int = 0,
        after: int | None = None,
        capture: Iterable[str] = (),
        action: Action | Iterable[Action] = "warn",
        sample: Callable[[int], bool] | None = None,
        replay: bool = False,
        replay_memory: float | None = None,
    ) -> None:
        """Samples a measurement on every step and, when `condition` holds, stores an event and the steps around it.

        Samples are judged off the training thread, at most 128 of them late. A series that was wrong cannot fire
        again until 50 samples in a row, or `before` if that is more, have been healthy. An alarm that cannot fire
        logs an error that says why, on the first step that shows it.

        Args:
            name: The measurement to watch. Each entry of a mapping or an array is judged on its own.
            condition: One of `oscilloscope.alarms`, or a function from a host value to a bool.
            before: How many samples from before the fault to store.
            after: How many to store after it: by default 5, or none if `before` is 0.
            capture: More measurements to sample and store in the same way. Per-layer ones let the event name the
                layers that went wrong first.
            action: "warn", "stop", a function that takes the event, or a list of these.
            sample: A trigger for the steps to sample besides the due ones, in place of every step. For a costly
                measurement, use `never()`.
            replay: Whether to keep recent steps, and when it fires run them again to find the first bad step, the
                examples, the layer and the operation. That gives the event `replay/<name>`, and saves an incident.
            replay_memory: The most bytes to keep for that, by default 4 GiB. Two copies of the weights and the
                optimizer's state must fit. No more than 256 MiB stay on accelerators.

        Examples:
            >>> memory = reporters.MemoryReporter()
            >>> scope = osc.MetricCallback(reporter=memory)
            >>> scope.add_measurement("loss", osc.every(100), measurements.value("loss"))
            >>> scope.add_alarm("loss", osc.alarms.above(5), before=1)
            >>> for step, loss in enumerate([2.0, 1.0, 9.0], start=1):
            ...     scope.record(step, {"loss": loss})
            >>> scope.finish()
            >>> memory.store["loss"], memory.events[0]["name"]
            ([1.0, 9.0], 'alarm/loss/above')
        """
        alarm = define_alarm(name, condition, before, after, capture, action, sample, replay, replay_memory)
        self._engine.registry.add_alarm(alarm)

    def measure(
        self,
        step: Step = None,
        dynamic_state: Entries | None = None,
        measurement_list: Iterable[str] | None = None,
    ) -> Measured:
        """Returns `{name: value}` of what is due, or None if nothing is. It reports nothing.

        With `measurement_list`, exactly those measurements run, whatever their triggers say. The values are
        snapshots, and may still be on the device.
        """
        return self._on_step(step, dynamic_state, measurement_list, False)

    def record(
        self,
        step: Step = None,
        dynamic_state: Entries | None = None,
        measurement_list: Iterable[str] | None = None,
    ) -> Measured:
        """Like `measure`, and hands the values to the reporter."""
        return self._on_step(step, dynamic_state, measurement_list, True)

    def end_epoch(self, step: Step = None, dynamic_state: Entries | None = None) -> Measured:
        """Records what `epoch_end()` selects."""
        return self._between_steps("end_epoch", self._end_epoch, step, dynamic_state)

    def finish(self, step: Step = None, dynamic_state: Entries | None = None) -> Measured:
        """Records what `at_end()` and `at_last_step()` select, and flushes the reporter.

        It returns the values of the former, and warns of measurements that never fired.
        """
        return self._between_steps("finish", self._finish, step, dynamic_state)

    def rewind(self, step: Step) -> None:
        """Goes back to `step`: windows, timers and alarms start afresh, and the reporter is rewound."""
        self._engine.between_steps("rewind", functools.partial(self._engine.reporter.rewind, as_step(step)))

    def state_dict(self) -> dict[str, Array]:
        """Returns the step and the memory of windows, averages and alarms, to be saved with a checkpoint.

        It is a dict with one NumPy array of bytes. It waits for the device, and every process of a job must call it.
        """
        self._refuse_in_step("state_dict")
        saved = self._engine.between_steps("state_dict", functools.partial(checkpoint.save, self._engine))
        if saved is None:
            raise TimeoutError("state_dict is made between two steps, and another thread's step has not ended.")
        return saved

    def load_state_dict(self, tree: Tree) -> None:
        """Goes on from what `state_dict` returned. Register the measurements and alarms first.

        A reporter that holds later steps is rewound.
        """
        self._refuse_in_step("load_state_dict")
        self._engine.between_steps("load_state_dict", functools.partial(checkpoint.load, self._engine, tree))

    def copy(self, *, reporter: Reporter | None = None) -> "MetricCallback":
        """A scope with the same static state, measurements and alarms, fresh memory, and the given reporter."""
        evaluator = self._engine.evaluator
        on_error: Literal["raise", "warn"] = "warn" if evaluator.warn else "raise"
        scope = MetricCallback(evaluator.static_state, reporter=reporter, on_error=on_error, clock=self._schedule.clock)
        for spec in self.measurements.values():
            scope.add_measurement(spec)
        for alarm in self._engine.monitor.alarms:
            scope._engine.registry.add_alarm(alarm)
        return scope

    def _refuse_in_step(self, name: str) -> None:
        calls = self._engine.calls
        is_measuring = getattr(calls.open_plan, "committed", False) and not calls.loop_is_elsewhere()
        if is_measuring or self._engine.monitor.is_judging_here():
            raise RuntimeError(f"Call {name} between two steps: in a measurement or an action, a step is half done.")

    def _on_step(self, step: Step, state: Entries | None, names: Iterable[str] | None, report: bool) -> Measured:
        engine, schedule = self._engine, self._schedule
        if names is not None:
            entries = schedule.find_all(names)
            force = functools.partial(self._force, report, entries)
            # What brings its own state and changes no memory need not hold up the loop, as an evaluation would.
            if report and (state is None or any(entry.stateful for entry in entries)):
                return self._between_steps("record", force, step, state)
            return force(self._step(step), state)
        # A loop may be built on `measure`, unless an adapter is the loop.
        if not report and engine.has_driver:
            return self._run(schedule.plan_event(self._step(step), "step", peek=True), state, False)
        if step is not None:
            if type(step) is not int or step < 0:
                step = as_step(step)
            if schedule.idle_from <= step < schedule.idle_until and type(state) is dict and step > (engine.step or 0):
                engine.move_to(step)
                if schedule.wants_last:
                    engine.last_state.keep_scalars(step, state)
                return None
            if engine.calls.loop_id in (threading.get_ident(), None):
                return self._take_step(report, step if step <= MAX_STEP else as_step(step), state)
        take_step = functools.partial(self._take_step, report)
        return self._between_steps("record" if report else "measure", take_step, step, state)

    def _between_steps(
        self, name: str, call: Callable[[int, Entries | None], Measured], step: Step, state: Entries | None
    ) -> Measured:
        """Checks the arguments now, and makes the call between two steps, where it learns a step that is left out."""
        engine = self._engine
        step = None if step is None else as_step(step)
        state = None if state is None else check_state(state, "dynamic_state")
        needs_step = name == "record" and step is None and state is None and not engine.has_driver
        return engine.between_steps(name, lambda: call(self._step(step), state), needs_step)

    def _take_step(self, report: bool, step: int, state: Entries | None) -> Measured:
        """Follows one step of a loop that counts its own."""
        engine, schedule = self._engine, self._schedule
        if state is not None and type(state) is not dict:
            check_state(state, "dynamic_state")  # Before a step is begun that would then not end.
        if step != engine.step:
            engine.move_to(step)
        plan = schedule.plan(step)
        if schedule.wants_last and isinstance(state, dict):
            engine.last_state.keep_scalars(step, dict(state))
        if plan is None:
            engine.calls.in_step = False
            return None
        return self._run(plan, state, report) if state is None else engine.run(plan, state, report=report)

    def _force(self, report: bool, entries: list[Entry], step: int, state: Entries | None) -> Measured:
        if report and not self._engine.has_driver:
            self._advance(step)
        return self._run(self._schedule.plan_forced(step, entries, peek=not report), state, report)

    def _end_epoch(self, step: int, state: Entries | None) -> Measured:
        self._advance(step)
        return self._run(self._schedule.plan_event(step, "epoch_end"), state, True)

    def _finish(self, step: int, state: Entries | None) -> Measured:
        try:
            self._advance(step)
            self._engine.run_last_step(step, state)
            values = self._run(self._schedule.plan_event(step, "end"), state, True)
        finally:
            self._engine.finish(state)
        entries, fired = self._schedule.entries.values(), self._engine.fired
        if silent := [entry.name for entry in entries if entry.trigger.events and entry not in fired]:
            logging.warning("These measurements never fired, so check their triggers: %s.", silent)
        return values

    def _step(self, step: Step) -> int:
        if step is None and (step := self.last_step) is None:
            raise ValueError("No step has run yet, so the step must be given.")
        return as_step(step)

    def _advance(self, step: int) -> None:
        if self._engine.step is None or step > self._engine.step:
            self._engine.step, self._engine.last_state.read = step, None

    def _run(self, plan: Plan | None, state: Entries | None, report: bool) -> Measured:
        computed = NOTHING_COMPUTED
        if state is None:
            state, computed = (plan and self._engine.state_at(plan.step)) or ({}, computed)
        check_state(state, "dynamic_state")
        return None if plan is None else self._engine.run(plan, state, computed, report)


def check_state(state: Entries, what: str) -> Entries:
    if not isinstance(state, Mapping) and not is_remote(state):
        raise TypeError(f"{what} must be a mapping from names to entries, not a {type(state).__name__}.")
    return state
