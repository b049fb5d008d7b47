"""Lets a carry that holds functions or settings, as Equinox models do, through `jax.jit`."""

from typing import Any

import jax

from oscilloscope.arrays._kinds import is_a, is_array


class _Hidden:
    """A tree whose leaves that are not arrays have become part of its structure."""

    def __init__(self, structure: Any, arrays: Any) -> None:
        self.structure = structure
        self.arrays = arrays


jax.tree_util.register_pytree_node(_Hidden, lambda tree: (tree.arrays, tree.structure), _Hidden)


def has_static(tree: Any) -> bool:
    """Whether plain `jax.jit` would refuse the tree, or would trace a number that Equinox means as a setting."""
    for node in jax.tree.leaves(tree, is_leaf=lambda x: is_a(x, "equinox", "Module")):
        if not isinstance(node, int | float | complex) and not all(map(is_array, jax.tree.leaves(node))):
            return True
    return False


def hide(tree: Any) -> _Hidden:
    leaves, treedef = jax.tree.flatten(tree)
    fixed = tuple(None if is_array(x) else (type(x), x) for x in leaves)
    return _Hidden((treedef, fixed), [x for x, other in zip(leaves, fixed, strict=True) if other is None])


def reveal(tree: Any) -> Any:
    """Undoes `hide`; any other tree comes back as it is."""
    if type(tree) is not _Hidden:
        return tree
    (treedef, fixed), arrays = tree.structure, iter(tree.arrays)
    return treedef.unflatten([next(arrays) if other is None else other[1] for other in fixed])


def like(model: Any, tree: Any) -> Any:
    """`tree`, hidden if `model` is."""
    return hide(tree) if type(model) is _Hidden else tree
