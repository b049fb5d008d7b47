"""Two processes with a replica each. At the end a measurement fails on the second alone."""

import json
import os

import numpy as np
import tensorflow as tf

import oscilloscope as osc
from oscilloscope.adapters.tensorflow import instrument
from tests.real_world.distributed.jobs import arguments, refusals, scenario
from tests.real_world.distributed.tensorflow_steps import dealt, run_scenarios, train

_, rank = arguments()
cluster = {"worker": ["127.0.0.1:23456", "127.0.0.1:23457"]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
strategy = tf.distribute.MultiWorkerMirroredStrategy()
run_scenarios(strategy, [4, 4], [5, 3], [[5, 5], [7, 3], [10, 0]])
refusals()

with scenario("own", per_worker=True) as scope:
    train(strategy, scope, [4, 4], reduce={"loss": "local"})

with scenario("own-accumulated", norms=False, per_worker=True) as scope:
    options = {"strategy": strategy, "reduce": {"loss": "local"}, "accumulation_steps": 2}
    step = instrument(lambda x: {"loss": tf.reduce_mean(x)}, scope, **options)
    step(*dealt(strategy, [np.zeros(10, np.float32)], [9, 1]))
    step(*dealt(strategy, [np.ones(10, np.float32)], [1, 9]))

with scenario("failing") as scope:
    scope.add_measurement("broken", osc.at(3), lambda state: 1 / (1 - rank))
    train(strategy, scope, [4, 4])
