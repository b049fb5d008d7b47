"""Recognises the frameworks' objects that look like arrays, and that no backend takes as one."""

import functools

from oscilloscope._util.classes import is_a

# These define absl flags of their own when they are imported.
FRAMEWORKS_WITH_FLAGS = ("chex", "jax", "tensorflow")


def is_ragged(x: object) -> bool:
    return is_a(x, "tensorflow", "RaggedTensor")


def is_sparse_matrix(x: object) -> bool:
    """Returns whether `x` is a sparse array of JAX, which is a pytree of its values and indices."""
    return is_a(x, "jax.experimental.sparse", "JAXSparse")


def is_per_replica(x: object) -> bool:
    """Returns whether `x` has a value on each replica of a distribution strategy."""
    return is_a(x, "tensorflow", "distribute.DistributedValues")


def is_framework_dtype(x: object) -> bool:
    """Returns whether `x` is a data type that is not NumPy's."""
    return is_a(x, "tensorflow", "DType")


@functools.lru_cache(256)
def is_remote_type(cls: type) -> bool:
    """Returns whether this is the class of a result that the workers of a `ClusterCoordinator` compute."""
    return any(base.__name__ == "RemoteValue" and base.__module__.startswith("tensorflow") for base in cls.__mro__)
