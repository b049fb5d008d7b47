"""Watches steps that are spread over several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import oscilloscope as osc
from oscilloscope.adapters.jax import watch
from tests.real_world.jax.programs import sharded
from tests.real_world.jax.test_watch import check_watched
from tests.support import Recorded

MESH, OPTIMIZER = jax.sharding.Mesh(jax.devices(), "data"), optax.sgd(0.5)
BATCH = np.arange(8, dtype="float32").reshape(4, 2)


def shard_map(function, is_checked):
    specs = {"mesh": MESH, "in_specs": (P(), P("data")), "out_specs": P()}
    if hasattr(jax, "shard_map"):
        return jax.jit(jax.shard_map(function, check_vma=is_checked, **specs))
    from jax.experimental.shard_map import shard_map

    return jax.jit(shard_map(function, check_rep=is_checked, **specs))


def step(w, batch, reduce_first=True):
    grads = jax.lax.pmean(batch.mean(0), "data") if reduce_first else batch.mean(0)
    return jax.lax.pmean(w + OPTIMIZER.update(grads, OPTIMIZER.init(w), w)[0], "data")


def recorded_by(step, key, *args):
    recorded = Recorded()
    recorded.add(key, osc.every(1), lambda state: state[key])
    watch(step, recorded.scope)(*args)
    return recorded.series(key)[1]


def main():
    check_watched(sharded)
    for is_checked in (True, False):
        np.testing.assert_array_equal(recorded_by(shard_map(step, is_checked), "grads", jnp.ones(2), BATCH), [3, 4])
        with pytest.raises(KeyError, match="different on each device"):
            recorded_by(shard_map(functools.partial(step, reduce_first=False), is_checked), "grads", jnp.ones(2), BATCH)
    rows = jax.NamedSharding(MESH, P("data"))
    product = jax.jit(lambda a, b: a @ b, in_shardings=(rows, None))
    assert recorded_by(product, "flops", np.ones((8, 3), "float32"), np.ones((3, 5), "float32")) == 2 * 8 * 3 * 5
    print(f"checked on {jax.device_count()} devices")


if __name__ == "__main__":
    main()
