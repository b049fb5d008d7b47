"""One scope watching one call of `fit`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging

from oscilloscope._replay.contract import CannotReplay
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import NO_STATE, Lazy, MissingState, Unavailable, lazy
from oscilloscope.adapters._tap_readers import NOTHING_WANTED, TapReaders, Wanted
from oscilloscope.adapters._tracing_driver import Entry, Plan, SignalHold, TracingDriver
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._evaluate import isolated_evaluation
from oscilloscope.adapters.keras._runner import Capture, EveryStep, Runner
from oscilloscope.adapters.keras._update import NOT_CAPTURED

_AS_IT_IS = contextlib.nullcontext()
_SWAPPED = Unavailable("SwapEMAWeights has put the averages in place of the last weights. Measure those with at_end().")


class Fit:
    """Decides before each execution whether to capture it, and measures after it.

    Args:
        batches: The number in an epoch, if Keras knows it.
        may_stop: Whether another callback may end training on any batch.
    """

    def __init__(self, scope: MetricCallback, runner: Runner, step: int, batches: int | None, may_stop: bool) -> None:
        self.runner = runner
        self.epoch: int | Unavailable = 0
        self._may_be_last_epoch = True
        self._epoch_began = self._likely_end = step
        self.left = 0
        self.batches = batches
        self._ends_unforeseen = may_stop or not batches
        self._functions: dict[str, Any] = {}
        # Users' `compiled` measurements run as plain Python under Keras, and programs may have come to rely on that.
        self._driver = TracingDriver(
            scope, step, static_state=self._functions, step_array=runner.step_array, only_own=True
        )
        self.step = step
        self.logs: Mapping[str, Any] | None = {}
        self._capture: Capture | None = None
        # For each entry that is costly to capture, the measurements that are known not to read it.
        self._ignore: dict[str, set[Entry]] = {"grads": set(), "updates": set()}
        self._tap_readers = TapReaders(self._driver)
        self.wanted = NOTHING_WANTED
        self.every_step: EveryStep | None = None
        self._version, self._steady = -1, EveryStep((), True)
        self._completes_curves = False
        self._recorder: Any = None
        self._recorded_epoch: int | Unavailable = 0
        self._driver.reach(step, self.state)

    def begin_epoch(self, epoch: int, may_be_last: bool) -> None:
        self.epoch, self._may_be_last_epoch = epoch, may_be_last
        # Data of unknown length is likely to be as long as it was in the epoch before.
        self._epoch_began, self._likely_end = self.step, 2 * self.step - self._epoch_began
        if not self.batches and 0 < self._likely_end - self.step <= self.runner.per_execution:
            self._capture = None  # The call that found the data at its end has decided for this one.

    def switch(self, runner: Runner) -> None:
        """Goes on with a model that was compiled anew."""
        self.runner = runner
        self._capture = self._recorder = None
        self._functions.clear()

    def recorders(self) -> list[tuple[Any, int]]:
        """Returns what `Runner.recorders` needs for this scope, which is nothing unless an alarm wants a replay."""
        if not (tape := self._driver.tape).memory:
            return []
        try:
            self._recorder = self._recorder or self.runner.recorder(tape)
        except CannotReplay as error:
            tape.give_up(error)
            return []
        if self._recorded_epoch != self.epoch:  # Callbacks may have set the weights.
            self._recorded_epoch = self.epoch
            self._recorder.interrupt()
        return [(self._recorder, self.step - self.runner.counter.completed)]

    def wants_capture(self) -> Capture:
        """Returns how much of the next execution is needed, and sets `wanted` and `every_step`."""
        if self._capture is None:
            self.every_step = None
            self._capture = self._decide()
        return self._capture

    def _decide(self) -> Capture:
        driver, counter = self._driver, self.runner.counter
        count = self.runner.per_execution
        if not driver.entries:
            self.wanted = NOTHING_WANTED
            return Capture.NOTHING
        if self._version != driver.version:
            self._version, self._steady = driver.version, self._every_step()
            self._completes_curves = any(entry.fires_on_last_step for entry in driver.entries)
        counter.keeps_scalars |= self._completes_curves and self.runner.can_keep_scalars
        # An update that may be the last of the epoch or of the fit can be measured after the fact.
        left_after = self.left - (count * counter.per_update - counter.current.count)
        ends_epoch = left_after < counter.per_update if self.batches else 0 < self._likely_end - self.step <= count
        may_end = ends_epoch or driver.should_stop or (self._ends_unforeseen and driver.has_event_measurements)
        # Activations may take a second pass, which is too much for every one of many short epochs.
        goes_on = not (self._may_be_last_epoch or driver.may_stop or counter.per_update > 1)
        may_be_last = driver.should_stop or (ends_epoch and not goes_on)
        if counter.per_update > 1 and (count > 1 or counter.read_applied is not None):
            # Which batches will make up the measured update cannot be told yet.
            self.wanted = self._tap_readers.of_next_steps(count + 1, True, may_be_last)
            return Capture.ALL
        step = self.step + (min(count, self.left) if self.left > 0 else count)
        driver.plan(None if count == 1 and self.step == driver.step else step)  # The next step is quicker to plan.
        self.wanted = self._tap_readers.of_plan(driver.planned, may_end, may_be_last)
        if may_end:
            return Capture.ALL
        return Capture.NOTHING if driver.planned is None else self._capture_for(driver.planned, count)

    def _capture_for(self, plan: Plan, count: int) -> Capture:
        if plan.serves_calls:
            return Capture.ALL
        if plan.selection.entries == self._steady.entries:
            self.every_step = self._steady
        if not self._ignore["updates"].issuperset(plan.selection.entries):
            return Capture.ALL
        # What every step leaves anyway is enough for a loss curve.
        counter, ignoring = self.runner.counter, self._ignore["grads"]
        is_left = counter.keeps_scalars and count == counter.per_update == 1 and self.every_step is None
        if not is_left or self._steady.keeps or self.wanted.due:
            return Capture.ALL_BUT_UPDATES
        reads_no_more = all(entry.is_pure and entry in ignoring for entry in plan.selection.entries)
        return Capture.NOTHING if reads_no_more else Capture.ALL_BUT_UPDATES

    def _every_step(self) -> EveryStep:
        entries, ignoring = self._driver.entries, self._ignore["grads"] & self._ignore["updates"]
        pure = tuple(x for x in entries if x.is_pure and x.can_run_in_step and x.runs_on_every_step)
        # The library's own do without, on a step that was not known to be the last.
        others = any(not (x in ignoring or x.is_own or x.is_rate) for x in entries)
        return EveryStep(pure, keeps=others or self._ends_unforeseen)

    def advance(self, updates: int) -> None:
        """Counts the updates that an execution completed, and measures what is due."""
        driver, results, steady = self._driver, self.runner.results, self.every_step
        self.step += updates
        captured, self._capture, self.logs = self._capture, None, None
        plan = driver.advance(self.state, self.step)
        if plan is not None and results is not None and steady is not None and plan.selection.entries == steady.entries:
            driver.record(plan, NO_STATE, results)
        elif plan is not None:
            self._measure(plan)
        if driver.should_stop:
            # A final measurement may need the last update, so training ends on one that was captured.
            is_kept = results is None or (steady is not None and steady.keeps)
            if is_kept and (captured is Capture.ALL or not driver.has_event_measurements):
                self.runner.model.stop_training = True

    def _measure(self, plan: Plan) -> None:
        # Pure array code reads the same entries every time, so one run shows which it does not need.
        pure = [entry for entry in plan.selection.entries if entry.compiled]
        on_host = plan.serves_calls or len(pure) < len(plan.selection.entries)
        is_users = on_host or not all(entry.is_own or entry.promise for entry in pure)
        if is_users:
            self.runner.expose_variables()
        state = self._state(on_host)
        unread = {key for key in self._ignore if type(state[key]) is Lazy}

        def read(key: str, entry: Lazy) -> Any:
            unread.discard(key)
            return entry.compute()

        state |= {key: Lazy(functools.partial(read, key, state[key])) for key in unread}
        try:
            with isolated_evaluation(self.runner.model) if is_users else _AS_IT_IS:
                self._driver.record(plan, state)
        except MissingState as error:
            _pass_over_gap(error)
        else:
            for key in unread:
                if shown := [x for x in pure if x not in self._ignore[key] and not self._driver.has_failed(x)]:
                    self._ignore[key].update(shown)
                    self._version = -1

    def record_last_step(self, is_swapped: bool) -> None:
        with self.measuring():
            self._driver.record_last_step(dict.fromkeys(("params", "model"), _SWAPPED) if is_swapped else None)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        try:
            with isolated_evaluation(self.runner.model):
                yield
        except MissingState as error:
            _pass_over_gap(error)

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


def _pass_over_gap(error: MissingState) -> None:
    """A gap of one update, which the user can do nothing about, should not end a run."""
    if NOT_CAPTURED not in str(error):
        raise error
    logging.warning("%s", error)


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
        self._oscilloscope = _internals.compile_cache(runner.function)

    def withdraw(self) -> None:
        vars(self.runner.model)["train_function"] = self.runner.function

    def __call__(self, *args: Any) -> Any:
        runner = self.runner
        if _internals.keras_caller() == "train_on_batch":
            return runner.function(*args)
        self.withdraw()
        if runner.model.history is not self.history:
            return runner.function(*args)  # An exception ended that fit between the hook and this call.
        runner.after_call_from_fit(args)
        capture, wanted = Capture.NOTHING, NOTHING_WANTED
        for fit in self.fits:
            capture = max(capture, fit.wants_capture())
            if fit.wanted is not NOTHING_WANTED:
                wanted = Wanted(wanted.due | fit.wanted.due, wanted.registered | fit.wanted.registered)
        runner.wanted = wanted
        runner.every_step = self.fits[0].every_step if len(self.fits) == 1 else None
        runner.recorders = [recorder for fit in self.fits for recorder in fit.recorders()]
        before = runner.counter.completed
        with SignalHold():
            try:
                result = runner.run(args, capture, max(0, self.fits[0].left))
            except runner.out_of_data:
                _advance(self.fits, runner.counter.completed - before)
                raise
            finally:
                runner.recorders = ()
            _advance(self.fits, runner.counter.completed - before)
        runner.before_return_to_fit()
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
