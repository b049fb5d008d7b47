"""Two processes with a replica each. At the end a measurement fails on the second alone."""

import json
import os

import tensorflow as tf

import oscilloscope as osc
from tests.distributed.jobs import arguments, refusals, scenario
from tests.distributed.tensorflow_steps import run_scenarios, train

_, rank = arguments()
cluster = {"worker": ["127.0.0.1:23456", "127.0.0.1:23457"]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
strategy = tf.distribute.MultiWorkerMirroredStrategy()
run_scenarios(strategy, [4, 4], [5, 3], [[5, 5], [7, 3], [10, 0]])
refusals()

with scenario("own", per_worker=True) as scope:
    train(strategy, scope, [4, 4], reduce={"loss": "local"})

with scenario("failing") as scope:
    scope.add_measurement("broken", osc.at(3), lambda state: 1 / (1 - rank))
    train(strategy, scope, [4, 4])
