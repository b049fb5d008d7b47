"""Turns the micro-batches of one optimizer update, and the replicas' parts of them, into state entries."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from oscilloscope import arrays
from oscilloscope._scope.state import Entries, MissingState, Unavailable, lazy
from oscilloscope.adapters._accumulate import join_rows, join_taps, weighted_sum
from oscilloscope.adapters._tap_readers import NOT_ASKED, TAP_KEYS
from oscilloscope.adapters._weighting import PartSize, UnknownWeights, size_of, weights_of
from oscilloscope.adapters.keras._loss import has_summed_loss
from oscilloscope.adapters.keras._optimizers import Optimizers
from oscilloscope.adapters.keras._trace import (
    APPLIED,
    GRADS,
    INNER_MEANS,
    LOSS_WEIGHTS,
    MEANS,
    RATES,
    TRACKED,
    Observed,
    accumulation_of_group,
    by_group,
    scalars_of,
)
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._arithmetic import add, map_values, scaled

NOT_CAPTURED = (
    "that update was not captured, because it began before this fit, spans the end of the data, or was not known to "
    "be the last."
)
_NOT_ONCE = (
    "the model's train_step did not {} exactly once on this batch. If it accumulates gradients, give its factor "
    "as KerasCallback(scope, accumulation_steps=...)."
)
_NONE_APPLIED = "the step applied no optimizer on this batch. If it accumulates gradients, pass accumulation_steps=."
_UNORDERED = (
    "the step updates one weight in two places, at least one of them in a branch, a loop or an inner compiled "
    "function, so it is unknown which came last."
)
_SEVERAL_RATES = Unavailable("the step has several optimizers. Read 'learning_rates'.")
_NO_MEANS = Unavailable("the model's train_step gives no value to a keras.metrics.Mean, and logs none of this batch.")
_KEYS = ("loss", "batch_logs", "grads", "updates", "learning_rate", "learning_rates", "batch", *TAP_KEYS)
_NO_TAPS = dict.fromkeys(TAP_KEYS, NOT_ASKED)
_ACTIONS = {APPLIED: "apply the optimizer", TRACKED: "update its loss metric"}
_UNWEIGHTED = (
    "it is unknown how to weight the micro-batches or replicas of this update, because {}. In train_step, give the "
    "number that the loss is a mean over: loss_tracker.update_state(loss, sample_weight=n)."
)


class MicroBatch(NamedTuple):
    """One run of `train_step`. The sequences have an item for each replica, or none if they were not had.

    Attributes:
        counts_gradients: False if only its scalars were kept, so that its update's gradients are unknown.
    """

    data: Sequence[Tree] = ()
    observed: Sequence[Observed] = ()
    updates: Callable[[], Tree] | None = None
    taps: Sequence[Entries] = ()
    counts_gradients: bool = True

    def without_gradients(self) -> "MicroBatch":
        return self._replace(observed=list(map(scalars_of, self.observed)), updates=None)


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

    @property
    def is_whole(self) -> bool:
        """Whether all of its micro-batches were kept."""
        return self.is_aligned and 0 < self.count == len(self.batches)

    def keep(self, batch: MicroBatch, per_update: int, by_optimizer: bool) -> None:
        """Keeps a micro-batch, and adds to the mean the gradients of each optimizer that averages over the update."""
        averaged = [
            group
            for observed in batch.observed
            for prefix, group in by_group(observed).items()
            if (accumulation_of_group(prefix) == per_update and _has_run(group) if prefix else by_optimizer)
        ]
        if any(map(_gradients, averaged)):
            self.grads = _add_gradients(self.grads or {}, averaged, 1 / per_update)
        # Only the last batch's arrays of the model's size are needed, so memory does not grow with their number.
        self.batches[-1:] = [*map(MicroBatch.without_gradients, self.batches[-1:]), batch]

    def entries(
        self, model: keras.Model, optimizers: Optimizers, reasons: Mapping[str, str], shares: bool
    ) -> dict[str, Tree]:
        """Returns the state entries. `reasons` says why a key, or "all", cannot be supplied. `shares` is as below."""
        batches = self.batches
        if self.is_whole and all(batch.observed for batch in batches):
            has_loss = all("loss" in batch.observed[0] for batch in batches)
            read_loss = functools.partial(self._loss, model, reasons) if has_loss else None
            has_means = has_loss or any(key.startswith((MEANS, INNER_MEANS)) for key in batches[-1].observed[0])
            found = {
                "loss": lazy(read_loss) if read_loss else Unavailable(reasons["loss"]),
                "batch_logs": lazy(lambda: self._batch_logs(read_loss)) if has_means else _NO_MEANS,
                **self.optimizer_entries(optimizers, Unavailable(reasons["grads"])),
                "updates": lazy(batches[-1].updates) if batches[-1].updates else Unavailable(NOT_CAPTURED),
                "batch": Unavailable(NOT_CAPTURED),
                **self.tap_entries(shares),
            }
            if not all(batch.counts_gradients for batch in batches):
                found["grads"] = Unavailable(NOT_CAPTURED)
        else:
            reason = reasons.get("all", NOT_CAPTURED) if self.count else "no update has been made yet."
            found = dict.fromkeys(_KEYS, Unavailable(reason))
        if self.is_whole and all(batch.data for batch in batches):
            found["batch"] = lazy(self._batch)
        return found

    def tap_entries(self, shares: bool) -> Entries:
        """Returns the activations and their gradients. With `shares`, those are yet to be divided among the batches."""
        if not all(batch.taps for batch in self.batches):
            return _NO_TAPS
        parts = [part for batch in self.batches for part in batch.taps]
        refusals = {key: x for part in reversed(parts) for key, x in part.items() if type(x) is Unavailable}
        each = [1 / self.count] * len(parts) if shares and self.count > 1 else None
        return _NO_TAPS | refusals | join_taps(parts, each)

    def optimizer_entries(self, optimizers: Optimizers, missing: Unavailable) -> dict[str, Tree]:
        """Returns `grads`, `learning_rate` and `learning_rates`, of an update that is whole."""
        replicas = [by_group(observed) for observed in self.batches[-1].observed] or [{}]
        keys = [key for group in replicas[0].values() for key in group]
        rates = {key for key in keys if key == "learning_rate" or key.startswith(RATES)}
        has_grads = self.grads is not None or any(key.startswith(GRADS) for key in keys)
        found = {
            "grads": lazy(lambda: self._grads(replicas, optimizers)) if has_grads else missing,
            "learning_rates": lazy(lambda: _rates(replicas[0], optimizers)) if rates else missing,
        }
        # A hand-written step may apply its optimizers in turn, and their rates must not make one series.
        is_one = len(rates) == 1 and not (optimizers.main is None and optimizers.are_several)
        if "learning_rate" in rates or is_one:
            key = "learning_rate" if "learning_rate" in rates else rates.pop()
            return found | {"learning_rate": lazy(lambda: _rate(replicas[0], key))}
        return found | {"learning_rate": _SEVERAL_RATES if rates else missing}

    def _grads(self, replicas: list[dict[str, Observed]], optimizers: Optimizers) -> Tree:
        ran = _that_ran(replicas[0], "grads")
        if list(replicas[0]) == [""] and self.grads is not None:
            return dict(self.grads)
        parts = [groups[prefix] for groups in replicas for prefix in ran if prefix in groups]
        if len(replicas) == 1 and not any("scale" in part for part in parts):
            grads = {path: x for part in parts for path, x in _gradients(part).items()}
        else:
            grads = _add_gradients({}, parts, 1.0)
        if len(ran) > 1 and len(grads) < sum(len(_gradients(replicas[0][prefix])) for prefix in ran):
            raise _unavailable("grads", _UNORDERED)
        grads |= self.grads or {}
        return (
            grads
            if list(ran) == [""]
            else {path: grads[path] for path in optimizers.paths.named if path in grads} | grads
        )

    def _batch_logs(self, read_loss: Callable[[], Array] | None) -> dict[str, Array]:
        """Returns what each running mean would show if it had been given only this update's batches."""
        terms: dict[str, list[Array]] = {}
        for part in (part for batch in self.batches for part in batch.observed):
            for key, x in part.items():
                # An inner trace may not have run.
                if key.startswith(MEANS) or (key.startswith(INNER_MEANS) and arrays.to_numpy(x)[1]):
                    terms.setdefault(key.partition("/")[2], []).append(x)
        logs = dict(sorted(_means(terms).items())) if terms else {}
        return {"loss": read_loss(), **logs} if read_loss and "loss" not in logs else logs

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


