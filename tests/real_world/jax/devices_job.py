"""Watches steps that are spread over several devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import watch
from tests.real_world.jax.programs import sharded
from tests.real_world.jax.test_watch import check_watched
from tests.support import Recorded

MESH, OPTIMIZER = jax.sharding.Mesh(jax.devices(), "data"), optax.sgd(0.5)
BY_ROW = (P(), P("data"))
BATCH = np.arange(8, dtype="float32").reshape(4, 2)


def shard_map(function, is_checked, in_specs=BY_ROW):
    specs = {"mesh": MESH, "in_specs": in_specs, "out_specs": P()}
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


def check_taps(is_checked):
    """Each device has one row of the batch. The loss is the mean of h²/2 for h = wx, so the gradient is h / 8."""

    def loss(w, batch):
        return (osc.tap("h", osc.tap("w", w) * batch) ** 2).mean() / 2

    def inside(w, batch):
        if is_checked:  # JAX sums the gradient of a replicated weight itself.
            grads = jax.grad(lambda w: jax.lax.pmean(loss(w, batch), "data"))(w)
        else:
            grads = jax.lax.pmean(jax.grad(loss)(w, batch), "data")
        return w + OPTIMIZER.update(grads, OPTIMIZER.init(w))[0]

    def outside(w, batch):
        grads = jax.grad(shard_map(lambda *args: jax.lax.pmean(loss(*args), "data"), is_checked))(w, batch)
        return w + OPTIMIZER.update(grads, OPTIMIZER.init(w))[0]

    for step in (shard_map(inside, is_checked), jax.jit(outside)):
        recorded = Recorded()
        recorded.add("values", osc.every(1), measurements.norm("activations", per_layer=True))
        recorded.add("norm", osc.every(1), measurements.norm("activation_grads", paths="h"))
        recorded.add("whole", osc.every(1), lambda state: state["activation_grads"]["h"], compiled=True)
        watch(step, recorded.scope)(jnp.full(2, 2.0), BATCH)
        found = [recorded.series(name)[1] for name in ("values/w", "values/h", "norm")]
        np.testing.assert_allclose(found, [8**0.5, 2 * 140**0.5, 140**0.5 / 4], rtol=1e-6)
        np.testing.assert_allclose(recorded.series("whole")[1], BATCH / 4)

    def by_unit(w, batch):
        return osc.tap("sum", jax.lax.psum(osc.tap("h", batch @ w).sum(1), "data"))

    recorded, step = Recorded(), shard_map(by_unit, is_checked, (P(None, "data"), P()))
    recorded.add("sum", osc.every(1), measurements.value("activations/sum"))
    recorded.add("h", osc.every(1), measurements.dead_units(paths="h"))
    with pytest.raises(ValueError, match="no rows of a batch"):
        watch(step, recorded.scope)(jnp.ones((2, 4)), BATCH)
    np.testing.assert_allclose(recorded.series("sum")[1], 4 * BATCH.sum(1))


def main():
    check_watched(sharded)
    for is_checked in (True, False):
        check_taps(is_checked)
        np.testing.assert_array_equal(recorded_by(shard_map(step, is_checked), "grads", jnp.ones(2), BATCH), [3, 4])
        with pytest.raises(KeyError, match="different on each device"):
            recorded_by(shard_map(functools.partial(step, reduce_first=False), is_checked), "grads", jnp.ones(2), BATCH)
    rows = jax.NamedSharding(MESH, P("data"))
    product = jax.jit(lambda a, b: a @ b, in_shardings=(rows, None))
    assert recorded_by(product, "flops", np.ones((8, 3), "float32"), np.ones((3, 5), "float32")) == 2 * 8 * 3 * 5
    print(f"checked on {jax.device_count()} devices")


if __name__ == "__main__":
    main()
