"""Sizes and counts of the arrays in the state."""

import oscilloscope as osc
from measurements._define import Measurement, check_choice, check_key, compiled
from measurements._formulas import cast_count, l2, largest, norm_and_scale, real_values, size, sum_of
from measurements._layers import Layers, Paths, at_same_paths, numeric_leaves, reduction
from measurements._parts import Mergeable, merged_norm, pack_summary, times
from oscilloscope.arrays import Array, Ops, Taps, Tree, ops_for


def value(key: str) -> Measurement:
    """Records a state entry as it is.

    Formula: `state[key]`.
    Reads: `key`.
    Cost: one copy of the entry.
    """
    check_key(key)
    return compiled(lambda state: dict(entry) if isinstance(entry := state[key], Taps) else entry)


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


def _merge_rms(ops: Ops, factors: Array, lengths: Array, scales: Array, sizes: Array) -> Array:
    length, scale = merged_norm(ops, factors, lengths, scales)
    return length / ops.sqrt(ops.sum(sizes, -1)) * scale


_NORMS = {"l2": l2, "l1": _l1, "max": _max, "rms": _rms}
_NORMS_BY_PARTS = {
    "l2": Mergeable(_squares, _merge_l2),
    "l1": Mergeable(lambda ops, x: _l1(ops, [x])[None], lambda ops, factors, x: ops.sum(times(ops, x, factors), -1)),
    "max": Mergeable(lambda ops, x: _max(ops, [x])[None], lambda ops, factors, x: ops.max(times(ops, x, factors), -1)),
    "rms": Mergeable(_squares, _merge_rms),
}


def norm(key: str, per_layer: bool = False, *, kind: str = "l2", paths: Paths = None) -> Measurement:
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
    """
    check_choice(kind, _NORMS, "kind")
    return reduction(key, per_layer, paths, _NORMS[kind], kind in ("max", "rms"), _NORMS_BY_PARTS[kind])


def nonfinite(key: str, per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """Measures how many entries of a tree are NaN or infinite. The arguments are those of `norm`.

    Formula: Σ[x is not finite].
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, per_layer, paths, lambda ops, xs: ops.count([~ops.isfinite(x) for x in real_values(ops, xs)]))


def _zero_fraction(ops: Ops, xs: list[Array]) -> Array:
    values = real_values(ops, xs)
    stored_zeros = cast_count(ops, ops.count([x == 0 for x in values]), values[0])
    unstored = cast_count(ops, size(ops, xs) - size(ops, values), values[0])
    return (stored_zeros + unstored) / cast_count(ops, size(ops, xs), values[0])


def zero_fraction(key: str, per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """Measures the share of a tree's n entries that are exactly zero. The arguments are those of `norm`.

    Formula: Σ[x = 0] / n, where the rows that a sparse gradient lacks are zero.
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, per_layer, paths, _zero_fraction, relative=True)


def param_count(key: str = "params", per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """Measures the number of entries in a tree. The arguments are those of `norm`.

    Formula: the sum of the arrays' sizes.
    Reads: `key`.
    Cost: none on the device, since only shapes are read.
    """
    check_key(key)
    layers = Layers(per_layer, paths)

    @compiled
    def measure(state: osc.State) -> Tree:
        found = layers.without_masked(layers.select(state[key], key))
        ops = ops_for(found)
        return layers.apply(lambda xs: size(ops, xs), found)

    return measure


def _ratio(ops: Ops, updates: list[Array], params: list[Array]) -> Array:
    moved, moved_scale, length, scale = ops.floats([*norm_and_scale(ops, updates), *norm_and_scale(ops, params)])
    # By way of a root, since the ratio of the scales may itself be out of range.
    root = ops.sqrt(moved_scale) / ops.sqrt(scale)
    return moved / length * root * root


def update_ratio(
    *, per_layer: bool = False, paths: Paths = None, updates: str = "updates", params: str = "params"
) -> Measurement:
    """Measures how far one update moved the weights, relative to their size. `per_layer` and `paths` are as in `norm`.

    Formula: ‖updates‖₂ / ‖params‖₂, over the arrays that have an update.
    Reads: "updates" and "params", or the entries that these arguments name.
    Cost: one pass over each tree.
    """
    check_key(updates)
    check_key(params)
    layers = Layers(per_layer, paths, relative=True)
    ratio = layers.jit(_ratio)

    @compiled
    def measure(state: osc.State) -> Tree:
        found = layers.select(state[updates], updates)
        weights = at_same_paths(found, numeric_leaves(state[params]), repr(updates), repr(params))
        return ratio(layers.without_masked(found), layers.without_masked(weights))

    return measure
