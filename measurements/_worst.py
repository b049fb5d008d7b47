"""Finds the examples with the highest loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_count
from measurements._evaluation import NO_EXAMPLES, Dataset
from measurements._predictions import Classification, Classifier, HostArray, predictions_of, to_host
from oscilloscope.arrays import Tree

_Columns = dict[str, HostArray]


def _judged(task: Classification, result: Tree) -> tuple[_Columns, int]:
    """Returns a batch's columns, in which "example" counts from its start, and how many examples it has."""
    if not isinstance(result, tuple | list):
        losses = to_host(result)
        if losses.dtype.kind not in "fiub" or not losses.ndim or losses.size != len(losses):
            raise ValueError(
                f"The function gave the shape {losses.shape}; expected a loss for each example, or (scores, labels)."
            )
        rows = np.flatnonzero(~np.ma.getmaskarray(result) if np.ma.is_masked(result) else np.ones(len(losses)))
        return {"example": rows, "loss": losses.ravel()[rows].astype(np.float64)}, len(losses)
    found, size = predictions_of(result), len(result[1])
    if np.prod(np.shape(result[0])) != size * np.prod(found.scores.shape[1:]):
        raise ValueError("Each example has several labels. Let the function give one loss for each example instead.")
    names = np.array([*task.names(found.class_count, found.labels), None], object)
    logs = task.log_probabilities(found)
    return {
        "example": found.rows,
        "loss": 0 - logs[np.arange(len(logs)), found.labels],
        "label": names[found.labels],
        "predicted": names[np.where(np.isnan(logs).any(1), -1, logs.argmax(1))],
        "probability": np.exp(logs.max(1)),
    }, size


def _shown(given: Tree, size: int, rows: HostArray) -> _Columns:
    is_text = isinstance(given, list | tuple) and all(isinstance(x, str) for x in given)
    content = np.array(given, object) if is_text else to_host(given)
    if content.shape[:1] != (size,) or content.ndim not in (1, 3, 4):
        raise ValueError(f"`show` gave the shape {content.shape}; expected {size} pictures, texts or numbers.")
    if content.ndim == 1:
        return {"input": content[rows]}
    return {"pixels": content[rows] if content.ndim == 4 else content[rows, ..., None]}


def _worst_first(columns: _Columns, count: int) -> HostArray:
    losses = columns["loss"]
    return np.lexsort((-losses, ~np.isnan(losses)))[:count]


def _caption(row: dict[str, Any]) -> str:
    return f"{row['label']} as {row['predicted']}" if "label" in row else f"loss {row['loss']:.3g}"


def worst_examples(
    function: Classifier,
    dataset: Dataset,
    *,
    count: int = 16,
    show: Callable[[Tree], Tree] | None = None,
    classes: Sequence[object] | None = None,
    from_logits: bool = False,
    params: str = "params",
    max_batches: int | None = None,
) -> Measurement:
    """Finds a data set's examples with the highest loss, the worst first: `{"table": Table, "images": Image}`.

    Formula: the loss is −log of the true class's probability, unless the function gives its own. NaN is the worst, and
        of equal losses the earlier comes first. "example" counts from 0 through the data set.
    Reads: what `confusion_matrix` reads.
    Cost: one call of the function, and of `show`, for each batch. It waits for both, and keeps `count` examples.

    Args:
        function: Gives `(scores, labels)` as for `confusion_matrix`, or an array with a loss for each example.
        count: How many to keep.
        show: Gives a batch's pictures, which become "images", or its texts, which become the column "input".
            The other arguments are those of `confusion_matrix`.
    """
    task = Classification(function, dataset, classes, from_logits, params, max_batches)
    check_count(count, "count")
    if show is not None and not callable(show):
        raise TypeError(f"`show` must be a function of a batch, not {show!r}.")

    def measure(state: osc.State) -> Tree:
        worst: _Columns = {}
        seen = 0
        for batch, result in task.results(state):
            columns, size = _judged(task, result)
            if len(order := _worst_first(columns, count)):
                columns = {name: x[order] for name, x in columns.items()}
                columns |= {} if show is None else _shown(show(batch), size, columns["example"])
                columns["example"] += seen
                columns = {name: np.concatenate([worst[name], x]) if worst else x for name, x in columns.items()}
                order = _worst_first(columns, count)
                worst = {name: x[order] for name, x in columns.items()}
            seen += size
        if not worst:
            raise ValueError(NO_EXAMPLES)
        pixels = worst.pop("pixels", None)
        captions = [_caption(dict(zip(worst, row, strict=True))) for row in zip(*worst.values(), strict=True)]
        return {"table": osc.Table(worst), "images": None if pixels is None else osc.Image(pixels, captions)}

    return measure
