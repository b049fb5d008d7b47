"""Compiles a function of trees with whichever backend its arrays belong to."""

import functools
from collections.abc import Callable

from oscilloscope.arrays._inspect import common_backend
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Tree
from oscilloscope.arrays.backends._foreign import converted, is_array_like, unmasked
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of, loaded_backends


def jit(function: Callable[..., Tree], *, prepare: Callable[[Tree], Tree] | None = None) -> Callable[..., Tree]:
    """Makes a pure function of trees cost one dispatch, in JAX or TensorFlow as its arguments decide.

    Leaves that are not arrays are fixed at compilation, and a new value of one compiles again. With NumPy arrays
    alone the function is simply called. Under TensorFlow, dimensions that vary between calls become unknown,
    and the function sees variables as themselves, so another set of variables compiles again. Under JAX, arrays on
    different devices or in host memory are first brought together.

    `prepare` is a pure function that picks, from the one tree that is then passed, what `function` is to get. It is
    compiled too where that saves walking the tree in Python.
    """
    for_any = functools.cache(lambda backend: backend.jit(function))
    for_plain = functools.cache(
        lambda backend, first: backend.jit_plain((lambda tree: function(first(tree))) if first else function)
    )

    def call(*args: Tree) -> Tree:
        backends = loaded_backends()
        if prepare is not None:
            [tree] = args
            for backend in backends:
                if backend.is_plain_tree(tree, nested=True):
                    return for_plain(backend, prepare)(tree)
            args = (prepare(tree),)
        # Only flat dicts: a framework may sort keys, and `function` sees those of nested dicts in their own order.
        if set(map(type, args)) == {dict}:
            for backend in backends:
                if all(backend.is_plain_tree(tree, nested=False) for tree in args):
                    return for_plain(backend, None)(*args)
        arrays, skeleton = split(args, is_array_like)
        backend = common_backend(arrays)
        if backend is not NUMPY:
            arrays = [x if backend_of(x) is backend else unmasked(converted(x)) for x in arrays]
        return for_any(backend)(skeleton, arrays)

    return call
