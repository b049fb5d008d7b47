"""Joins the states of micro-batches into the state of one update."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from oscilloscope import arrays
from oscilloscope._state import Lazy
from oscilloscope.arrays._jit import framework_of
from oscilloscope.arrays._kinds import is_a, kind
from oscilloscope.arrays._trees import split

AVERAGED = ("loss", "grads")


def example_array(state: Mapping[str, Any], args: Any) -> Any:
    """The array whose length is the number of examples: the one with the largest rows in `batch`, or else in `args`.

    The first would not do, since it may be a random key or a table of class weights.
    """
    given = state["batch"] if "batch" in state and type(state["batch"]) is not Lazy else args
    candidates = [x for x in split(given)[0] if _shape(x) and not is_a(x, "tensorflow", "Variable")]
    # A key of the older kind is two uint32.
    candidates = [x for x in candidates if _shape(x) != (2,) or x.dtype.name != "uint32"] or candidates
    return max(candidates, key=lambda x: (len(x.shape), math.prod(n or 1 for n in _shape(x)[1:])), default=None)


def _shape(x: Any) -> tuple[int | None, ...]:
    return () if getattr(x.shape, "rank", 0) is None else tuple(x.shape)


def examples_in(state: Mapping[str, Any], args: Any, axis: int = 0) -> int:
    x = example_array(state, args)
    return 1 if x is None or len(x.shape) <= axis else int(x.shape[axis])


def _widened(x: Any) -> Any:
    """Sums of 16-bit floats overflow, and round badly."""
    if kind(x) == "tensorflow":
        tf = sys.modules["tensorflow"]
        return x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    return x if x.dtype == np.float64 else x.astype(np.float32)


def scaled(x: Any, factor: Any) -> Any:
    """An array, or the rows of a sparse gradient, times a scalar, in at least float32."""
    if is_a(x, "tensorflow", "IndexedSlices"):
        return type(x)(scaled(x.values, factor), x.indices, x.dense_shape)
    x = _widened(x)
    if kind(x) == "tensorflow":
        return x * sys.modules["tensorflow"].cast(factor, x.dtype)
    return (x * factor).astype(x.dtype)


def added(a: Any, b: Any) -> Any:
    if not is_a(a, "tensorflow", "IndexedSlices"):
        return a + b
    tf = sys.modules["tensorflow"]
    return tf.IndexedSlices(tf.concat([a.values, b.values], 0), tf.concat([a.indices, b.indices], 0), a.dense_shape)


def _scale(tree: Any, factor: Any) -> Any:
    return arrays.map_arrays(lambda x: scaled(x, factor), tree)


def _join(*parts: Any) -> Any:
    if not len(parts[0].shape):
        return parts[-1]
    if len(shapes := {tuple(x.shape[1:]) for x in parts}) > 1:
        raise ValueError(
            f"The micro-batches cannot be joined into one `batch`, since their rows have the shapes {sorted(shapes)}. "
            "Pad them alike; or, for examples_per_second, give it the batch_size."
        )
    framework = framework_of(list(parts))
    if framework == "tensorflow":
        return sys.modules["tensorflow"].concat(parts, 0)
    return (sys.modules["jax"].numpy if framework == "jax" else np).concatenate(parts)


class Accumulator:
    """Averages some entries over micro-batches by example, joins their batches, and takes the rest from the last."""

    def __init__(self, averaged: tuple[str, ...], stacked: bool = False) -> None:
        self._averaged = averaged
        self._stacked = stacked
        self._scale = arrays.jit(_scale)
        self._add = arrays.jit(lambda total, tree, weight: arrays.map_arrays(added, total, _scale(tree, weight)))
        self.clear()

    def clear(self) -> None:
        self._sums: dict[str, Any] = {}
        self._batches: list[Any] = []
        self._examples = 0

    def add(self, state: Mapping[str, Any], examples: int) -> None:
        parts = {key: _as_arrays(state[key]) for key in self._averaged if key in state}
        weight = np.asarray(float(examples))
        self._sums = self._add(self._sums, parts, weight) if self._examples else self._scale(parts, weight)
        self._examples += examples
        if "batch" in state:
            # A loader may refill a NumPy buffer; arrays on a device do not change.
            batch = _as_arrays(state["batch"])
            self._batches.append(arrays.map_arrays(lambda x: x.copy() if kind(x) == "numpy" else x, batch))

    def result(self, last: Mapping[str, Any]) -> dict[str, Any]:
        state = {**last, **self._scale(self._sums, np.asarray(1 / self._examples))}
        if batches := self._batches:
            join = sys.modules["jax"].vmap(_join) if self._stacked else _join
            state["batch"] = Lazy(lambda: arrays.map_arrays(join, *batches))
        return state


def _as_arrays(entry: Any) -> Any:
    entry = entry.compute() if type(entry) is Lazy else entry
    return np.asarray(float(entry)) if isinstance(entry, int | float) else entry
