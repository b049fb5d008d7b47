"""Opens one container of a tree, and says how to build it again.

No one tree library knows JAX's registry, TensorFlow's tracked containers and NumPy object arrays alike, so the
containers that all share are opened here, and each backend is asked about the classes registered with it.
"""

import dataclasses
from collections.abc import Hashable, Mapping

import numpy as np

from oscilloscope.arrays._skeleton import Opened
from oscilloscope.arrays._types import Tree
from oscilloscope.arrays.backends._registry import is_array, loaded_backends
from oscilloscope.arrays.backends._wrappers import open_nnx_object, open_old_nnx_variable


def _mapping(keys: tuple[Hashable, ...], children: list[Tree]) -> Tree:
    return dict(zip(keys, children, strict=True))


def _sequence(cls: type, children: list[Tree]) -> Tree:
    return cls(*children) if hasattr(cls, "_fields") else cls(children)


def _dataclass(cls: type, children: list[Tree]) -> Tree:
    made: object = object.__new__(cls)
    for field, child in zip(dataclasses.fields(cls), children, strict=True):
        object.__setattr__(made, field.name, child)
    return made


def _open_registered(node: Tree) -> Opened | None:
    for backend in loaded_backends():
        if opened := backend.open_container(node):
            return opened
    return None


def open_wrapper(node: Tree) -> Opened | None:
    """Opens a Flax variable, since a module needs its array wrapped again. A Keras variable gives None."""
    return _open_registered(node) or open_old_nnx_variable(node)


def open_container(node: Tree) -> Opened | None:
    """Returns the keys and children of a container and how to rebuild it, or None for a leaf."""
    cls = type(node)
    if cls is dict:
        return tuple(node), tuple(node.values()), (_mapping, tuple(node))
    if cls is list or cls is tuple:
        return range(len(node)), node, (_sequence, cls)
    if cls is np.ndarray and node.dtype == object:
        return range(node.size), list(node.flat), (_sequence, list)
    if node is None or is_array(node):
        return None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return node._fields, node, (_sequence, node.__class__)
    if opened := open_nnx_object(node) or _open_registered(node):
        return opened
    if isinstance(node, Mapping):
        return open_container(dict(node.items()))
    if isinstance(node, list | tuple):
        return open_container(list(node) if isinstance(node, list) else tuple(node))
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return names, [getattr(node, name) for name in names], (_dataclass, cls)
    return None
