"""Observes what a `train_step` hands to its optimizer and to its loss metric, and changes none of it."""

from collections.abc import Callable, Iterator

import keras
from keras import ops

from oscilloscope.adapters.keras import _internals, _paths
from oscilloscope.adapters.keras._hooks import Call, Hook, hooked
from oscilloscope.adapters.keras._loss import LossFinder
from oscilloscope.adapters.keras._trace import APPLIED, GRADS, LOSS_WEIGHTS, Observed, Trace
from oscilloscope.arrays import Tree


def observe(
    model: keras.Model,
    step: Call,
    data: Tree,
    trace: Trace,
    reasons: dict[str, str],
    replicas: int = 1,
    before_apply: Callable[[], None] = lambda: None,
) -> tuple[Tree, Observed]:
    """Runs a step with a few methods hooked, and returns its result and what it showed. `reasons` explains a gap."""
    loss = LossFinder(model, data, trace, replicas, reasons)
    gradients = _GradientFinder(model, trace, before_apply)
    with hooked([*loss.hooks(), *gradients.hooks()]):
        result = step()
    written = trace.read()
    if gradients.observed and APPLIED in written:
        gradients.refusal = "the model's train_step applies the optimizer both under a condition and outside it."
    observed = {key: x for key, x in written.items() if key not in ("loss", LOSS_WEIGHTS)} | gradients.observed
    if gradients.refusal:
        reasons["grads"] = gradients.refusal
        observed = {key: x for key, x in observed.items() if not key.startswith(GRADS)}
    return result, observed | loss.find(result, written)


class _GradientFinder:
    """Notes the gradients, the learning rate and the loss scale when one run of a step applies the optimizer."""

    def __init__(self, model: keras.Model, trace: Trace, before_apply: Callable[[], None]) -> None:
        self.observed: Observed = {}
        self.refusal: str | None = None
        self._model, self._trace, self._before_apply = model, trace, before_apply

    def hooks(self) -> Iterator[Hook]:
        if isinstance(optimizer := getattr(self._model, "optimizer", None), keras.Optimizer):
            yield Hook(optimizer, "apply", self._apply)
            yield Hook(optimizer, "stateless_apply", self._stateless_apply)

    def _apply(self, call: Call, grads: Tree, trainable_variables: Tree = None) -> Tree:
        with hooked():
            self._before_apply()
            self._note(grads, trainable_variables)
            return call()

    def _stateless_apply(self, call: Call, optimizer_variables: Tree, grads: Tree, trainable_variables: Tree) -> Tree:
        with hooked():
            with keras.StatelessScope(list(zip(self._model.optimizer.variables, optimizer_variables, strict=False))):
                self._note(grads, None)
            return call()

    def _note(self, grads: Tree, variables: Tree) -> None:
        optimizer = self._model.optimizer
        variables = _internals.optimized_variables(self._model) if variables is None else variables
        found = {"learning_rate": ops.multiply(optimizer.learning_rate, 1.0)}
        scale = optimizer.scale_loss(1.0)
        if not (isinstance(scale, float) and scale == 1.0):
            found["scale"] = ops.convert_to_tensor(scale, "float32")
        paths = _paths.by_id(self._model)
        if not isinstance(variables, list | tuple) or len(variables) != len(grads):
            self.refusal = "this version of Keras does not tell which variables the gradients belong to."
        elif any(id(variable) not in paths for variable in variables):
            self.refusal = "the model's train_step updates variables that are not among model.weights."
        else:
            for grad, variable in zip(grads, variables, strict=True):
                # In float8 training some "gradients" are new values of scales.
                if grad is not None and not getattr(variable, "overwrite_with_gradient", False):
                    # An accumulator is a variable, which the step goes on to clear.
                    found[GRADS + paths[id(variable)]] = grad + 0 if hasattr(grad, "assign") else grad
        if not self._trace.is_nested():
            if any(key.startswith(GRADS) and key in self.observed for key in found):
                self.refusal = "the model's train_step applies the optimizer to one weight more than once a batch."
            self.observed.update(found)
        elif not self._trace.write(found, APPLIED):
            self.refusal = "the model's train_step applies the optimizer in control flow that cannot be seen into."
