"""Joins the states of micro-batches into the state of one update."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.state import Lazy
from oscilloscope._util.classes import is_a
from oscilloscope.adapters._weights import Lengths, UnknownWeights, weights_of
from oscilloscope.arrays._arithmetic import concatenate
from oscilloscope.arrays._devices import transfers_allowed
from oscilloscope.arrays._trees import split

AVERAGED = ("loss", "grads")


def scaled(x: Any, factor: Any) -> Any:
    """An array, or the rows of a sparse gradient, times a factor, in at least float32.

    A factor of zero gives zero, since a part with no examples has a mean of NaN. A population has one for each member.
    """
    if is_a(x, "tensorflow", "IndexedSlices"):
        return type(x)(scaled(x.values, factor), x.indices, x.dense_shape)
    ops = arrays.ops_for(x, factor)
    [x] = ops.floats([x])  # Sums of 16-bit floats overflow, and round badly.
    factor = ops.asarray(factor, x.dtype)
    if len(factor.shape):
        factor = factor.reshape(-1, *[1] * (x.ndim - 1))
    return ops.where(factor == 0, ops.zeros_like(x), x * factor)


def added(a: Any, b: Any) -> Any:
    if not is_a(a, "tensorflow", "IndexedSlices"):
        return a + b
    tf = sys.modules["tensorflow"]
    return tf.IndexedSlices(tf.concat([a.values, b.values], 0), tf.concat([a.indices, b.indices], 0), a.dense_shape)


def scaled_tree(tree: Any, factor: Any) -> Any:
    return arrays.map_arrays(lambda x: scaled(x, factor), tree)


def _mix(means: Any, tree: Any, share: Any) -> Any:
    return arrays.map_arrays(added, scaled_tree(means, 1 - share), scaled_tree(tree, share))


def _join(*parts: Any) -> Any:
    if not len(parts[0].shape):
        return parts[-1]
    if len(shapes := {tuple(x.shape[1:]) for x in parts}) > 1:
        raise ValueError(
            f"The micro-batches cannot be joined into one `batch`, since their rows have the shapes {sorted(shapes)}. "
            "Pad them alike; or, for examples_per_second, give it the batch_size."
        )
    return concatenate(parts)


class Accumulator:
    """Averages some entries over weighted micro-batches, joins their batches, and takes the rest from the last."""

    def __init__(self, averaged: tuple[str, ...], stacked: bool = False) -> None:
        self._averaged = averaged
        self._stacked = stacked
        self._start = arrays.jit(scaled_tree)
        self._mix = arrays.jit(_mix)
        self.clear()

    def clear(self) -> None:
        self._means: dict[str, Any] = {}
        self._batches: list[Any] = []
        self._lengths: list[Lengths] = []
        self._sources: list[Sequence[Any]] = []
        self._refusal: UnknownWeights | None = None

    def add(self, state: Mapping[str, Any], weigh: Callable[[], tuple[Lengths, Sequence[Any]]]) -> None:
        """Adds a micro-batch. `weigh` gives its lengths, and the arrays that they were read from, if any."""
        keys = [key for key in self._averaged if key in state]
        if keys and self._refusal is None:
            try:
                share = self._share(*weigh())
                parts = {key: _as_arrays(state[key]) for key in keys}
                self._means = self._mix(self._means, parts, share) if self._means else self._start(parts, share)
            except UnknownWeights as refusal:
                self._refusal = refusal  # It concerns only a measurement that reads one of the averages.
                self._means = dict.fromkeys(keys, Lazy(functools.partial(_raise, refusal)))
        if "batch" in state:
            # A loader may refill a NumPy buffer; arrays on a device do not change.
            batch = state["batch"].compute() if type(state["batch"]) is Lazy else state["batch"]
            self._batches.append(arrays.map_arrays(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch))

    def _share(self, lengths: Lengths, sources: Sequence[Any]) -> Any:
        """The new micro-batch's part of the weight so far, which is NaN while there is none."""
        self._lengths.append(lengths)
        self._sources.append(sources)
        weights = np.asarray(weights_of(self._lengths, self._sources), float)
        with np.errstate(invalid="ignore"):
            return np.asarray(weights[-1] / weights.sum(0))

    def result(self, last: Mapping[str, Any]) -> dict[str, Any]:
        self._sources = []
        state = {**last, **self._means}
        if batches := self._batches:
            join = sys.modules["jax"].vmap(_join) if self._stacked else _join
            state["batch"] = Lazy(functools.partial(_joined, join, batches))
        return state


def _joined(join: Callable[..., Any], batches: list[Any]) -> Any:
    with transfers_allowed():
        return arrays.map_arrays(join, *batches)


def _raise(error: Exception) -> None:
    raise error


def _as_arrays(entry: Any) -> Any:
    """Python numbers would be taken from the first micro-batch, and not averaged."""
    entry = entry.compute() if type(entry) is Lazy else entry
    if isinstance(entry, int | float):
        return np.asarray(float(entry))
    if arrays.is_array(entry) or not split(entry, lambda x: type(x) in (int, float))[0]:
        return entry
    return arrays.with_leaves(entry, arrays.leaves(entry, strict=True))
