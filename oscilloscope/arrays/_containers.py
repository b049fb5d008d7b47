"""Opens one container of a tree, and says how to build it again.

No one tree library knows JAX's registry, TensorFlow's tracked containers and NumPy object arrays alike, so the
containers that all share are opened here, and JAX is asked about the classes registered with it.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from oscilloscope.arrays._kinds import is_a, is_array, is_nnx_object, kind

# How to rebuild a container: a function, and the hashable argument that it takes before the children.
_Recipe = tuple[Callable[[Any, list[Any]], Any], Any]
_Opened = tuple[Sequence[Any], Sequence[Any], _Recipe]


def _mapping(keys: Any, children: list[Any]) -> Any:
    return dict(zip(keys, children, strict=True))


def _sequence(cls: Any, children: list[Any]) -> Any:
    return cls(*children) if hasattr(cls, "_fields") else cls(children)


def _registered(treedef: Any, children: list[Any]) -> Any:
    return treedef.unflatten(children)


def _dataclass(cls: Any, children: list[Any]) -> Any:
    made = object.__new__(cls)
    for field, child in zip(dataclasses.fields(cls), children, strict=True):
        object.__setattr__(made, field.name, child)
    return made


def _nnx_object(treedef: Any, children: list[Any]) -> Any:
    return sys.modules["flax.nnx"].merge(*treedef.unflatten(children))


def _nnx_variable(treedef: Any, children: list[Any]) -> Any:
    return treedef.unflatten(children).to_variable()


def _open_nnx(node: Any) -> _Opened:
    """By Flax's own split, which lists tied weights once, and works where modules are not pytrees."""
    util = sys.modules["jax"].tree_util
    parts = sys.modules["flax.nnx"].split(node)
    pairs, treedef = util.tree_flatten_with_path(parts, is_leaf=lambda child: kind(child) == "variable")
    keys = [util.keystr(path[1:], simple=True, separator="/") for path, _ in pairs]
    return keys, [child for _, child in pairs], (_nnx_object, treedef)


def open_variable(node: Any) -> _Opened | None:
    """Opens a Flax variable, which a module needs back in its box. A Keras variable gives None."""
    opened = _open_registered(node)
    if opened is None and is_a(node, "flax.nnx", "Variable"):  # Before Flax 0.11, only its state is a pytree.
        values, treedef = sys.modules["jax"].tree.flatten(node.to_state())
        return range(len(values)), values, (_nnx_variable, treedef)
    return opened


def _open_registered(node: Any) -> _Opened | None:
    util = getattr(sys.modules.get("jax"), "tree_util", None)
    if util is None or util.all_leaves([node]):
        return None
    pairs, treedef = util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = [util.keystr(path, simple=True) for path, _ in pairs]
    return keys, [child for _, child in pairs], (_registered, treedef)


def open_container(node: Any) -> _Opened | None:
    """The keys and children of a container, or None for a leaf."""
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
    if is_nnx_object(node):
        return _open_nnx(node)
    if opened := _open_registered(node):
        return opened
    if isinstance(node, Mapping):
        return open_container(dict(node.items()))
    if isinstance(node, list | tuple):
        return open_container(list(node) if isinstance(node, list) else tuple(node))
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return names, [getattr(node, name) for name in names], (_dataclass, cls)
    return None
