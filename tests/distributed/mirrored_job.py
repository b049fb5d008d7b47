"""One process with four replicas."""

import tensorflow as tf

from tests.distributed.tensorflow_steps import run_scenarios, use_cpus

use_cpus(4)
strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(4)])
run_scenarios(strategy, [2, 2, 2, 2], [4, 3, 1, 0], [[3, 3, 3, 1], [1, 2, 3, 4], [10, 0, 0, 0]])
