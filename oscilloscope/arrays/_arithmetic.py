"""Chooses the operations that suit some arrays, and combines arrays that may be sparse, ragged or masked."""

from collections.abc import Callable, Sequence

from oscilloscope.arrays._inspect import common_backend
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._objects import is_ragged, is_sparse_matrix
from oscilloscope.arrays.backends._ops import Ops


def ops_for(*trees: Tree) -> Ops:
    """Returns the operations of the framework that these trees' arrays belong to, or else NumPy's."""
    ops: Ops = common_backend(split(trees)[0]).ops
    return ops


def map_values(function: Callable[[Array], Array], x: Array) -> Array:
    """Applies a function that keeps zeros zero, such as a scaling. A sparse gradient stays sparse."""
    return common_backend([x]).map_values(function, x)


def scaled(x: Array, factor: Array) -> Array:
    """Returns an array times a factor, in at least float32. A sparse gradient stays sparse.

    A factor of zero gives zero, since a part with no examples has a mean of NaN. A vector has one for each row.
    """

    def scale(values: Array) -> Array:
        ops = ops_for(values, factor)
        [values] = ops.floats([values])  # Sums of 16-bit floats overflow, and round badly.
        by = ops.asarray(factor, values.dtype)
        if len(by.shape):
            by = ops.reshape(by, [-1, *[1] * (len(values.shape) - 1)])
        return ops.where(by == 0, ops.zeros_like(values), values * by)

    return map_values(scale, x)


def add(*terms: Array) -> Array:
    """Returns the sum of arrays, which is a sparse gradient if they all are."""
    return common_backend(terms).add(terms)


def concatenate(parts: Sequence[Array]) -> Array:
    """Joins arrays along their first axis. Masked, ragged and sparse ones stay so."""
    dense = (x.flat_values if is_ragged(x) else x.data if is_sparse_matrix(x) else x for x in parts)
    return common_backend(dense).concatenate(parts)
