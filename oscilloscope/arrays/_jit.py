"""Compiles a function of trees with whichever framework its arrays belong to."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from oscilloscope.arrays._compile_clock import compile_seconds
from oscilloscope.arrays._devices import call_anywhere
from oscilloscope.arrays._foreign import converted, is_array_like, unmasked
from oscilloscope.arrays._kinds import Framework, is_array, is_concrete_jax, kind
from oscilloscope.arrays._trees import Skeleton, split
from oscilloscope.arrays.backends._tensorflow_graphs import MAX_SKELETONS, Graphs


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


def _holds_only_jax(args: tuple[Any, ...]) -> bool:
    """Whether the arguments are flat dicts of JAX arrays, which JAX takes apart far quicker than Python can."""
    for tree in args:
        if type(tree) is not dict or set(map(type, tree)) != {str}:
            return False
        if not all(map(is_concrete_jax, set(map(type, tree.values())))):
            return False
    return bool(args)


def _is_plain_jax(node: Any) -> bool:
    """Whether this is JAX arrays in plain containers. Other containers may hold what `jax.jit` cannot compare."""
    if type(node) is dict and set(map(type, node)) == {str}:
        node = node.values()
    elif (type(node) is not list and type(node) is not tuple) or not node:
        return False
    if all(map(is_concrete_jax, set(map(type, node)))):
        return True
    return all(is_concrete_jax(child.__class__) or _is_plain_jax(child) for child in node)


def jit(function: Callable[..., Any], *, prepare: Callable[[Any], Any] | None = None) -> Callable[..., Any]:
    """Makes a pure function of trees cost one dispatch, in JAX or TensorFlow as its arguments decide.

    Leaves that are not arrays are fixed at compilation, and a new value of one compiles again. With NumPy arrays
    alone the function is simply called. Under TensorFlow, dimensions that vary between calls become unknown,
    and the function sees variables as themselves, so another set of variables compiles again. Under JAX, arrays on
    different devices or in host memory are first brought together.

    `prepare` is a pure function that picks, from the one tree that is then passed, what `function` is to get. It is
    compiled too where that saves walking the tree in Python.
    """

    @functools.lru_cache(MAX_SKELETONS)
    def for_jax(skeleton: Skeleton) -> Any:
        _register_packed()
        compile_seconds()  # Starts counting, in case JAX was imported after the last reading.
        return sys.modules["jax"].jit(lambda arrays: pack(function(*skeleton.fill(arrays))))

    for_tensorflow = Graphs(function)

    @functools.cache
    def for_jax_trees(first: Callable[[Any], Any] | None) -> Any:
        _register_packed()
        compile_seconds()
        return sys.modules["jax"].jit(lambda *trees: pack(function(*(map(first, trees) if first else trees))))

    def call(*args: Any) -> Any:
        if prepare is not None:
            [tree] = args
            if _is_plain_jax(tree):
                return call_anywhere(for_jax_trees(prepare), tree).unpack()
            args = (prepare(tree),)
        if _holds_only_jax(args):
            return call_anywhere(for_jax_trees(None), *args).unpack()
        arrays, skeleton = split(args, is_array_like)
        framework = framework_of(arrays)
        if framework != "numpy":
            arrays = [x if kind(x) == framework else unmasked(converted(x)) for x in arrays]
        if framework == "jax":
            return call_anywhere(for_jax(skeleton), arrays).unpack()
        if framework == "tensorflow" and sys.modules["tensorflow"].executing_eagerly():
            return for_tensorflow(skeleton, arrays)
        return function(*skeleton.fill(arrays))

    return call
