"""Runs a compiled model's training steps, with or without capturing them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from oscilloscope._replay.contract import CannotReplay
from oscilloscope._replay.tape import Tape
from oscilloscope._scope.state import Entries
from oscilloscope.adapters._tap_readers import NOTHING_WANTED
from oscilloscope.adapters._tracing_driver import Computed, Entry
from oscilloscope.adapters.keras import _internals, _paths
from oscilloscope.adapters.keras._counter import UpdateCounter
from oscilloscope.adapters.keras._functions import functions_of
from oscilloscope.adapters.keras._loss import NO_LOSS
from oscilloscope.adapters.keras._optimizers import Optimizers
from oscilloscope.adapters.keras._trace import Observed
from oscilloscope.adapters.keras._update import MicroBatch, Update
from oscilloscope.arrays import Array, Tree, transfers_allowed

# An observed step returns {"logs": logs, EXTRAS: a sequence} in place of its logs.
EXTRAS = "oscilloscope"


def named_batch(data: Tree) -> dict[str, Tree]:
    """Returns a batch as the arguments of `train_on_batch`."""
    parts = keras.utils.unpack_x_y_sample_weight(data)
    return {name: x for name, x in zip(("x", "y", "sample_weight"), parts, strict=True) if x is not None}


class Capture(enum.IntEnum):
    """How much of an execution is needed. On TensorFlow, `updates` costs two copies of the weights."""

    NOTHING = 0
    ALL_BUT_UPDATES = 1
    ALL = 2


class EveryStep(NamedTuple):
    """The pure measurements that run on every step, for a step on which nothing else does.

    Attributes:
        keeps: Whether others may read its gradients or updates afterwards, as when they are forced after Ctrl-C.
    """

    entries: tuple[Entry, ...]
    keeps: bool


class Runner:
    """One for each compilation of a model. This base captures nothing, and so works with any train function.

    Attributes:
        function: What the model holds as its `train_function`.
        reasons: What to say if an entry cannot be had: by key, or under "all" if no step can be captured.
        logs: Those of the last batch.
        wanted: The measurements for which the next call of `run` is to capture activations.
        every_step: Those that it may take inside the step.
        results: Theirs, if the last call of `run` has taken them.
        recorders: What keeps the calls of the next `run` for a replay, each with the step before this runner's first.
        out_of_data: The exceptions that `run` may raise after it has counted batches.
        can_keep_scalars: Whether a step that is not captured can still leave its loss and rates, at next to no cost.
    """

    out_of_data: tuple[type[Exception], ...] = ()
    can_keep_scalars = False
    # Whether the gradients of a batch's activations are yet to be multiplied by its share in the update.
    _taps_need_shares = True

    def __init__(self, model: keras.Model, function: Callable[..., Tree], reason: str | None = None) -> None:
        self.model = model
        self.function = function
        self.reasons = {"loss": NO_LOSS, "grads": "the model's train_step did not hand gradients to an optimizer."}
        if reason is not None:
            self.reasons["all"] = reason
        self.counter = UpdateCounter()
        self.optimizers = Optimizers(getattr(model, "optimizer", None))
        self.logs: Tree = {}
        self.wanted = NOTHING_WANTED
        self.every_step: EveryStep | None = None
        self.results: Computed | None = None
        self.recorders: Sequence[tuple[Any, int]] = ()
        self._trainable: dict[str, keras.Variable] = {}

    @staticmethod
    def step_array(step: int) -> Array:
        with transfers_allowed():
            return keras.ops.convert_to_tensor(step)

    def prepare(self) -> None:
        """Called before each `fit`, while the variables hold their values."""
        self._trainable = {}

    @property
    def per_execution(self) -> int:
        """The most batches that the next call of `run` may take."""
        return int(self.model.steps_per_execution)

    def run(self, args: Sequence[Tree], capture: Capture, known_left: int) -> Tree:
        """Stands in for one call of the train function, and counts its batches.

        `known_left` is how many batches the data is known to have left, or 0.
        """
        most = self.per_execution
        before = _internals.apply_count(self.model) if most > 1 else 0
        self.logs = self.function(*args)
        count = _internals.apply_count(self.model) - before if most > 1 else 1
        # A step may apply the optimizer twice, or never.
        self.counter.skip(count if 0 < count <= most else min(known_left or most, most))
        return self.logs

    def run_batch(self, args: Sequence[Tree], capture: Capture) -> Tree:
        """Stands in for the call of the train function that `train_on_batch` makes."""
        return self.run(args, capture, 1)

    def after_call_from_fit(self, args: Sequence[Tree]) -> None:
        """Is called with the train function's arguments, before anything that may raise."""

    def before_return_to_fit(self) -> None:
        """Is called after the measurements, just before `fit` gets what `run` has returned."""

    def recorder(self, tape: Tape) -> Any:
        """Returns what keeps this runner's calls on the tape, or raises why nothing can."""
        raise CannotReplay(self.reasons.get("all", "a model of Keras 2 does not show its steps to a callback."))

    def _step_of(self, batch: int) -> int:
        """Returns the update that a batch belongs to, counted by this runner. The next batch is number 0."""
        counter = self.counter
        return counter.completed + (counter.current.count + batch) // counter.per_update + 1

    def _replayed_entries(self, data: Tree, observed: Observed, updates: Tree = None) -> Entries:
        batch = MicroBatch([data], [observed], None if updates is None else lambda: updates)
        return Update(1, [batch]).entries(self.model, self.optimizers, self.reasons, False)

    def _split_output(self, output: Tree) -> tuple[Tree, tuple[Tree, ...]]:
        """Returns the logs and the extras of a step that was to be observed."""
        if isinstance(output, dict) and EXTRAS in output:
            return output["logs"], tuple(output[EXTRAS])
        self.reasons["all"] = "Keras did not build its train function from model.train_step."
        return output, ()

    def expose_variables(self) -> None:
        """Makes the model's variables readable straight after `run`."""

    def apply_count(self) -> int:
        self.expose_variables()
        return _internals.apply_count(self.model)

    def entries(self) -> Entries:
        """Returns the state entries of the last update."""
        return self.counter.last.entries(self.model, self.optimizers, self.reasons, self._taps_need_shares)

    def functions(self) -> Entries:
        """Returns the entries `loss_fun` and `acc_fun`, once the model is built."""
        return functions_of(self.model).entries if self.model.built else {}

    def running_logs(self) -> Tree:
        return self.logs

    @property
    def trainable(self) -> dict[str, keras.Variable]:
        if not self._trainable:  # A model that builds on its first batch has none before.
            self._trainable = _paths.trainable(self.model)
        return self._trainable

    def params(self, lasting: bool) -> dict[str, Array]:
        """Returns the trainable weights as plain tensors: ones that outlive a use of the model, or those of `run`."""
        return {path: keras.ops.convert_to_numpy(variable) for path, variable in self.trainable.items()}
