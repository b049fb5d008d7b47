"""Turns batches, and the replicas' parts of them, into optimizer updates and their state entries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from oscilloscope import arrays
from oscilloscope._scope.state import MissingState, Unavailable, lazy
from oscilloscope._util.classes import is_a
from oscilloscope.adapters.keras._parts import joined_batch, joined_loss
from oscilloscope.adapters.keras._seen import APPLIED, GRADS, TRACKED, WEIGHTS, Seen

KEYS = ("loss", "grads", "updates", "learning_rate", "batch")
NOT_CAPTURED = (
    "that update was not captured, because it began before this fit, spans the end of the data, or was not known to "
    "be the last."
)
_WRONG_FACTOR = (
    "the model's train_step did not {} exactly once on this batch. If it accumulates gradients, give its factor "
    "as KerasCallback(scope, accumulation_steps=...)."
)


class Batch(NamedTuple):
    """One run of `train_step`. `data` and `seen` have an item for each replica, or none if they were not had."""

    data: Sequence[Any] = ()
    seen: Sequence[Seen] = ()
    updates: Callable[[], Mapping[str, Any]] | None = None


@dataclasses.dataclass
class Update:
    """The batches of one update.

    Attributes:
        size: How many it has had, which is more than `batches` holds if some were missed.
        total: The sum of their gradients, if the optimizer accumulates.
        is_aligned: False if the optimizer may hold gradients from before its first batch.
    """

    size: int = 0
    batches: list[Batch] = dataclasses.field(default_factory=list)
    total: Mapping[str, Any] | None = None
    is_aligned: bool = True

    @property
    def is_whole(self) -> bool:
        return self.is_aligned and 0 < self.size == len(self.batches)

    @property
    def is_captured(self) -> bool:
        return self.is_whole and all(batch.seen for batch in self.batches)

    def entries(self, why: Mapping[str, str], is_summed: Callable[[], bool]) -> dict[str, Any]:
        """The state entries. `why` gives the reason for a key that the backend cannot supply."""
        batches = self.batches
        if not self.is_captured:
            reason = why.get("all", NOT_CAPTURED) if self.size else "no update has been made yet."
            found: dict[str, Any] = dict.fromkeys(KEYS, Unavailable(reason))
        else:
            seen = batches[-1].seen[0]
            has_loss = all("loss" in batch.seen[0] for batch in batches)
            has_grads = self.total is not None or any(key.startswith(GRADS) for key in seen)
            no_grads = Unavailable(why["grads"])
            found = {
                "loss": lazy(lambda: self._loss(is_summed, why)) if has_loss else Unavailable(why["loss"]),
                "grads": lazy(self._grads) if has_grads else no_grads,
                "learning_rate": lazy(self._learning_rate) if "learning_rate" in seen else no_grads,
                "updates": lazy(batches[-1].updates) if batches[-1].updates else Unavailable(NOT_CAPTURED),
            }
        if self.is_whole and all(batch.data for batch in batches):
            found["batch"] = lazy(lambda: joined_batch([part for batch in batches for part in batch.data]))
        return found

    def _loss(self, is_summed: Callable[[], bool], why: Mapping[str, str]) -> Any:
        parts = [seen for batch in self.batches for seen in batch.seen]
        for seen in parts:
            _check_once(seen, TRACKED, "loss", "update its loss metric")
        if len(parts) == 1:
            return parts[0]["loss"]
        data = [part for batch in self.batches for part in batch.data]
        return joined_loss(parts, data, is_summed(), why.get(WEIGHTS))

    def _grads(self) -> Any:
        seen = self.batches[-1].seen
        _check_once(seen[0], APPLIED, "grads", "apply the optimizer")
        if self.total is not None:
            return _divided(self.total, np.asarray(self.size, np.float32))
        return _gradients(seen[0]) if len(seen) == 1 and "scale" not in seen[0] else _reduced(list(seen), None)

    def _learning_rate(self) -> Any:
        seen = self.batches[-1].seen[0]
        _check_once(seen, APPLIED, "learning_rate", "apply the optimizer")
        return seen["learning_rate"]


class Window:
    """Groups a model's batches into updates.

    Args:
        size: The batches in an update.
        averages: Whether the optimizer accumulates, and so sees the gradient of each batch.
        applications: Reads how many batches the optimizer has taken; given if loss scaling may withhold some.

    Attributes:
        completed: The number of updates so far.
        last: The latest of them.
        open: The one under way.
    """

    def __init__(self, size: int = 1, averages: bool = False, applications: Callable[[], int] | None = None) -> None:
        self.size = size
        self.averages = averages
        self.applications = applications
        self.completed = 0
        self.last = Update()
        self.open = Update()
        self.taken = 0
        self._withheld = Update()

    def add(self, batch: Batch, captured: bool) -> None:
        if self.size == 1:
            self.completed += 1
            self.last = Update(1, [batch])
            return
        update = self.open
        if self.applications is not None:
            # The optimizer waits for a further batch in place of one that overflowed. Those batches make up
            # attempted updates of their own, so that steps go on even if every batch overflows.
            before, self.taken = self.taken, self.applications()
            update = self.open if self.taken != before else self._withheld
        update.size += 1
        if captured and batch.seen and self.averages and _gradients(batch.seen[0]):
            update.total = _reduced(list(batch.seen), update.total)
        if captured:
            # Only the last batch's arrays of the model's size are needed, so memory does not grow with the factor.
            update.batches[-1:] = [_slimmed(earlier) for earlier in update.batches[-1:]]
            update.batches.append(batch)
        if update.size == self.size:
            self.completed += 1
            self.last = update
            if update is self.open:
                self.open = Update()
            else:
                self._withheld = Update()

    def follow(self, taken: int) -> None:
        """Takes the optimizer's count of batches. Before Keras 3.16, TensorFlow adds one when the data runs out."""
        self.taken = taken
        if self.averages and taken % self.size != self.open.size:
            self.open = Update(taken % self.size, is_aligned=False)

    def pass_over(self, count: int) -> None:
        """Counts batches of which nothing was seen."""
        done, left = divmod(self.open.size + count, self.size)
        if count:
            self.completed += done
            self.open = Update(left)
        if done:
            self.last = Update(self.size)


