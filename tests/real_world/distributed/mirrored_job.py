"""One process with four replicas."""

import numpy as np
import tensorflow as tf

from oscilloscope.adapters.tensorflow import instrument
from tests.real_world.distributed.jobs import scenario
from tests.real_world.distributed.tensorflow_steps import dealt, run_scenarios, use_cpus

use_cpus(4)
strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(4)])
run_scenarios(strategy, [2, 2, 2, 2], [4, 3, 1, 0], [[3, 3, 3, 1], [1, 2, 3, 4], [10, 0, 0, 0]])

with scenario("table", norms=False) as scope:
    step = instrument(lambda x, _: {"loss": tf.reduce_mean(x)}, scope, strategy=strategy)
    [x] = dealt(strategy, [np.float32([0] * 9 + [1])], [9, 1, 0, 0])
    step(x, tf.eye(8))
    try:
        step(x, *dealt(strategy, [np.ones((8, 8))], [2, 2, 2, 2]))
    except ValueError as error:
        print(error)
