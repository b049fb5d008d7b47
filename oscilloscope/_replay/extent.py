"""The few numbers by which an array is judged."""

import math
from typing import NamedTuple

import numpy as np

from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._registry import backend_of

# A smaller array is fetched sooner than a reduction is compiled for its shape.
_MIN_REDUCED_IN_PLACE = 2**18


class Extent(NamedTuple):
    """The largest magnitude and the norm of the finite entries, and which other kinds there are."""

    largest: float = 0.0
    norm: float = 0.0
    has_nan: bool = False
    has_plus_infinity: bool = False
    has_minus_infinity: bool = False

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_plus_infinity or self.has_minus_infinity)


def is_float(x: object) -> bool:
    name = getattr(getattr(x, "dtype", None), "name", "") if backend_of(x) else ""
    return isinstance(x, float) or "float" in name or "complex" in name


@arrays.jit
def _reduce(x: Array) -> Array:
    ops = arrays.ops_for(x)
    [x] = ops.floats([x])
    size, real = ops.abs(x), ops.real(x)
    finite = ops.where(ops.isfinite(size), size, ops.zeros_like(size))
    largest = ops.max(finite)
    scaled = finite / ops.where(largest > 0, largest, largest + 1)
    kinds = [ops.max(ops.asarray(mask, size.dtype)) for mask in (size != size, real == math.inf, real == -math.inf)]
    return ops.stack([largest, ops.sqrt(ops.sum(scaled * scaled)), *kinds])


def extent_of(x: Array) -> Extent:
    """Returns zeros for all that is not floating."""
    if not is_float(x) or not (count := math.prod(getattr(x, "shape", ()))):
        return Extent()
    backend = backend_of(x)
    if backend is None or count < _MIN_REDUCED_IN_PLACE or not backend.is_on_accelerator(x):
        x = arrays.to_numpy(x)
        if math.isfinite(square := float(abs(np.vdot(x, x)))) and x.dtype.itemsize > 2:
            return Extent(float(np.abs(x).max()), math.sqrt(square))
    largest, scaled_norm, *kinds = arrays.to_numpy(_reduce(x)).tolist()
    return Extent(largest, largest * scaled_norm, *map(bool, kinds))


def norm_of(tree: Tree) -> float:
    """Returns the norm of all the floating arrays of a tree, or NaN if one of them is not finite."""
    extents = [extent_of(x) for x in arrays.leaves(tree).values()]
    return math.hypot(*(x.norm for x in extents)) if all(x.is_finite for x in extents) else math.nan
