"""How the step is compiled for the panel of `auto`, whose loss is due far more often than its norms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope import auto
from oscilloscope.adapters.jax._inline import Variant
from tests.auto.test_keras import series

pytestmark = pytest.mark.slow

STEPS = 501  # The first step with norms and no activations is 500.
RATES = 0.02 - 0.01 * np.arange(STEPS) / STEPS
# The weight before each step, which is also that step's gradient.
WEIGHTS = np.cumprod([1, *(1 - RATES)])


def train(add=lambda scope: None, donate=()):
    optimizer = optax.sgd(optax.linear_schedule(0.02, 0.01, STEPS))

    def train_step(w, opt_state):
        loss, grads = jax.value_and_grad(lambda w: osc.tap("out", w)[0] ** 2 / 2)(w)
        updates, opt_state = optimizer.update(grads, opt_state)
        return w + updates, opt_state, loss

    step = auto.jax_step(jax.jit(train_step, donate_argnums=donate), mlflow=False)
    add(step.scope)
    state = jnp.ones(1), optimizer.init(jnp.ones(1))
    for _ in range(STEPS):
        state = step(*state)[:2]
    step.close()
    return reporters.read_run(step.run.directory)


@pytest.fixture
def calls(monkeypatch):
    """For each measured step, the text of the program that ran it."""
    seen, texts, call = {}, {}, Variant.__call__

    def note(self, *args, **kwargs):
        outputs = call(self, *args, **kwargs)
        if self not in texts:
            texts[self] = self.function.lower(*args, **kwargs).as_text()
        seen[kwargs["_oscilloscope_step"]] = texts[self]
        return outputs

    monkeypatch.setattr(Variant, "__call__", note)
    return seen


@pytest.mark.oldest
@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_every_kind_of_measured_step_has_the_true_numbers(donate):
    log = train(donate=donate)
    for name, true, some_steps in [
        ("loss", WEIGHTS**2 / 2, {1, 13, 480, 500, STEPS}),
        ("learning_rate", RATES, {1, 13, 480, 500}),
        ("grad_norm", WEIGHTS, {1, 200, 500}),
        ("layer_activation_rms/out", WEIGHTS, {1, 200}),
    ]:
        found = series(log, name)
        assert some_steps <= found.keys()
        assert found == pytest.approx({step: true[step - 1] for step in found}, rel=1e-4)


def test_the_last_step_has_its_true_gradient_and_activations():
    log = train()
    for name in ("grad_norm", "layer_grad_norm", "layer_activation_rms/out"):
        assert series(log, name)[STEPS] == pytest.approx(WEIGHTS[STEPS - 1], rel=1e-4)


def test_the_last_loss_is_kept_if_there_is_no_memory_to_run_its_step_again(monkeypatch, caplog):
    call = Variant.__call__

    def fail_last(self, *args, **kwargs):
        if kwargs["_oscilloscope_step"] == STEPS:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return call(self, *args, **kwargs)

    monkeypatch.setattr(Variant, "__call__", fail_last)
    assert series(train(), "loss")[STEPS] == pytest.approx(WEIGHTS[STEPS - 1] ** 2 / 2, rel=1e-4)
    assert "could not be run again" in caplog.text


@pytest.mark.parametrize("change", ["refill", "delete"])
def test_the_last_step_is_not_measured_on_a_batch_that_has_changed_since(change):
    optimizer = optax.sgd(0.5)

    @jax.jit
    def train_step(w, key, batch):
        loss, grads = jax.value_and_grad(lambda w: (w * batch).sum())(w)
        return w + optimizer.update(grads, optimizer.init(w))[0], jax.random.split(key)[0], loss

    step, batch = auto.jax_step(train_step, mlflow=False), (np if change == "refill" else jnp).ones(1, "float32")
    state = jnp.zeros(1), jax.random.key(0)
    for _ in range(13):
        state = jax.block_until_ready(step(*state, batch))[:2]
    batch.fill(3) if change == "refill" else batch.delete()
    step.close()
    log = reporters.read_run(step.run.directory)
    assert (series(log, "loss")[13], series(log, "param_norm")[13]) == (-6, 6.5)
    assert 13 not in series(log, "grad_norm")


def test_a_step_for_the_loss_alone_has_no_branch_to_store_gradients_for(calls):
    train()
    assert "stablehlo.case" not in calls[13]
    assert "stablehlo.case" in calls[200]


@pytest.mark.parametrize(
    "add",
    [
        lambda scope: None,
        lambda scope: scope.add_measurement("mine", osc.every(7), measurements.norm("grads")),
        lambda scope: scope.add_measurement("mine", osc.every(7), measurements.steps_per_second()),
    ],
)
def test_two_programs_serve_all_due_steps_and_the_last(add, calls):
    train(add)
    assert len(set(calls.values())) == 2


def test_a_frequent_measurement_of_ones_own_does_not_capture_activations(calls):
    log = train(lambda scope: scope.add_measurement("mine", osc.every(7), measurements.norm("grads")))
    assert calls[147] == calls[13] != calls[200]
    assert series(log, "mine")[147] == pytest.approx(WEIGHTS[146], rel=1e-4)
