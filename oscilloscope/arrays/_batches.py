"""Finds the arrays of a batch whose first axis counts its examples."""

from collections.abc import Iterator

from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._foreign import converted, is_array_like
from oscilloscope.arrays.backends._objects import is_ragged, is_sparse_matrix
from oscilloscope.arrays.backends._registry import is_array
from oscilloscope.arrays.backends._wrappers import unwrap


def shape_of(x: Array) -> tuple[int | None, ...]:
    """Returns the shape as a tuple. A tensor of unknown rank is taken to have one axis."""
    return (None,) if getattr(x.shape, "rank", 0) is None else tuple(x.shape)


def _arrays(node: Tree) -> Iterator[Array]:
    node = unwrap(node)
    if not is_array(node) and (is_ragged(node) or is_sparse_matrix(node)):
        yield node
    elif opened := open_container(node):
        for child in opened[1]:
            yield from _arrays(child)
    elif is_array_like(node):
        yield node if hasattr(node, "shape") else converted(node)


def _is_random_key(x: Array) -> bool:
    dtype = getattr(x, "dtype", None)
    # JAX's older keys are pairs of integers.
    return (shape_of(x) == (2,) and "uint32" in str(dtype)) or str(getattr(dtype, "name", "")).startswith("key<")


def example_arrays(batch: Tree) -> list[Array]:
    """Returns the arrays of a batch that should have a row for each example, ragged and sparse ones included.

    Scalars belong to the whole batch, and so do random keys unless there is nothing else. The lengths are not compared.
    """
    found = [x for x in _arrays(batch) if shape_of(x)]
    return [x for x in found if not _is_random_key(x)] or found
