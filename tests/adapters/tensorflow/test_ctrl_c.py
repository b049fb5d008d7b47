"""Ctrl-C at every point of a step."""

import keras
import pytest
import tensorflow as tf

from oscilloscope.adapters.tensorflow import instrument, watch
from tests.adapters.interrupting import check_each_point


def loop_over(step, per_update):
    return lambda: [step(tf.ones(2)) for _ in range(3 * per_update)]


@pytest.mark.parametrize(("per_update", "eager"), [(1, False), (1, True), (2, False)])
def test_instrument_counts_what_has_changed_the_weights(per_update, eager):
    w, calls = tf.Variable(0.0), tf.Variable(0)

    def train_step(batch):
        loss = -w
        w.assign_add(tf.cast(calls.assign_add(1) % per_update == 0, tf.float32))
        return {"loss": loss, "params": w}

    options = {"accumulation_steps": per_update, "run_eagerly": eager}
    check_each_point(lambda scope: loop_over(instrument(train_step, scope, **options), per_update))


@pytest.mark.parametrize("accumulation", [None, 2])
def test_watch_counts_what_has_changed_the_weights(accumulation):
    w, optimizer = keras.Variable(0.0), keras.optimizers.SGD(1.0, gradient_accumulation_steps=accumulation)

    @tf.function
    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = -1.0 * w
        optimizer.apply(tape.gradient(loss, [w]), [w])
        return loss

    check_each_point(lambda scope: loop_over(watch(train_step, scope), accumulation or 1))
