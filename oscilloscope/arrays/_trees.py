"""Walks trees of arrays, giving a leaf the same path in every framework."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from oscilloscope.arrays._containers import open_container, open_variable
from oscilloscope.arrays._kinds import is_a, is_array, kind, unwrap
from oscilloscope.arrays._scalars import Scalars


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
    elif opened := open_container(node):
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
    opened = open_container(node)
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


def _scalars(names: Any, children: list[Any]) -> Any:
    return Scalars(names, *children)


def _strip(node: Any, take: Callable[[Any], bool], taken: list[Any], compact: bool) -> Any:
    own = kind(node)
    if (own == "jax" or own == "tensorflow") and take(node):
        taken.append(node)
        return None
    opened = (
        ((0,), (node.vector,), (_scalars, node.names)) if compact and type(node) is Scalars else open_container(node)
    )
    if opened is None and own == "variable":
        opened = open_variable(node)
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
