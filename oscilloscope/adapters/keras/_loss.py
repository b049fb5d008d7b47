"""Finds a batch's loss in a `train_step`, and what the batch counts for beside the others of its update."""

import math
from collections.abc import Iterator, Mapping

import keras
from keras import ops

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._trace import INNER_MEANS, LOSS_WEIGHTS, MEANS, TRACKED, Observed, Trace
from oscilloscope.adapters.keras._trackers import (
    MeanUpdate,
    Trackers,
    holds_batch_loss,
    is_among,
    is_dense,
    is_plain_mean,
    rank,
)
from oscilloscope.arrays import Array, Tree

_TRACK_IT = "Pass the loss once to a keras.metrics.Mean named 'loss', and give that metric nothing else."
NO_LOSS = f"the model's train_step does not show its loss, or shows only what may be a running mean. {_TRACK_IT}"
NOT_A_LOSS = (
    "gives labels or predictions, or another metric's result, to the metric that is logged as 'loss', as "
    f"compiled_metrics.update_state and metric.update_state(y, y_pred) over all of self.metrics do. {_TRACK_IT}"
)
_UNDIVIDED = (
    "it is unknown whether the loss of the model's train_step is already divided among the replicas. Reduce it to "
    "a scalar in self.compute_loss, and track that result as it is."
)
_MASKED = "the model's train_step masks or weights its loss where the total weight cannot be seen"
_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


def has_summed_loss(model: keras.Model) -> bool:
    """Returns whether the compiled loss has a term that is a sum over the examples, not a mean."""
    return any(getattr(loss, "reduction", None) == "sum" for loss in keras.tree.flatten(model.loss))


