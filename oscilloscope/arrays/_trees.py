"""Walks trees of arrays, giving a leaf the same path in every framework.

No one tree library knows JAX's registry, TensorFlow's tracked containers and NumPy object arrays alike, so the
containers that all share are opened here, and JAX is asked about the classes registered with it.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oscilloscope.arrays._kinds import is_a, is_array, kind, unwrap
from oscilloscope.arrays._scalars import Scalars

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


def _scalars(names: Any, children: list[Any]) -> Any:
    return Scalars(names, *children)


def _open_registered(node: Any) -> _Opened | None:
    util = getattr(sys.modules.get("jax"), "tree_util", None)
    if util is None or util.all_leaves([node]):
        return None
    pairs, treedef = util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = [util.keystr(path, simple=True) for path, _ in pairs]
    return keys, [child for _, child in pairs], (_registered, treedef)


def _open(node: Any) -> _Opened | None:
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
    if opened := _open_registered(node):
        return opened
    if isinstance(node, Mapping):
        return _open(dict(node.items()))
    if isinstance(node, list | tuple):
        return _open(list(node) if isinstance(node, list) else tuple(node))
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return names, [getattr(node, name) for name in names], (_dataclass, cls)
    return None


def _walk(node: Any, path: str, found: dict[str, Any], strict: bool) -> None:
    # This runs for every leaf of every measurement, so the usual cases come first.
    if type(node) is dict:
        pairs: Any = node.items()
    elif (own := kind(node)) and (own != "numpy" or node.dtype != object):
        if path in found:
            raise ValueError(f"Two leaves of the tree have the path {path!r}. Rename one of them.")
        found[path] = unwrap(node) if own == "variable" else node
        return
    elif strict and (is_a(node, "tensorflow", "RaggedTensor") or is_a(node, "jax.experimental.sparse", "JAXSparse")):
        raise TypeError(f"The {type(node).__name__} at {path!r} is not supported here. Make it dense first.")
    elif opened := _open(node):
        pairs = zip(opened[0], opened[1], strict=True)
    else:
        return
    for key, child in pairs:
        _walk(child, f"{path}/{key}" if path else str(key), found, strict)


def leaves(tree: Any, *, strict: bool = False) -> dict[str, Any]:
    """The arrays of a tree by "/"-joined path. None and other leaves are left out; a lone array has path "".

    With `strict`, a ragged tensor or a sparse JAX array is an error. Otherwise the first is left out, and the second
    gives its data and its indices.
    """
    found: dict[str, Any] = {}
    _walk(tree, "", found, strict)
    return found


def _replace(node: Any, path: str, new: Mapping[str, Any]) -> Any:
    opened = _open(node)
    if opened is not None:
        keys, children, (build, argument) = opened
        paths = [f"{path}/{key}" if path else str(key) for key in keys]
        return build(argument, [_replace(child, at, new) for child, at in zip(children, paths, strict=True)])
    return map_arrays(lambda old: new.get(path, old), node)


def with_leaves(tree: Any, new: Mapping[str, Any]) -> Any:
    """A copy of a tree with other arrays at some of the paths that `leaves` gives."""
    if unknown := new.keys() - leaves(tree).keys():
        raise KeyError(f"The tree has no arrays at {sorted(unknown)}.")
    return _replace(tree, "", new)


class _Fixed:
    """A leaf that is no array, compared by value where it has one and else by identity."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self.key: object = (type(value), value)
        except TypeError:
            self.key = id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.key == other.key


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays. Equal skeletons can share compiled code."""

    _root: Any

    def fill(self, arrays: Sequence[Any]) -> Any:
        """The tree with these arrays in the places of those taken out."""
        return _fill(self._root, iter(arrays))


def _fill(node: Any, arrays: Iterator[Any]) -> Any:
    if node is None:
        return next(arrays)
    if type(node) is _Fixed:
        return node.value
    (build, argument), children = node
    return build(argument, [_fill(child, arrays) for child in children])


def _strip(node: Any, take: Callable[[Any], bool], taken: list[Any], compact: bool) -> Any:
    own = kind(node)
    if (own == "jax" or own == "tensorflow") and take(node):
        taken.append(node)
        return None
    opened = ((0,), (node.vector,), (_scalars, node.names)) if compact and type(node) is Scalars else _open(node)
    if opened is None and own == "variable":
        opened = _open_registered(node)  # Flax's modules need their boxes back.
    if opened is not None:
        return opened[2], tuple([_strip(child, take, taken, compact) for child in opened[1]])
    if take(node):
        taken.append(unwrap(node))
        return None
    return _Fixed(node)


def split(tree: Any, take: Callable[[Any], bool] = is_array) -> tuple[list[Any], Skeleton]:
    """Separates a tree into its arrays (or the leaves that `take` accepts) and the rest."""
    taken: list[Any] = []
    return taken, Skeleton(_strip(tree, take, taken, compact=True))


def _in_order_of(tree: Any, other: Any) -> list[Any]:
    """The arrays of `other`, matched by path: JAX sorts the keys of a dict, and others do not."""
    ours, theirs = leaves(tree), leaves(other)
    if unmatched := ours.keys() ^ theirs.keys():
        raise ValueError(f"The trees have different paths: only one has arrays at {sorted(unmatched)}.")
    return [theirs[path] for path in ours]


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to each array of `tree` and its counterparts in `others`; other leaves stay."""
    first: list[Any] = []
    skeleton = Skeleton(_strip(tree, is_array, first, compact=False))
    rest = [_in_order_of(tree, other) for other in others]
    return skeleton.fill([function(*group) for group in zip(first, *rest, strict=True)])
