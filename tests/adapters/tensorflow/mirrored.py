"""Watches a step that calls `strategy.run`, in a process with two devices."""

import keras
import tensorflow as tf

import measurements
import oscilloscope as osc
from oscilloscope.adapters.tensorflow import watch
from tests.adapters.keras import support
from tests.adapters.keras.reference import RATE, X, Y, batches, inside, train
from tests.real_world.distributed.tensorflow_steps import use_cpus

use_cpus(2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def check(outer, inner, scaled=False):
    with strategy.scope():
        model, optimizer = support.network(), keras.optimizers.SGD(RATE)
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer
        optimizer.build(model.weights)

    @inner
    def on_replica(x, y):
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(tf.reduce_mean((model(x) - y) ** 2, 1), global_batch_size=8)
            target = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(target, model.weights), model.weights)
        return loss

    @outer
    def step(batch):
        return strategy.reduce("SUM", strategy.run(on_replica, batch), None)

    scope = support.watch_inside(osc.at(2))
    for key in support.KEYS:
        scope.add_measurement(key, osc.every(1), measurements.value(key))
    watched = watch(step, scope)
    for batch in strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)):
        watched(batch)
    support.assert_recorded(scope, train(batches(8)))
    support.assert_inside(scope, inside(batches(8)), [2])
    print("agrees")


def plain(function):
    return function


check(tf.function, plain)
check(tf.function, plain, scaled=True)
check(plain, tf.function)
check(plain, plain)
