"""Tables and curves that show how a classifier errs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_count
from measurements._evaluation import Dataset
from measurements._predictions import Classification, Classifier, HostArray, Predictions
from oscilloscope.arrays import Tree

_MAX_CLASSES = 1000
_MAX_POINTS, _MAX_CURVES = 500, 32
_TRUE, _UNDECIDED = "true \\ predicted", "(NaN)"
# Takes the thresholds from the highest down, and the true and false positives at each. Returns an area and columns.
_Curve = Callable[[HostArray, HostArray, HostArray], tuple[float, dict[str, HostArray]]]


def confusion_matrix(
    function: Classifier,
    dataset: Dataset,
    *,
    classes: Sequence[object] | None = None,
    from_logits: bool = False,
    params: str = "params",
    max_batches: int | None = None,
) -> Measurement:
    """Counts a data set's examples by true and predicted class: a `Table` with a row for each true class.

    Formula: the predicted class has the highest score. With one score an example, it is 1 above a probability of 0.5.
        Examples with a score of NaN are counted in a last column, "(NaN)".
    Reads: "params"; and `function` and `dataset`, if they are names of state entries.
    Cost: one call of the function for each batch, whose result it waits for.

    Args:
        function: Gives `(scores, labels)` for `(params, batch)`. Scores run along the last axis, or are one for each
            example, that of class 1. Here they may also be predicted classes, as integers. Labels are class numbers or
            one-hot, and masked ones are left out.
        dataset: As for `evaluate`.
        classes: The names of the classes. By default, their numbers.
        from_logits: Whether the scores are logits, and not probabilities.
        params: The state entry that is passed to the function.
        max_batches: Stops after this many batches.
    """
    task = Classification(function, dataset, classes, from_logits, params, max_batches)

    def measure(state: osc.State) -> osc.Table:
        pairs, count = [], len(task.classes or ())
        for found in task.batches(state):
            pairs.append((found.labels, task.predicted(found)))
            if found.scores.ndim == 1 and found.scores.dtype.kind != "f":
                count = max(count, 1 + int(np.max(pairs[-1])))
            else:
                count = found.class_count
        labels, predicted = np.concatenate(pairs, axis=1)
        if count > _MAX_CLASSES:
            raise ValueError(f"There are {count:,} classes, and a confusion matrix takes {_MAX_CLASSES:,}. Merge some.")
        names, counts = task.names(count, labels), np.zeros((count, count + 1), np.int64)
        np.add.at(counts, (labels, predicted), 1)
        columns = [
            *zip(names, counts.T[:-1], strict=True),
            *([(_UNDECIDED, counts[:, -1])] * bool(counts[:, -1].any())),
        ]
        return osc.Table({_TRUE: names, **dict(columns)}, chart="heatmap")

    if {_TRUE, _UNDECIDED} & set(task.classes or ()):
        raise ValueError(f"The table has its own use for the names {_TRUE!r} and {_UNDECIDED!r}. Rename the class.")
    return measure


def _thinned(columns: dict[str, HostArray]) -> dict[str, HostArray]:
    """Returns some points of a curve, evenly spaced along it."""
    x, y, *_ = columns.values()
    if len(x) <= _MAX_POINTS:
        return columns
    length = np.concatenate([[0], np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y)))])
    kept = np.unique([*np.searchsorted(length, np.linspace(0, length[-1], _MAX_POINTS - 1)), len(x) - 1])
    return {name: column[kept] for name, column in columns.items()}


def _one_class(curve: _Curve, area: str, scores: HostArray, is_positive: HostArray) -> dict[str, Tree]:
    if np.isnan(scores).any() or not is_positive.any():
        return {area: math.nan}
    order = np.argsort(-scores)
    scores = scores[order]
    ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
    true = np.cumsum(is_positive[order])[ends]
    value, columns = curve(np.append(np.inf, scores[ends]), np.append(0, true), np.append(0, ends + 1 - true))
    return {area: value, "curve": osc.Table(_thinned(columns), chart="line") if columns else None}


def _ranking_scores(task: Classification, found: Predictions) -> HostArray:
    if found.scores.ndim == 1:
        return found.scores.astype(np.float64)
    if not task.from_logits:
        task.probabilities(found)  # Logits would rank each class's examples differently.
        return found.scores.astype(np.float64)
    # Log-odds rank as probabilities do, and do not round to a tie where a model is sure.
    logs = task.log_probabilities(found)
    top = np.arange(len(logs)), logs.argmax(1)
    others = logs.copy()
    others[top] = -np.inf
    with np.errstate(all="ignore"):
        odds = logs - np.log1p(-np.exp(logs))
        odds[top] = logs[top] - np.logaddexp.reduce(others, axis=1)
    return np.asarray(odds)


def _curves(task: Classification, curve: _Curve, area: str) -> Measurement:
    def measure(state: osc.State) -> Tree:
        parts = [(_ranking_scores(task, found), found.labels) for found in task.batches(state)]
        scores, labels = map(np.concatenate, zip(*parts, strict=True))
        names = task.names(2 if scores.ndim == 1 else scores.shape[1], labels)
        if len(names) == 2:
            return _one_class(curve, area, scores if scores.ndim == 1 else scores[:, 1], labels == 1)
        each = {names[i]: _one_class(curve, area, scores[:, i], labels == i) for i in np.unique(labels)}
        mean = float(np.mean([one[area] for one in each.values()]))
        return {area: mean, "class": each if len(names) <= _MAX_CURVES else None}

    return measure


def _roc(thresholds: HostArray, true: HostArray, false: HostArray) -> tuple[float, dict[str, HostArray]]:
    if not false[-1]:
        return math.nan, {}
    x, y = false / false[-1], true / true[-1]
    area = float(np.diff(x) @ (y[1:] + y[:-1]) / 2)
    return area, {"false positive rate": x, "true positive rate": y, "threshold": thresholds}


def _precision_recall(thresholds: HostArray, true: HostArray, false: HostArray) -> tuple[float, dict[str, HostArray]]:
    recall, precision = true / true[-1], np.append(1, true[1:] / (true + false)[1:])
    return float(np.diff(recall) @ precision[1:]), {"recall": recall, "precision": precision, "threshold": thresholds}


def roc_curve(
    function: Classifier,
    dataset: Dataset,
    *,
    classes: Sequence[object] | None = None,
    from_logits: bool = False,
    params: str = "params",
    max_batches: int | None = None,
) -> Measurement:
    """Measures the ROC curve of a data set, and the area under it: `{"auc": number, "curve": Table}`.

    With more than two classes, "auc" is the mean over those that occur, each against the rest. For up to 32 classes,
    "class" then holds the result of each. The arguments are those of `confusion_matrix`.

    Formula: the true against the false positive rate at every threshold, and its area by trapezoids. The table keeps
        up to 500 points, and with `from_logits` its thresholds are log-odds. The area is NaN, and there is no curve,
        if a score is NaN or only one class occurs.
    Reads: what `confusion_matrix` reads.
    Cost: one call of the function for each batch, whose result it waits for and keeps; one sort for each class.
    """
    return _curves(Classification(function, dataset, classes, from_logits, params, max_batches), _roc, "auc")


def precision_recall_curve(
    function: Classifier,
    dataset: Dataset,
    *,
    classes: Sequence[object] | None = None,
    from_logits: bool = False,
    params: str = "params",
    max_batches: int | None = None,
) -> Measurement:
    """Measures the precision-recall curve of a data set and its area: `{"average_precision": number, "curve": Table}`.

    More than two classes are treated as by `roc_curve`. The arguments are those of `confusion_matrix`.

    Formula: precision P against recall R at every threshold, and Σ (Rₙ − Rₙ₋₁)·Pₙ. That is NaN, and there is no curve,
        if a score is NaN or no example is positive.
    Reads: what `confusion_matrix` reads.
    Cost: as `roc_curve`.
    """
    task = Classification(function, dataset, classes, from_logits, params, max_batches)
    return _curves(task, _precision_recall, "average_precision")


def calibration_curve(
    function: Classifier,
    dataset: Dataset,
    *,
    bins: int = 10,
    from_logits: bool = False,
    params: str = "params",
    max_batches: int | None = None,
) -> Measurement:
    """Measures how often a classifier is right against how sure it is: `{"error": number, "curve": Table}`.

    Formula: examples are binned by the probability of class 1, or with more than two classes by that of the predicted
        class. The table has each occupied bin's mean probability, how often that class was the true one, and its count.
        "error" is the expected calibration error: the mean gap between the two, weighted by count. It is NaN, and there
        is no curve, if a score is NaN.
    Reads: what `confusion_matrix` reads.
    Cost: one call of the function for each batch, whose result it waits for.

    Args:
        bins: How many bins of equal width. The other arguments are those of `confusion_matrix`.
    """
    task = Classification(function, dataset, None, from_logits, params, max_batches)
    check_count(bins, "bins")
    edges = np.linspace(0, 1, bins + 1)[1:-1]

    def measure(state: osc.State) -> Tree:
        totals = np.zeros((3, bins))
        for found in task.batches(state):
            task.names(found.class_count, found.labels)
            table = task.probabilities(found)
            chosen = np.ones(len(table), int) if found.class_count == 2 else table.argmax(1)
            sure = table[np.arange(len(table)), chosen]
            totals += [np.bincount(np.searchsorted(edges, sure), x, bins) for x in (sure, chosen == found.labels, None)]
        sure, right, count = totals[:, totals[2] > 0]
        if math.isnan(error := float(np.abs(sure - right).sum() / count.sum())):
            return {"error": error}
        columns = {"predicted probability": sure / count, "observed frequency": right / count}
        return {"error": error, "curve": osc.Table({**columns, "count": count.astype(int)}, chart="line")}

    return measure
