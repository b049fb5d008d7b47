"""Lets this library's trees pass through JAX's transformations."""

from collections.abc import Callable, Sequence

import jax

from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._taps import Filled, Recording
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._registry import is_array


class Packed:
    """A tree that JAX sees as its arrays alone, so that it may hold strings, functions and any container."""

    def __init__(self, skeleton: Skeleton, arrays: Sequence[Array]) -> None:
        self.skeleton = skeleton
        self.arrays = arrays

    def unpack(self) -> Tree:
        return self.skeleton.fill(self.arrays)


def pack(tree: Tree, take: Callable[[object], bool] = is_array) -> Packed:
    arrays, skeleton = split(tree, take)
    return Packed(skeleton, arrays)


def _are_equal(first: list[Array], second: list[Array]) -> Array:
    each = [((x == y) | ((x != x) & (y != y))).all() for x, y in zip(first, second, strict=True)]
    return jax.numpy.array(each, bool).all()


def are_identical(first: Tree, second: Tree) -> bool:
    """Returns whether two trees hold the same JAX arrays, NaNs and all. They are compared on their devices."""
    ours, theirs = ([x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)] for tree in (first, second))
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return False
    with transfers_allowed():
        return bool(jax.jit(_are_equal)(ours, theirs))


jax.tree_util.register_pytree_node(Packed, lambda packed: (packed.arrays, packed.skeleton), Packed)
# To JAX's own tree functions these are as good as dicts.
for mapping in (Scalars, Recording, Filled):
    jax.tree_util.register_pytree_with_keys(
        mapping,
        lambda items: ([(jax.tree_util.DictKey(name), x) for name, x in items.items()], tuple(items)),
        lambda names, entries: dict(zip(names, entries, strict=True)),
    )
