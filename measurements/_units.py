"""Units that have died or saturated."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import oscilloscope as osc
from measurements._define import Measurement, check_axis, check_choice, check_flag, check_positive, jit_formula
from measurements._formulas import cast_count, check_shapes, real_values
from measurements._layers import Layers, Paths, is_float
from measurements._parts import ONE_PART, Group, merge_mean, pack_share, times
from measurements._reduction import Computed, Finish, Summarize, has_factors, merged, summarized
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Taps, Tree

# For each group of paths, the largest magnitude of each unit, with the axes (paths, units).
_Peaks: TypeAlias = dict[tuple[str, ...], Array]
_Share: TypeAlias = Callable[[_Peaks, list[str], Computed], Tree]


def _unit_peaks(ops: Ops, x: Array, axis: int, is_rectified: bool) -> Array | None:
    if not is_float(x) or getattr(x.shape, "rank", 0) is None or 0 in tuple(x.shape):
        return None
    x = ops.asarray(x)
    [sizes], rank = ops.floats([ops.maximum(x, ops.zeros_like(x)) if is_rectified else ops.abs(x)]), len(x.shape)
    if rank < 2:
        return ops.max(sizes)[None]
    if not -rank <= axis < rank:
        raise ValueError(
            f"An array of shape {tuple(x.shape)} has no axis {axis} for its units. Leave it out with `paths`."
        )
    return ops.max(sizes, tuple(other for other in range(rank) if other != axis % rank))


@functools.cache
def _peaks_along(axis: int, is_rectified: bool) -> Summarize:
    return functools.partial(_unit_peaks, axis=axis, is_rectified=is_rectified)


def _over_parts(groups: list[Group]) -> _Peaks:
    ops, peaks = arrays.ops_for([group[1:] for group in groups]), {}
    for paths, results, factors in groups:
        peaks[tuple(paths)] = ops.max(times(ops, results, ops.asarray(factors, results.dtype)[:, None]), 1)
    return peaks


def _dead_share(layers: Layers, threshold: float) -> _Share:
    finish = merged(layers, merge_mean)

    def share(peaks: _Peaks, order: list[str], computed: Computed) -> Tree:
        ops, groups = arrays.ops_for(peaks), list[Group]()
        for paths, x in peaks.items():
            dead = ops.sum(ops.asarray(x <= threshold, x.dtype), 1)
            dead = ops.where(ops.sum(ops.asarray(x == x, x.dtype), 1) == 0, ops.sum(x, 1), dead)
            units = ops.zeros_like(dead) + cast_count(ops, ops.size(x, 1), dead)
            counts = ops.concat([dead[:, None, None], units[:, None, None]], 2)
            if paths[0] in computed:
                counts = counts * ops.asarray(ops.stack([computed[path] for path in paths]), x.dtype)[:, None, None]
            groups.append((paths, counts, ONE_PART))
        return finish(groups, order, computed)

    return share


def _greater(ops: Ops, xs: list[Array], ys: list[Array]) -> list[Array]:
    check_shapes(xs, ys, "the window's earlier steps")
    return [ops.maximum(*ops.floats(pair)) for pair in zip(xs, ys, strict=True)]


class _DeadInWindow(osc.Stateful):
    """A sample, like the memory, has the peaks and what was computed under the order of all paths, as one leaf."""

    compiled = True

    def __init__(self, peaks: Measurement, share: _Share) -> None:
        self._peaks, self._greater = peaks, jit_formula(_greater)
        self._share = jit_formula(lambda _, memory: next(share(x, list(at), ran) for at, (x, ran) in memory.items()))

    def sample(self, state: osc.State) -> Tree:
        return self._peaks(state)

    def update(self, memory: Tree, step: int, sample: Tree) -> Tree:
        if memory is None:
            return sample
        [(order, (before, had_run))], [(now, has_run)] = memory.items(), sample.values()
        if changed := before.keys() ^ now.keys():
            paths = sorted(path for group in changed for path in group)
            raise ValueError(f"A window needs the same layers on every step, but these came or went: {paths}.")
        peaks = dict(zip(before, self._greater([now[group] for group in before], list(before.values())), strict=True))
        return {order: (peaks, {path: x | has_run[path] for path, x in had_run.items() if path in has_run})}

    def read(self, memory: Tree) -> tuple[Tree, None]:
        return None if memory is None else self._share(memory), None


def dead_units(
    key: str = "activations",
    per_layer: bool = False,
    *,
    window: bool = False,
    threshold: float = 0.0,
    axis: int | None = None,
    paths: Paths = None,
    stacked: Paths = None,
) -> Measurement | osc.Stateful:
    """Measures the share of units that are zero for every example and position. Other arguments are those of `norm`.

    An array with fewer than two axes is one unit. Integers, booleans, empty arrays and a graph's tensors of unknown
    rank are left out. An activation that goes only into a ReLU counts as it is after that.

    Formula: Σⱼ[max|xⱼ| ≤ `threshold`] / units, where xⱼ is all that unit j gave in the batch or the window.
        It is NaN if every unit is.
    Reads: `key`; with `window`, on every step.
    Cost: one pass over each array. A step keeps one number for each unit.

    Args:
        window: Whether a unit must be zero on all steps since the last report, and not only in this batch.
        threshold: The largest magnitude that counts as zero. GELU and SiLU need one, such as 1e-3.
        axis: The axis that counts the units or channels. By default the last, or the second where a Keras model has
            its channels first.
    """
    check_flag(window, "window")
    if axis is not None:
        check_axis(axis)
    if threshold != 0:
        check_positive(threshold, "threshold")
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    share = _dead_share(layers, float(threshold))

    def by_path(taps: Taps, path: str) -> Summarize:
        return _peaks_along(taps.unit_axis(path) if axis is None else axis, taps.is_rectified(path))

    def measurement(finish: Finish) -> Measurement:
        return summarized(key, layers, _peaks_along(-1 if axis is None else axis, False), finish, by_path=by_path)

    if window:
        return _DeadInWindow(measurement(lambda groups, order, ran: {tuple(order): (_over_parts(groups), ran)}), share)
    return measurement(lambda groups, order, ran: share(_over_parts(groups), order, ran))


_LOWER_LIMITS = {"sigmoid": 0.0, "tanh": -1.0}


def saturation(
    key: str, per_layer: bool = False, *, kind: str, margin: float = 0.01, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the share of a sigmoid's or tanh's n outputs that are near a limit. Other arguments are those of `norm`.

    Formula: Σ[y < low + `margin` or y > 1 − `margin`] / n, where low is 0 for "sigmoid" and −1 for "tanh".
    Reads: `key`, of which `paths` should choose the outputs of that function, and not its inputs.
    Cost: one pass over each array.
    """
    check_choice(kind, _LOWER_LIMITS, "kind")
    check_positive(margin, "margin")
    low, high = _LOWER_LIMITS[kind] + float(margin), 1 - float(margin)
    if low >= high:
        raise ValueError(f"With a `margin` of {margin}, every output of a {kind} would count. The default is 0.01.")

    def summarize(ops: Ops, x: Array) -> Array:
        [y] = real_values(ops, [ops.asarray(x)])
        return pack_share(ops, (y < low) | (y > high), ops.size(y))

    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return summarized(key, layers, summarize, merged(layers, merge_mean), not has_factors(key), by_entry=True)
