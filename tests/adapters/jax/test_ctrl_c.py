"""Ctrl-C at every point of a step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from oscilloscope.adapters.jax import instrument, scan, watch
from tests.adapters.interrupting import check_each_point

BATCH = jnp.ones(2)


def adding(w, batch):
    return (new := w + 1), {"params": new, "loss": -w}


def test_an_nnx_model_has_the_weights_of_the_last_step():
    model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer, scopes = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), []

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: -model(jnp.zeros(1))[0])(model)
        optimizer.update(model, grads)
        return loss

    def loop(scope):
        scopes.append(scope)
        step = watch(train_step, scope)
        return lambda: [step(model, optimizer) for _ in range(3)]

    def after(error):
        assert model.bias[0] == scopes[0].last_step

    check_each_point(loop, after=after)


def test_the_last_state_of_a_pure_step_is_that_of_the_last_step():
    optimizer = optax.sgd(1.0)

    @jax.jit
    def train_step(w):
        updates, _ = optimizer.update(jax.grad(lambda w: -w)(w), optimizer.init(w), w)
        return {"w": optax.apply_updates(w, updates), "loss": -w}

    def loop(scope):
        step = watch(train_step, scope)
        return lambda: [step(jnp.float32(scope.last_step or 0)) for _ in range(3)]

    check_each_point(loop)


def test_instrument_hands_back_the_carry_of_the_last_step():
    scopes = []

    def loop(scope):
        scopes.append(scope)
        step = instrument(adding, scope)
        # With a carry of its own making, the loop is never taken to have dropped an update.
        return lambda: [step(jnp.float32(scope.last_step or 0), BATCH) for _ in range(3)]

    def after(error):
        assert getattr(error, "carry", scopes[0].last_step) == scopes[0].last_step

    check_each_point(loop, after=after)


@pytest.mark.slow
def test_scan_reports_every_step_that_it_has_counted(monkeypatch):
    monkeypatch.setattr("oscilloscope.adapters.jax._chunks._MAX_SLOTS", 2)
    scopes = []

    def loop(scope):
        scopes.append(scope)
        return lambda: scan(adding, scope, jnp.float32(scope.last_step or 0), jnp.ones((6, 2)))

    def after(error):
        assert getattr(error, "carry", scopes[0].last_step) == scopes[0].last_step

    losses = check_each_point(loop, after=after)
    assert [x["step"] for x in losses] == list(range(1, scopes[0].last_step + 1))
