"""Statistics that are merged from summaries of parts, so that a step need not keep its activations."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from measurements._formulas import cast_count
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

# Some paths; their summaries, with the axes (paths, parts, entries); and the factor of each part.
Group = tuple[Sequence[str], Array, Array]
ONE_PART = np.ones(1, np.float32)


class Mergeable(NamedTuple):
    """A statistic in two stages.

    Attributes:
        summarize: Gives a short vector for one array, as `pack_summary` does; or None if the statistic does not apply.
        merge: Takes the factors and then each entry of those vectors, all with the axes (values, parts), and merges
            the parts of each value. The value of a whole tree has all its arrays as parts.
    """

    summarize: Callable[..., Array | None]
    merge: Callable[..., Tree]


def pack_summary(ops: Ops, first: Array, *rest: Array) -> Array:
    """Returns scalars and counts as one vector, in the type of the first. Each array costs a compiled step time."""
    return ops.stack([ops.asarray(first), *(cast_count(ops, x, first) for x in rest)])


def pack_share(ops: Ops, hits: Array, total: Array) -> Array:
    """Returns the summary from which `merge_mean` makes the share of `hits` that are true."""
    return pack_summary(ops, ops.asarray(ops.count([hits]), "float32"), total)


def merge_mean(ops: Ops, _: Array, totals: Array, counts: Array) -> Array:
    return ops.sum(totals, -1) / ops.sum(counts, -1)


def times(ops: Ops, x: Array, factors: Array) -> Array:
    """Applies the factors. A part that counts for nothing may hold NaN."""
    return ops.where(factors == 0, ops.zeros_like(x), x * factors)


def unit_for(ops: Ops, magnitudes: Array) -> Array:
    """Returns what to divide each row by, so that its squares stay in range: its largest entry, if that will do."""
    top = ops.max(magnitudes, -1)[:, None]
    # The reciprocal, by which a compiler may multiply, must not be subnormal.
    top = ops.where(top > 2.0**100, top / 4, top)
    return ops.where((top > 0) & ops.isfinite(top), top, ops.zeros_like(top) + 1)


def merged_norm(ops: Ops, factors: Array, lengths: Array, scales: Array) -> tuple[Array, Array]:
    """Returns the L2 norm of the parts together, in two factors as `norm_and_scale` gives those of each."""
    lengths = times(ops, lengths, factors)
    scale = ops.max(ops.where(lengths == 0, ops.zeros_like(scales), scales), -1)
    scale = ops.where(scale == 0, scale + 1, scale)
    # By way of a root, since the ratio of two scales may itself be out of range.
    root = ops.sqrt(scales) / ops.sqrt(scale[:, None])
    shares = ops.where(lengths == 0, lengths, lengths * root * root)
    shares = shares / (unit := unit_for(ops, shares))
    return ops.sqrt(ops.sum(shares * shares, -1)) * unit[:, 0], scale


def by_path(ops: Ops, rows: Sequence[tuple[Sequence[str], Tree]], order: Sequence[str]) -> Mapping[str, Tree]:
    """Returns `{path: value}`, given groups of paths whose values are stacked. They stay so where they can."""
    place = {path: row for row, path in enumerate(path for paths, _ in rows for path in paths)}
    order = [path for path in order if path in place]

    def gather(*xs: Array) -> Array:
        joined = ops.concat(xs if len({x.dtype for x in xs}) == 1 else ops.floats(xs))
        return joined if order == list(place) else ops.take(joined, np.array([place[x] for x in order], np.int32))

    return ops.by_row(order, arrays.map_arrays(gather, *(stacked for _, stacked in rows)))


def merge(formula: Callable[..., Tree], groups: Sequence[Group], order: Sequence[str] | None) -> Tree:
    """Applies a `Mergeable`'s `merge` to each path, in `order`, or without that to all together."""
    ops = arrays.ops_for([group[1:] for group in groups])
    alike: dict[int, list[Group]] = {}
    for group in groups:
        alike.setdefault(group[1].shape[1], []).append(group)
    names, summaries, factors = [], [], []
    for same in alike.values():
        names.append([path for paths, _, _ in same for path in paths])
        summaries.append(ops.concat(ops.floats([results for _, results, _ in same])))
        # Factors that are known stay with NumPy, and so become one constant.
        of_each = arrays.ops_for([own for _, _, own in same])
        rows = [of_each.floats([own, np.ones((len(paths), 1), np.float32)]) for paths, _, own in same]
        factors.append(of_each.concat(of_each.floats([own * ones for own, ones in rows])))
    width = summaries[0].shape[2]
    if order is None:
        summaries = [ops.concat(ops.floats([ops.reshape(x, [1, -1, width]) for x in summaries]), 1)]
        factors = [ops.concat(ops.floats([ops.reshape(x, [1, -1]) for x in factors]), 1)]
    merged = [
        formula(ops, ops.asarray(own, x.dtype), *(x[:, :, entry] for entry in range(width)))
        for x, own in zip(summaries, factors, strict=True)
    ]
    if order is None:
        return arrays.map_arrays(lambda x: x[0], merged[0])
    return by_path(ops, list(zip(names, merged, strict=True)), order)
