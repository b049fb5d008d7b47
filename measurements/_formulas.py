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
    return added(ops.sum(x * y) for x, y in zip(xs, ys, strict=True))


def l2(ops: Ops, xs: list[Any]) -> Any:
    values = entries(ops, xs)
    return ops.sqrt(dot(ops, values, values))
