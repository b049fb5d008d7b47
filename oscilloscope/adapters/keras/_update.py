"""Turns the micro-batches of one optimizer update, and the replicas' parts of them, into state entries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from oscilloscope import arrays
from oscilloscope._scope.state import MissingState, Unavailable, lazy
from oscilloscope.adapters._accumulate import join_rows, scaled, weighted_sum
from oscilloscope.adapters._weighting import PartSize, UnknownWeights, size_of, weights_of
from oscilloscope.adapters.keras._loss import has_summed_loss
from oscilloscope.adapters.keras._trace import APPLIED, GRADS, LOSS_WEIGHTS, TRACKED, Observed
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._arithmetic import add, map_values

NOT_CAPTURED = (
    "that update was not captured, because it began before this fit, spans the end of the data, or was not known to "
    "be the last."
)
_NOT_ONCE = (
    "the model's train_step did not {} exactly once on this batch. If it accumulates gradients, give its factor "
    "as KerasCallback(scope, accumulation_steps=...)."
)
_ACTIONS = {APPLIED: "apply the optimizer", TRACKED: "update its loss metric"}
_UNWEIGHTED = (
    "it is unknown how to weight the micro-batches or replicas of this update, because {}. In train_step, give the "
    "number that the loss is a mean over: loss_tracker.update_state(loss, sample_weight=n)."
)


class MicroBatch(NamedTuple):
    """One run of `train_step`. `data` and `observed` have an item for each replica, or none if they were not had."""

    data: Sequence[Tree] = ()
    observed: Sequence[Observed] = ()
    updates: Callable[[], Tree] | None = None


@dataclasses.dataclass
class Update:
    """The micro-batches of one update.

    Attributes:
        count: How many it has had, which is more than `batches` holds if some were missed.
        grads: The mean of their gradients, as far as it is summed, if the optimizer accumulates.
        is_aligned: False if the optimizer may hold gradients from before its first batch.
    """

    count: int = 0
    batches: list[MicroBatch] = dataclasses.field(default_factory=list)
    grads: Mapping[str, Array] | None = None
    is_aligned: bool = True

    def keep(self, batch: MicroBatch, averaged_over: int | None) -> None:
        """Keeps a micro-batch, and adds its gradient to the mean if the optimizer averages over so many."""
        if averaged_over and batch.observed and _gradients(batch.observed[0]):
            self.grads = _add_gradients(self.grads or {}, list(batch.observed), 1 / averaged_over)
        # Only the last batch's arrays of the model's size are needed, so memory does not grow with their number.
        self.batches[-1:] = [*map(_without_gradients, self.batches[-1:]), batch]

    def entries(self, model: keras.Model, reasons: Mapping[str, str]) -> dict[str, Tree]:
        """Returns the state entries. `reasons` says why a key, or "all", cannot be supplied."""
        batches = self.batches
        is_whole = self.is_aligned and 0 < self.count == len(batches)
        if is_whole and all(batch.observed for batch in batches):
            last = batches[-1].observed[0]
            has_loss = all("loss" in batch.observed[0] for batch in batches)
            has_grads = self.grads is not None or any(key.startswith(GRADS) for key in last)
            no_grads = Unavailable(reasons["grads"])
            found = {
                "loss": lazy(lambda: self._loss(model, reasons)) if has_loss else Unavailable(reasons["loss"]),
                "grads": lazy(self._grads) if has_grads else no_grads,
                "learning_rate": lazy(self._learning_rate) if "learning_rate" in last else no_grads,
                "updates": lazy(batches[-1].updates) if batches[-1].updates else Unavailable(NOT_CAPTURED),
            }
        else:
            reason = reasons.get("all", NOT_CAPTURED) if self.count else "no update has been made yet."
            found = dict.fromkeys(("loss", "grads", "updates", "learning_rate", "batch"), Unavailable(reason))
        if is_whole and all(batch.data for batch in batches):
            found["batch"] = lazy(self._batch)
        return found

    def _grads(self) -> Tree:
        replicas = self.batches[-1].observed
        _check_once(replicas[0], APPLIED, "grads")
        if self.grads is not None:
            return dict(self.grads)
        is_plain = len(replicas) == 1 and "scale" not in replicas[0]
        return _gradients(replicas[0]) if is_plain else _add_gradients({}, list(replicas), 1.0)

    def _learning_rate(self) -> Array:
        _check_once(last := self.batches[-1].observed[0], APPLIED, "learning_rate")
        return last["learning_rate"]

    def _loss(self, model: keras.Model, reasons: Mapping[str, str]) -> Array:
        """Returns the mean of the parts' losses, each weighted by what it is a mean over."""
        parts = [part for batch in self.batches for part in batch.observed]
        for part in parts:
            _check_once(part, TRACKED, "loss")
        if len(parts) == 1:
            return parts[0]["loss"]
        try:
            if all(LOSS_WEIGHTS in part for part in parts):
                weights = _shared_by_terms([part[LOSS_WEIGHTS] for part in parts])
            elif LOSS_WEIGHTS in reasons:
                raise UnknownWeights(reasons[LOSS_WEIGHTS])
            else:
                sizes = [PartSize(size_of(part).lengths) for batch in self.batches for part in batch.data]
                counts = [1] * len(sizes) if has_summed_loss(model) else weights_of(sizes)
                weights = list(np.array(counts, np.float32)[:, None])
        except UnknownWeights as error:
            raise _unavailable("loss", _UNWEIGHTED.format(error.cause)) from None
        return _mean_loss([part["loss"] for part in parts], weights)

    def _batch(self) -> Tree:
        parts = [part for batch in self.batches for part in batch.data]
        if len(parts) > 1:
            parts = [part for part in parts if set(size_of(part).lengths) != {0}] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        try:
            for part in parts:
                shapes = [tuple(getattr(x, "shape", ())) for x in keras.tree.flatten(part) if x is not None]
                if () in shapes or len({shape[0] for shape in shapes}) > 1:
                    raise ValueError(f"Its parts can be joined only with one row for each example, not as {shapes}.")
            return keras.tree.map_structure(lambda *xs: None if xs[0] is None else join_rows(*xs), *parts)
        except ValueError as error:
            raise _unavailable("batch", str(error)) from None


