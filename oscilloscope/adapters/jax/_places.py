"""Finds weights and optimizer states among what a step was given and what it returned."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping

import jax
import numpy as np

from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays.backends._wrappers import unwrap

# Arrays by their "/"-joined path.
Paths = dict[str, Array]
# An attribute that is a longer list is a history or a data set.
_MAX_LIST = 256


class Place:
    """Stands for a leaf that is among a step's outputs or arguments, and so need not be returned twice."""

    def __init__(self, path: str) -> None:
        self.path = path


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _children(node: Tree) -> Iterator[tuple[Hashable, Tree]]:
    if opened := open_container(node):
        yield from zip(opened[0], opened[1], strict=True)


def paths_of(tree: Tree, path: str = "") -> Paths:
    """Returns the arrays of a tree, and nothing that would have to be converted to one."""
    found: Paths = {}
    above: set[int] = set()

    def walk(node: Tree, path: str) -> None:
        node = unwrap(node)
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            found[path] = node
        elif id(node) not in above:
            above.add(id(node))
            for key, child in _children(node):
                walk(child, f"{path}/{key}" if path else str(key))
            above.remove(id(node))

    walk(tree, path)
    return found


def argument_paths(args: Mapping[str, Tree]) -> Paths:
    """Returns the arrays of the arguments, and those in the attributes of an object such as `self`."""

    def opened(x: Tree) -> Tree:
        is_plain = dataclasses.is_dataclass(x) or (hasattr(x, "__dict__") and open_container(x) is None)
        if not is_plain or isinstance(unwrap(x), jax.Array) or not jax.tree_util.all_leaves([x]):
            return x
        attributes = getattr(x, "__dict__", {})
        return {name: y for name, y in attributes.items() if not (isinstance(y, list) and len(y) > _MAX_LIST)}

    return paths_of({name: opened(x) for name, x in args.items()}, "args")


def root_of(tree: Tree, paths: Paths) -> str | None:
    """Returns the path at which these very arrays lie, or None."""
    own = paths_of(tree)
    return next((root for root in roots_like(tree, paths) if all(paths[join(root, p)] is own[p] for p in own)), None)


def roots_like(tree: Tree, paths: Paths) -> list[str]:
    """Returns the paths below which there is an array of the same shape for each of the tree's."""
    own = paths_of(tree)
    if not own:
        return []
    first = next(iter(own))
    roots = [path.removesuffix(f"/{first}") for path in paths if path.endswith(f"/{first}")] if first else list(paths)

    def fits(path: str, x: Array) -> bool:
        return path in paths and paths[path].shape == x.shape

    return [root for root in roots if all(fits(join(root, path), x) for path, x in own.items())]
