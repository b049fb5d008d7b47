"""Observes what a `train_step` hands to its optimizers and to its metrics, and changes none of it."""

from collections.abc import Sequence

import keras

from oscilloscope.adapters.keras._hooks import Call, hooked
from oscilloscope.adapters.keras._loss import LossFinder
from oscilloscope.adapters.keras._optimizers import BeforeApply, GradientFinder, Optimizers
from oscilloscope.adapters.keras._trace import TRACKED, Observed, Trace
from oscilloscope.arrays import Tree


def observe(
    model: keras.Model,
    step: Call,
    data: Tree,
    trace: Trace,
    optimizers: Optimizers,
    reasons: dict[str, str],
    replicas: int = 1,
    before_apply: BeforeApply | None = None,
) -> tuple[Tree, Observed]:
    """Runs a step with a few methods hooked, and returns its result and what it showed. `reasons` explains a gap."""

    def name_weights(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
        if before_apply is not None:
            before_apply(optimizer, variables)
        own = set(optimizers.paths.add(model.weights))  # Only now is a model sure to be built.
        if optimizer is optimizers.main and not own.issuperset(optimizers.paths.add(variables)):
            gradients.refusal = "updates variables that are not among model.weights."

    optimizers.main = getattr(model, "optimizer", None)
    loss = LossFinder(model, data, trace, replicas, reasons)
    gradients = GradientFinder(optimizers, trace, name_weights)
    with hooked([*loss.hooks(), *gradients.hooks()]):
        result = step()
    written = trace.read()
    observed = gradients.find(written) | {key: x for key, x in written.items() if key == TRACKED}
    if gradients.refusal:
        reasons["grads"] = f"the model's train_step {gradients.refusal}"
    return result, observed | loss.find(result, written) | loss.batch_means(result, written)
