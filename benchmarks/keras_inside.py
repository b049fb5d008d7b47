"""What the RMS of every layer's activation and gradient adds to `model.fit`, for the deep model.

python -m benchmarks.keras_inside [seeded]
KERAS_BACKEND=jax python -m benchmarks.keras_inside
"""

import sys

import keras

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness, workloads
from oscilloscope.adapters.keras import KerasCallback

STEPS = 20


def fitting(callbacks: list[keras.callbacks.Callback], seeded: bool) -> harness.Trial:
    """With `seeded`, the model draws from a seeded `tf.random` stream, and so keeps one trace."""
    x, y = workloads.batches(STEPS)
    *hidden, last = workloads.MODELS["deep"][1:]
    layers = [*(keras.layers.Dense(width, "tanh") for width in hidden), keras.layers.Dense(last)]
    if seeded:
        import tensorflow as tf

        layers.append(keras.layers.Lambda(lambda x: x + tf.random.normal([], seed=1), (last,)))
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile(keras.optimizers.Adam(1e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def trial() -> None:
        model.fit(x.reshape(-1, 784), y.ravel(), workloads.BATCH, shuffle=False, verbose=0, callbacks=callbacks)

    return trial


def main(seeded: bool) -> None:
    scope, is_due = osc.MetricCallback(reporter=reporters.MemoryReporter()), False
    for key in ("activations", "activation_grads"):
        scope.add_measurement(key, lambda step: is_due, measurements.norm(key, kind="rms", per_layer=True))
    plain, watched = fitting([], seeded), fitting([KerasCallback(scope)], seeded)
    for is_due in (False, True):
        label = f"Keras `fit` on {keras.config.backend()}{', seeded' * seeded}, deep, RMS of activations and gradients"
        harness.compare(f"{label} {'on every step' if is_due else 'not due'}", plain, watched, pairs=40)


if __name__ == "__main__":
    main("seeded" in sys.argv)
