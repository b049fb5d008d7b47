"""One process with four replicas."""

import numpy as np
import tensorflow as tf

import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument
from tests.real_world.distributed.jobs import scenario
from tests.real_world.distributed.tensorflow_steps import dealt, run_scenarios, use_cpus

use_cpus(4)
strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(4)])
run_scenarios(strategy, [2, 2, 2, 2], [4, 3, 1, 0], [[3, 3, 3, 1], [1, 2, 3, 4], [10, 0, 0, 0]])

with scenario("replayed", norms=False) as scope:
    scope.add_alarm("loss", osc.alarms.nonfinite(), replay=True)
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0, 3.0], name="weight")
    step = instrument(lambda x: {"loss": tf.reduce_mean(x * weight)}, scope, strategy=strategy)
    for value in (1, np.nan):
        step(*dealt(strategy, [np.full((8, 3), value, np.float32)], [2, 2, 2, 2]))

with scenario("table", norms=False) as scope:
    step = instrument(lambda x, _: {"loss": tf.reduce_mean(x)}, scope, strategy=strategy)
    [x] = dealt(strategy, [np.float32([0] * 9 + [1])], [9, 1, 0, 0])
    step(x, tf.eye(8))
    try:
        step(x, *dealt(strategy, [np.ones((8, 8))], [2, 2, 2, 2]))
    except ValueError as error:
        print(error)
