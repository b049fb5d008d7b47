"""Faults that lie next to something innocent, which a replay must not blame."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument, watch
from tests.replay import planted
from tests.replay.planted import RATE, ROW, STEP, replayed

pytestmark = pytest.mark.slow


def loss_of(w, x, y):
    return jnp.mean((x[:, 1:] @ w + jnp.log(x[:, :1]) - y) ** 2)


def step(w, batch, scale=1.0):
    """Skips an update whose scaled gradient overflows, as loss scaling does."""
    loss, grads = jax.value_and_grad(loss_of)(w, *batch)
    grads = grads * scale / scale
    return jnp.where(jnp.isfinite(grads).all(), w - RATE * grads, w), {"loss": loss, "grads": grads}


def train(batches, scope, skipped=(), start=0.0):
    run, w = instrument(step, scope), jnp.full((4, 1), start)
    for number, batch in enumerate(batches, 1):
        w = run(w, batch, np.float32(np.inf if number in skipped else 1))


def batches_of(fault, **options):
    return list(zip(*planted.data(fault, **options), strict=True))


def test_a_skipped_step_is_not_the_start_of_a_spike():
    found = replayed(functools.partial(train, batches_of("label"), skipped=[STEP - 2]), "label")
    assert (found["step"], found["examples"]) == (STEP, [ROW])


@pytest.mark.parametrize(("share", "ending"), [(0.35, f"cause it, row {ROW} most of all."), (1.0, "cause it.")])
def test_of_two_wrong_labels_a_far_worse_one_is_singled_out(share, ending):
    batches = batches_of("label")
    labels = batches[STEP - 1][1]
    labels[ROW + 1] = share * labels[ROW]
    found = replayed(functools.partial(train, batches), "label")
    assert f"Rows {ROW}, {ROW + 1} of its batch {ending}" in found["story"]


def test_a_skipped_step_does_not_explain_a_later_nan_on_the_host():
    def with_own_function(scope):
        scope.add_measurement("loss", osc.every(10), lambda s: np.nan if s["step"] == STEP else -1.0, replace=True)
        train(batches_of(None), scope, skipped=[20])

    found = replayed(with_own_function)
    assert (found["step"], found["reproduced"], found["operation"]) == (STEP, None, None)


def test_a_measurement_that_only_crosses_the_loss_is_not_taken_for_it():
    def own(state):
        return np.nan if state["step"] == STEP else float(state["loss"]) * (1 if state["step"] % 8 == 0 else 2)

    def with_own_function(scope):
        scope.add_measurement("loss", osc.every(10), own, replace=True)
        train(batches_of(None), scope)

    assert replayed(with_own_function)["reproduced"] is None


def test_a_spike_just_before_a_nan_is_not_its_cause():
    batches = batches_of("log")
    batches[STEP - 3][1][ROW + 1] = 30
    found = replayed(functools.partial(train, batches))
    assert (found["step"], found["examples"], found["operation"]) == (STEP, [ROW], "log")


def test_a_first_batch_that_is_bad_throughout_does_not_put_the_blame_on_the_weights():
    batches = batches_of(None)[:3]
    batches[0][0][:, 0] = 0
    found = replayed(functools.partial(train, batches))
    assert (found["step"], found["examples"], found["operation"]) == (1, None, "log")


def test_weights_that_are_bad_from_the_start_are_no_examples():
    found = replayed(functools.partial(train, batches_of(None)[:3], start=np.nan))
    assert (found["step"], found["examples"]) == (1, [])


def test_rows_are_compared_with_an_earlier_batch_of_their_length():
    def bucketed(w, x):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((w - jnp.log(x)) ** 2))(w)
        return w - RATE * grads, {"loss": loss}

    def loop(scope):
        run, w = instrument(bucketed, scope), jnp.zeros(())
        for number in range(1, 13):
            w = run(w, np.full((4, 2 + number % 3), 0.0 if number == 11 else 2.0))

    assert replayed(loop)["examples"] == [0, 1, 2, 3]


def test_a_nan_in_a_part_of_the_batch_with_other_rows_is_not_put_down_to_the_weights():
    def on_graph(w, nodes, labels, edges):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((nodes * w - labels) ** 2) + w * edges.mean())(w)
        return w - RATE * grads, {"loss": loss}

    def loop(scope):
        run, w = instrument(on_graph, scope), jnp.zeros(())
        for number in range(1, 7):
            w = run(w, np.ones(4), np.ones(4), np.full(3, np.nan if number == 6 else 1.0))

    found = replayed(loop)
    assert (found["step"], found["examples"]) == (6, None)
    assert "'edges' already holds a NaN" in found["told"]


def test_a_number_that_the_loop_passes_is_named():
    @jax.jit
    def tempered(w, x, y, temperature):
        loss, grads = jax.value_and_grad(lambda w: loss_of(w, x, y) / temperature)(w)
        return w - RATE * grads, loss

    def loop(scope):
        run, w = watch(tempered, scope), jnp.zeros((4, 1))
        for number, batch in enumerate(batches_of(None), 1):
            w, _ = run(w, *batch, 0.0 if number == STEP else 1.0)

    found = replayed(loop)
    assert (found["step"], found["examples"]) == (STEP, [])
    assert "'temperature' does: it is 0, and was 1" in found["told"]
    assert "weights" not in found["told"]


def test_a_state_that_was_bad_before_the_alarm_was_added_has_no_first_bad_step():
    def loop(scope):
        run, w = instrument(lambda w, x: (w + x.mean(), {"loss": w.sum()}), scope), jnp.zeros(3)
        for number in range(1, 20):
            if number == 10:
                scope.add_alarm("loss", osc.alarms.nonfinite(), replay=True)
            w = run(w, np.full((4, 2), np.nan if number == 5 else 1.0))

    found = replayed(loop, replay=False)
    assert "is the first bad step" not in found["told"]
    assert "began before step 10" in found["told"]


class Net(nnx.Module):
    def __init__(self):
        self.linear, self.is_gated = nnx.Linear(4, 1, rngs=nnx.Rngs(0)), False
        self.offset = jnp.full((1,), 3.0)

    def __call__(self, x):
        h = self.linear(x[:, 1:]) + self.offset
        return h + jnp.log(x[:, :1]) if self.is_gated else h


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def test_an_nnx_model_that_is_only_trained_is_not_taken_apart_on_every_step(monkeypatch):
    opened, iter_graph = [], nnx.iter_graph
    model, run = Net(), watch(nnx_step, planted.armed(None))
    optimizer = nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)
    for number, batch in enumerate(batches_of(None)):
        if number == 20:
            monkeypatch.setattr(nnx, "iter_graph", lambda node: opened.append(1) or iter_graph(node))
        run(model, optimizer, *batch)
    assert not opened


@pytest.mark.parametrize("gated_from", [1, 30])
def test_an_nnx_model_is_replayed_with_its_plain_arrays_and_its_flags_of_the_time(gated_from):
    def loop(scope):
        model, run = Net(), watch(nnx_step, scope)
        optimizer = nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param)
        for number, batch in enumerate(batches_of("log"), 1):
            model.is_gated = number >= gated_from
            if number == STEP:
                expected.append(np.array(model.linear.bias[...]))
            run(model, optimizer, *batch)

    expected = []
    found = replayed(loop)
    assert (found["step"], found["examples"], found["operation"]) == (STEP, [ROW], "log")
    assert "In the forward pass, after 'linear'" in found["told"]
    model = reporters.read_run("run").incident().arguments(model=Net())["model"]
    np.testing.assert_allclose(model.linear.bias[...], expected[0], rtol=1e-4)
    assert model.offset == 3
