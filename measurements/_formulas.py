"""Reductions of a list of arrays, taken together as one long vector."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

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


def l2(ops: Ops, xs: list[Any]) -> Any:
    values = entries(ops, xs)
    return ops.sqrt(dot(ops, values, values))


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
    # Once the mean is infinite, x - mean would turn it into NaN.
    term = ops.where(ops.isfinite(mean), (x - mean) * weight + lost, x)
    after = mean + term
    return after, ops.where(ops.isfinite(after), term - (after - mean), 0.0)
