"""Records how training is set up, for the diagnosis: the data, the model, the loss and the first weights."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Tree
from oscilloscope.auto import _model
from oscilloscope.auto._data import Facts, Sample

_NAME = "training_setup"


class Setup:
    """What is learned on the host in the first steps of a fit or a loop. It is then stored once, as JSON text.

    Attributes:
        is_open: Whether it still has to be stored.
        model: The Keras model, if there is one and it is known.
        last_activation: The path and the shape of the last activation, once the panel has seen it.
    """

    def __init__(self, scope: MetricCallback) -> None:
        self._scope = scope
        self.is_open = False
        self.model: Any = None
        self.last_activation: Facts = {}
        self._facts: Facts = {}
        self._sample = Sample()
        self._reached: int | None = None

    @property
    def wants_batches(self) -> bool:
        return self.is_open and not self._sample.is_complete and "the data" not in self._facts["gaps"]

    def begin(self, steps_before: int) -> None:
        self._facts, self._sample = {"first_step": steps_before + 1, "gaps": {}}, Sample()
        self.is_open, self._reached = True, self._scope.last_step

    def note(self, what: str, describe: Callable[[], Mapping[str, Any] | None]) -> None:
        """Adds facts. A failure is stored in their place, where the diagnosis gives it as why it could not check."""
        try:
            self._facts |= describe() or {}
        except Exception as error:
            logging.debug("auto does not describe %s.", what, exc_info=error)
            self._facts["gaps"][what] = repr(error)[:300]

    def note_model(self, model: Any) -> None:
        self.model = model
        self.note("the weights", lambda: _model.describe_weights(_model.weights_of(model)))

    def add_batch(self, read: Callable[[], Tree], is_all: bool = False) -> None:
        self.note("the data", lambda: self._sample.add(read(), is_all))

    def sigmoids(self) -> set[str]:
        """Returns the paths of the model's sigmoid layers, but for its last."""
        try:
            layers = [] if self.model is None else _model.describe_layers(self.model)["layers"]
        except Exception:  # `store` meets the same failure, and records it.
            return set()
        return {layer["path"] for layer in layers[:-1] if layer.get("activation") == "sigmoid"}

    def store(self) -> None:
        """Stores what is known, once a step has been taken. Only by then is every model built."""
        if not self.is_open or (step := self._scope.last_step) is None or step == self._reached:
            return
        self.is_open = False
        self.note("the data", self._sample.describe)
        self._sample = Sample()
        if self.model is not None:
            self.note("the layers", lambda: _model.describe_layers(self.model))
        facts = self._facts | {"last_activation": self.last_activation}
        facts = {key: x for key, x in facts.items() if x != {}}
        if (reporter := self._scope.reporter) is not None:
            reporter.report(step, _NAME, json.dumps(_rounded(facts)))


def _rounded(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _rounded(item) for key, item in x.items()}
    return list(map(_rounded, x)) if isinstance(x, list) else float(f"{x:.6g}") if isinstance(x, float) else x
