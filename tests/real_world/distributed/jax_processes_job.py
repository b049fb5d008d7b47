"""Two processes with two devices each. At the end a measurement fails on the second alone."""

import jax
import numpy as np

import oscilloscope as osc
from oscilloscope.adapters.jax import instrument
from tests.real_world.distributed.jax_steps import run_scenarios
from tests.real_world.distributed.jobs import arguments, refusals, scenario

_, rank = arguments()
jax.config.update("jax_num_cpu_devices", 2)
address = "127.0.0.1:23456"
jax.distributed.initialize(
    address,
    2,
    rank,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    **({"heartbeat_timeout_seconds": 15} if jax.__version_info__ >= (0, 7) else {}),
)
batches, (train_step, w) = run_scenarios()
refusals()


def own_loss(state):
    x, y = (np.concatenate([shard.data for shard in array.addressable_shards]) for array in state["batch"])
    before = np.asarray(state["params"]["w"] + 0.1 * state["grads"]["w"])
    return np.mean((x @ before[:3] - y) ** 2)


with scenario("own", values=(), norms=False, per_worker=True) as scope:
    scope.add_measurement("loss", osc.every(1), own_loss)
    step, params = instrument(train_step, scope), {"w": w}
    for batch in batches:
        params = step(params, batch)

with scenario("replayed", values=("loss",), norms=False) as scope:
    scope.add_alarm("loss", lambda loss: True, replay=True)
    step, params = instrument(train_step, scope), {"w": w}
    for batch in batches:
        params = step(params, batch)

with scenario("failing") as scope:
    scope.add_measurement("broken", osc.at(3), lambda state: 1 / (1 - rank))
    step, params = instrument(train_step, scope), {"w": w}
    for batch in batches:
        params = jax.block_until_ready(step(params, batch))
