"""Joins the parts of an update, which are micro-batches and replicas' shares of them, into one loss and one batch."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from oscilloscope import arrays
from oscilloscope._scope.state import MissingState
from oscilloscope.adapters.keras._seen import WEIGHTS, Seen

_STATE_THE_WEIGHT = (
    "In train_step, give the number that the loss is a mean over: loss_tracker.update_state(loss, sample_weight=n)."
)


def joined_loss(seen: Sequence[Seen], data: Sequence[Any], is_summed: bool, unweighable: str | None) -> Any:
    """The mean of the parts' losses, each weighted by what it is a mean over.

    Args:
        is_summed: Whether the compiled loss is a sum. It matters only if the step showed no weights.
        unweighable: Why the number of examples will not do in that case, if it will not.
    """
    if all(WEIGHTS in part for part in seen):
        weights = [part[WEIGHTS] for part in seen]
        if weights[0].shape[0] > 1:
            weights = _shared_by_terms(weights)
    elif unweighable:
        raise _unweighted(unweighable)
    else:
        alike = len({str(_shapes(part)) for part in data}) == 1
        sizes = [1 if is_summed or alike else _examples(part) for part in data]
        if None in sizes:
            raise _unweighted(f"the arrays of a batch differ in length, {_shapes(data[sizes.index(None)])}")
        weights = list(np.array(sizes, np.float32)[:, None])
    return _weighted_mean([part["loss"] for part in seen], weights)


def _shared_by_terms(weights: Sequence[Any]) -> list[Any]:
    """One weight for each part, if every term of the loss weighs the parts alike. Waits for the device."""
    table = np.stack([arrays.to_numpy(part) for part in weights])
    table = table[:, table.any(0)] if table.any() else table + 1
    shares = table / table.sum(0)
    if not np.allclose(shares, shares[:, :1], rtol=1e-5):
        raise _unweighted("its terms are means over different things, as when one is masked or summed and one is not")
    return list(table[:, :1])


def _unweighted(reason: str) -> MissingState:
    return MissingState(
        "The entry 'loss' is not available: it is unknown how to weight the micro-batches or replicas of this "
        f"update, because {reason}. {_STATE_THE_WEIGHT}"
    )


@arrays.jit
def _weighted_mean(losses: list[Any], weights: list[Any]) -> Any:
    loss, weight = ops.cast(ops.stack(losses), "float32"), ops.concatenate(weights)
    weight = ops.where(ops.any(weight > 0), weight, 1.0)
    # A mean over nothing may be NaN.
    return ops.sum(ops.where(weight > 0, loss, 0.0) * weight) / ops.sum(weight)


def joined_batch(parts: Sequence[Any]) -> Any:
    parts = [part for part in parts if _examples(part) != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shapes = [_shapes(part) for part in parts]
    has_rows = all({shape[:1] for shape in _shapes(part)} == {(_examples(part),)} for part in parts)
    if not has_rows or len({tuple(shape[1:] for shape in part) for part in shapes}) > 1:
        raise MissingState(
            f"The entry 'batch' is not available: its parts have the shapes {shapes}. They can be joined only if "
            "every array has one row for each example, and rows of the same shape in every part."
        )
    return keras.tree.map_structure(lambda *leaves: None if leaves[0] is None else _concatenate(leaves), *parts)


def _concatenate(leaves: Sequence[Any]) -> Any:
    if hasattr(leaves[0], "row_splits"):
        import tensorflow as tf

        return tf.concat(leaves, 0)  # Keras would pad them.
    return ops.concatenate(list(leaves))


def _shapes(data: Any) -> list[tuple[int | None, ...]]:
    return [tuple(getattr(leaf, "shape", ())) for leaf in keras.tree.flatten(data) if leaf is not None]


def _examples(data: Any) -> int | None:
    """The length that a batch's arrays share, or None."""
    lengths = {x.shape[0] for x in arrays.example_arrays(data)}
    return lengths.pop() if len(lengths) == 1 else None