def _slimmed(batch: Batch) -> Batch:
    return Batch(batch.data, [{key: seen[key] for key in seen if not key.startswith(GRADS)} for seen in batch.seen])


def _check_once(seen: Seen, counter: str, key: str, action: str) -> None:
    if counter in seen and arrays.to_numpy(seen[counter]) != 1:
        raise MissingState(f"The entry {key!r} is not available: {_WRONG_FACTOR.format(action)}")


def _gradients(seen: Seen) -> dict[str, Any]:
    return {key.removeprefix(GRADS): value for key, value in seen.items() if key.startswith(GRADS)}


def _is_sliced(x: Any) -> bool:
    return is_a(x, "tensorflow", "IndexedSlices")


def _divide(x: Any, by: Any) -> Any:
    if _is_sliced(x):
        return type(x)(_divide(x.values, by), x.indices, x.dense_shape)
    return x / ops.cast(by, x.dtype)


def _sum(terms: Sequence[Any]) -> Any:
    first = terms[0]
    if all(map(_is_sliced, terms)):
        values, indices = ops.concatenate([x.values for x in terms]), ops.concatenate([x.indices for x in terms])
        return type(first)(values, indices, first.dense_shape)
    return sum(terms[1:], first)


@arrays.jit
def _reduced(replicas: list[Seen], total: Mapping[str, Any] | None) -> dict[str, Any]:
    """The unscaled sum over the replicas, as the optimizer forms it, added to `total`."""
    terms = {path: [grad] for path, grad in (total or {}).items()}
    for seen in replicas:
        for path, grad in _gradients(seen).items():
            terms.setdefault(path, []).append(_divide(grad, seen["scale"]) if "scale" in seen else grad)
    return {path: _sum(group) for path, group in terms.items()}


@arrays.jit
def _divided(grads: Mapping[str, Any], by: Any) -> dict[str, Any]:
    return {path: _divide(grad, by) for path, grad in grads.items()}
