"""The reference network in Keras, and a scope whose records can be compared with the reference."""

import pathlib

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.keras import KerasCallback
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, norm
from tests.inside import KEYS as INSIDE

ROOT = pathlib.Path(__file__).parents[3]
ON_JAX = keras.config.backend() == "jax"
KEYS = ("loss", "grads", "updates", "params", "learning_rate")
only_tensorflow = pytest.mark.skipif(ON_JAX, reason="needs the TensorFlow backend")
only_jax = pytest.mark.skipif(not ON_JAX, reason="needs the JAX backend")


def dense(name, dtype=None):
    kernel, bias = (keras.initializers.Constant(WEIGHTS[f"{name}/{part}"]) for part in ("kernel", "bias"))
    units, activation = (4, "tanh") if name == "hidden" else (2, None)
    return keras.layers.Dense(
        units, activation, kernel_initializer=kernel, bias_initializer=bias, name=name, dtype=dtype
    )


def network(cls=keras.Model, *, dtype=None, optimizer=None, **options):
    inputs = keras.Input((3,))
    model = cls(inputs, dense("out", dtype)(dense("hidden", dtype)(inputs)))
    model.compile(optimizer or keras.optimizers.SGD(RATE), **{"loss": "mse", **options})
    return model


class Record(osc.Reporter):
    """Keeps `values[name][step]`, and every step of a name in order."""

    def __init__(self):
        self.values, self.steps, self.flushes = {}, {}, 0

    def report_all(self, step, values):
        for name, value in values.items():
            self.values.setdefault(name, {})[step] = value
            self.steps.setdefault(name, []).append(step)

    def flush(self):
        super().flush()
        self.flushes += 1


def watch(trigger=None, keys=KEYS, **options):
    scope = osc.MetricCallback(reporter=Record(), **options)
    for key in keys:
        scope.add_measurement(key, osc.every(1) if trigger is None else trigger, measurements.value(key))
    return scope


def watch_inside(trigger):
    """A scope that records the activations and their gradients, both whole and reduced where they arise."""
    scope = watch(trigger, INSIDE)
    for key in INSIDE:
        scope.add_measurement(f"norm/{key}", trigger, measurements.norm(key))
    return scope


def assert_inside(scope, expected, steps):
    assert_recorded(scope, expected, steps, INSIDE)
    for key in INSIDE:
        assert_close(scope.reporter.values[f"norm/{key}"], {step: norm(expected[step][key]) for step in steps})


def fit(model, scope, x=X, y=Y, *, before=(), after=(), callback=None, **options):
    callbacks = [*before, *([] if scope is None else [KerasCallback(scope, **(callback or {}))]), *after]
    if y is not None:
        options.setdefault("batch_size", 4)
    return model.fit(x, y, **{"shuffle": False, "verbose": 0, "callbacks": callbacks, **options})


def assert_close(got, expected, tolerance=2e-5):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for key in expected:
            assert_close(got[key], expected[key], tolerance)
    else:
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance / 10)


def assert_recorded(scope, expected, steps=None, keys=KEYS, tolerance=2e-5):
    steps = list(expected if steps is None else steps)
    for key in keys:
        assert scope.reporter.steps[key] == steps, key
        assert_close(scope.reporter.values[key], {step: expected[step][key] for step in steps}, tolerance)


def assert_unavailable(scope, key, reason):
    with pytest.raises(KeyError, match=f"(?s)'{key}'.*not available.*{reason}"):
        scope.measure(measurement_list=[key])


def assert_same_weights(model, other):
    for ours, theirs in zip(model.variables, other.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def of_unknown_length(data):
    import tensorflow as tf

    signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in data[0])
    return tf.data.Dataset.from_generator(lambda: iter(data), output_signature=signature)


class OnBatch(keras.callbacks.Callback):
    """Calls `action(model)` after the given number of batches, or just before the next."""

    def __init__(self, count, action, hook="end"):
        super().__init__()
        self.count, self.action, self.hook = count, action, hook

    def on_train_batch_begin(self, batch, logs=None):
        if self.hook == "begin" and self.count == 0:
            self.action(self.model)

    def on_train_batch_end(self, batch, logs=None):
        self.count -= 1
        if self.hook == "end" and self.count == 0:
            self.action(self.model)
