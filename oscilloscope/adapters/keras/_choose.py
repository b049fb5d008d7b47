"""Chooses the runner that suits a model's backend and version of Keras."""

import keras

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import Runner


def runner_of(model: keras.Model) -> Runner:
    """Returns the model's runner, which is made on first use after each `compile`."""
    function = model.train_function
    found: Runner | None = _internals.compile_cache(function).get("runner")
    if found is not None and found.model is model:
        return found
    _internals.sync(model)
    backend = keras.config.backend()
    reason = None
    if not _internals.made_by_keras(function):
        reason = "the model has a train function of its own, which cannot be seen into."
    if _internals.is_keras2(model):
        from oscilloscope.adapters.keras._keras2 import Keras2Runner

        found = Keras2Runner(model, function)
    elif backend == "jax":
        from oscilloscope.adapters.keras._jax import JaxRunner

        found = JaxRunner(model, function, reason)
    elif backend == "tensorflow":
        from oscilloscope.adapters.keras._tensorflow import runner_for

        found = runner_for(model, function, reason)
    else:
        found = Runner(model, function, f"steps are captured on the TensorFlow and JAX backends, not on {backend}.")
    vars(model)["train_function"] = found.function
    _internals.compile_cache(found.function)["runner"] = found
    return found
