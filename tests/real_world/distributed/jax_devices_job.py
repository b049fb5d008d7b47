"""One process with four devices."""

import jax

from tests.real_world.distributed.jax_steps import run_scenarios

jax.config.update("jax_num_cpu_devices", 4)
run_scenarios()
