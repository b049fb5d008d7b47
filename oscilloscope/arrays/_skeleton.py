"""The structure of a tree, apart from its arrays."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from oscilloscope.arrays._types import Array, Tree

# How to rebuild a container: a function, and the hashable argument that it takes before the children.
Recipe: TypeAlias = tuple[Callable[[Any, list[Tree]], Tree], object]
# The keys of a container, its children, and how to rebuild it.
Opened: TypeAlias = tuple[Sequence[Hashable], Iterable[Tree], Recipe]


class Compact:
    """A mapping that `split` takes apart into the arrays that it stores, which are not its items."""

    __slots__ = ()

    def _open(self) -> Opened:
        raise NotImplementedError


class Static:
    """A leaf that is no array, compared by value where it has one and else by identity."""

    __slots__ = ("key", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        try:
            hash(value)
            self.key: object = (type(value), value)
        except TypeError:
            self.key = id(value)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


# None stands for an array.
Node: TypeAlias = tuple[Recipe, tuple["Node", ...]] | Static | None


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its arrays. Equal skeletons can share compiled code."""

    _root: Node

    def fill(self, arrays: Sequence[Array]) -> Tree:
        """Returns the tree with these arrays in the places of those taken out."""
        return _fill(self._root, iter(arrays))

    def first(self) -> "Skeleton":
        """Returns the skeleton of the tree's first child, whose arrays are the first of the tree's."""
        assert isinstance(self._root, tuple)
        return Skeleton(self._root[1][0])


def _fill(node: Node, arrays: Iterator[Array]) -> Tree:
    if node is None:
        return next(arrays)
    if isinstance(node, Static):
        return node.value
    (build, argument), children = node
    return build(argument, [_fill(child, arrays) for child in children])
