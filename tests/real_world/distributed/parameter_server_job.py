"""A coordinator, with a worker and a parameter server on threads of its process."""

import os
import time

import tensorflow as tf

from tests.real_world.distributed.jobs import XS, YS, W, arguments, scenario
from tests.support import RATE

directory, _ = arguments()
cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:23456"], "ps": ["127.0.0.1:23457"]})
config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=4)
servers = [tf.distribute.Server(cluster, job, 0, protocol="grpc", config=config) for job in ("worker", "ps")]
resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    w = tf.Variable(W)
gate = directory / "gate"


def wait_for_gate():
    while not gate.exists():
        time.sleep(0.01)
    return True


@tf.function
def train_step(x, y):
    with tf.control_dependencies([tf.numpy_function(wait_for_gate, [], tf.bool)]), tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, w) - y) ** 2)
    gradient = tape.gradient(loss, w)
    return {"params": w.assign_sub(RATE * gradient), "loss": loss, "grads": gradient}


with scenario("remote") as scope:
    # No step can end before the gate opens, so a record that waited for one would hang here.
    for step, batch in enumerate(zip(XS, YS, strict=True), start=1):
        scope.record(step, coordinator.schedule(train_step, tuple(map(tf.constant, batch))))
    gate.touch()
    coordinator.join()
    scope.finish(step, {"params": w})

with scenario("entry", norms=False) as scope:
    scope.record(1, {"loss": coordinator.schedule(tf.function(lambda: tf.constant(2.5)))})

os._exit(0)  # TensorFlow's servers cannot be shut down.
