"""The largest singular value of a weight, and how much of the weight it accounts for."""

from collections.abc import Callable

from measurements._define import Measurement, check_axis
from measurements._formulas import safe_scale
from measurements._layers import Layers, Paths, is_float
from measurements._parts import pack_summary, unit_for
from measurements._reduction import merged, summarized
from oscilloscope.arrays import Array, Ops


def _spectrum(ops: Ops, x: Array, axis: int) -> Array | None:
    """Returns a matrix's largest singular value and its stable rank, which is 0 for zeros."""
    rank = len(x.shape)
    if rank < 2 or 0 in tuple(x.shape) or not is_float(x):
        return None
    if not -rank <= axis < rank:
        raise ValueError(f"An array of shape {tuple(x.shape)} has no axis {axis}. Leave it out with `paths`.")
    [x] = ops.floats([x])
    peak = ops.max(ops.abs(x))
    finite, scale = ops.isfinite(peak), ops.asarray(safe_scale(ops, peak), peak.dtype)
    x = x / ops.asarray(scale, x.dtype)
    unit = ops.where(peak > 0, peak / scale, ops.zeros_like(peak) + 1)
    x = ops.where(finite, x / ops.asarray(unit, x.dtype), ops.zeros_like(x))  # TensorFlow's solver raises on NaN.
    squares = ops.real(ops.eigvalsh(ops.gram(x, axis % rank)))
    top, total = ops.max(squares), ops.sum(ops.abs(x) * ops.abs(x))
    norm = ops.where(finite, ops.sqrt(top) * unit * scale, peak * 0)
    return pack_summary(ops, norm, ops.where(top > 0, total / top, total))


def _merge_rank(ops: Ops, _: Array, norms: Array, ranks: Array) -> Array:
    norms = norms / unit_for(ops, norms)
    return ops.sum(ranks * norms * norms, -1) / ops.max(norms * norms, -1)


def _of_matrices(key: str, layers: Layers, axis: int, formula: Callable[..., Array]) -> Measurement:
    check_axis(axis)
    finish = merged(layers, formula, f"This needs a matrix of floats in {key!r}")
    return summarized(key, layers, lambda ops, x: _spectrum(ops, x, axis), finish, in_place=False)


def spectral_norm(
    key: str = "params", per_layer: bool = False, *, axis: int = -1, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the largest singular value of a weight, or of any in a tree. Other arguments are those of `norm`.

    Arrays with fewer than two axes, such as biases, are left out.

    Formula: σ₁(W), where W has a column for each index of `axis`, and a row for each index of the other axes.
    Reads: `key`.
    Cost: for each weight of m × n entries, m ≥ n, a product of mn² operations and the eigenvalues of an n × n matrix.

    Args:
        axis: The axis that counts a kernel's outputs: the last in Keras and Flax, and the first in Equinox.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _of_matrices(key, layers, axis, lambda ops, _, norms, ranks: ops.max(norms, -1))


def stable_rank(
    key: str = "params", per_layer: bool = False, *, axis: int = -1, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures how many directions a weight uses, from 1 to its rank. The arguments are those of `spectral_norm`.

    Formula: ΣW² / σ₁(W)², which is NaN for zeros. Without `per_layer`, W has all the weights as diagonal blocks.
    Reads: `key`.
    Cost: that of `spectral_norm`.
    """
    return _of_matrices(key, Layers(per_layer, paths, stacked=stacked), axis, _merge_rank)
