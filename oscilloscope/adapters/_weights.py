"""How much each part of a batch counts, when the parts are micro-batches or the shares of replicas."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from oscilloscope._scope.state import Lazy
from oscilloscope._util.classes import is_a
from oscilloscope.arrays._batches import example_arrays, shape_of
from oscilloscope.arrays._transfer import to_numpy
from oscilloscope.arrays.backends._objects import is_ragged, is_sparse_matrix

Size = Callable[[Any], Any] | None
# The length of each array of one part, any of which may be its number of examples; or else the one weight given.
Lengths = tuple[Any, ...]


_PASS_SIZE = (
    "Pass `size=`, a function that gives the weight of a batch, such as its number of examples or of real tokens; or "
    'return as "batch" only what has a row for each example.'
)


class UnknownWeights(ValueError):
    def __init__(self, cause: str, advice: str = _PASS_SIZE) -> None:
        super().__init__(f"{cause} {advice}")


def check_size(size: Any) -> None:
    if size is not None and not callable(size):
        raise TypeError(f"size must be a function that gives the weight of a batch, not {size!r}.")


def as_weight(size: Any) -> float:
    weight = to_numpy(size)
    if weight.size != 1 or weight.dtype.kind not in "fiub" or not 0 <= weight.item() < math.inf:
        raise ValueError(f"size must give one finite number, 0 or more, not {weight!r}.")
    return float(weight.item())


def batch_of(state: Mapping[str, Any], args: Sequence[Any]) -> Any:
    """The state's "batch", or else the step's only argument, or else the tuple of its arguments."""
    if "batch" in state and type(state["batch"]) is not Lazy:
        return state["batch"]
    return args[0] if len(args) == 1 else tuple(args)


def arrays_with_rows(batch: Any) -> list[Any]:
    """The arrays that may have a row for each example. A variable among a step's arguments is a weight."""
    return [x for x in example_arrays(batch) if not is_a(x, "tensorflow", "Variable")]


def _is_same(a: Any, b: Any) -> bool:
    if a is b or shape_of(a) != shape_of(b) or is_ragged(a) or is_sparse_matrix(a):
        return a is b
    return np.array_equal(to_numpy(a, gather=True), to_numpy(b, gather=True))


def weights_of(parts: Sequence[Lengths], sources: Sequence[Sequence[Any]] = ()) -> list[Any]:
    """A weight for each part. `sources` are the arrays whose lengths these are, where they are at hand."""
    if all(len(set(lengths)) == 1 for lengths in parts):
        return [lengths[0] for lengths in parts]
    if len(set(parts)) == 1:
        return [1.0] * len(parts)  # Whichever array counts the examples, the parts are of one size.
    if len(set(map(len, sources))) == 1:
        # An array with the same contents in every part, such as a table of class weights, holds no examples.
        own = [i for i, xs in enumerate(zip(*sources, strict=True)) if not all(_is_same(xs[0], x) for x in xs[1:])]
        if own:
            return weights_of([tuple(lengths[i] for i in own) for lengths in parts])
    shown = [[int(n) for n in lengths[:8]] for lengths in dict.fromkeys(parts)]
    raise UnknownWeights(f"The parts of this batch have arrays of the lengths {shown}, so their weights are unknown.")
