"""Measures a loop that calls `model.train_on_batch`."""

import contextlib
import functools
from collections.abc import Callable

import keras

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Unavailable
from oscilloscope._util.patches import shadowed
from oscilloscope.adapters._tracing_driver import SignalHold, step_reached
from oscilloscope.adapters.keras._callback import KerasCallback
from oscilloscope.adapters.keras._fit import Fit
from oscilloscope.arrays import Tree

_NO_EPOCH = Unavailable("a loop over train_on_batch counts its own epochs.")
_NOT_KERAS = "This train_on_batch does not call model.make_train_function, so it cannot be watched."


def watch(
    train_on_batch: Callable[..., Tree],
    scope: MetricCallback,
    *,
    start_step: int | None = None,
    accumulation_steps: int | None = None,
) -> Callable[..., Tree]:
    """Returns a model's `train_on_batch`, made to record what is due. It takes and returns what that does.

    Measurements read what they would under `KerasCallback`, but for `epoch`, and the options are the same. The loop
    reads `scope.should_stop` to obey an alarm, and calls `scope.end_epoch()` and `scope.finish()`.

    Example:
        train_on_batch = watch(model.train_on_batch, scope)
    """
    model = getattr(train_on_batch, "__self__", None)
    if getattr(train_on_batch, "__name__", None) != "train_on_batch" or not hasattr(model, "make_train_function"):
        raise TypeError(
            f"watch takes a model's train_on_batch, as in watch(model.train_on_batch, scope), not {train_on_batch!r}. "
            "For `fit` use KerasCallback, and for a step of your own the `watch` of the TensorFlow or JAX adapter."
        )
    if not isinstance(scope, MetricCallback):
        raise TypeError(f"Expected a MetricCallback as the scope, not {scope!r}.")
    loop = _BatchLoop(scope, start_step=start_step, accumulation_steps=accumulation_steps)
    loop.set_model(model)

    @functools.wraps(train_on_batch)
    def watched(*args: Tree, **kwargs: Tree) -> Tree:
        return loop.run(model, functools.partial(train_on_batch, *args, **kwargs))

    return watched


class _BatchLoop(KerasCallback):
    """Treats the calls of `train_on_batch` as one `fit` of unknown length."""

    def run(self, model: keras.Model, train_on_batch: Callable[[], Tree]) -> Tree:
        """Makes one call. It joins in when Keras asks for the train function, by when the model is built."""
        begun: list[tuple[Fit, int]] = []

        def make_train_function(*args: object, **kwargs: object) -> Callable[..., Tree]:
            stack.close()
            model.make_train_function(*args, **kwargs)
            fit = self._current(model)
            begun.append((fit, fit.runner.counter.completed))
            capture = fit.wants_capture()
            fit.runner.wanted, fit.runner.every_step = fit.wanted, fit.every_step
            stack.enter_context(shadowed(fit.runner, recorders=fit.recorders()))
            stack.enter_context(shadowed(model, train_function=lambda *xs: fit.runner.run_batch(xs, capture)))
            return model.train_function  # type: ignore[no-any-return]

        with SignalHold():
            with contextlib.ExitStack() as stack:
                stack.enter_context(shadowed(model, make_train_function=make_train_function))
                result = train_on_batch()
            if not begun:
                raise RuntimeError(_NOT_KERAS)
            [(fit, before)] = begun
            if updates := fit.runner.counter.completed - before:
                fit.advance(updates)
        return result

    def _current(self, model: keras.Model) -> Fit:
        """Returns the fit, which begins anew after a `compile`, and if a rewind or another loop has moved the scope."""
        fit = self._fit
        if fit and (fit.runner.function is not model.train_function or fit.step != step_reached(self._scope)):
            self._fit = None
        self._applied_before = None
        fit = self._started()
        fit.left, fit.epoch = 1, _NO_EPOCH
        self._save_position(fit)  # The optimizer may have taken batches that were not watched.
        return fit
