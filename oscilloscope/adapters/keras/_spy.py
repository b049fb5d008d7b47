"""Sees what a `train_step` hands to its optimizer and to its loss metric, and changes none of it."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from oscilloscope.adapters.keras import _internals, _weights
from oscilloscope.adapters.keras._hooks import Call, Hook, hooked
from oscilloscope.adapters.keras._loss import NO_LOSS, LossFinder
from oscilloscope.adapters.keras._seen import APPLIED, GRADS, WEIGHTS, Seen, Trace

NOT_APPLIED = "the model's train_step did not hand gradients to model.optimizer."


class Spy:
    """Runs a model's `train_step` with a few methods hooked.

    Attributes:
        why: For "loss" and "grads", the reason to give if a step shows none.
    """

    def __init__(self, model: Any, replicas: int = 1) -> None:
        self.why = {"loss": NO_LOSS, "grads": NOT_APPLIED}
        self._model = model
        self._replicas = replicas
        self.before_apply: Callable[[], None] = lambda: None

    def watch(self, step: Callable[[], Any], data: Any, trace: Trace) -> tuple[Any, Seen]:
        loss = LossFinder(self._model, data, trace, self._replicas, self.why)
        gradients = _Gradients(self._model, trace, lambda: self.before_apply())
        with hooked([*loss.hooks(), *gradients.hooks()]):
            result = step()
        carried = trace.read()
        if gradients.seen and APPLIED in carried:
            gradients.refusal = "the model's train_step applies the optimizer both under a condition and outside it."
        seen = {key: value for key, value in carried.items() if key not in ("loss", WEIGHTS)} | gradients.seen
        if gradients.refusal:
            self.why["grads"] = gradients.refusal
            seen = {key: value for key, value in seen.items() if not key.startswith(GRADS)}
        return result, seen | loss.find(result, carried)


class _Gradients:
    """What one run of a step hands to the model's optimizer."""

    def __init__(self, model: Any, trace: Trace, before_apply: Callable[[], None]) -> None:
        self.seen: Seen = {}
        self.refusal: str | None = None
        self._model = model
        self._optimizer: Any = getattr(model, "optimizer", None)
        self._trace = trace
        self._before_apply = before_apply

    def hooks(self) -> Iterator[Hook]:
        if isinstance(self._optimizer, keras.Optimizer):
            yield Hook(self._optimizer, "apply", self._apply)
            yield Hook(self._optimizer, "stateless_apply", self._stateless_apply)

    def _apply(self, call: Call, grads: Any, trainable_variables: Any = None) -> Any:
        with hooked():
            self._before_apply()
            self._note(grads, trainable_variables)
            return call()

    def _stateless_apply(self, call: Call, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        with hooked():
            with keras.StatelessScope(list(zip(self._optimizer.variables, optimizer_variables, strict=False))):
                self._note(grads, None)
            return call()

    def _note(self, grads: Any, variables: Any) -> None:
        optimizer = self._optimizer
        variables = _internals.optimized_variables(self._model) if variables is None else variables
        seen = {"learning_rate": ops.multiply(optimizer.learning_rate, 1.0)}
        scale = optimizer.scale_loss(1.0)
        if not (isinstance(scale, float) and scale == 1.0):
            seen["scale"] = ops.convert_to_tensor(scale, "float32")
        names = _weights.paths(self._model)
        if not isinstance(variables, list | tuple) or len(variables) != len(grads):
            self.refusal = "this version of Keras does not tell which variables the gradients belong to."
        elif any(id(variable) not in names for variable in variables):
            self.refusal = "the model's train_step updates variables that are not among model.weights."
        else:
            for grad, variable in zip(grads, variables, strict=True):
                # In float8 training some "gradients" are new values of scales.
                if grad is not None and not getattr(variable, "overwrite_with_gradient", False):
                    # An accumulator is a variable, which the step goes on to clear.
                    seen[GRADS + names[id(variable)]] = grad + 0 if hasattr(grad, "assign") else grad
        if self._trace.is_nested():
            if not self._trace.write(seen, APPLIED):
                self.refusal = "the model's train_step applies the optimizer in control flow that cannot be seen into."
        else:
            if any(key.startswith(GRADS) and key in self.seen for key in seen):
                self.refusal = "the model's train_step applies the optimizer to one weight more than once a batch."
            self.seen.update(seen)
