"""What KerasCallback adds to `model.fit`, on the backend that KERAS_BACKEND selects.

python -m benchmarks.keras_fit
KERAS_BACKEND=jax python -m benchmarks.keras_fit
"""

import pathlib
import tempfile
from collections.abc import Sequence

import keras
import numpy as np
from absl import app

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness
from oscilloscope.adapters.keras import KerasCallback

STEPS, BATCH = 200, 100


def fitting(scope: osc.MetricCallback | None) -> harness.Trial:
    """One epoch of a 784-128-10 network. Each trial has its own model, so the baseline is Keras alone."""
    rng = np.random.default_rng(0)
    x, y = rng.random((STEPS * BATCH, 784), np.float32), rng.integers(10, size=STEPS * BATCH)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def trial() -> None:
        model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[] if scope is None else [KerasCallback(scope)])

    return trial


def main(_: Sequence[str]) -> None:
    baseline = fitting(None)
    cases = {"nothing due": (osc.never(), 1.03), "loss and gradient norm every 10 steps": (osc.every(10), 1.10)}
    for label, (trigger, target) in cases.items():
        with (
            tempfile.TemporaryDirectory() as directory,
            reporters.start_run(pathlib.Path(directory, "run"), mlflow=False) as run,
        ):
            scope = osc.MetricCallback(reporter=run)
            scope.add_measurement("loss", trigger, measurements.value("loss"))
            scope.add_measurement("grad_norm", trigger, measurements.norm("grads"))
            label = f"Keras `fit` on {keras.config.backend()}, {label}"
            harness.compare(label, baseline, fitting(scope), pairs=160, at_most=target)


if __name__ == "__main__":
    app.run(main)
