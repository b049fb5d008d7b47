"""Ctrl-C at every point of a step, in a model whose weight counts its updates."""

import contextlib
import inspect
import sys

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.keras import KerasCallback, watch
from tests.adapters.keras.support import only_tensorflow

X = np.zeros((3, 1), "float32")


@contextlib.contextmanager
def interrupted(scope, count):
    """Raises KeyboardInterrupt as the library enters its function number `count`, once two more steps are done."""
    first, entered = (scope.last_step or 0) + 2, []

    def trace(frame, event, arg):
        module, flags = frame.f_globals.get("__name__", ""), frame.f_code.co_flags
        if module.startswith("oscilloscope.adapters") and not inspect.CO_GENERATOR & flags:
            entered.extend([None] * (bool(entered) or scope.last_step == first))
            if len(entered) == count:
                raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield entered
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)


def with_fit(model, scope):
    callback = KerasCallback(scope)
    return lambda: model.fit(X, X, batch_size=1, verbose=0, callbacks=[callback])


def with_train_on_batch(model, scope):
    step = watch(model.train_on_batch, scope)
    return lambda: [step(X, X) for _ in range(3)]


def with_tape(model, scope):
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import watch

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(model(X))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    step = watch(train_step, scope)
    return lambda: [step() for _ in range(3)]


@pytest.mark.parametrize("loop", [with_fit, with_train_on_batch, pytest.param(with_tape, marks=only_tensorflow)])
def test_the_step_is_that_of_the_weights(loop):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: -predicted)
    store = {}
    scope = osc.MetricCallback(reporter=reporters.MemoryReporter(store).stepped())
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    scope.add_measurement("weight", osc.at_end(), measurements.norm("params"))
    train = loop(model, scope)
    train()
    for count in range(1, 1000):
        with interrupted(scope, count) as entered:
            train()
        assert float(scope.finish()["weight"]) == pytest.approx(scope.last_step, abs=0.01), count
        if len(entered) < count:
            break
    assert 20 < count < 999
    assert [x for x in store["loss"] if abs(x["value"] + x["step"] - 1) > 0.01] == []
