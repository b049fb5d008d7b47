"""How much of a tree a narrower float type could not hold."""

import math
from collections.abc import Callable

import numpy as np

from measurements._define import Measurement, check_choice, check_positive
from measurements._formulas import real_values
from measurements._layers import Layers, Paths
from measurements._parts import merge_mean, pack_share
from measurements._reduction import has_factors, merged, summarized
from oscilloscope.arrays import Array, Ops

# The largest magnitude that rounds to zero, and the least that rounds beyond the largest finite one. Ties go to even.
_LIMITS = {
    "float16": (2.0**-25, 65520.0),
    "bfloat16": (2.0**-134, (2 - 2.0**-8) * 2.0**127),
    "float8_e4m3fn": (2.0**-10, math.nextafter(464.0, math.inf)),
    "float8_e5m2": (2.0**-17, 61440.0),
}


def _bits(bound: float, width: int, up: bool) -> int:
    """Returns the bits of the nearest float of this width that is at least, or at most, a positive number."""
    with np.errstate(all="ignore"):
        rounded = np.array(bound).astype(f"float{width}")
    bits = int(rounded.view(f"int{width}"))
    return bits + (float(rounded) < bound) if up else bits - (float(rounded) > bound)


def _share_between(
    key: str, dtype: str, scale: float, layers: Layers, bounds: Callable[[float, float], tuple[float, float]]
) -> Measurement:
    check_choice(dtype, _LIMITS, "dtype")
    check_positive(scale, "scale")
    low, high = bounds(*(limit / float(scale) for limit in _LIMITS[dtype]))

    def summarize(ops: Ops, x: Array) -> Array:
        [values] = real_values(ops, [x])
        width = 64 if "64" in values.dtype.name else 32
        # Magnitudes are ordered as their bits are, and a device may take a subnormal float for zero.
        sizes = ops.bits(values) & (2 ** (width - 1) - 1)
        return pack_share(ops, (sizes >= _bits(low, width, True)) & (sizes <= _bits(high, width, False)), ops.size(x))

    return summarized(key, layers, summarize, merged(layers, merge_mean), not has_factors(key), by_entry=True)


def underflow(
    key: str, per_layer: bool = False, *, dtype: str, scale: float = 1.0, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the share of a tree's n entries that a cast would turn into zero. Other arguments are those of `norm`.

    Formula: Σ[x ≠ 0 and `dtype`(`scale`·x) = 0] / n, rounding to nearest, with subnormal numbers.
    Reads: `key`.
    Cost: one pass over the tree. The step keeps the chosen "activation_grads" whole.

    Args:
        dtype: "float16", "bfloat16", "float8_e4m3fn" or "float8_e5m2".
        scale: What the entries would first be multiplied by, such as a loss scale.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _share_between(key, dtype, scale, layers, lambda tiny, _: (math.ulp(0.0), tiny))


def overflow(
    key: str, per_layer: bool = False, *, dtype: str, scale: float = 1.0, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the share of a tree's n entries that are too large for a type. The arguments are those of `underflow`.

    Formula: Σ[`scale`·|x| rounds beyond the largest finite `dtype`] / n. Infinite entries count, and NaN does not.
    Reads: `key`.
    Cost: that of `underflow`.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _share_between(key, dtype, scale, layers, lambda _, huge: (huge, math.inf))
