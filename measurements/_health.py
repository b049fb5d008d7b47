"""Sizes and counts of the arrays in the state."""

from typing import Any

import oscilloscope as osc
from measurements._define import Measurement, check_choice, check_key, compiled
from measurements._formulas import added, as_type, entries, l2, largest, length_and_unit, size
from measurements._layers import Layers, Paths, counterparts, numeric_leaves, reduction
from oscilloscope.arrays import Ops, ops_for


def value(key: str) -> Measurement:
    """A state entry, as it is.

    Formula: `state[key]`.
    Reads: `key`.
    Cost: one copy of the entry.
    """
    check_key(key)
    return compiled(lambda state: state[key])


def _l1(ops: Ops, xs: list[Any]) -> Any:
    return added(ops.sum(ops.abs(x)) for x in entries(ops, xs))


def _max(ops: Ops, xs: list[Any]) -> Any:
    return ops.maximum(largest(ops, map(ops.abs, entries(ops, xs))), 0.0)


def _rms(ops: Ops, xs: list[Any]) -> Any:
    length, unit = length_and_unit(ops, xs)
    return length / ops.sqrt(as_type(ops, size(ops, xs), length)) * unit


_NORMS = {"l2": l2, "l1": _l1, "max": _max, "rms": _rms}


def norm(key: str, per_layer: bool = False, *, kind: str = "l2", paths: Paths = None) -> Measurement:
    """The norm of a tree, taken as one vector x of n entries.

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
    return reduction(key, per_layer, paths, _NORMS[kind], relative=kind in ("max", "rms"))


def nonfinite(key: str, per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """How many entries of a tree are NaN or infinite. The arguments are those of `norm`.

    Formula: Σ[x is not finite].
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, per_layer, paths, lambda ops, xs: ops.count([~ops.isfinite(x) for x in entries(ops, xs)]))


def _zero_fraction(ops: Ops, xs: list[Any]) -> Any:
    values = entries(ops, xs)
    stored_zeros = as_type(ops, ops.count([x == 0 for x in values]), values[0])
    unstored = as_type(ops, size(ops, xs) - size(ops, values), values[0])
    return (stored_zeros + unstored) / as_type(ops, size(ops, xs), values[0])


def zero_fraction(key: str, per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """The share of a tree's n entries that are exactly zero. The arguments are those of `norm`.

    Formula: Σ[x = 0] / n, where the rows that a sparse gradient lacks are zero.
    Reads: `key`.
    Cost: one pass over the tree.
    """
    return reduction(key, per_layer, paths, _zero_fraction, relative=True)


def param_count(key: str = "params", per_layer: bool = False, *, paths: Paths = None) -> Measurement:
    """The number of entries in a tree. The arguments are those of `norm`.

    Formula: the sum of the arrays' sizes.
    Reads: `key`.
    Cost: none on the device, since only shapes are read.
    """
    check_key(key)
    layers = Layers(per_layer, paths)

    @compiled
    def measure(state: osc.State) -> Any:
        found = layers.without_masked(layers.select(state[key], key))
        ops = ops_for(found)
        return layers.apply(lambda xs: size(ops, xs), found)

    return measure


def _ratio(ops: Ops, updates: list[Any], params: list[Any]) -> Any:
    moved, moved_unit, length, unit = ops.floats([*length_and_unit(ops, updates), *length_and_unit(ops, params)])
    # By way of a root, since the ratio of the units may itself be out of range.
    root = ops.sqrt(moved_unit) / ops.sqrt(unit)
    return moved / length * root * root


def update_ratio(
    *, per_layer: bool = False, paths: Paths = None, updates: str = "updates", params: str = "params"
) -> Measurement:
    """How far one update moved the weights, relative to their size. `per_layer` and `paths` are as in `norm`.

    Formula: ‖updates‖₂ / ‖params‖₂, over the arrays that have an update.
    Reads: "updates" and "params", or the entries that these arguments name.
    Cost: one pass over each tree.
    """
    check_key(updates)
    check_key(params)
    layers = Layers(per_layer, paths, relative=True)
    ratio = layers.fuse(_ratio)

    @compiled
    def measure(state: osc.State) -> Any:
        found = layers.select(state[updates], updates)
        weights = counterparts(found, numeric_leaves(state[params]), repr(updates), repr(params))
        return ratio(layers.without_masked(found), layers.without_masked(weights))

    return measure
