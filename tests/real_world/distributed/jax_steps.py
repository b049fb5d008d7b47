"""Scenarios that a JAX job runs on whatever devices it has, in one process or several."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan
from tests.real_world.distributed.jobs import LABELS, LOGITS, XS, YS, W, scenario
from tests.support import RATE

try:
    from jax import shard_map
except ImportError:  # JAX 0.6.0.
    from jax.experimental.shard_map import shard_map


def placed(array, mesh, *axes):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*axes)), lambda index: array[index])


def loss_fun(params, batch):
    return jnp.mean((batch[0] @ params["w"][:3] - batch[1]) ** 2)


def train_step(params, batch, loss_fun=loss_fun):
    loss, grads = jax.value_and_grad(loss_fun)(params, batch)
    params = jax.tree.map(lambda w, g: w - RATE * g, params, grads)
    return params, {"params": params, "loss": loss, "grads": grads}


def run_scenarios():
    mesh = Mesh(np.array(jax.devices()), ("data",))
    per_shard = functools.partial(train_step, loss_fun=lambda *given: jax.lax.pmean(loss_fun(*given), "data"))
    padded = np.append(W, np.float32(0))  # Four weights can be sharded.
    engines = {
        "jit": (train_step, placed(padded, mesh, "data")),
        "shard_map": (
            shard_map(per_shard, mesh=mesh, in_specs=(P(), P("data")), out_specs=P()),
            placed(padded, mesh),
        ),
    }
    batches = [(placed(x, mesh, "data"), placed(y, mesh, "data")) for x, y in zip(XS, YS, strict=True)]
    for name, (function, w) in engines.items():
        with scenario(f"{name}-record") as scope:
            scope.add_measurement("targets", osc.at(1), lambda s: s["batch"][1])
            params, compiled = {"w": w}, jax.jit(function)
            for step, batch in enumerate(batches, start=1):
                params, state = compiled(params, batch)
                scope.record(step, state | {"batch": batch})
            scope.finish(step, {"params": params})
        with scenario(f"{name}-instrument") as scope:
            scope.add_measurement("targets", osc.at(1), lambda s: s["batch"][1], compiled=True)
            functools.reduce(instrument(function, scope), batches, {"w": w})
            scope.finish()
        with scenario(f"{name}-scan") as scope:
            scope.add_measurement("targets", osc.at(1), lambda s: s["batch"][1], compiled=True)
            scan(function, scope, {"w": w}, (placed(XS, mesh, None, "data"), placed(YS, mesh, None, "data")))
            scope.finish()

    def ranked(carry, labels):
        rank = jnp.sum(jnp.asarray(LOGITS)[labels][:, None] < LOGITS, axis=1)
        return carry, {"top1": jnp.mean(rank < 1), "top5": jnp.mean(rank < 5)}

    pair = Mesh(np.array(jax.devices()).reshape(2, -1), ("data", "model"))
    with scenario("accuracy", ["top1", "top5"], norms=False) as scope:
        step = instrument(ranked, scope)
        step(0.0, placed(LABELS, pair, "data")), step(0.0, placed(LABELS, pair))
    return batches, engines["shard_map"]
