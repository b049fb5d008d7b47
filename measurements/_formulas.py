"""Reductions of a list of arrays, taken together as one long vector."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from oscilloscope.arrays import Ops


def added(terms: Iterable[Any]) -> Any:
    """Like `sum`, without the extra operation that adds the first term to zero."""
    return functools.reduce(operator.add, terms)


def entries(ops: Ops, xs: list[Any]) -> list[Any]:
    """Real arrays of one float type, which may lack a sparse tensor's zeros. Complex numbers give their magnitudes."""
    stored = [ops.stored(x)[0] for x in xs]
    return ops.floats([ops.abs(x) if ops.is_complex(x) else x for x in stored])


def size(ops: Ops, xs: list[Any]) -> Any:
    """The number of entries, zeros of sparse tensors included."""
    return added(ops.size(x) for x in xs)


def as_type(ops: Ops, count: Any, like: Any) -> Any:
    """A count in the type of `like`. It goes by way of a float if it is too large for JAX's integers."""
    return ops.asarray(float(count) if isinstance(count, int) else count, like.dtype)


def largest(ops: Ops, xs: Iterable[Any]) -> Any:
    return functools.reduce(ops.maximum, map(ops.max, xs))


def dot(ops: Ops, xs: list[Any], ys: list[Any]) -> Any:
    """The inner product of dense real arrays of one type."""
    return added(ops.each(lambda x, y: ops.sum(x * y), xs, ys))


def unit_for(ops: Ops, magnitude: Any) -> Any:
    """A power of two to divide numbers of this magnitude by, so that their squares neither overflow nor vanish.

    It is 1 for ordinary magnitudes. Dividing by a power of two is exact, so it changes no digit of a result.
    """
    stretch = 8 if "64" in magnitude.dtype.name else 1  # The exponents of float64 reach eight times as far.
    large, small, one = (np.asarray(2.0 ** (power * stretch), magnitude.dtype.name) for power in (82, -82, 0))
    is_large, is_small = magnitude > 2.0 ** (44 * stretch), magnitude < 2.0 ** (-38 * stretch)
    return ops.where(is_large, large, ops.where(is_small, small, one))


def length_and_unit(ops: Ops, xs: list[Any]) -> tuple[Any, Any]:
    """The L2 norm as two factors, which are finite whenever the entries are. An ordinary norm takes one pass."""
    values = entries(ops, xs)
    length = ops.sqrt(dot(ops, values, values))
    unit = unit_for(ops, length)

    def rescaled() -> Any:
        return ops.sqrt(added(ops.sum(x * x) for x in (value / unit for value in values)))

    return ops.cond(unit == 1, lambda: length, rescaled), unit


def l2(ops: Ops, xs: list[Any]) -> Any:
    length, unit = length_and_unit(ops, xs)
    return length * unit


def check_shapes(xs: list[Any], ys: list[Any], other: str) -> None:
    """Refuses dense arrays of different shapes, which broadcasting would turn into a wrong number."""
    for x, y in zip(xs, ys, strict=True):
        if hasattr(x, "indices") or hasattr(y, "indices"):
            continue
        ours, theirs = tuple(x.shape), tuple(y.shape)
        if len(ours) != len(theirs) or any(None not in (a, b) and a != b for a, b in zip(ours, theirs, strict=True)):
            raise ValueError(f"An array has shape {ours}, but its counterpart in {other} has shape {theirs}.")


def average_in(ops: Ops, mean: Any, lost: Any, x: Any, weight: Any) -> tuple[Any, Any]:
    """Moves a running mean towards `x` by `weight`.

    `lost` carries what rounding has dropped, as in Kahan's sum. A long mean would otherwise drift in float32.
    """
    gap = x - mean  # It may overflow, though both are finite.
    move = ops.where(ops.isfinite(gap), gap * weight, x * weight - mean * weight)
    # Once the mean is infinite, moving it would turn it into NaN.
    term = ops.where(ops.isfinite(mean), move + lost, x)
    after = mean + term
    return after, ops.where(ops.isfinite(after), term - (after - mean), 0.0)
