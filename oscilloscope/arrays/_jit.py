"""Compiles a function of trees with whichever framework its arrays belong to."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._kinds import Framework, is_array, kind
from oscilloscope.arrays._trees import Skeleton, split

_MAX_SKELETONS = 16


def framework_of(arrays: list[Any]) -> Framework:
    """The framework in which these arrays can be combined. NumPy arrays go along with either of the others."""
    kinds = {kind(x) for x in arrays}
    if {"jax", "tensorflow"} <= kinds:
        raise TypeError("The tree mixes JAX arrays with TensorFlow tensors. Convert them to one framework.")
    return "jax" if "jax" in kinds else "tensorflow" if "tensorflow" in kinds else "numpy"


class Packed:
    """A tree that JAX sees as its arrays alone, so that it may hold strings, functions and any container."""

    def __init__(self, skeleton: Skeleton, arrays: Any) -> None:
        self.skeleton = skeleton
        self.arrays = arrays

    def unpack(self) -> Any:
        return self.skeleton.fill(self.arrays)


@functools.cache
def _register_packed() -> None:
    sys.modules["jax"].tree_util.register_pytree_node(Packed, lambda p: (p.arrays, p.skeleton), Packed)


def pack(tree: Any, take: Callable[[Any], bool] = is_array) -> Packed:
    _register_packed()
    arrays, skeleton = split(tree, take)
    return Packed(skeleton, arrays)


def is_computed(x: Any) -> bool:
    """Whether `x` is a TensorFlow tensor, dense or composite, and no variable."""
    tf = sys.modules["tensorflow"]
    return bool(tf.is_tensor(x)) and kind(x) != "variable" and not isinstance(x, tf.Variable)


class GraphFunction:
    """A `tf.function` whose result may be any tree. Variables in the result come back as themselves."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        tf = sys.modules["tensorflow"]
        skeletons: dict[str, Skeleton] = {}

        def keyed(result: Any) -> dict[str, list[Any]]:
            tensors, skeleton = split(result, is_computed)
            # The key comes back with each result, and tells which trace made it.
            key = "eager" if tf.executing_eagerly() else str(len(skeletons))
            skeletons[key] = skeleton
            return {key: tensors}

        unconverted = tf.autograph.experimental.do_not_convert(keyed)

        def traced(*args: Any, **kwargs: Any) -> Any:
            return unconverted(function(*args, **kwargs))

        self._skeletons = skeletons
        self._function = tf.function(traced, **options)

    def call_flat(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Skeleton]:
        traces, start = len(self._skeletons), time.perf_counter()
        [(key, tensors)] = self._function(*args, **kwargs).items()
        if len(self._skeletons) != traces:
            note_compilation(time.perf_counter() - start)
        return tensors, self._skeletons[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, skeleton = self.call_flat(*args, **kwargs)
        return skeleton.fill(tensors)


def _local(x: Any) -> Any:
    """What to hand a graph for `x`: one copy stands for a mirrored variable."""
    tf = sys.modules["tensorflow"]
    if isinstance(x, tf.distribute.DistributedValues) and isinstance(x, tf.Variable):
        return tf.convert_to_tensor(x) if x.synchronization == tf.VariableSynchronization.ON_READ else x.values[0]
    return x


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a pure function of trees cost one dispatch, in JAX or TensorFlow as its arguments decide.

    Leaves that are not arrays are fixed at compilation, and a new value of one compiles again. With NumPy arrays
    alone the function is simply called. Under TensorFlow, dimensions that vary between calls become unknown.
    """

    @functools.lru_cache(_MAX_SKELETONS)
    def for_jax(skeleton: Skeleton) -> Any:
        _register_packed()
        return sys.modules["jax"].jit(lambda arrays: pack(function(*skeleton.fill(arrays))))

    @functools.lru_cache(_MAX_SKELETONS)
    def for_tensorflow(skeleton: Skeleton) -> GraphFunction:
        return GraphFunction(lambda *arrays: function(*skeleton.fill(arrays)), reduce_retracing=True, autograph=False)

    def call(*args: Any) -> Any:
        arrays, skeleton = split(args)
        framework = framework_of(arrays)
        if framework == "jax":
            return for_jax(skeleton)(arrays).unpack()
        if framework == "tensorflow" and sys.modules["tensorflow"].executing_eagerly():
            return for_tensorflow(skeleton)(*map(_local, arrays))
        return function(*skeleton.fill(arrays))

    return call
