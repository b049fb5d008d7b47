"""One scope watching one call of `fit`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging

from oscilloscope._callback import MetricCallback
from oscilloscope._schedule import Plan
from oscilloscope._state import MissingState, lazy
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._evaluate import shielded
from oscilloscope.adapters.keras._functions import functions_of, has_summed_loss
from oscilloscope.adapters.keras._runner import Runner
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
        self._capture: bool | None = None
        self._foreseen: tuple[int, int, Plan | None] | None = None
        self._now: float | None = None
        self._events = (-1, False)
        self.engine.reach(self.step, self.state)

    def switch(self, runner: Runner) -> None:
        """Goes on with a model that was compiled anew."""
        self.runner = runner
        self._capture = None
        self._functions.clear()

    def wants_capture(self) -> bool:
        if self._capture is None:
            self._capture = self._decide()
        return self._capture

    def _decide(self) -> bool:
        schedule, window = self.engine.schedule, self.runner.window
        count = self.runner.model.steps_per_execution
        self._foreseen = self._now = None
        if not schedule.entries:
            return False
        if window.size > 1 and (count > 1 or window.applications is not None):
            return True  # It cannot be told here which batches the update that is measured will consist of.
        self._now = schedule.clock()
        step = self.step + (min(count, self.left) if self.left > 0 else count)
        plan = schedule.plan(step, since=self.step, now=self._now)
        self._foreseen = (step, schedule.version, plan)
        if plan is not None or self.engine.should_stop:
            return True
        # The last update of an epoch may be measured after the fact.
        if self.batches and self.left - (count * window.size - window.open.size) < window.size:
            return True
        return self._ends_unforeseen and self._has_events()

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
            self.runner.lend()
            on_host = not all(entry.spec["compiled"] for entry in plan.entries)
            with self.measuring():
                engine.run(plan, self._state(on_host))
        # A final measurement may need the last update, so training ends on one that was captured.
        if engine.should_stop and (captured or not self._has_events()):
            self.runner.model.stop_training = True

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
        if not self._functions and model.built:
            self._functions.update(functions_of(model).entries)
        return {
            **runner.window.last.entries(runner.why, lambda: has_summed_loss(model)),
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
        if _internals.called_by("train_on_batch"):
            return runner.function(*args)
        self.withdraw()
        if runner.model.history is not self.history:
            return runner.function(*args)  # An exception ended that fit between the hook and this call.
        capture = False
        for fit in self.fits:
            capture |= fit.wants_capture()
        before = runner.window.completed
        result = runner.run(args, capture, max(0, self.fits[0].left))
        if updates := runner.window.completed - before:
            _advance(self.fits, updates)
        return result


def _advance(fits: list[Fit], updates: int) -> None:
    """One scope's failing measurement costs the others nothing."""
    try:
        fits[0].advance(updates)
    finally:
        if len(fits) > 1:
            _advance(fits[1:], updates)
