"""Counts the examples in a batch."""

from measurements._layers import abbreviated
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree


def example_count(batch: Tree, advice: str) -> int | Array:
    """Returns the length that the batch's arrays must share. It may be a tensor inside a graph."""
    found = arrays.example_arrays(batch)
    known = {int(x.shape[0]) for x in found if x.shape[0] is not None}
    if len(known) > 1:
        shapes = abbreviated(f"{path}: {x.shape}" for path, x in arrays.leaves(batch).items())
        raise ValueError(f"The arrays of the batch differ in their first axis, {sorted(known)}: {shapes}. {advice}")
    if known:
        return known.pop()
    for x in filter(arrays.is_array, found):
        return arrays.ops_for(x).size(x, 0)
    raise ValueError(f"The batch, a {type(batch).__name__}, holds no array with a row for each example. {advice}")