def _has_run(group: Observed) -> bool:
    """Waits for the device if the optimizer is applied in an inner trace."""
    return APPLIED not in group or bool(arrays.to_numpy(group[APPLIED]))


def _that_ran(groups: dict[str, Observed], key: str) -> dict[str, Observed]:
    """Returns the groups that were applied in this step."""
    if list(groups) == [""]:
        _check_once(groups[""], APPLIED, key)
        return groups
    if ran := {prefix: group for prefix, group in groups.items() if _has_run(group)}:
        return ran
    raise _unavailable(key, _NONE_APPLIED)


def _rate(groups: dict[str, Observed], key: str) -> Array:
    if rates := [group[key] for group in _that_ran(groups, "learning_rate").values() if key in group]:
        return rates[-1]
    raise _unavailable("learning_rate", "model.optimizer was not applied on this batch. Read 'learning_rates'.")


def _rates(groups: dict[str, Observed], optimizers: Optimizers) -> dict[str, Array]:
    return {
        optimizers.name(optimizers.main) if key == "learning_rate" else key.removeprefix(RATES): x
        for group in _that_ran(groups, "learning_rates").values()
        for key, x in group.items()
        if key == "learning_rate" or key.startswith(RATES)
    }


@arrays.jit
def _means(terms: dict[str, list[Array]]) -> dict[str, Array]:
    return {name: ops.divide_no_nan(*ops.unstack(sum(parts[1:], parts[0]), 2)) for name, parts in terms.items()}


def _gradients(observed: Observed) -> dict[str, Array]:
    return {key.removeprefix(GRADS): x for key, x in observed.items() if key.startswith(GRADS)}


@arrays.jit
def _add_gradients(total: Mapping[str, Array], groups: list[Observed], share: float) -> dict[str, Array]:
    """Returns `total` plus a share of the groups' unscaled gradients. An optimizer sums those of its replicas."""
    total = dict(total)
    for observed in groups:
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
