"""Ctrl-C, and a handler that exits, at every point of a step."""

import signal
import threading

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope._reporting import signal_hold
from oscilloscope.adapters.keras import KerasCallback, watch
from tests.adapters.interrupting import check_each_point, handled_by
from tests.adapters.keras.support import ON_JAX

X = np.zeros((3, 1), "float32")


def counting_model():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: -predicted)
    return model


def with_fit(scope):
    model, callback = counting_model(), KerasCallback(scope)
    return lambda: model.fit(X, X, batch_size=1, verbose=0, callbacks=[callback])


def with_train_on_batch(scope):
    step = watch(counting_model().train_on_batch, scope)
    return lambda: [step(X, X) for _ in range(3)]


@pytest.mark.parametrize(("loop", "number"), [(with_fit, signal.SIGINT), (with_train_on_batch, signal.SIGTERM)])
def test_the_step_is_that_of_the_weights(loop, number):
    check_each_point(loop, number)


@pytest.mark.skipif(not ON_JAX, reason="TensorFlow keeps its weights in variables")
def test_weights_that_a_stuck_step_took_with_it_are_called_lost(monkeypatch):
    monkeypatch.setattr(signal_hold, "_MAX_SECONDS", 0.05)
    model, scope = counting_model(), osc.MetricCallback()
    scope.add_measurement("weight", osc.never(), measurements.norm("params"))
    model.make_train_function()
    function, calls = model.train_function, []

    def stuck(*args):
        result = function(*args)
        calls.append(None)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
            threading.Event().wait(60)
        return result

    model.train_function = stuck
    with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        model.fit(X, X, batch_size=1, verbose=0, callbacks=[KerasCallback(scope)])
    with pytest.raises(KeyError, match="has lost them"):
        scope.measure(measurement_list=["weight"])