def _unavailable(key: str, reason: str) -> MissingState:
    return MissingState(f"The entry {key!r} is not available: {reason}")


def _check_once(observed: Observed, counter: str, key: str) -> None:
    if counter in observed and arrays.to_numpy(observed[counter]) != 1:
        raise _unavailable(key, _NOT_ONCE.format(_ACTIONS[counter]))


def _gradients(observed: Observed) -> dict[str, Array]:
    return {key.removeprefix(GRADS): x for key, x in observed.items() if key.startswith(GRADS)}


def _without_gradients(batch: MicroBatch) -> MicroBatch:
    return MicroBatch(batch.data, [{k: x for k, x in one.items() if not k.startswith(GRADS)} for one in batch.observed])


@arrays.jit
def _add_gradients(total: Mapping[str, Array], replicas: list[Observed], share: float) -> dict[str, Array]:
    """Returns `total` plus a share of the replicas' unscaled gradients, which the optimizer sums with equal weights."""
    total = dict(total)
    for observed in replicas:
        for path, grad in _gradients(observed).items():
            if (scale := observed.get("scale")) is not None:
                grad = map_values(lambda x: x / ops.cast(scale, x.dtype), grad)
            total[path] = add(total[path], scaled(grad, share)) if path in total else scaled(grad, share)
    return total


def _shared_by_terms(weights: list[Array]) -> list[Array]:
    """Returns one weight for each part. With several terms, it waits for the device to see that they agree."""
    if weights[0].shape[0] == 1:
        return weights
    table = np.stack([arrays.to_numpy(part) for part in weights])
    table = table[:, table.any(0)] if table.any() else table + 1
    shares = table / table.sum(0)
    if not np.allclose(shares, shares[:, :1], rtol=1e-5):
        raise UnknownWeights("its terms are means over different things, as when only one is masked or summed")
    return list(table[:, :1])


@arrays.jit
def _mean_loss(losses: list[Array], weights: list[Array]) -> Array:
    weight = ops.concatenate(weights)
    weight = ops.where(ops.any(weight > 0), weight, 1.0)  # Keras's loss of a batch that is all padding is no NaN.
    return weighted_sum(losses, ops.unstack(weight / ops.sum(weight), len(losses)))
