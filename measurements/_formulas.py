"""Reductions of a list of arrays, taken together as one long vector."""

import functools
import operator
from collections.abc import Iterable

import numpy as np

from oscilloscope.arrays import Array, Ops


def sum_of(terms: Iterable[Array]) -> Array:
    """Adds the terms, without the extra operation by which `sum` adds the first to zero."""
    return functools.reduce(operator.add, terms)


def real_values(ops: Ops, xs: list[Array]) -> list[Array]:
    """Returns the entries in one float type, perhaps without a sparse tensor's zeros. Complex ones give magnitudes."""
    stored = [ops.stored(x)[0] for x in xs]
    return ops.floats([ops.abs(x) if ops.is_complex(x) else x for x in stored])


def size(ops: Ops, xs: list[Array]) -> Array:
    """Returns the number of entries, zeros of sparse tensors included."""
    return sum_of(ops.size(x) for x in xs)


def cast_count(ops: Ops, count: Array, like: Array) -> Array:
    """Returns a count in the type of `like`. It goes by way of a float if it is too large for JAX's integers."""
    return ops.asarray(float(count) if isinstance(count, int) else count, like.dtype)


def largest(ops: Ops, xs: Iterable[Array]) -> Array:
    return functools.reduce(ops.maximum, map(ops.max, xs))


def is_above(x: Array, limit: Array) -> Array:
    """Returns whether `x` is above the limit, or is NaN. TensorFlow would rewrite `~(x <= limit)` as `>`."""
    return (x > limit) | (x != x)


def dot(ops: Ops, xs: list[Array], ys: list[Array]) -> Array:
    """Returns the inner product of dense real arrays of one type."""
    return sum_of(ops.each(lambda x, y: ops.sum(x * y), xs, ys))


def safe_scale(ops: Ops, magnitude: Array) -> Array:
    """Returns a power of two to divide numbers of this magnitude by, so that their squares neither overflow nor vanish.

    It is 1 for ordinary magnitudes. Dividing by a power of two is exact, so it changes no digit of a result.
    """
    stretch = 8 if "64" in magnitude.dtype.name else 1  # The exponents of float64 reach eight times as far.
    large, small, one = (np.asarray(2.0 ** (power * stretch), magnitude.dtype.name) for power in (82, -82, 0))
    is_large, is_small = magnitude > 2.0 ** (44 * stretch), magnitude < 2.0 ** (-38 * stretch)
    return ops.where(is_large, large, ops.where(is_small, small, one))


def norm_and_scale(ops: Ops, xs: list[Array]) -> tuple[Array, Array]:
    """Returns the L2 norm as two factors, which are finite if the entries are. An ordinary norm takes one pass."""
    values = real_values(ops, xs)
    length = ops.sqrt(dot(ops, values, values))
    scale = safe_scale(ops, length)

    def rescaled() -> Array:
        # From `xs` again, so that the usual branch need not store a wider copy of 16-bit arrays.
        return ops.sqrt(sum_of(ops.sum(x * x) for x in (value / scale for value in real_values(ops, xs))))

    return ops.cond(scale == 1, lambda: length, rescaled), scale


def l2(ops: Ops, xs: list[Array]) -> Array:
    length, scale = norm_and_scale(ops, xs)
    return length * scale


def check_shapes(xs: list[Array], ys: list[Array], other: str) -> None:
    """Refuses dense arrays of different shapes, which broadcasting would turn into a wrong number."""
    for x, y in zip(xs, ys, strict=True):
        if hasattr(x, "indices") or hasattr(y, "indices"):
            continue
        ours, theirs = tuple(x.shape), tuple(y.shape)
        if len(ours) != len(theirs) or any(None not in (a, b) and a != b for a, b in zip(ours, theirs, strict=True)):
            raise ValueError(f"An array has shape {ours}, but its counterpart in {other} has shape {theirs}.")


def update_mean(ops: Ops, mean: Array, compensation: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    """Moves a running mean towards `x` by `weight`.

    `compensation` carries what rounding has dropped, as in Kahan's sum. A long mean would otherwise drift in float32.
    """
    gap = x - mean  # It may overflow, though both are finite.
    move = ops.where(ops.isfinite(gap), gap * weight, x * weight - mean * weight)
    # Once the mean is infinite, moving it would turn it into NaN.
    term = ops.where(ops.isfinite(mean), move + compensation, x)
    after = mean + term
    return after, ops.where(ops.isfinite(after), term - (after - mean), 0.0)
