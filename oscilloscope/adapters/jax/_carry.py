"""Shares arrays between a step's carry and its state, and hands the carry back after an exception."""

import jax

from oscilloscope.arrays import Tree
from oscilloscope.arrays._trees import split


class CarryLeaf:
    """Stands for a leaf of the state that is also a leaf of the carry, and so need not be returned twice."""

    def __init__(self, index: int) -> None:
        self.index = index


def fill_from_carry(tree: Tree, carry: Tree) -> Tree:
    """Returns a state, or part of one, with the carry's arrays in place of each `CarryLeaf`."""
    marks, skeleton = split(tree, lambda x: type(x) is CarryLeaf)
    leaves = jax.tree.leaves(carry) if marks else []
    return skeleton.fill([leaves[mark.index] for mark in marks])


def attach_carry(error: BaseException, carry: Tree, step: int) -> None:
    """Puts the carry on an exception. The one that the caller passed in may be donated, or many steps old."""
    error.carry = carry  # type: ignore[attr-defined]
    error.add_note(f"The carry at step {step} is in this exception's `carry` attribute.")
