"""Copies arrays where they live, and brings them to the host."""

import numpy as np

from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, HostArray, Tree
from oscilloscope.arrays.backends._foreign import converted, copy_foreign, is_array_like
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of
from oscilloscope.arrays.backends._wrappers import unwrap


def copy_each(items: list[Array]) -> list[Array]:
    """Returns a list in which each array is safe from later assignment or donation. Does not wait for the device."""
    if len(found := set(map(backend_of, items))) == 1 and (only := found.pop()):
        return only.copy(items)
    copies = list(map(unwrap, items))
    owners = list(map(backend_of, copies))
    for backend in dict.fromkeys(owners):
        indices = [index for index, owner in enumerate(owners) if owner is backend]
        group = [copies[index] for index in indices]
        for index, made in zip(indices, backend.copy(group) if backend else map(copy_foreign, group), strict=True):
            copies[index] = made
    return copies


def snapshot(tree: Tree) -> Tree:
    """Returns a copy of a tree that later assignment or donation cannot change. Does not wait for the device."""
    arrays, skeleton = split(tree, is_array_like)
    return skeleton.fill(copy_each(arrays))


def to_numpy(x: Array, *, gather: bool = False) -> HostArray:
    """Returns an array on the host, waiting for the device. Types that NumPy lacks, such as bfloat16, are widened.

    Masked entries become NaN. `gather` also fetches the parts that other processes hold; every process must then make
    the same call.
    """
    if (backend := backend_of(x)) is None:
        x = converted(unwrap(x))
        backend = backend_of(x) or NUMPY
    array = backend.to_host(x, gather)
    if array.dtype.isbuiltin != 1 and array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.int32 if "int" in array.dtype.name else np.float32)
    return array


def is_ready(tree: Tree) -> bool:
    """Returns whether `wait` would return at once. TensorFlow cannot tell for an accelerator, which gives False."""
    return all((backend_of(x) or NUMPY).is_ready(x) for x in split(tree)[0])


def wait(tree: Tree) -> None:
    """Returns once the device has computed every array of the tree."""
    arrays = split(tree)[0]
    for backend in filter(None, set(map(backend_of, arrays))):
        backend.wait([x for x in arrays if backend_of(x) is backend])
