"""Ctrl-C at every point of a step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import oscilloscope as osc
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
        optimizer.update(*([] if hasattr(optimizer, "model") else [model]), grads)  # Flax 0.10 holds the model.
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


@pytest.mark.parametrize("per_update", [1, 2])
def test_instrument_hands_back_a_carry_that_it_has_counted(per_update):
    carry = [{"calls": jnp.float32(0), "w": jnp.float32(0)}]

    def train_step(old, batch):
        new = {"calls": old["calls"] + 1, "w": (old["calls"] + 1) // per_update}
        return new, {"params": new["w"], "loss": -old["w"]}

    def loop(scope):
        step = instrument(train_step, scope, accumulation_steps=per_update)

        def train():
            for _ in range(3 * per_update):
                carry[0] = step(carry[0], BATCH)

        return train

    def after(error):
        # The old carry is right only if the call was not counted. Otherwise the next check would fail.
        carry[0] = getattr(error, "carry", carry[0])

    check_each_point(loop, after=after)


def test_a_ref_has_the_weights_of_the_last_step():
    if not hasattr(jax, "new_ref"):
        pytest.skip("This JAX has no Ref")
    w, scopes = jax.new_ref(jnp.zeros(())), []

    def train_step(carry, batch):
        w[...] += 1
        return adding(carry, batch)

    def loop(scope):
        scopes.append(scope)
        step = instrument(train_step, scope)
        return lambda: [step(w[...], BATCH) for _ in range(3)]

    def after(error):
        assert w[...] == scopes[0].last_step

    check_each_point(loop, after=after)


@pytest.mark.slow
@pytest.mark.parametrize("on_host", [False, True])
def test_scan_reports_every_step_that_it_has_counted(monkeypatch, on_host):
    monkeypatch.setattr("oscilloscope.adapters.jax._chunks._MAX_SLOTS", 2)
    carry, scopes = [jnp.float32(0)], []

    def loop(scope):
        scopes.append(scope)
        if on_host:
            scope.add_measurement("host", osc.every(2), lambda state: float(state["loss"]))

        def train():
            carry[0] = scan(adding, scope, carry[0], jnp.ones((6, 2)))

        return train

    def after(error):
        # Only before `scan` has begun, or as it returns, is there no carry to attach.
        assert scopes[0].last_step in ([error.carry] if hasattr(error, "carry") else [carry[0], carry[0] + 6])
        carry[0] = jnp.float32(scopes[0].last_step)

    losses = check_each_point(loop, after=after)
    assert [x["step"] for x in losses] == list(range(1, scopes[0].last_step + 1))
