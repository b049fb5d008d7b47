"""One scope watching one call of `fit`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.schedule import Entry, Plan
from oscilloscope._scope.state import Lazy, MissingState, lazy
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._evaluate import shielded
from oscilloscope.adapters.keras._runner import Capture, Runner
from oscilloscope.adapters.keras._update import NOT_CAPTURED


class Fit:
    """Decides before each execution whether to capture it, and measures after it.

    Args:
        batches: The number in an epoch, if Keras knows it.
        may_stop: Whether another callback may end training on any batch.
    """

    def __init__(self, scope: MetricCallback, runner: Runner, step: int, batches: int | None, may_stop: bool) -> None:
        self.engine = scope._engine
        self.runner = runner
        self.epoch = 0
        self.left = 0
        self.batches = batches
        self._ends_unforeseen = may_stop or not batches
        self._functions: dict[str, Any] = {"loss_fun": None}
        self.step = self.engine.begin(step, self._functions)
        self._functions.clear()
        self.logs: Mapping[str, Any] | None = {}
        self._capture: Capture | None = None
        self._ignore_updates: set[Entry] = set()
        self._foreseen: tuple[int, int, Plan | None] | None = None
        self._now: float | None = None
        self._events = (-1, False)
        self.engine.reach(self.step, self.state)

    def switch(self, runner: Runner) -> None:
        """Goes on with a model that was compiled anew."""
        self.runner = runner
        self._capture = None
        self._functions.clear()

    def wants_capture(self) -> Capture:
        if self._capture is None:
            self._capture = self._decide()
        return self._capture

    def _decide(self) -> Capture:
        schedule, window = self.engine.schedule, self.runner.window
        count = self.runner.per_execution
        self._foreseen = self._now = None
        if not schedule.entries:
            return Capture.NOTHING
        if window.size > 1 and (count > 1 or window.applications is not None):
            return Capture.ALL  # Which batches will make up the measured update cannot be told yet.
        self._now = schedule.clock()
        step = self.step + (min(count, self.left) if self.left > 0 else count)
        plan = schedule.plan(step, since=self.step, now=self._now)
        self._foreseen = (step, schedule.version, plan)
        # An update that may be the last of the epoch or of the fit can be measured after the fact.
        ends_epoch = self.batches and self.left - (count * window.size - window.open.size) < window.size
        if ends_epoch or self.engine.should_stop or (self._ends_unforeseen and self._has_events()):
            return Capture.ALL
        if plan is None:
            return Capture.NOTHING
        return Capture.ALL_BUT_UPDATES if self._ignore_updates.issuperset(plan.entries) else Capture.ALL

    def _has_events(self) -> bool:
        schedule = self.engine.schedule
        if self._events[0] != schedule.version:
            has = any(entry.trigger.events != {"step"} for entry in schedule.entries.values())
            self._events = (schedule.version, has)
        return self._events[1]

    def advance(self, updates: int) -> None:
        """Counts the updates that an execution completed, and measures what is due."""
        engine, schedule = self.engine, self.engine.schedule
        previous, self.step = self.step, self.step + updates
        captured, self._capture, self.logs = self._capture, None, None
        engine.reach(self.step, self.state)
        if self._foreseen is not None and self._foreseen[:2] == (self.step, schedule.version):
            plan = self._foreseen[2]
        else:
            plan = schedule.plan(self.step, since=previous, now=self._now)
        if plan is not None:
            self._measure(plan)
        # A final measurement may need the last update, so training ends on one that was captured.
        if engine.should_stop and (captured is Capture.ALL or not self._has_events()):
            self.runner.model.stop_training = True

    def _measure(self, plan: Plan) -> None:
        self.runner.lend()
        # Pure array code reads the same entries every time, so one run shows that it needs no updates.
        pure = [entry for entry in plan.entries if entry.spec["compiled"]]
        state = self._state(len(pure) < len(plan.entries))
        if type(updates := state["updates"]) is Lazy:

            def read_updates() -> Any:
                pure.clear()
                return updates.compute()

            state["updates"] = lazy(read_updates)
        with self.measuring():
            self.engine.run(plan, state)
            if type(updates) is Lazy:
                self._ignore_updates.update(pure)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        try:
            with shielded(self.runner.model):
                yield
        except MissingState as error:
            # A gap of one update, which the user can do nothing about, should not end a run.
            if NOT_CAPTURED not in str(error):
                raise
            logging.warning("%s", error)

    def state(self) -> dict[str, Any]:
        """The state between executions, and after `fit`."""
        _internals.sync(self.runner.model)
        return self._state(True)

    def _state(self, on_host: bool) -> dict[str, Any]:
        runner = self.runner
        model = runner.model
        if not self._functions:
            self._functions.update(runner.functions())
        return {
            **runner.entries(),
            "params": lazy(lambda: runner.params(on_host)),
            "model": lazy(lambda: _synced(model)),
            "logs": lazy(runner.running_logs) if self.logs is None else dict(self.logs),
            "epoch": self.epoch,
        }


def _synced(model: Any) -> Any:
    _internals.sync(model)
    return model


class Execution:
    """Stands in for the model's train function for one call, and then puts it back.

    A batch-end hook would make Keras wait for the device on every batch. And since Keras calls no hook after an
    exception, nothing may stay on the model for longer.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.history = runner.model.history
        self.fits: list[Fit] = []
        self._oscilloscope = _internals.kept(runner.function)

    def withdraw(self) -> None:
        vars(self.runner.model)["train_function"] = self.runner.function

    def __call__(self, *args: Any) -> Any:
        runner = self.runner
        if _internals.keras_caller() == "train_on_batch":
            return runner.function(*args)
        self.withdraw()
        if runner.model.history is not self.history:
            return runner.function(*args)  # An exception ended that fit between the hook and this call.
        capture = Capture.NOTHING
        for fit in self.fits:
            capture = max(capture, fit.wants_capture())
        before = runner.window.completed
        try:
            result = runner.run(args, capture, max(0, self.fits[0].left))
        except runner.out_of_data:
            _advance(self.fits, runner.window.completed - before)
            raise
        _advance(self.fits, runner.window.completed - before)
        return result


def _advance(fits: list[Fit], updates: int) -> None:
    """One scope's failing measurement costs the others nothing."""
    if not updates:
        return
    try:
        fits[0].advance(updates)
    finally:
        if len(fits) > 1:
            _advance(fits[1:], updates)
