"""Refuses a step that changes its arguments in place, since `jax.jit` would drop the change."""

import sys

import jax

from oscilloscope._util.classes import is_a
from oscilloscope.arrays import Tree, is_array
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._trees import leaves, split
from oscilloscope.arrays.backends._wrappers import is_nnx_object


def _is_mutable(x: object) -> bool:
    return is_nnx_object(x) or is_a(x, "flax.nnx", "Variable")


def refuse_opaque_nnx(tree: Tree) -> None:
    """NNX objects that are not pytrees would be compiled in as constants."""
    one_of_each_type = {type(x): x for x in jax.tree.leaves(tree)}.values()
    for node in filter(_is_mutable, one_of_each_type):
        raise TypeError(
            f"The {type(node).__name__} is not a pytree in Flax {sys.modules['flax'].__version__}, so the step "
            "would never see it change. Pass the state from nnx.split, and use nnx.merge inside the step. Or use "
            "`watch` on your own nnx.jit step."
        )


def _mutable_objects(tree: Tree) -> list[Tree]:
    """The NNX objects whose changes `nnx.jit` would keep, and the other objects that JAX takes for constants.

    A `State` is left out: it belongs to the functional style, where what is not returned is meant to be dropped.
    """
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: _is_mutable(x) or is_a(x, "flax.nnx", "State"))
    return [
        x
        for x in nodes
        if _is_mutable(x) or (hasattr(x, "__dict__") and not is_array(x) and jax.tree_util.all_leaves([x]))
    ]


def _values(node: Tree) -> list[Tree]:
    if _is_mutable(node):
        return list(leaves(node).values())
    return split(dict(vars(node)), is_traced)[0]


class MutationCheck:
    """Made before a step is traced, and called afterwards with what the loop gets back."""

    def __init__(self, carry: Tree, args: Tree) -> None:
        self._carry_size = len(jax.tree.leaves(carry))
        self._in_carry, self._in_args = ([(x, _values(x)) for x in _mutable_objects(tree)] for tree in (carry, args))

    def __call__(self, carry: Tree, kept: Tree) -> None:
        returned = {id(x) for x in jax.tree.leaves((carry, kept))}
        # A carry that comes back whole may have been worked on further, and so hold other arrays.
        is_whole = len(jax.tree.leaves(carry)) >= self._carry_size
        in_carry = [(node, before) for node, before in self._in_carry if not (is_whole and _is_mutable(node))]
        for node, before in self._in_args + in_carry:
            written = set(map(id, _values(node))) - set(map(id, before))
            if written - returned if _is_mutable(node) else written:
                raise TypeError(
                    f"The train step changes its argument, a {type(node).__name__}, in place. The change would be "
                    "lost, and training would go wrong. Put all that changes in the carry, as a pytree, and return "
                    "it: `def train_step(carry, batch): model, optimizer = carry; ...; return (model, optimizer), "
                    "state`. Or keep your own nnx.jit step as it is, and use `watch` in place of `instrument`."
                )