class LossFinder:
    """Watches one run of a step. `reasons` gets the reason if "loss" or LOSS_WEIGHTS cannot be had."""

    def __init__(self, model: keras.Model, data: Tree, trace: Trace, replicas: int, reasons: dict[str, str]) -> None:
        self._model, self._trace, self._replicas, self._reasons = model, trace, replicas, reasons
        self._is_custom = not _internals.made_by_keras(model.train_step)
        # Otherwise an update is one batch, and its weight would be an output that nothing reads.
        self._weighs = self._is_custom or replicas > 1 or bool(_internals.accumulation_steps(model))
        self._trackers = Trackers(model, data, self._on_update)
        # Updates in an inner trace, and whether each could be written out.
        self._nested: dict[int, bool] = {}
        # The means that an inner trace updated out of sight.
        self._lost: set[keras.Metric] = set()
        # Results of Keras's loss functions. Under a strategy, each is a replica's share of the total.
        self._shares: list[Array] = []
        self._differentiated: list[Array] = []
        self._scaled: list[tuple[Array, Array]] = []
        # What each of Keras's losses divided by, or None where that is not known.
        self._divisors: list[Array] = []
        self._mask: Array = None
        self._is_masked = False

    def hooks(self) -> Iterator[Hook]:
        yield from self._trackers.hooks()
        yield Hook(self._model, "compute_loss", self._compute_loss)
        if self._weighs:
            yield Hook(_internals.loss_module(), "apply_mask", self._apply_mask)
            yield Hook(_internals.loss_module(), "reduce_values", self._reduce_values)
        if self._is_custom and keras.config.backend() == "tensorflow":
            import tensorflow as tf

            yield self._trackers.call_hook()
            yield Hook(tf.GradientTape, "gradient", self._gradient)
            yield Hook(getattr(self._model, "optimizer", None), "scale_loss", self._scale_loss)

    def find(self, result: Tree, written: Observed) -> Observed:
        """Returns "loss" and LOSS_WEIGHTS, as far as they are known. `written` came out of inner traces."""
        logs = _internals.logs_of(result)
        means = self._trackers.of_loss(logs)
        updates = [update for update in self._trackers.updates if update.mean in means]
        if TRACKED in written:
            if not all(self._nested.get(id(update)) for update in updates):
                return {}
            return {
                "loss": written["loss"],
                **self._weights(written[LOSS_WEIGHTS][0] if LOSS_WEIGHTS in written else None),
            }
        shown = logs.get("loss") if isinstance(logs, Mapping) else None
        losses = [*self._differentiated, *self._shares]
        if len(updates) == 1 and holds_batch_loss(update := updates[0]) and id(update) not in self._nested:
            return self._found(update.value, update)
        if (
            not means
            and is_dense(shown)
            and (is_among(self._unscaled(shown), losses) or self._trace.is_of_this_batch(shown, result, losses))
        ):
            return self._found(shown)
        if len(self._differentiated) == 1 and is_among(self._differentiated[0], self._shares):
            return self._found(self._differentiated[0])
        if means & self._trackers.non_loss_means:
            self._reasons["loss"] = f"the model's train_step {NOT_A_LOSS}"
        return {}

    def batch_means(self, result: Tree, written: Observed) -> Observed:
        """Returns what this batch adds to each running mean, and the scalars of its own that the step logs."""
        trackers, logs = self._trackers, _internals.logs_of(result)
        logs = logs if isinstance(logs, Mapping) else {}
        names = trackers.names_in(logs)
        sums: dict[keras.Metric, Array] = {}
        for update in trackers.updates:
            # The loss of Keras's own step is found anyway.
            if id(update) not in self._nested and not update.by_keras:
                if (terms := _terms(update)) is None:
                    self._lost.add(update.mean)
                else:
                    sums[update.mean] = sums[update.mean] + terms if update.mean in sums else terms
        unusable = self._lost | trackers.non_loss_means
        keys = {mean: names.get(mean, mean.name) for mean in sums}
        found = {
            MEANS + key: sums[mean]
            for mean, key in keys.items()
            if mean not in unusable and (mean in names or list(keys.values()).count(key) == 1)
        }
        renamed = {mean.name: key for mean, key in names.items()}
        for key, terms in written.items():
            if (name := key.removeprefix(INNER_MEANS)) != key and all(mean.name != name for mean in unusable):
                found[INNER_MEANS + renamed.get(name, name)] = terms
        if self._is_custom and self._replicas == 1:
            tracked = {*names.values(), *(metric.name for metric in self._model.metrics if trackers.has_results)}
            for key, shown in logs.items():
                if key not in tracked and self._is_own_scalar(str(key), shown, result):
                    found[f"{MEANS}{key}"] = _vector([self._unscaled(shown), 1.0])
        return found

    def _is_own_scalar(self, key: str, shown: Tree, result: Tree) -> bool:
        if not is_dense(shown) or rank(shown) or "float" not in str(getattr(shown, "dtype", "")):
            return False
        losses = [*self._differentiated, *self._shares]
        # What is not called a loss may be made from a metric that no loss is ever given to, such as an accuracy.
        may_be = "loss" in key or not self._trackers.has_results
        return is_among(self._unscaled(shown), losses) or (
            may_be and self._trace.is_of_this_batch(shown, result, losses)
        )

    def _found(self, loss: Array, update: MeanUpdate | None = None) -> Observed:
        by_keras = update is not None and update.by_keras
        loss = self._unscaled(loss)
        if self._replicas > 1 and (rank(loss) or not (by_keras or is_among(loss, self._shares))):
            self._reasons["loss"] = _UNDIVIDED
            return {}
        # Keras's own step has multiplied the share already. The weight that it gives is only its first input's length.
        loss = _scalar(loss) if by_keras or self._replicas == 1 else _scalar(loss) * self._replicas
        return {"loss": loss, **self._weights(None if update is None or by_keras else update.weight)}

    def _weights(self, stated: Array) -> Observed:
        """Returns what Keras's losses divided by, or else the weight that the step gave its loss metric."""
        divisors = self._divisors
        if divisors and not is_among(None, divisors) and (stated is None or len(divisors) == 1):
            return {LOSS_WEIGHTS: _vector(divisors)}
        if stated is not None:
            return {LOSS_WEIGHTS: _vector([stated])}
        if self._is_masked:
            self._reasons[LOSS_WEIGHTS] = _MASKED
        return {}

    def _on_update(self, update: MeanUpdate) -> None:
        if self._trace.is_nested():
            usable = update.mean.name == "loss" and holds_batch_loss(update)
            self._nested[id(update)] = usable and self._write(update)
            terms = _terms(update)
            if terms is None or not self._trace.add(INNER_MEANS + update.mean.name, terms):
                self._lost.add(update.mean)

    def _write(self, update: MeanUpdate) -> bool:
        stated = {} if update.weight is None or update.by_keras else {LOSS_WEIGHTS: _vector([update.weight])}
        return self._trace.write({"loss": _scalar(self._unscaled(update.value)), **stated}, TRACKED)

    def _unscaled(self, loss: Array) -> Array:
        return next((before for before, after in self._scaled if after is loss), loss)

    def _compute_loss(self, call: Call, *_: object, **__: object) -> Array:
        self._shares.append(call())
        return self._shares[-1]

    def _scale_loss(self, call: Call, loss: Array) -> Array:
        self._scaled.append((loss, call()))
        return self._scaled[-1][1]

    def _gradient(self, call: Call, tape: object, target: Tree, *_: object, **__: object) -> Array:
        if not self._trace.is_nested():
            losses = map(self._unscaled, keras.tree.flatten(target))
            self._differentiated += [loss for loss in losses if not is_among(loss, self._differentiated)]
        return call()

    def _apply_mask(self, call: Call, sample_weight: Array, mask: Array, *_: object, **__: object) -> Array:
        self._mask = mask
        return call()

    def _reduce_values(
        self, call: Call, values: Array, sample_weight: Array = None, reduction: str | None = _MEANS[0]
    ) -> Array:
        # Keras's metrics apply masks too, but a loss does so just before this call.
        mask, self._mask, result = self._mask, None, call()
        weights = sample_weight if reduction == "mean_with_sample_weight" and sample_weight is not None else mask
        divisor = None
        if reduction == "sum" and has_summed_loss(self._model):
            divisor = 1.0
        elif reduction in _MEANS and rank(values):
            divisor = _size(values) if weights is None else ops.sum(ops.stop_gradient(ops.cast(weights, "float32")))
        if divisor is not None and rank(values):
            self._shares.append(result)
        self._divisors.append(divisor if isinstance(divisor, float) or self._trace.can_return(divisor) else None)
        self._is_masked |= weights is not None
        return result


def _terms(update: MeanUpdate) -> Array:
    """Returns what an update adds to the total and the count of a plain mean, or else None."""
    usable = is_plain_mean(update.mean) and is_dense(update.value)
    return _internals.mean_terms(update.value, update.weight) if usable else None


def _size(values: Array) -> Array:
    return ops.size(values) if None in tuple(values.shape) else float(math.prod(values.shape))


def _scalar(loss: Array) -> Array:
    return ops.mean(loss) if rank(loss) else ops.convert_to_tensor(loss)


def _vector(numbers: list[Array]) -> Array:
    return ops.stack([ops.cast(number, "float32") for number in numbers])
