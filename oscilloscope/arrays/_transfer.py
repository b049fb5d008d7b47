"""Copies arrays where they live, and brings them to the host."""

import copy
import functools
import sys
from typing import Any

import numpy as np

from oscilloscope.arrays._devices import transfers_allowed
from oscilloscope.arrays._foreign import converted, is_array_like, is_foreign, unmasked
from oscilloscope.arrays._kinds import is_concrete_jax, kind, unwrap
from oscilloscope.arrays._trees import split


@functools.cache
def _jax_copier(sharding: Any = None) -> Any:
    jax = sys.modules["jax"]

    def snapshot(arrays: list[Any]) -> list[Any]:
        return [jax.numpy.copy(x) for x in arrays]

    return jax.jit(snapshot, out_shardings=sharding)


def _copy_jax(arrays: list[Any]) -> list[Any]:
    try:
        return list(_jax_copier()(arrays))  # One dispatch for all; a copy each costs 25 times as much.
    except ValueError:
        if len(arrays) == 1:
            raise
        return [_jax_copier()([x])[0] for x in arrays]  # They live on different devices.


def copy_each(items: list[Any]) -> list[Any]:
    """A list in which each array is safe from later assignment or donation. Does not wait for the device."""
    copies = list(items)
    on_jax = []
    for index, item in enumerate(items):
        found = kind(item)
        if found == "variable":
            item = copies[index] = unwrap(item)
            found = kind(item)
        if found == "jax":
            on_jax.append(index)
        elif found == "numpy":
            copies[index] = item.copy()
        elif found == "tensorflow" and isinstance(item, sys.modules["tensorflow"].Variable):
            copies[index] = sys.modules["tensorflow"].identity(item)
        elif is_foreign(item):
            # PyTorch copies no tensor that is part of a graph.
            copies[index] = copy.deepcopy(item.detach() if hasattr(item, "detach") else item)
    if on_jax:
        with transfers_allowed():
            for index, made in zip(on_jax, _copy_jax([copies[index] for index in on_jax]), strict=True):
                copies[index] = made
    return copies


def snapshot(tree: Any) -> Any:
    """A copy of a tree that later assignment or donation cannot change. Does not wait for the device."""
    arrays, skeleton = split(tree, is_array_like)
    return skeleton.fill(copy_each(arrays))


def gathered(x: Any) -> Any:
    """A JAX array that this process can read whole. Every process must ask, since it may be a collective."""
    if x.is_fully_replicated or x.is_fully_addressable:
        return x
    sharding = sys.modules["jax"].sharding
    return _jax_copier(sharding.NamedSharding(x.sharding.mesh, sharding.PartitionSpec()))([x])[0]


def to_numpy(x: Any, *, gather: bool = False) -> np.ndarray[Any, Any]:
    """An array on the host, waiting for the device. Types that NumPy lacks, such as bfloat16, are widened.

    Masked entries become NaN. `gather` also fetches the parts that other processes hold; every process must then make
    the same call.
    """
    if not is_concrete_jax(x.__class__):
        x = unmasked(converted(unwrap(x)))
    found = kind(x)
    if found == "jax":
        with transfers_allowed():
            x = np.asarray(gathered(x) if gather else x)
    elif found == "tensorflow":
        tf = sys.modules["tensorflow"]
        x = (tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)).numpy()
    array = np.asarray(x)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.int32 if "int" in array.dtype.name else np.float32)
    return array


def _on_accelerator(x: Any) -> bool:
    return kind(x) == "tensorflow" and "CPU" not in getattr(x, "device", "CPU")


def is_ready(tree: Any) -> bool:
    """Whether `wait` would return at once. TensorFlow cannot tell for an accelerator, where this is always False."""
    return all(x.is_deleted() or x.is_ready() if kind(x) == "jax" else not _on_accelerator(x) for x in split(tree)[0])


def wait(tree: Any) -> None:
    """Returns once the device has computed every array of the tree."""
    for x in split(tree)[0]:
        if kind(x) == "jax":
            if not x.is_deleted():
                x.block_until_ready()
        elif _on_accelerator(x):
            sys.modules["tensorflow"].test.experimental.sync_devices()
            return
