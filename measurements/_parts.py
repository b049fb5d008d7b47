"""Statistics that are merged from summaries of parts, so that a step need not keep its activations."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from measurements._define import jit_formula
from measurements._formulas import cast_count
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Taps, Tree


class Mergeable(NamedTuple):
    """A statistic in two stages.

    Attributes:
        summarize: Gives a short vector for one array, by `pack_summary`; or None if the statistic does not apply.
        merge: Takes the factors and then each entry of those vectors, all with the axes (values, parts), and merges
            the parts of each value.
    """

    summarize: Callable[[Ops, Array], Array | None]
    merge: Callable[..., Tree]


def pack_summary(ops: Ops, first: Array, *rest: Array) -> Array:
    """Returns scalars and counts as one vector, in the type of the first. Each array costs a compiled step time."""
    return ops.stack([ops.asarray(first), *(cast_count(ops, x, first) for x in rest)])


def times(ops: Ops, x: Array, factors: Array) -> Array:
    """Applies the factors. A part that counts for nothing may hold NaN."""
    return ops.where(factors == 0, ops.zeros_like(x), x * factors)


def merged_norm(ops: Ops, factors: Array, lengths: Array, scales: Array) -> tuple[Array, Array]:
    """Returns the L2 norm of the parts together, in two factors as `norm_and_scale` gives those of each."""
    lengths = times(ops, lengths, factors)
    scale = ops.max(ops.where(lengths == 0, ops.zeros_like(scales), scales), -1)
    scale = ops.where(scale == 0, scale + 1, scale)
    # By way of a root, since the ratio of two scales may itself be out of range.
    root = ops.sqrt(scales) / ops.sqrt(scale[:, None])
    shares = lengths * root * root
    top = ops.max(shares, -1)
    top = ops.where((top > 0) & ops.isfinite(top), top, ops.zeros_like(top) + 1)
    shares = shares / top[:, None]
    return ops.sqrt(ops.sum(shares * shares, -1)) * top, scale


def merge_taps(statistic: Mergeable, taps: Taps, paths: Iterable[str], per_layer: bool) -> Tree:
    """Returns a statistic of some paths, for each or for all together. It is None if it applies to none."""
    # As one leaf, the statistic and the paths are quick to compare with those of compiled code.
    return _merge_taps(taps, frozenset([(statistic, tuple(paths), per_layer)]))


@jit_formula
def _merge_taps(_: Ops, taps: Taps, request: frozenset[tuple[Mergeable, tuple[str, ...], bool]]) -> Tree:
    [(statistic, paths, per_layer)] = request
    groups = [group for group in taps.reduce(statistic.summarize, paths) if group.results is not None]
    return merge(statistic, groups, list(paths) if per_layer else None) if groups else None


def merge(statistic: Mergeable, groups: Sequence[tuple[Sequence[str], Array, Array]], order: list[str] | None) -> Tree:
    """Merges summaries with the axes (paths, parts, entries): for each path, in `order`, or without it all together."""
    ops = arrays.ops_for([group[1:] for group in groups])
    alike: dict[int, list[tuple[Sequence[str], Array, Array]]] = {}
    for group in groups:
        alike.setdefault(group[1].shape[1], []).append(group)
    names, summaries, factors = [], [], []
    for same in alike.values():
        names += [path for paths, _, _ in same for path in paths]
        summaries.append(ops.concat(ops.floats([results for _, results, _ in same])))
        # Factors that are known stay with NumPy, and so become one constant.
        of_each = arrays.ops_for([own for _, _, own in same])
        rows = [of_each.floats([own, np.ones((len(paths), 1), np.float32)]) for paths, _, own in same]
        factors.append(of_each.concat(of_each.floats([own * ones for own, ones in rows])))
    if order is None:
        width = summaries[0].shape[2]
        summaries = [ops.concat(ops.floats([ops.reshape(x, [1, -1, width]) for x in summaries]), 1)]
        factors = [ops.concat(ops.floats([ops.reshape(x, [1, -1]) for x in factors]), 1)]
    merged = [
        statistic.merge(ops, ops.asarray(own, x.dtype), *(x[:, :, entry] for entry in range(x.shape[2])))
        for x, own in zip(ops.floats(summaries), factors, strict=True)
    ]
    values = arrays.map_arrays(lambda *xs: ops.concat(xs), *merged)
    if order is None:
        return arrays.map_arrays(lambda x: x[0], values)
    rows_of = {path: row for row, path in enumerate(names)}
    order = [path for path in order if path in rows_of]
    if order != names:
        values = arrays.map_arrays(lambda x: ops.take(x, np.array([rows_of[path] for path in order], np.int32)), values)
    return ops.by_row(order, values)
