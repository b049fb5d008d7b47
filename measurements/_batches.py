"""Counts the examples in a batch."""

from typing import Any

from measurements._layers import shown
from oscilloscope import arrays


def has_rows(x: Any) -> bool:
    """False for a scalar, such as a random key, which belongs to the whole batch."""
    return bool(x.shape != ()) or getattr(x.shape, "rank", 0) is None


def example_count(batch: Any, advice: str) -> Any:
    """The length of the first axis, which all of the batch's arrays must share. It may be a tensor inside a graph."""
    found = {path: x for path, x in arrays.leaves(batch).items() if has_rows(x)}
    if not found:
        raise ValueError(f"The batch, a {type(batch).__name__}, holds no array with a row for each example. {advice}")
    known = {path: int(x.shape[0]) for path, x in found.items() if x.shape[0] is not None}
    if len(set(known.values())) > 1:
        lengths = shown(f"{path}: {length}" for path, length in known.items())
        raise ValueError(f"The arrays of the batch differ in their first axis: {lengths}. {advice}")
    return next(iter(known.values())) if known else arrays.ops_for(found).size(next(iter(found.values())), 0)
