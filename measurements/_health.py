"""Sizes and counts of the arrays in the state."""

import math
from collections.abc import Callable

import oscilloscope as osc
from measurements._define import Measurement, check_choice, check_key, compiled, pure
from measurements._formulas import cast_count, l2, largest, norm_and_scale, real_values, size, sum_of
from measurements._layers import Layers, Paths, at_same_paths, numeric_leaves
from measurements._parts import Mergeable, merged_norm, pack_summary, times
from measurements._reduction import reduction, unless_skipped
from oscilloscope.arrays import Array, Ops, Taps, Tree, ops_for


def value(key: str) -> Measurement:
    """Records a state entry as it is.

    Formula: `state[key]`.
    Reads: `key`.
    Cost: one copy of the entry.
    """
    check_key(key)

    def measure(state: osc.State) -> Tree:
        return dict(x) if isinstance(x := state[key], Taps) else x

    return pure(unless_skipped(key, Layers(True, None), measure))


def _l1(ops: Ops, xs: list[Array]) -> Array:
    return sum_of(ops.sum(ops.abs(x)) for x in real_values(ops, xs))


def _max(ops: Ops, xs: list[Array]) -> Array:
    return ops.maximum(largest(ops, map(ops.abs, real_values(ops, xs))), 0.0)


def _rms(ops: Ops, xs: list[Array]) -> Array:
    length, scale = norm_and_scale(ops, xs)
    return length / ops.sqrt(cast_count(ops, size(ops, xs), length)) * scale


def _squares(ops: Ops, x: Array) -> Array:
    return pack_summary(ops, *norm_and_scale(ops, [x]), ops.size(x))


def _merge_l2(ops: Ops, factors: Array, lengths: Array, scales: Array, _: Array) -> Array:
    length, scale = merged_norm(ops, factors, lengths, scales)
    return length * scale


def merge_rms(ops: Ops, factors: Array, lengths: Array, scales: Array, sizes: Array) -> Array:
    length, scale = merged_norm(ops, factors, lengths, scales)
    return length / ops.sqrt(ops.sum(sizes, -1)) * scale


_NORMS = {
    "l2": (l2, Mergeable(_squares, _merge_l2)),
    "l1": (_l1, Mergeable(lambda ops, x: _l1(ops, [x])[None], lambda ops, by, x: ops.sum(times(ops, x, by), -1))),
    "max": (_max, Mergeable(lambda ops, x: _max(ops, [x])[None], lambda ops, by, x: ops.max(times(ops, x, by), -1))),
    "rms": (_rms, Mergeable(_squares, merge_rms)),
}


def norm_then(
    then: Callable[[Ops, Array], Array], key: str, per_layer: bool, kind: str, paths: Paths, stacked: Paths
) -> Measurement:
    """Returns the measurement that applies a function to each value of `norm`."""
    check_choice(kind, _NORMS, "kind")
    formula, (summarize, merge) = _NORMS[kind]
    layers = Layers(per_layer, paths, kind in ("max", "rms"), stacked)
    by_parts = Mergeable(summarize, lambda ops, *columns: then(ops, merge(ops, *columns)))
    return reduction(key, layers, lambda ops, xs: then(ops, formula(ops, xs)), by_parts)


def norm(
    key: str, per_layer: bool = False, *, kind: str = "l2", paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the norm of a tree, taken as one vector x of n entries.

    Formula: by `kind`, "l2" is √Σx², "l1" is Σ|x|, "max" is max|x| and "rms" is √(Σx²/n).
    Reads: `key`.
    Cost: one pass over the tree.

    Args:
        key: The state entry, any tree of arrays.
        per_layer: Whether to give `{path: value}` for each array in place of one value for all.
        kind: Which norm.
        paths: Keeps only the arrays whose "/"-joined path matches: a glob such as "*/kernel", a list of globs, a
            compiled regex, or a function of the path.
        stacked: A filter like `paths`, for arrays whose first axis counts layers. With `per_layer`, each gives
            "path/0", "path/1" and so on.

    Examples:
        >>> state = {"grads": {"a": np.array([3.0, 4.0]), "b": np.array([12.0])}}
        >>> float(measurements.norm("grads")(state))
        13.0
        >>> float(measurements.norm("grads", per_layer=True)(state)["a"])
        5.0
    """
    return norm_then(lambda _, x: x, key, per_layer, kind, paths, stacked)


def _nonfinite(ops: Ops, xs: list[Array]) -> Array:
    return ops.count([~ops.isfinite(x) for x in real_values(ops, xs)])


# In floats, since the count over all activations could wrap round.
_NONFINITE = Mergeable(
    lambda ops, x: ops.asarray(_nonfinite(ops, [x]), "float32")[None],
    lambda ops, factors, counts: ops.sum(ops.where(factors == 0, factors, counts), -1),
)


def nonfinite(key: str, per_layer: bool = False, *, paths: Paths = None, stacked: Paths = None) -> Measurement:
    """Measures how many entries of a tree are NaN or infinite. The arguments are those of `norm`.

    Formula: Σ[x is not finite].
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, Layers(per_layer, paths, stacked=stacked), _nonfinite, _NONFINITE)


