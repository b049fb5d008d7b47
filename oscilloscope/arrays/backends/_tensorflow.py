"""The TensorFlow backend."""

import functools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from oscilloscope.arrays._types import Array, DType, HostArray, Tree
from oscilloscope.arrays.backends._contract import Backend, Compiled, Stacks, stack_by_dtype
from oscilloscope.arrays.backends._tensorflow_graphs import EAGER, Graphs
from oscilloscope.arrays.backends._tensorflow_ops import SPARSE, TensorFlowOps

_OWN_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
# The taps that each function's graph was traced with. They leave no operation in it.
_tap_names: "weakref.WeakKeyDictionary[tf.Graph, list[str]]" = weakref.WeakKeyDictionary()


def taps_in(graph: tf.Graph) -> list[str]:
    """Returns the names of the taps in a function's graph, and in those of its branches, loops and inner functions."""
    inner = (function._cached_graph for function in graph._functions.values()) if _tap_names else ()
    return [name for one in filter(None, (graph, *inner)) for name in _tap_names.get(one, ())]


def _on_accelerator(x: Array) -> bool:
    return "CPU" not in getattr(x, "device", "CPU")


@functools.cache
def _is_real(dtype: DType) -> bool:
    return bool(dtype.is_floating or dtype.is_integer or dtype.is_bool)


@functools.cache
def _item_size(dtype_number: int) -> int:
    return int(tf.as_dtype(dtype_number).size)


class TensorFlowBackend(Backend):
    name = "TensorFlow"
    ops = TensorFlowOps()

    def owns(self, x: object) -> bool:
        return isinstance(x, (tf.Tensor, tf.Variable, *SPARSE))

    def copy(self, arrays: list[Array]) -> list[Array]:
        return [tf.identity(x) if isinstance(x, tf.Variable) else x for x in arrays]  # A tensor never changes.

    def to_host(self, x: Array, gather: bool = False) -> HostArray:
        dense = tf.sparse.to_dense(x) if isinstance(x, tf.SparseTensor) else tf.convert_to_tensor(x)
        return np.asarray(dense.numpy())

    def concatenate(self, parts: Sequence[Array]) -> Array:
        if all(isinstance(x, tf.SparseTensor) for x in parts):
            return tf.sparse.concat(0, list(parts))
        return tf.concat(list(parts), 0)

    def is_ready(self, x: Array) -> bool | None:
        return None if _on_accelerator(x) else True

    def wait(self, arrays: list[Array]) -> None:
        if any(map(_on_accelerator, arrays)):
            tf.test.experimental.sync_devices()

    def size_in_bytes(self, x: Array) -> int:
        return int(x._num_elements() * _item_size(x._datatype_enum()) if type(x) is EAGER else 0)

    def is_on_accelerator(self, x: Array) -> bool:
        return _on_accelerator(x)

    def park(self, arrays: list[Array]) -> list[Callable[[], Array]]:
        with tf.device("CPU:0"):  # A graph moves what it is given to where it needs it.
            return super().park(list(map(tf.identity, arrays)))

    def like(self, host: HostArray, x: Array) -> Array:
        return tf.constant(host, x.dtype)

    def is_traced(self, x: Array) -> bool:
        return bool(tf.is_symbolic_tensor(x))

    def jit(self, function: Callable[..., Tree]) -> Compiled:
        graphs, inline = Graphs(function), super().jit(function)
        return lambda skeleton, arrays: (graphs if tf.executing_eagerly() else inline)(skeleton, arrays)

    def tap(self, name: str, x: Tree) -> Tree:
        if tf.inside_function():
            _tap_names.setdefault(tf.compat.v1.get_default_graph(), []).append(name)
        return x

    def is_plain_scalar(self, x: Array) -> bool:
        return type(x) is EAGER and not x._rank() and self.is_real(x.dtype)

    def stack_scalars(self, arrays: list[Array], copy_all: bool) -> tuple[Stacks, list[Array | None]] | None:
        # A tensor in this process's own memory is read at once, which is cheaper than holding it.
        if {x.device for x in arrays} != {_OWN_CPU} or not tf.config.experimental.get_synchronous_execution():
            return None
        return stack_by_dtype([x._numpy() for x in arrays], np.array), arrays

    def check_value(self, x: Array, name: str) -> Array | str:
        if isinstance(x, SPARSE):
            raise TypeError(f"The value of {name!r} is sparse. Record a norm of it, or make it dense first.")
        [x] = self.copy([x])
        if x.dtype == tf.string and not x.shape.rank and not self.is_traced(x):
            return x.numpy().decode()
        return super().check_value(x, name)

    def is_real(self, dtype: DType) -> bool:
        return _is_real(dtype)

    def decode(self, x: Array) -> Array:
        return np.char.decode(np.asarray(x.numpy(), bytes), "utf-8", "backslashreplace") if x.dtype == tf.string else x

    def map_values(self, function: Callable[[Array], Array], x: Array) -> Array:
        if isinstance(x, tf.IndexedSlices):
            return tf.IndexedSlices(function(x.values), x.indices, x.dense_shape)
        return function(x)

    def add(self, terms: Sequence[Array]) -> Array:
        if all(isinstance(x, tf.IndexedSlices) for x in terms):
            values, indices = tf.concat([x.values for x in terms], 0), tf.concat([x.indices for x in terms], 0)
            return tf.IndexedSlices(values, indices, terms[0].dense_shape)
        return super().add([tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x for x in terms])


BACKEND = TensorFlowBackend()
