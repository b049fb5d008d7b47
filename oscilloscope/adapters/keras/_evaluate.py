"""Evaluates a model in the middle of an epoch without leaving a trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from oscilloscope import arrays
from oscilloscope._state import State
from oscilloscope.adapters.keras import _internals


def evaluate(
    x: Any, y: Any = None, *, sample_weight: Any = None, batch_size: int | None = None, steps: int | None = None
) -> Callable[[State], dict[str, Any]]:
    """A measurement of the model's loss and compiled metrics on a held-out set, by name.

    The arguments are those of `model.evaluate`. The progress bar, History, the logs of other callbacks and the
    model's random state stay as they would be without it. It reads `model`, and waits for the device.
    """
    if isinstance(x, Iterator):
        raise TypeError(
            "evaluate() reads its data on every due step, but an iterator is used up by the first. Pass arrays, "
            "a tf.data.Dataset or a keras.utils.PyDataset."
        )

    def measure(state: State) -> dict[str, Any]:
        model = state["model"]
        with _restored(model):
            results: dict[str, Any] = type(model).evaluate(
                model,
                x,
                y,
                sample_weight=sample_weight,
                batch_size=batch_size,
                steps=steps,
                verbose=0,
                return_dict=True,
            )
        return results

    return measure


@contextlib.contextmanager
def shielded(model: Any) -> Iterator[None]:
    """Gives the same care to a measurement that calls `model.evaluate` or `model.test_on_batch` itself."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _restored(model):
            return original(*args, **kwargs)

    methods = {name: functools.partial(call, getattr(model, name)) for name in ("evaluate", "test_on_batch")}
    with _internals.shadowed(model, **methods), _internals.shardings_kept(model):
        yield


@contextlib.contextmanager
def _restored(model: Any) -> Iterator[None]:
    _internals.sync(model)
    variables = [*model.metrics_variables, *model.non_trainable_variables]
    with contextlib.ExitStack() as stack:
        if keras.config.backend() == "tensorflow":
            # Each replica keeps its own part of a metric.
            variables = [part for variable in variables for part in getattr(variable.value, "values", [variable.value])]
            # Sharing the function that validation uses would advance its tf.random stream.
            cache = _internals.kept(model.train_function)
            stack.enter_context(_internals.shadowed(model, test_function=cache.get("test_function")))
            stack.callback(lambda: cache.update(test_function=model.test_function))
        saved = arrays.snapshot(variables)
        try:
            model.reset_metrics()  # Before Keras 3.15, `test_on_batch` would add to the epoch's running means.
            yield
        finally:
            _internals.sync(model)
            for variable, value in zip(variables, saved, strict=True):
                variable.assign(value)
