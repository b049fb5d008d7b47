"""Observes what a step gives to its running means, and tells a loss from labels and predictions."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import keras

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.arrays import Array, Tree


class MeanUpdate(NamedTuple):
    """One call of `Mean.update_state`. `by_keras` tells whether Keras's own step made it."""

    mean: keras.metrics.Mean
    value: Array
    weight: Array
    by_keras: bool


class Trackers:
    """The running means of one run of a step.

    A mean named "loss" need not hold one. `compiled_metrics.update_state` gives every mean the predictions, and a
    loop of `metric.update_state(y, y_pred)` over `model.metrics` gives it the labels.

    Args:
        data: The batch.
        on_update: Is told of each update that may be of a loss.

    Attributes:
        updates: Those updates.
        non_loss_means: The means that were given something else.
    """

    def __init__(
        self, model: keras.Model, data: Tree, on_update: Callable[[MeanUpdate], None] = lambda _: None
    ) -> None:
        self.updates: list[MeanUpdate] = []
        self.non_loss_means: set[keras.Metric] = set()
        self._model, self._on_update = model, on_update
        self._results: list[tuple[keras.Metric, Array]] = []
        self._data = keras.tree.flatten(data)
        self._predictions: list[Array] = []

    def hooks(self) -> Iterator[Hook]:
        # On the class, since a step may use a running mean that the model does not list.
        yield Hook(keras.metrics.Mean, "update_state", self._update_state)
        yield Hook(keras.metrics.Mean, "result", self._result)
        for metric in dict.fromkeys(self._model.metrics):
            if not is_plain_mean(metric):
                yield Hook(metric, "result", functools.partial(self._result, metric=metric))

    def call_hook(self) -> Hook:
        """Returns the hook that notes the predictions, which only a step that is not Keras's own needs."""
        return Hook(self._model, "call", self._call)

    def of_loss(self, logs: Tree) -> set[keras.Metric]:
        """Returns the metrics whose result is `logs["loss"]`, or else the means of that name that were updated."""
        shown = logs.get("loss") if isinstance(logs, Mapping) else None
        used = {update.mean for update in self.updates} | self.non_loss_means
        return {metric for metric, result in self._results if result is shown} or {
            mean for mean in used if mean.name == "loss"
        }

    def names_in(self, logs: Mapping[str, Tree]) -> dict[keras.Metric, str]:
        """Returns the metrics whose results are logged as they are, each with its key."""
        return {metric: key for metric, result in self._results for key, shown in logs.items() if shown is result}

    @property
    def has_results(self) -> bool:
        """Whether the step has read any metric."""
        return bool(self._results)

    def _call(self, call: Call, *_: object, **__: object) -> Tree:
        outputs = call()
        # A scalar output is no prediction: some models return their loss.
        self._predictions += [leaf for leaf in keras.tree.flatten(outputs) if rank(leaf)]
        return outputs

    def _result(self, call: Call, metric: keras.Metric) -> Tree:
        result = call()
        self._results += [(metric, leaf) for leaf in keras.tree.flatten(result)]
        return result

    def _update_state(self, call: Call, mean: keras.Metric, values: Array, sample_weight: Array = None) -> Array:
        caller = _internals.keras_caller()
        others = (*self._data, *self._predictions, *(result for _, result in self._results))
        if caller == _internals.LEGACY_METRICS_UPDATE or is_among(values, others):
            self.non_loss_means.add(mean)
        else:
            self.updates.append(MeanUpdate(mean, values, sample_weight, caller in _internals.LOSS_UPDATES))
            self._on_update(self.updates[-1])
        return call()


def holds_batch_loss(update: MeanUpdate) -> bool:
    """Returns whether the mean of the update's values is what its metric would show of this batch alone."""
    return is_plain_mean(update.mean) and not rank(update.weight) and is_dense(update.value)


def is_plain_mean(metric: keras.Metric) -> bool:
    return type(metric).result is keras.metrics.Mean.result


def is_among(value: object, others: Iterable[object]) -> bool:
    return any(value is other for other in others)


def is_dense(value: Array) -> bool:
    is_array = isinstance(value, int | float) or hasattr(value, "dtype")
    return is_array and not hasattr(value, "row_splits") and not hasattr(value, "indices")


def rank(value: Array) -> int:
    """Returns the number of axes, which is 0 for what has no shape, or one of unknown length."""
    shape = getattr(value, "shape", ())
    return int(getattr(shape, "rank", None) or 0) if hasattr(shape, "rank") else len(shape)
