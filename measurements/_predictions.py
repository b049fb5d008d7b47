"""Collects a classifier's scores and labels over a data set, and checks them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from measurements._define import check_flag
from measurements._evaluation import NO_EXAMPLES, Dataset, batches_of, check_evaluation
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree

# Gives `(scores, labels)` for `(params, batch)`, or is the name of the state entry that does.
Classifier: TypeAlias = str | Callable[[Tree, Tree], Tree]
HostArray: TypeAlias = NDArray[Any]
# How far rounding to bfloat16 may take probabilities from a sum of 1.
_SLACK = 0.02


class Predictions(NamedTuple):
    """What a classifier says of some examples.

    Attributes:
        scores: A row for each example, with a score for each class; or one score for each, which is that of class 1.
        labels: Each example's class.
        rows: Each example's place in its batch, since those with a masked label are left out.
    """

    scores: HostArray
    labels: HostArray
    rows: HostArray

    @property
    def class_count(self) -> int:
        return 2 if self.scores.ndim == 1 else int(self.scores.shape[1])


def _class_numbers(given: HostArray, what: str) -> HostArray:
    if given.dtype.kind not in "fiub" or not np.all((given >= 0) & (given < 2**31) & (np.floor(given * 1.0) == given)):
        raise ValueError(
            f"The {what} must be class numbers, from 0. Leave out examples to ignore, or mask their labels."
        )
    return given.astype(np.int64)


def _by_example(scores: HostArray, labels: HostArray) -> tuple[HostArray, HostArray]:
    """Returns scores of shape (n,) or (n, classes), and labels of shape (n,)."""
    shapes = f"The scores have the shape {scores.shape}, and the labels {labels.shape}."
    scores, labels = (x[..., 0] if x.ndim > 1 and x.shape[-1] == 1 else x for x in (scores, labels))
    if scores.shape == labels.shape and (scores.ndim == 1 or scores.dtype.kind in "iub"):
        if scores.ndim == 1:
            return scores, labels
        raise ValueError(f"{shapes} Flatten predicted classes and their labels.")
    if scores.shape == labels.shape and scores.ndim:
        is_masked = np.isnan(labels.sum(-1))
        if not (is_masked | (np.isin(labels, (0, 1)).all(-1) & (labels.sum(-1) == 1))).all():
            raise ValueError(f"{shapes} Such labels must be one-hot. If each entry is a yes or no, flatten both.")
        labels = np.where(is_masked, np.nan, labels.argmax(-1))
    if not labels.ndim or scores.shape[:-1] != labels.shape:
        raise ValueError(f"{shapes} Give a label for each example, and its scores along the last axis.")
    return scores.reshape(-1, scores.shape[-1]), labels.ravel()


def to_host(x: Array) -> HostArray:
    return np.asarray(x) if isinstance(x, list | tuple) else arrays.to_numpy(x)


def predictions_of(result: Tree) -> Predictions:
    """Checks what the function gave for one batch. Scores that are integers stay so."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The function gave a {type(result).__name__}; expected the pair (scores, labels).")
    scores, labels = map(to_host, result)
    if scores.dtype.kind not in "fiub" or labels.dtype.kind not in "fiub":
        raise TypeError("The scores and labels must be numbers. Give the names of the classes as `classes`.")
    scores, labels = _by_example(scores, labels)
    rows = np.flatnonzero(~np.isnan(labels) if np.ma.is_masked(result[1]) else np.ones(len(labels)))
    return Predictions(scores[rows], _class_numbers(labels[rows], "labels"), rows)


class Classification:
    """The arguments that the measurements of a classifier share."""

    def __init__(
        self,
        function: Classifier,
        dataset: Dataset,
        classes: Sequence[object] | None,
        from_logits: bool,
        params: str,
        max_batches: int | None,
    ) -> None:
        check_evaluation(function, dataset, params, max_batches)
        check_flag(from_logits, "from_logits")
        if isinstance(classes, str | int):
            raise TypeError(f"`classes` must be a list with a name for each class, not {classes!r}.")
        self.classes = None if classes is None else [str(name) for name in classes]
        if self.classes is not None and not 2 <= len(set(self.classes)) == len(self.classes):
            raise ValueError("`classes` must hold two names or more, each once.")
        self.from_logits = from_logits
        self._function, self._dataset, self._params, self._max_batches = function, dataset, params, max_batches

    def results(self, state: osc.State) -> Iterator[tuple[Tree, Tree]]:
        """Yields each batch, and what the function gives for it."""
        function, data = (state[x] if isinstance(x, str) else x for x in (self._function, self._dataset))
        weights = state[self._params]
        for batch in batches_of(data, weights, self._max_batches):
            with arrays.transfers_allowed():  # The data set is often on the host.
                result = function(weights, batch)
            yield batch, result

    def batches(self, state: osc.State) -> Iterator[Predictions]:
        """Yields the predictions of each batch that has examples, and raises if none has."""
        shape = None
        for _, result in self.results(state):
            if len((found := predictions_of(result)).labels):
                if shape not in (None, found.scores.shape[1:]):
                    raise ValueError("The batches differ in their number of classes.")
                shape = found.scores.shape[1:]
                yield found
        if shape is None:
            raise ValueError(NO_EXAMPLES)

    def names(self, count: int, labels: HostArray) -> list[str]:
        """Returns the names of `count` classes, and raises if `classes` or a label does not fit them."""
        if self.classes is not None and len(self.classes) != count:
            raise ValueError(f"`classes` has {len(self.classes)} names, and the data has {count} classes.")
        if labels.max(initial=0) >= count:
            raise ValueError(f"A label is {labels.max()}, and the scores are for classes 0 to {count - 1}.")
        return self.classes or [str(index) for index in range(count)]

    def log_probabilities(self, found: Predictions) -> HostArray:
        """Returns a row for each example, and a column for each class. It is exact where a softmax rounds to 0."""
        scores = found.scores.astype(np.float64)
        with np.errstate(all="ignore"):
            if not self.from_logits:
                return np.asarray(np.log(self.probabilities(found)))
            if scores.ndim == 1:
                return -np.logaddexp(0, np.stack([scores, -scores], 1))
            scores -= scores.max(1, keepdims=True)
            return np.asarray(scores - np.log(np.exp(scores).sum(1, keepdims=True)))

    def probabilities(self, found: Predictions) -> HostArray:
        """Returns a row for each example, and a column for each class. NaN is passed on."""
        if self.from_logits:
            return np.asarray(np.exp(self.log_probabilities(found)))
        scores = found.scores.astype(np.float64)
        table = np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores
        if (table < -1e-6).any() or (np.abs(table.sum(1) - 1) > _SLACK).any():
            raise ValueError("The scores are not probabilities, which sum to 1. For logits, pass from_logits=True.")
        return np.asarray(table.clip(0, 1))

    def predicted(self, found: Predictions) -> HostArray:
        """Returns each example's predicted class, or -1 where a score is NaN."""
        scores = found.scores
        if scores.ndim == 2:
            return np.where(np.isnan(scores).any(1), -1, scores.argmax(1))
        if scores.dtype.kind != "f":
            return _class_numbers(scores, "predictions")
        is_positive = scores > 0 if self.from_logits else self.probabilities(found)[:, 1] > 0.5
        return np.where(np.isnan(scores), -1, is_positive)
