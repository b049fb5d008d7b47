"""Lets a carry that holds functions or settings, as Equinox models do, through `jax.jit`."""

from typing import Any

import jax

from oscilloscope._util.classes import is_a
from oscilloscope.arrays.backends._registry import is_array


class _Hidden:
    """A tree whose fixed leaves have become part of its structure."""

    def __init__(self, structure: Any, arrays: Any) -> None:
        self.structure = structure
        self.arrays = arrays


jax.tree_util.register_pytree_node(_Hidden, lambda tree: (tree.arrays, tree.structure), _Hidden)


def _flatten(tree: Any) -> tuple[list[Any], list[bool], Any]:
    """The leaves, which of them are fixed, and the structure. Equinox means a number in a module as a setting."""
    leaves, treedef = jax.tree.flatten(tree)
    fixed = []
    for node in jax.tree.leaves(tree, is_leaf=lambda x: is_a(x, "equinox", "Module")):
        fixed += (
            [False] if isinstance(node, int | float | complex) else [not is_array(x) for x in jax.tree.leaves(node)]
        )
    return leaves, fixed, treedef


def has_static(tree: Any) -> bool:
    """Whether the tree has leaves that plain `jax.jit` would refuse, or should not trace."""
    return any(_flatten(tree)[1])


def hide(tree: Any) -> _Hidden:
    leaves, fixed, treedef = _flatten(tree)
    structure = tuple((type(x), x) if is_fixed else None for x, is_fixed in zip(leaves, fixed, strict=True))
    return _Hidden((treedef, structure), [x for x, is_fixed in zip(leaves, fixed, strict=True) if not is_fixed])


def reveal(tree: Any) -> Any:
    """Undoes `hide`; any other tree comes back as it is."""
    if type(tree) is not _Hidden:
        return tree
    (treedef, fixed), arrays = tree.structure, iter(tree.arrays)
    return treedef.unflatten([next(arrays) if other is None else other[1] for other in fixed])


def like(model: Any, tree: Any) -> Any:
    """`tree`, hidden if `model` is."""
    return hide(tree) if type(model) is _Hidden else tree