def _zero_fraction(ops: Ops, xs: list[Array]) -> Array:
    values = real_values(ops, xs)
    stored_zeros = cast_count(ops, ops.count([x == 0 for x in values]), values[0])
    unstored = cast_count(ops, size(ops, xs) - size(ops, values), values[0])
    return (stored_zeros + unstored) / cast_count(ops, size(ops, xs), values[0])


def _merge_zeros(ops: Ops, factors: Array, shares: Array, sizes: Array) -> Array:
    return ops.sum(ops.where((factors == 0) | (sizes == 0), sizes, shares * sizes), -1) / ops.sum(sizes, -1)


_ZEROS = Mergeable(lambda ops, x: pack_summary(ops, _zero_fraction(ops, [x]), ops.size(x)), _merge_zeros)


def zero_fraction(key: str, per_layer: bool = False, *, paths: Paths = None, stacked: Paths = None) -> Measurement:
    """Measures the share of a tree's n entries that are exactly zero. The arguments are those of `norm`.

    Formula: Σ[x = 0] / n, where the rows that a sparse gradient lacks are zero.
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, Layers(per_layer, paths, relative=True, stacked=stacked), _zero_fraction, _ZEROS)


def param_count(
    key: str = "params", per_layer: bool = False, *, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the number of entries in a tree. The arguments are those of `norm`.

    Formula: the sum of the arrays' sizes.
    Reads: `key`.
    Cost: none on the device, since only shapes are read.
    """
    check_key(key)
    layers = Layers(per_layer, paths, stacked=stacked)

    @compiled
    def measure(state: osc.State) -> Tree:
        found = layers.without_masked(layers.select(state[key], key))
        ops = ops_for(found)
        if any(map(layers.splits, found)):
            return {
                name: math.prod(x.shape[1:]) if layers.splits(path) else ops.size(x)
                for path, x in found.items()
                for name in layers.split({path: x})
            }
        return layers.apply(lambda xs: size(ops, xs), found)

    return measure


def _ratio(ops: Ops, updates: list[Array], params: list[Array]) -> Array:
    moved, moved_scale, length, scale = ops.floats([*norm_and_scale(ops, updates), *norm_and_scale(ops, params)])
    # By way of a root, since the ratio of the scales may itself be out of range.
    root = ops.sqrt(moved_scale) / ops.sqrt(scale)
    return moved / length * root * root


def update_ratio(
    *,
    per_layer: bool = False,
    paths: Paths = None,
    updates: str = "updates",
    params: str = "params",
    stacked: Paths = None,
) -> Measurement:
    """Measures how far one update moved the weights, relative to their size. Other arguments are those of `norm`.

    Formula: ‖updates‖₂ / ‖params‖₂, over the arrays that have an update. An adapter's `params` are those after the
    update, so an update that dwarfs the weights gives about 1.
    Reads: "updates" and "params", or the entries that these arguments name.
    Cost: one pass over each tree.
    """
    check_key(updates)
    check_key(params)
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    ratio = layers.jit(_ratio)

    @compiled
    def measure(state: osc.State) -> Tree:
        found = layers.select(state[updates], updates)
        weights = at_same_paths(found, numeric_leaves(state[params]), repr(updates), repr(params))
        return ratio(layers.without_masked(found), layers.without_masked(weights))

    return pure(measure, unless=layers.may_change)
