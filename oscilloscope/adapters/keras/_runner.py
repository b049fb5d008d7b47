"""Runs a compiled model's training steps, with or without capturing them."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from oscilloscope.adapters.keras import _internals, _weights
from oscilloscope.adapters.keras._functions import functions_of
from oscilloscope.adapters.keras._loss import has_summed_loss
from oscilloscope.adapters.keras._update import Window

SEEN = "oscilloscope"


class Capture(enum.IntEnum):
    """How much of an execution is needed. On TensorFlow, `updates` costs two copies of the weights."""

    NOTHING = 0
    ALL_BUT_UPDATES = 1
    ALL = 2


class Runner:
    """One for each compilation of a model. This base captures nothing, and so works with any train function.

    Attributes:
        function: What the model holds as its `train_function`.
        why: The reasons for what cannot be had: by key, or "all".
        window: The model's updates.
        logs: Those of the last batch.
        out_of_data: The exceptions that `run` may raise after it has added batches to the window.
    """

    out_of_data: tuple[type[Exception], ...] = ()

    def __init__(self, model: Any, function: Any, reason: str | None = None) -> None:
        self.model = model
        self.function = function
        self.why: dict[str, str] = {} if reason is None else {"all": reason}
        self.window = Window()
        self.logs: Any = {}
        self._trainable: dict[str, Any] | None = None

    def prepare(self) -> None:
        """Called before each `fit`, while the variables hold their values."""
        self._trainable = None

    @property
    def per_execution(self) -> int:
        """The most batches that the next call of `run` may take."""
        count: int = self.model.steps_per_execution
        return count

    def run(self, args: Sequence[Any], capture: Capture, certain: int) -> Any:
        """Stands in for one call of the train function, and adds its batches to the window.

        `certain` is how many batches the data is known to have left, or 0.
        """
        most = self.per_execution
        before = _internals.applications(self.model) if most > 1 else 0
        self.logs = self.function(*args)
        count = _internals.applications(self.model) - before if most > 1 else 1
        # A step may apply the optimizer twice, or never.
        self.window.pass_over(count if 0 < count <= most else min(certain or most, most))
        return self.logs

    def lend(self) -> None:
        """Makes the model's variables readable straight after `run`."""

    def applications(self) -> int:
        self.lend()
        return _internals.applications(self.model)

    def entries(self) -> dict[str, Any]:
        """The state entries of the last update."""
        return self.window.last.entries(self.why, lambda: has_summed_loss(self.model))

    def functions(self) -> Mapping[str, Any]:
        """The entries `loss_fun` and `acc_fun`, once the model is built."""
        return functions_of(self.model).entries if self.model.built else {}

    def running_logs(self) -> Any:
        return self.logs

    @property
    def trainable(self) -> Mapping[str, Any]:
        # A model that builds on its first batch has none before.
        if not self._trainable:
            self._trainable = _weights.trainable(self.model)
        return self._trainable

    def params(self, lasting: bool) -> dict[str, Any]:
        """The trainable weights as plain tensors; with `lasting`, ones that outlive a use of the model."""
        return {path: keras.ops.convert_to_numpy(variable) for path, variable in self.trainable.items()}
