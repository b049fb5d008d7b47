"""Scenarios that a TensorFlow job runs under whatever strategy it has."""

import numpy as np
import tensorflow as tf

import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument
from tests.real_world.distributed.jobs import LABELS, LOGITS, XS, YS, W, scenario
from tests.support import RATE


def use_cpus(count):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)


def dealt(strategy, arrays, sizes):
    """Gives each replica its number of rows."""
    parts = [np.split(array, np.cumsum(sizes)[:-1]) for array in arrays]
    return strategy.experimental_distribute_values_from_function(
        lambda context: tuple(tf.constant(part[context.replica_id_in_sync_group]) for part in parts)
    )


def make_step(strategy, summed=False, dtype=tf.float32):
    """With `summed`, a replica's loss is its share of the global one, as TensorFlow's guides write it."""
    with strategy.scope():
        w = tf.Variable(W, aggregation=tf.VariableAggregation.SUM)

    def step(x, y):
        share = tf.cast(tf.shape(x)[0], tf.float32) / 8
        with tf.GradientTape() as tape:
            errors = tf.linalg.matvec(tf.cast(x, dtype), tf.cast(w, dtype)) - tf.cast(y, dtype)
            loss = tf.reduce_sum(errors**2) / 8 if summed else tf.reduce_mean(errors**2)
        gradient = tape.gradient(loss, w)
        w.assign_sub(RATE * gradient * (1 if summed else share))
        return {"params": {"w": w}, "loss": loss, "grads": {"w": gradient}, "batch": y}

    return step


def train(strategy, scope, sizes, summed=False, dtype=tf.float32, **options):
    step = instrument(make_step(strategy, summed, dtype), scope, strategy=strategy, **options)
    for batch in zip(XS, YS, strict=True):
        step(*dealt(strategy, batch, sizes))
    scope.finish()


def run_scenarios(strategy, even, uneven, label_splits):
    for name, sizes, options in [
        ("even", even, {}),
        ("uneven", uneven, {}),
        ("summed", uneven, {"summed": True, "reduce": "sum"}),
        ("float16", even, {"dtype": tf.float16}),
    ]:
        with scenario(name) as scope:
            scope.add_measurement("targets", osc.at(1), lambda s: s["batch"])
            train(strategy, scope, sizes, **options)

    def ranked(labels):
        rank = tf.reduce_sum(tf.cast(tf.gather(LOGITS, labels)[:, None] < LOGITS, tf.int32), axis=1)
        return {f"top{k}": tf.reduce_mean(tf.cast(rank < k, tf.float32)) for k in (1, 5)}

    with scenario("accuracy", ["top1", "top5"], norms=False) as scope:
        for sizes in label_splits:
            instrument(ranked, scope, strategy=strategy)(*dealt(strategy, [LABELS], sizes))

    def masked(losses, mask, table):
        return {"loss": tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)}

    # The first row has 2 real tokens of loss 1, the last 8 of loss 3, and those between are padding.
    losses, mask = np.zeros((2, sum(even), 8), np.float32)
    losses[0], losses[-1], mask[0, :2], mask[-1] = 1, 3, 1, 1
    with scenario("tokens", ["loss"], norms=False) as scope:
        by_token = {"strategy": strategy, "size": lambda batch: tf.reduce_sum(batch[1])}
        instrument(masked, scope, **by_token)(*dealt(strategy, [losses, mask], even), tf.ones([3, 3]))
        step = instrument(masked, scope, accumulation_steps=2, **by_token)
        for real in (mask * (losses == 1), mask * (losses == 3)):
            step(*dealt(strategy, [losses, real], even), tf.ones([3, 3]))

    with strategy.scope():
        table = tf.Variable(tf.ones([10, 1]))

    def lookup(labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.gather(table, labels % 2))
        return {"grads": tape.gradient(loss, table), "params": table}

    with scenario("sparse", values=()) as scope:
        step = instrument(lookup, scope, strategy=strategy, start_step=1)
        step(*dealt(strategy, [LABELS], label_splits[1]))
