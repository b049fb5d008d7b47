"""Evaluates a model in the middle of an epoch without disturbing its training."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
from absl import logging

from oscilloscope import arrays
from oscilloscope._scope.state import State
from oscilloscope._util.patches import shadowed
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import hooked
from oscilloscope.adapters.keras._loss import NOT_A_LOSS
from oscilloscope.adapters.keras._trackers import Trackers
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._wrappers import unwrap

_UNTRACKED = (
    "does not average its loss over the batches. Pass the loss to a keras.metrics.Mean named 'loss' that is among "
    "model.metrics, and return that metric's result."
)


def evaluate(
    x: Tree, y: Tree = None, *, sample_weight: Tree = None, batch_size: int | None = None, steps: int | None = None
) -> Callable[[State], dict[str, Tree]]:
    """Returns a measurement of the model's loss and compiled metrics on a held-out set, by name.

    The arguments are those of `model.evaluate`. The progress bar, History, the logs of other callbacks and the
    model's random state stay as they would be without it. It reads `model`, and waits for the device.

    If a `test_step` of the model's own logs something else as "loss", that entry is left out, with a warning.
    """
    if isinstance(x, Iterator):
        raise TypeError(
            "evaluate() reads its data on every due step, but an iterator is used up by the first. Pass arrays, "
            "a tf.data.Dataset or a keras.utils.PyDataset."
        )

    options = {"sample_weight": sample_weight, "batch_size": batch_size, "steps": steps}
    warn = functools.cache(functools.partial(logging.warning, "evaluate() records no loss: the model's test_step %s"))

    def measure(state: State) -> dict[str, Tree]:
        model = state["model"]
        run = functools.partial(type(model).evaluate, model, x, y, verbose=0, return_dict=True, **options)
        with _preserving_state(model):
            if _internals.made_by_keras(model.test_step):
                return dict(run())
            cache = _internals.compile_cache(model.train_function)
            results, fault = cache.setdefault("test_step", _CheckedTestStep(model)).evaluate(run)
        if fault is not None:
            warn(fault)
            del results["loss"]
        # Keras 3.10 leaves the compiled metrics in a dict of their own, if the step does.
        compiled = results.pop("compile_metrics", {})
        return {**results, **compiled}

    return measure


class _CheckedTestStep:
    """Runs a `test_step` of the model's own, and tells whether what it logs as "loss" is the loss of the whole set."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        # A step under its own tf.function shows nothing once validation has traced it.
        self._step = getattr(model.test_step, "python_function", model.test_step)
        self._function = None
        self._logs_non_loss = False

    def evaluate(self, run: Callable[..., Tree]) -> tuple[dict[str, Tree], str | None]:
        """Returns the results, and what is wrong with their loss, if anything."""
        model, batches = self._model, []
        is_keras2 = _internals.is_keras2(model)
        counter = _internals.callback_types("LambdaCallback")[-1 if is_keras2 else 0]()
        counter.on_test_batch_end = lambda _, logs: batches.append(logs.get("loss"))
        watched = {} if is_keras2 else {"test_step": self._observed_step, "test_function": self._function}
        with shadowed(model, **watched):
            results = run(callbacks=[counter])
            self._function = model.test_function
        if "loss" not in results:
            return results, None
        if self._logs_non_loss:
            return results, NOT_A_LOSS
        _internals.sync(model)
        trackers = [metric for metric in model.metrics if _shows(metric.result(), results["loss"])]
        trackers = [metric for metric in trackers if metric.name == "loss"] or trackers
        was_updated = any(arrays.to_numpy(variable).any() for metric in trackers for variable in metric.variables)
        # With several steps an execution, the hook is called once for all of them.
        is_one_batch = len(batches) == 1 and arrays.to_numpy(model.steps_per_execution) == 1
        is_right = was_updated if trackers else is_one_batch and _shows(batches, results["loss"])
        return results, None if is_right else _UNTRACKED

    def _observed_step(self, *args: Tree) -> Tree:
        trackers = Trackers(self._model, args[-1])
        with hooked([*trackers.hooks(), trackers.call_hook()]):
            result = self._step(*args)
        self._logs_non_loss |= bool(trackers.of_loss(_internals.logs_of(result)) & trackers.non_loss_means)
        return result


def _shows(result: Tree, loss: Tree) -> bool:
    values = [arrays.to_numpy(leaf) for leaf in keras.tree.flatten(result) if leaf is not None]
    return any(value.shape == np.shape(loss) and np.allclose(value, loss, atol=0, equal_nan=True) for value in values)


@contextlib.contextmanager
def isolated_evaluation(model: keras.Model) -> Iterator[None]:
    """Keeps a measurement's own call of `model.evaluate` or `model.test_on_batch` from disturbing the training."""

    def call(original: Callable[..., Tree], /, *args: Tree, **kwargs: Tree) -> Tree:
        with _preserving_state(model):
            return original(*args, **kwargs)

    methods = {name: functools.partial(call, getattr(model, name)) for name in ("evaluate", "test_on_batch")}
    with shadowed(model, **methods, **_internals.jax_shardings(model)):
        yield


@contextlib.contextmanager
def _preserving_state(model: keras.Model) -> Iterator[None]:
    """Resets the metrics for a while, and then puts them and the non-trainable variables back."""
    _internals.sync(model)
    is_keras2 = _internals.is_keras2(model)
    metrics = [part for metric in model.metrics for part in metric.variables] if is_keras2 else model.metrics_variables
    variables = [*metrics, *model.non_trainable_variables]
    with contextlib.ExitStack() as stack:
        if is_keras2:
            stack.enter_context(shadowed(model, history=model.history))  # Its `evaluate` makes a new one.
        if is_keras2 or keras.config.backend() == "tensorflow":
            # Each replica keeps its own part of a metric.
            variables = [part for whole in map(unwrap, variables) for part in getattr(whole, "values", [whole])]
            # Sharing the function that validation uses would advance its tf.random stream.
            cache = _internals.compile_cache(model.train_function)
            stack.enter_context(shadowed(model, test_function=cache.get("test_function")))
            stack.callback(lambda: cache.update(test_function=model.test_function))
        saved = arrays.snapshot(variables)
        try:
            model.reset_metrics()  # Before Keras 3.15, `test_on_batch` would add to the epoch's running means.
            yield
        finally:
            _internals.sync(model)
            for variable, value in zip(variables, saved, strict=True):
                variable.assign(value)
