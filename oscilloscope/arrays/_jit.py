"""Compiles a function of trees with whichever framework its arrays belong to."""

import functools
import itertools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from oscilloscope.arrays._compile_clock import compile_seconds, note_compilation
from oscilloscope.arrays._kinds import Framework, is_array, is_concrete_jax, kind
from oscilloscope.arrays._trees import Skeleton, split

_MAX_SKELETONS = 16
_serial_numbers = itertools.count()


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
    """A `tf.function` whose result may be any tree. Variables in the result come back as themselves.

    Given the function's `signature`, calls that only spell their arguments differently share a trace.
    """

    def __init__(self, function: Callable[..., Any], signature: Any = None, **options: Any) -> None:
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

        # TensorFlow counts traces by code object, and would warn of retracing once a few of these had each traced once.
        traced.__code__ = traced.__code__.replace(co_consts=(*traced.__code__.co_consts, next(_serial_numbers)))
        if signature is not None:
            traced.__signature__ = signature  # type: ignore[attr-defined]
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


def _is_variable(x: Any) -> bool:
    return isinstance(x, sys.modules["tensorflow"].Variable)


def _local(x: Any) -> Any:
    """What to hand a graph for `x`: one copy stands for a mirrored variable."""
    tf = sys.modules["tensorflow"]
    if _is_variable(x) and isinstance(x, tf.distribute.DistributedValues):
        return tf.convert_to_tensor(x) if x.synchronization == tf.VariableSynchronization.ON_READ else x.values[0]
    return x


class _Graphs:
    """The graphs of one function. Variables are captured, not passed.

    A variable passed to a graph becomes a stand-in, so a loss that reads the variable itself would have no gradient.
    Capturing also makes a call cheaper. A graph is dropped with its variables, and so does not keep them alive.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[Any, GraphFunction] = {}

    def __call__(self, skeleton: Skeleton, arrays: list[Any]) -> Any:
        arrays = [_local(x) for x in arrays]
        identities = tuple([id(x) if _is_variable(x) else None for x in arrays])
        key = (skeleton, identities)
        graph = self._graphs.get(key)
        if graph is None:
            if len(self._graphs) >= _MAX_SKELETONS:
                del self._graphs[next(iter(self._graphs))]
            graph = self._graphs[key] = self._build(key, arrays)
        return graph(*[x for x, identity in zip(arrays, identities, strict=True) if identity is None])

    def _build(self, key: Any, arrays: list[Any]) -> GraphFunction:
        function, graphs, skeleton = self._function, self._graphs, key[0]
        held = [weakref.ref(x, lambda _: graphs.pop(key, None)) if _is_variable(x) else None for x in arrays]

        def traced(*tensors: Any) -> Any:
            given = iter(tensors)
            return function(*skeleton.fill([next(given) if variable is None else variable() for variable in held]))

        return GraphFunction(traced, reduce_retracing=True, autograph=False)


def _holds_only_jax(args: tuple[Any, ...]) -> bool:
    """Whether the arguments are flat dicts of JAX arrays, which JAX takes apart far quicker than Python can."""
    for tree in args:
        if type(tree) is not dict or set(map(type, tree)) != {str}:
            return False
        if not all(map(is_concrete_jax, set(map(type, tree.values())))):
            return False
    return bool(args)


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a pure function of trees cost one dispatch, in JAX or TensorFlow as its arguments decide.

    Leaves that are not arrays are fixed at compilation, and a new value of one compiles again. With NumPy arrays
    alone the function is simply called. Under TensorFlow, dimensions that vary between calls become unknown,
    and the function sees variables as themselves, so another set of variables compiles again.
    """

    @functools.lru_cache(_MAX_SKELETONS)
    def for_jax(skeleton: Skeleton) -> Any:
        _register_packed()
        compile_seconds()  # Starts counting, in case JAX was imported after the last reading.
        return sys.modules["jax"].jit(lambda arrays: pack(function(*skeleton.fill(arrays))))

    for_tensorflow = _Graphs(function)

    @functools.cache
    def for_jax_trees() -> Any:
        _register_packed()
        compile_seconds()
        return sys.modules["jax"].jit(lambda *trees: pack(function(*trees)))

    def call(*args: Any) -> Any:
        if _holds_only_jax(args):
            return for_jax_trees()(*args).unpack()
        arrays, skeleton = split(args)
        framework = framework_of(arrays)
        if framework == "jax":
            return for_jax(skeleton)(arrays).unpack()
        if framework == "tensorflow" and sys.modules["tensorflow"].executing_eagerly():
            return for_tensorflow(skeleton, arrays)
        return function(*skeleton.fill(arrays))

    return call
