"""Models of Keras 2, the `tf_keras` package. Their train function runs as it is, and is seen only from outside."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from oscilloscope._scope.state import Entries, Unavailable
from oscilloscope.adapters._tap_readers import TAP_KEYS
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import Capture
from oscilloscope.adapters.keras._tensorflow import PlainRunner, updates_between
from oscilloscope.adapters.keras._update import MicroBatch
from oscilloscope.arrays import Tree

_NEEDS_KERAS_3 = "the model is of Keras 2 (tf_keras), and {}. Build the model with Keras 3 for this entry."
_HIDDEN = Unavailable(_NEEDS_KERAS_3.format("its train_step cannot be seen into"))
_NO_LOSS = Unavailable(_NEEDS_KERAS_3.format("shows only the running mean of the epoch, which is logs['loss']"))
_NO_FUNCTION = Unavailable(_NEEDS_KERAS_3.format("cannot be run as a pure function"))
_NO_UPDATES = Unavailable(_NEEDS_KERAS_3.format("runs several steps at once, since steps_per_execution is above 1"))


class Keras2Runner(PlainRunner):
    # Unlike Keras 3, it may raise these part-way through an execution.
    out_of_data = (tf.errors.OutOfRangeError, StopIteration)

    def __init__(self, model: keras.Model, function: Callable[..., Tree]) -> None:
        if isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy):
            raise ValueError(
                "KerasCallback cannot tell which step has run under ParameterServerStrategy. Use a custom loop with "
                "scope.record there."
            )
        super().__init__(model, function)
        self.reasons["grads"] = "the model's train_step did not apply model.optimizer."
        self._several = False

    def prepare(self) -> None:
        super().prepare()
        model = self.model
        self._several = model.autotune_steps_per_execution or model.steps_per_execution.numpy() > 1

    @property
    def per_execution(self) -> int:
        # It is a variable, which `fit` lowers for the last execution of an epoch.
        return int(self.model.steps_per_execution.numpy()) if self._several else 1

    def run(self, args: Sequence[Tree], capture: Capture, known_left: int) -> Tree:
        model = self.model
        batches = _internals.keras2_batches(model) if self._several else 0
        applied = _internals.apply_count(model) if capture else 0
        weights = self.params(True) if capture is Capture.ALL and not self._several else {}
        try:
            self.logs = self.function(*args)
        except self.out_of_data:
            if self._several:
                self.logs = model.get_metrics_result()
                self.counter.skip(_internals.keras2_batches(model) - batches)
            raise
        # A train function of the model's own may not count its batches.
        count = (_internals.keras2_batches(model) - batches or self.per_execution) if self._several else 1
        last = self._batch(applied, weights) if capture else MicroBatch()
        for _ in range(count):
            self.counter.add(last, bool(capture))
        return self.logs

    def _batch(self, applied_before: int, weights_before: dict[str, Tree]) -> MicroBatch:
        applied = _internals.apply_count(self.model)
        rate = _internals.keras2_learning_rate(self.model, applied - 1) if applied > applied_before else None
        updates = updates_between(weights_before, self.params(True)) if weights_before else None
        return MicroBatch(observed=[{} if rate is None else {"learning_rate": rate}], updates=updates)

    def entries(self) -> Entries:
        missing = {"loss": _NO_LOSS, "batch_logs": _NO_LOSS, "grads": _HIDDEN, "batch": _HIDDEN}
        missing |= dict.fromkeys(TAP_KEYS, _HIDDEN)
        return {**super().entries(), **missing} | ({"updates": _NO_UPDATES} if self._several else {})

    def functions(self) -> Entries:
        return dict.fromkeys(("loss_fun", "acc_fun"), _NO_FUNCTION)

    def running_logs(self) -> Tree:
        return self.logs
