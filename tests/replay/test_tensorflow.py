"""Planted faults in hand-written TensorFlow loops."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import reporters
from oscilloscope.adapters.tensorflow import instrument, watch
from tests.replay import planted
from tests.replay.keras_model import model_for
from tests.replay.planted import FAULTS, HIGH_RATE, RATE, ROW, STEP, STEPS, assert_found, replayed

pytestmark = pytest.mark.slow


class Program:
    def __init__(self, fault, seed=0, on_batch=lambda x, y: (x, y)):
        self.fault, self.model, self.on_batch = fault, model_for(fault, seed), on_batch
        self.optimizer, self.mean = keras.optimizers.SGD(RATE, momentum=0.5), keras.metrics.Mean()
        self.calls = 0

    def step(self, x, y):
        self.calls += 1
        x, y = self.on_batch(x, y)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.model(x, training=True) - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.model.trainable_variables), self.model.trainable_variables)
        self.mean.update_state(loss)
        return loss

    def train(self, scope, wrap=tf.function, attach=watch):
        step, self.losses = attach(wrap(self.step), scope) if scope else wrap(self.step), []
        for number, (x, y) in enumerate(zip(*planted.data(self.fault), strict=True), 1):
            if self.fault == "rate" and number == STEP:
                self.optimizer.learning_rate = HIGH_RATE
            self.losses.append(step(x, y))


@pytest.mark.parametrize("fault", [pytest.param(x, marks=[pytest.mark.oldest] * (x == "sqrt")) for x in FAULTS])
def test_planted_faults(fault):
    found = replayed(Program(fault).train, fault)
    assert_found(found, fault, "first", "middle", "last")


def test_under_xla():
    train = functools.partial(Program("sqrt").train, wrap=functools.partial(tf.function, jit_compile=True))
    assert_found(replayed(train), "sqrt", "first", "middle", "last")


def test_an_eager_step_keeps_its_counters():
    program = Program("log")
    assert_found(replayed(functools.partial(program.train, wrap=lambda step: step)), "log", "first", "middle", "last")
    assert program.calls == int(program.mean.count.numpy()) == STEPS


def test_under_instrument():
    def wrap(step):
        return lambda x, y: {"loss": step(x, y)}

    found = replayed(functools.partial(Program("log").train, wrap=wrap, attach=instrument))
    assert_found(found, "log", "first", "middle", "last")


def test_a_seeded_stream_goes_on_as_without_replay():
    def noisy(x, y):
        return x, y + 0.01 * tf.random.normal(tf.shape(y))

    plain = Program("label", on_batch=noisy)
    plain.train(planted.armed(None, "label", replay=False))
    program = Program("label", on_batch=noisy)
    with reporters.start_run("run", mlflow=False) as run:

        def attach(step, scope):
            watched = watch(step, scope)
            return lambda x, y: (watched(x, y), run.flush())[0]  # So the replay comes in the middle of training.

        program.train(planted.armed(run, "label"), attach=attach)
    assert reporters.read_run("run").events[-1]["details"]["examples"] == [ROW]
    np.testing.assert_array_equal(program.losses, plain.losses)


def test_prints_and_python_calls_are_not_repeated(capfd):
    def noted(x, y):
        tf.print("a batch")
        tf.py_function(lambda: calls.append(1), [], [])
        return x, y

    calls = []
    assert_found(replayed(Program("log", on_batch=noted).train), "log", "first", "middle", "last")
    assert len(calls) == capfd.readouterr().err.count("a batch") == STEPS


def test_a_step_that_draws_its_own_batch_is_not_run_again():
    batches = iter(tf.data.Dataset.from_tensor_slices(planted.data("log", steps=STEPS + 1)))
    found = replayed(Program("log", on_batch=lambda *_: next(batches)).train)
    assert (found["reproduced"], found["incident"]) == (None, "incidents/1")
    assert "Draw the batch outside the step" in found["told"]
    assert len(list(batches)) == 1


def test_the_incident_gives_the_loss_in_fresh_objects():
    program = Program("sqrt")
    replayed(program.train)
    fresh, incident = Program("sqrt", seed=1), reporters.read_run("run").incident(STEP)
    with pytest.raises(ValueError, match=r"No variable was found for .*momentum"):
        incident.restore(fresh.model)
    incident.restore(fresh.model, fresh.optimizer)
    assert float(fresh.step(**incident.arguments())) == pytest.approx(float(program.losses[STEP - 1]), rel=1e-5)
    assert not np.isfinite(fresh.model.get_layer("first").kernel.numpy()).all()


def test_an_eager_step_loses_no_item_of_a_python_iterator(caplog):
    numbers = iter(range(STEPS + 1))
    Program(None, on_batch=lambda x, y: (x, y + 0 * next(numbers))).train(planted.armed(None), wrap=lambda step: step)
    assert list(numbers) == [STEPS]
    assert "No step will be replayed" in caplog.text


def test_models_that_are_built_in_another_order_get_their_own_weights():
    def built(names):
        layers = {name: keras.layers.Dense(5, name=name) for name in names}
        for layer in layers.values():
            layer.build((None, 5))
        return layers

    def train(scope):
        step = watch(tf.function(lambda x: tf.reduce_mean([layer(x) for layer in own.values()])), scope)
        for x in planted.data("nan_input", steps=3, step=3)[0]:
            step(x)

    names = ["encoder", "decoder", "block_1", "block_2"]
    own, fresh = built(names), built(names[::-1])
    replayed(train)
    reporters.read_run("run").incident().restore(*fresh.values())
    for name in names:
        np.testing.assert_array_equal(fresh[name].kernel.numpy(), own[name].kernel.numpy())


def test_a_model_that_is_not_built_is_refused_and_its_optimizer_stays_usable():
    replayed(Program("nan_input").train)
    optimizer = keras.optimizers.SGD()
    with pytest.raises(ValueError, match="Call it on a batch first"):
        reporters.read_run("run").incident().restore(keras.Sequential([keras.layers.Dense(1)]), optimizer)
    assert not optimizer.built
