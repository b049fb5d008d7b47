"""Averages over a data set."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import oscilloscope as osc
from measurements._batches import example_count
from measurements._define import Measurement, check_count, check_key, jit_formula
from measurements._formulas import cast_count, safe_scale, update_mean
from measurements._layers import as_numbers, is_masked
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

# An iterable of batches, a function that returns one, or the name of a state entry.
Dataset: TypeAlias = Any
_Evaluator = Callable[[Tree, Tree], Tree]
_Keys = tuple[Hashable, ...]
_INFINITE = -1  # tf.data's cardinality for a data set that repeats for ever.
NO_EXAMPLES = (
    "The data set gave no examples. An iterator or generator is used up after one pass: give a list, a "
    "tf.data.Dataset, or a function that returns a new iterator."
)


def rows(batch: Tree) -> int:
    return int(example_count(batch, "Tell `evaluate` how to count its examples with `size=`."))


def batches_of(dataset: Dataset, params: Tree, limit: int | None = None) -> Iterator[Tree]:
    """Returns the batches of a data set, in a form that the framework of `params` accepts."""
    if callable(dataset) and not isinstance(dataset, Iterable):
        dataset = dataset()
    is_one_batch = isinstance(dataset, tuple) and dataset and all(map(arrays.is_array, dataset))
    if is_one_batch or isinstance(dataset, Mapping) or arrays.is_array(dataset):
        raise TypeError(f"The data set is a {type(dataset).__name__} that looks like one batch. Put it in a list.")
    if hasattr(dataset, "as_numpy_iterator"):
        if limit is None and dataset.cardinality() == _INFINITE:
            raise ValueError("The data set repeats for ever. Drop its repeat(), or take() a part of it.")
        if arrays.ops_for(params) is not arrays.ops_for(dataset.cardinality()):
            dataset = dataset.as_numpy_iterator()
    return itertools.islice(dataset, limit)


class _BatchValue(NamedTuple):
    """One value of one batch, and its share of all that was seen so far."""

    values: Array
    share: Array


def _with_shares(result: Tree, totals: dict[_Keys, float], weigh: Callable[[Array], float], keys: _Keys = ()) -> Tree:
    """Makes each value a `_BatchValue`. Masks may give each key its own weights, which add up in `totals`."""
    if isinstance(result, Mapping):
        return {key: _with_shares(child, totals, weigh, (*keys, key)) for key, child in result.items()}
    values = None if isinstance(result, list | tuple) else as_numbers(result)
    if values is None:
        raise TypeError(
            f"The function gave a {type(result).__name__}; expected a number, an array or a mapping of these."
        )
    weight = weigh(values)
    total = totals[keys] = totals.get(keys, 0.0) + weight
    return _BatchValue(values.compressed() if is_masked(values) else values, np.float64(weight and weight / total))


def _add_batch(ops: Ops, running: Tree, result: Tree) -> Tree:
    if isinstance(result, dict):
        if running is not None and running.keys() != result.keys():
            raise ValueError(
                f"The function gave the keys {list(running)} for one batch and {list(result)} for another."
            )
        return {key: _add_batch(ops, running and running[key], x) for key, x in result.items()}
    [x] = ops.floats([result.values])
    scale = ops.asarray(safe_scale(ops, ops.max(ops.abs(x))), x.dtype)
    x = ops.sum(x / scale) / cast_count(ops, ops.size(x), x) * scale
    if running is None:
        return x, ops.zeros_like(x)
    mean, compensation, x = ops.floats([*running, x])
    # A batch that is all masked has a mean of NaN and no weight.
    x, mean = ops.where(result.share == 0, mean, x), ops.where(result.share == 1, x, mean)
    return update_mean(ops, mean, compensation, x, ops.asarray(result.share, x.dtype))


_accumulate = jit_formula(_add_batch)


def _means(running: Tree) -> Tree:
    return {key: _means(x) for key, x in running.items()} if isinstance(running, dict) else running[0]


def _weight(batch: Tree, count: float, counts_rows: bool, values: Array) -> float:
    if is_masked(values) and (values.ndim or not values.count()):
        return float(values.count()) if counts_rows or not values.count() else count
    if counts_rows and any(is_masked(x) and x.count() < x.size for x in arrays.leaves(batch).values()):
        raise ValueError(
            "The batch has masked entries, so its rows may not be its weight. Tell `evaluate` the weight with "
            "`size=`, or let the function return a masked array with a value for each entry."
        )
    return count


def average(function: _Evaluator, params: Tree, batches: Iterable[Tree], size: Callable[[Tree], Array]) -> Tree:
    """Returns the mean of `function(params, batch)`, weighted by `size(batch)`. It is accumulated on the device."""
    running = None
    totals: dict[_Keys, float] = {}
    for batch in batches:
        with arrays.transfers_allowed():
            count = arrays.to_numpy(size(batch))
        if count.size != 1 or count.dtype.kind not in "fiub" or not 0 <= count.item() < math.inf:
            raise ValueError(f"`size` must give one finite number, 0 or more, for a batch. It gave {count!r}.")
        if count.item():
            weigh = functools.partial(_weight, batch, float(count.item()), size is rows)
            with arrays.transfers_allowed():  # The data set is often on the host.
                running = _accumulate(running, _with_shares(function(params, batch), totals, weigh))
    if running is None:
        raise ValueError(NO_EXAMPLES)
    return _means(running)


def check_evaluation(function: object, dataset: Dataset, params: str, max_batches: int | None) -> None:
    check_key(params)
    if not isinstance(function, str) and not callable(function):
        raise TypeError(f"`function` must be callable, or the name of a state entry, not {function!r}.")
    if isinstance(dataset, Iterator):
        raise TypeError("`dataset` is an iterator, which one pass uses up. Give a list, or a function that makes one.")
    if max_batches is not None:
        check_count(max_batches, "max_batches")


def evaluate(
    function: str | _Evaluator,
    dataset: Dataset,
    *,
    params: str = "params",
    size: Callable[[Tree], Array] = rows,
    max_batches: int | None = None,
    jit: bool = False,
) -> Measurement:
    """Averages a function of `(params, batch)` over a data set, weighted by example.

    Formula: Σ nᵦ·f(params, batch b) / Σ nᵦ, where batch b has nᵦ examples.
    Reads: "params"; and `function` and `dataset`, if they are names of state entries.
    Cost: one call of the function and one more dispatch for each batch. It does not wait for the results.

    Args:
        function: Gives a batch's mean, one value for each example, or a mapping of these. Or the entry that holds it.
        dataset: A list of batches, a `tf.data.Dataset`, a function that returns an iterator, or the entry with one.
        params: The state entry that is passed to the function.
        size: Gives a batch's weight nᵦ, such as its number of real tokens. By default it is the first axis of the
            batch's arrays, or the number of unmasked values if the function gives a masked array.
        max_batches: Stops after this many batches.
        jit: Whether to compile the function, which must then be pure array code.

    Examples:
        >>> test_set = [np.array([1.0, 1.0, 1.0]), np.array([5.0])]
        >>> mean_output = measurements.evaluate(lambda w, x: np.mean(w * x), test_set)
        >>> float(mean_output({"params": 2.0}))
        4.0
    """
    check_evaluation(function, dataset, params, max_batches)

    def call(chosen: _Evaluator, weights: Tree, batch: Tree) -> Tree:
        return chosen(weights, batch)

    run = arrays.jit(call) if jit else call

    # Not marked as compiled, since tracing it would bake the data set into the program.
    def measure(state: osc.State) -> Tree:
        chosen, data = (state[x] if isinstance(x, str) else x for x in (function, dataset))
        weights = state[params]
        return average(lambda *args: run(chosen, *args), weights, batches_of(data, weights, max_batches), size)

    return measure
