"""Lets a carry that holds functions or settings, as Equinox models do, through `jax.jit`."""

import jax

from oscilloscope._util.classes import is_a
from oscilloscope.arrays import Array, Tree, is_array


class _WithStatic:
    """A tree whose fixed leaves have become part of its structure."""

    def __init__(self, structure: Tree, arrays: list[Array]) -> None:
        self.structure = structure
        self.arrays = arrays


jax.tree_util.register_pytree_node(_WithStatic, lambda tree: (tree.arrays, tree.structure), _WithStatic)


def _flatten(tree: Tree) -> tuple[list[Tree], list[bool], Tree]:
    """The leaves, which of them are fixed, and the structure. Equinox means a number in a module as a setting."""
    leaves, treedef = jax.tree.flatten(tree)
    fixed = []
    for node in jax.tree.leaves(tree, is_leaf=lambda x: is_a(x, "equinox", "Module")):
        fixed += (
            [False] if isinstance(node, int | float | complex) else [not is_array(x) for x in jax.tree.leaves(node)]
        )
    return leaves, fixed, treedef


def has_static(tree: Tree) -> bool:
    """Whether the tree has leaves that plain `jax.jit` would refuse, or should not trace."""
    return not all(isinstance(x, jax.Array) for x in jax.tree.leaves(tree)) and any(_flatten(tree)[1])


def wrap_static(tree: Tree) -> _WithStatic:
    """Returns the tree as one whose only leaves are its arrays and numbers."""
    leaves, fixed, treedef = _flatten(tree)
    structure = tuple((type(x), x) if is_fixed else None for x, is_fixed in zip(leaves, fixed, strict=True))
    return _WithStatic((treedef, structure), [x for x, is_fixed in zip(leaves, fixed, strict=True) if not is_fixed])


def unwrap_static(tree: Tree) -> Tree:
    """Undoes `wrap_static`; any other tree comes back as it is."""
    if type(tree) is not _WithStatic:
        return tree
    (treedef, fixed), arrays = tree.structure, iter(tree.arrays)
    return treedef.unflatten([next(arrays) if other is None else other[1] for other in fixed])


def wrap_like(model: Tree, tree: Tree) -> Tree:
    """Returns `tree`, wrapped if `model` is."""
    return wrap_static(tree) if type(model) is _WithStatic else tree
