"""Decides how much each part of a batch counts, when the parts are micro-batches or the shares of replicas."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from oscilloscope._scope.state import Entries, Lazy
from oscilloscope._util.classes import is_a
from oscilloscope.arrays import Array, Tree, example_arrays, to_numpy
from oscilloscope.arrays._batches import shape_of
from oscilloscope.arrays.backends._objects import is_ragged, is_sparse_matrix

Size = Callable[[Tree], Array] | None

_PASS_SIZE = (
    "Pass `size=`, a function that gives the weight of a batch, such as its number of examples or of real tokens; or "
    'return as "batch" only what has a row for each example.'
)


class PartSize(NamedTuple):
    """The lengths that may be a part's number of examples, or its one given weight; and the arrays, if at hand."""

    lengths: tuple[Array, ...]
    arrays: Sequence[Array] = ()


class UnknownWeights(ValueError):
    def __init__(self, cause: str, advice: str = _PASS_SIZE) -> None:
        super().__init__(f"The weights of the parts of this batch are unknown, because {cause}. {advice}")
        self.cause = cause


def check_size(size: object) -> None:
    if size is not None and not callable(size):
        raise TypeError(f"size must be a function that gives the weight of a batch, not {size!r}.")


def as_weight(size: Array) -> float:
    weight = to_numpy(size)
    if weight.size != 1 or weight.dtype.kind not in "fiub" or not 0 <= weight.item() < math.inf:
        raise ValueError(f"size must give one finite number, 0 or more, not {weight!r}.")
    return float(weight.item())


def batch_of(state: Entries, args: Sequence[Tree]) -> Tree:
    """Returns the state's "batch", or else the step's only argument, or else the tuple of its arguments."""
    if "batch" in state and type(state["batch"]) is not Lazy:
        return state["batch"]
    return args[0] if len(args) == 1 else tuple(args)


def size_of(batch: Tree, size: Size = None) -> PartSize:
    """Returns the weight that `size` gives, or else the lengths of the arrays. A variable holds no examples."""
    if size is not None:
        return PartSize((as_weight(size(batch)),))
    found = [x for x in example_arrays(batch) if not is_a(x, "tensorflow", "Variable")]
    return PartSize(tuple(shape_of(x)[0] for x in found), found)


def weights_of(parts: Sequence[PartSize]) -> list[Array]:
    """Returns a weight for each part, or raises `UnknownWeights` where one would be a guess."""
    if all(len(set(part.lengths)) == 1 for part in parts):
        return [part.lengths[0] for part in parts]
    if len(distinct := dict.fromkeys(part.lengths for part in parts)) == 1:
        return [1.0] * len(parts)  # Whichever array counts the examples, the parts are of one size.
    if len({len(part.arrays) for part in parts}) == 1:
        # An array with the same contents in every part, such as a table of class weights, holds no examples.
        columns = enumerate(zip(*(part.arrays for part in parts), strict=True))
        if varying := [i for i, (first, *rest) in columns if not all(_is_same(first, x) for x in rest)]:
            return weights_of([PartSize(tuple(part.lengths[i] for i in varying)) for part in parts])
    shown = [[int(n) for n in lengths[:8]] for lengths in distinct]
    raise UnknownWeights(f"the arrays of a part differ in length, {shown}")


def share_of(weights: Array, among: Array) -> Array:
    """Returns weights as fractions of the sum of `among`, which are NaN if that is zero."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.asarray(weights, float) / np.sum(among, 0))


def _is_same(a: Array, b: Array) -> bool:
    if a is b or shape_of(a) != shape_of(b) or is_ragged(a) or is_sparse_matrix(a):
        return a is b
    return np.array_equal(to_numpy(a, gather=True), to_numpy(b, gather=True))
