"""JAX steps for the least-squares problem, and both ways to run one."""

import jax
import jax.numpy as jnp

from oscilloscope.adapters.jax import instrument, scan
from tests.support import RATE


def loss_fun(params, batch):
    return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)


def train_step(params, batch):
    loss, grads = jax.value_and_grad(loss_fun)(params, batch)
    params = jax.tree.map(lambda w, g: w - RATE * g, params, grads)
    return params, {"params": params, "loss": loss, "grads": grads}


def by_instrument(step_function, scope, carry, batches, **options):
    step = instrument(step_function, scope, **options)
    for index in range(len(jax.tree.leaves(batches)[0])):
        carry = step(carry, jax.tree.map(lambda x: x[index], batches))  # noqa: B023
        if scope.should_stop:
            break
    return carry


def by_donating(step_function, scope, carry, batches, **options):
    carry = jax.tree.map(lambda x: jnp.array(x) if hasattr(x, "shape") else x, carry)
    return by_instrument(step_function, scope, carry, batches, donate=True, **options)


LOOPS = {"instrument": by_instrument, "donating": by_donating, "scan": scan}
