"""How the entries of a tree are distributed."""

import math

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_count
from measurements._formulas import cast_count, largest, real_values, safe_scale, size, sum_of
from measurements._layers import Layers, Paths
from measurements._parts import Mergeable, pack_summary, times, unit_for
from measurements._reduction import reduction
from oscilloscope.arrays import Array, Ops


def _moments(ops: Ops, values: list[Array], masks: list[Array] | None, zeros: Array, count: Array) -> dict[str, Array]:
    """Summarises `count` numbers: the entries of `values` that `masks` keep, and `zeros` that are not stored."""

    def kept(xs: list[Array], otherwise: float) -> list[Array]:
        return xs if masks is None else [ops.where(mask, x, otherwise) for mask, x in zip(masks, xs, strict=True)]

    def top(xs: list[Array]) -> Array:
        stored = largest(ops, kept(xs, -math.inf))
        return ops.where(zeros > 0, ops.maximum(stored, 0.0), stored)

    low, high = 0.0 - top([-x for x in values]), top(values)
    # NumPy 1 has widened these scalars, and the scale must suit the arrays.
    scale = safe_scale(ops, ops.asarray(ops.maximum(ops.abs(low), ops.abs(high)), values[0].dtype))
    scaled = [x / scale for x in values]
    mean = sum_of(map(ops.sum, kept(scaled, 0.0))) / count
    # Two passes: the mean square less the squared mean would lose every digit of a small spread about a large mean.
    squares = sum_of(ops.sum(x * x) for x in kept([x - mean for x in scaled], 0.0)) + zeros * mean * mean
    return {"mean": mean * scale, "std": ops.sqrt(squares / count) * scale, "min": low, "max": high}


def _summary(ops: Ops, xs: list[Array]) -> dict[str, Array]:
    values = real_values(ops, xs)
    zeros, count = (cast_count(ops, n, values[0]) for n in (size(ops, xs) - size(ops, values), size(ops, xs)))
    return _moments(ops, values, None, zeros, count)


def _merge_summaries(ops: Ops, factors: Array, *columns: Array) -> dict[str, Array]:
    *moments, sizes = columns
    means, spreads, lows, highs = (times(ops, x, ops.where(sizes == 0, sizes, factors)) for x in moments)
    weights, nothing = sizes / ops.sum(sizes, -1)[:, None], ops.asarray(-math.inf, sizes.dtype)
    mean = ops.sum(weights * means, -1)
    gaps = means / 2 - mean[:, None] / 2  # In halves, which cannot overflow.
    unit = unit_for(ops, ops.maximum(spreads, ops.abs(gaps)))
    spreads, gaps = spreads / unit, gaps / unit * 2
    low, high = (ops.max(ops.where(sizes == 0, nothing, x), -1) for x in (-lows, highs))
    std = ops.sqrt(ops.sum(weights * (spreads * spreads + gaps * gaps), -1)) * unit[:, 0]
    return {"mean": mean, "std": std, "min": 0.0 - low, "max": high}


_SUMMARY = Mergeable(lambda ops, x: pack_summary(ops, *_summary(ops, [x]).values(), ops.size(x)), _merge_summaries)


def summary(key: str, per_layer: bool = False, *, paths: Paths = None, stacked: Paths = None) -> Measurement:
    """Measures the "mean", "std", "min" and "max" of a tree's n entries. The arguments are those of `norm`.

    Formula: μ = Σx/n and σ = √(Σ(x − μ)²/n). One NaN among the entries makes all four NaN.
    Reads: `key`.
    Cost: a few passes over the tree.
    """
    return reduction(key, Layers(per_layer, paths, relative=True, stacked=stacked), _summary, _SUMMARY)


def _histogram(ops: Ops, xs: list[Array], bins: int) -> osc.Histogram:
    values = real_values(ops, xs)
    dtype = values[0].dtype
    masks = [ops.isfinite(x) for x in values]
    unstored = size(ops, xs) - size(ops, values)
    finite = ops.count(masks) + unstored
    found = _moments(ops, values, masks, cast_count(ops, unstored, values[0]), ops.asarray(finite, dtype))
    low, high = (ops.where(finite > 0, found[end], 0.0) for end in ("min", "max"))

    # Working in halves keeps a range as wide as the float type from overflowing. The floor on the width keeps the
    # edges distinct when the values are all alike.
    precision, smallest = (2.0**-22, 2.0**-126) if "32" in dtype.name else (2.0**-51, 2.0**-1022)
    floor = ops.where(
        (low == 0) & (high == 0), ops.asarray(1e-30, dtype), ops.maximum(ops.abs(low) * precision, smallest)
    )
    half_width = ops.maximum((high / 2 - low / 2) / bins, floor)

    def edge(index: Array) -> Array:
        return 2 * (low / 2 + index * half_width)

    def bin_of(x: Array) -> Array:
        guess = ops.asarray(ops.asarray((x / 2 - low / 2) / half_width, "int32"), dtype)
        # The division may round across an edge, and it is the edges that are recorded.
        index = ops.where(x < edge(guess), guess - 1, ops.where(x >= edge(guess + 1), guess + 1, guess))
        return ops.asarray(ops.where(index < bins, ops.maximum(index, 0.0), bins - 1.0), "int32")

    indices = [ops.where(mask, bin_of(ops.where(mask, x, low)), bins) for mask, x in zip(masks, values, strict=True)]
    counts = ops.bincount(indices, bins + 1)
    positions = ops.asarray(np.arange(bins + 1), "int32")
    counts = counts + ops.asarray(positions == bin_of(ops.zeros_like(low)), counts.dtype) * unstored
    edges = edge(ops.asarray(positions, dtype))
    edges = ops.where((positions == bins) & (half_width > floor), high, edges)
    nonfinite = ops.count([~mask for mask in masks])
    return osc.Histogram(counts[:bins], edges, nonfinite, found["mean"], found["std"])


def histogram(
    key: str, per_layer: bool = False, *, bins: int = 64, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Bins a tree's entries on the device, as an `osc.Histogram`. Other arguments are those of `norm`.

    Formula: `bins` equal bins from the least finite entry to the greatest, closed on the left as NumPy's are.
        Entries that are not finite are counted apart.
    Reads: `key`.
    Cost: a few passes over the tree and one scatter. Only the counts leave the device. The step keeps the
        chosen activations whole, since the bins depend on all of their parts.
    """
    check_count(bins, "bins")
    return reduction(key, Layers(per_layer, paths, stacked=stacked), lambda ops, xs: _histogram(ops, xs, int(bins)))
