"""Planted faults under `watch`, `instrument` and `scan`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument, scan, watch
from tests.replay import planted
from tests.replay.planted import FAULTS, HIGH_RATE, RATE, ROW, STEP, assert_found, line_of, replayed

pytestmark = pytest.mark.slow


def gate(fault, h, x):
    return planted.gate(fault, h, x[..., :1], jnp, jnp.astype)


def optimizer(fault):
    return optax.sgd(lambda count: jnp.where((fault == "rate") & (count >= STEP - 1), HIGH_RATE, RATE), momentum=0.5)


class Gate(nn.Module):
    fault: str

    def __call__(self, h, x):
        return gate(self.fault, h, x)


class Net(nn.Module):
    fault: str

    @nn.compact
    def __call__(self, x):
        h = nn.Dropout(0.1, deterministic=False)(jnp.tanh(nn.Dense(8, name="first")(x[:, 1:])))
        return nn.Dense(1, name="last")(Gate(self.fault, name="middle")(h, x))


def linen_state(fault, tx=None):
    model = Net(fault)
    params = model.init(jax.random.key(0), jnp.ones((1, 5)))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx or optimizer(fault))


def loss_and_grads(state, batch):
    def loss_of(params):
        key = jax.random.fold_in(jax.random.key(1), state.step)
        return jnp.mean((state.apply_fn({"params": params}, batch[0], rngs={"dropout": key}) - batch[1]) ** 2)

    return jax.value_and_grad(loss_of)(state.params)


def linen_step(state, batch):
    loss, grads = loss_and_grads(state, batch)
    return state.apply_gradients(grads=grads), loss


def explicit_step(state, batch):
    loss, grads = loss_and_grads(state, batch)
    state = state.apply_gradients(grads=grads)
    return state, {"loss": loss, "grads": grads, "params": state.params}


def under_watch(fault, scope, tx=None, **data):
    step, state = jax.jit(linen_step, donate_argnums=0), linen_state(fault, tx)
    step = watch(step, scope) if scope else step
    for batch in zip(*planted.data(fault, **data), strict=True):
        state, _ = step(state, batch)
    return state


def under_instrument(fault, scope):
    step, state = instrument(explicit_step, scope, donate=True), linen_state(fault)
    for batch in zip(*planted.data(fault), strict=True):
        state = step(state, jax.device_put(batch))


def under_scan(fault, scope):
    scan(explicit_step, scope, linen_state(fault), planted.data(fault))


@pytest.mark.oldest
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_under_watch(fault):
    found = replayed(functools.partial(under_watch, fault), fault)
    assert_found(found, fault, "first", "middle", "last")
    assert ("learning rate" in found["told"]) == (fault == "rate")
    # The infinite gradient leaves that step's loss finite.
    assert ("The alarm saw step" in found["told"]) == (fault in ("sqrt", "rate"))


@pytest.mark.parametrize("fault", ["sqrt", "label", "rate"])
@pytest.mark.parametrize("loop", [under_instrument, under_scan])
def test_planted_faults_in_explicit_steps(loop, fault):
    found = replayed(functools.partial(loop, fault), fault)
    if fault == "rate":  # The step does not return its rate.
        assert (found["step"], found["examples"], found["layer"]) == (STEP, [], "first")
        assert "The update grew most for 'first/kernel'" in found["told"]
    else:
        assert_found(found, fault, "first", "middle", "last")


class NnxGate(nnx.Module):
    def __call__(self, h, x):
        return gate("sqrt", h, x)


class NnxNet(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.norm = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.drop, self.middle, self.last = nnx.Dropout(0.2, rngs=rngs), NnxGate(), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.last(self.middle(self.drop(jnp.tanh(self.norm(self.first(x[:, 1:])))), x))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def test_nnx_objects_are_replayed_on_copies_and_load_from_the_incident():
    def objects(seed):
        return {"model": (model := NnxNet(seed)), "optimizer": nnx.Optimizer(model, optax.adam(RATE), wrt=nnx.Param)}

    def train(scope):
        own, step = objects(0), watch(nnx_step, scope) if scope else nnx_step
        losses.append([float(step(*own.values(), *batch)) for batch in zip(*planted.data("sqrt"), strict=True)])
        counts.append((int(own["optimizer"].step[...]), int(own["model"].drop.rngs.count[...])))

    losses, counts = [], []
    train(None)
    assert_found(replayed(train), "sqrt", "first", "middle", "last")
    assert counts[0] == counts[1]
    incident = reporters.read_run("run").incident()
    assert float(nnx_step(**incident.arguments(**objects(1)))) == pytest.approx(losses[0][STEP - 1], rel=1e-5)
    assert incident.loss == pytest.approx(losses[0][STEP - 1], rel=1e-5)


def test_without_modules_a_layer_is_named_by_its_weights():
    def forward(model, x):
        return model[1](gate("log", jnp.tanh(model[0](x[1:])), x))

    @eqx.filter_jit
    def step(model, opt_state, x, y):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(forward, (None, 0))(m, x) - y) ** 2))(
            model
        )
        updates, opt_state = tx.update(grads, opt_state, model)
        return eqx.apply_updates(model, updates), opt_state, loss

    def train(scope):
        model = [eqx.nn.Linear(4, 8, key=jax.random.key(0)), eqx.nn.Linear(8, 1, key=jax.random.key(1))]
        opt_state, watched = tx.init(model), watch(step, scope)
        for x, y in zip(*planted.data("log"), strict=True):
            model, opt_state, _ = watched(model, opt_state, x, y)

    tx = optax.adam(RATE)
    assert_found(replayed(train), "log", "0", "0", "1")


def bare(loss_of, params, batches, scope, wrap=jax.jit, rate=RATE):
    def step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_of)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    tx = optax.sgd(rate)
    opt_state, watched = tx.init(params), watch(wrap(step), scope)
    for batch in batches:
        params, opt_state, _ = watched(params, opt_state, batch)
    return params


@pytest.mark.parametrize("masked", ["where", "log"])
def test_an_infinity_that_is_masked_is_not_the_fault(masked):
    def loss_of(params, batch):
        x, y = batch
        scores, mask = x[:, 1:] @ params["w"], jnp.arange(4) < 3
        scores = jnp.where(mask, scores, -jnp.inf) if masked == "where" else scores + jnp.log(mask.astype(float))
        scores = scores + jnp.exp(100 * (1 - x[:, :1]))  # At this line: scores.
        return jnp.mean((jax.nn.softmax(scores)[:, :1] - y) ** 2)

    batches = zip(*planted.data("log"), strict=True)
    found = replayed(functools.partial(bare, loss_of, {"w": jnp.eye(4)}, batches))
    assert (found["operation"], found["source"], found["examples"]) == ("exp", line_of("scores"), [ROW])


def test_a_row_that_is_masked_whole_is_found_where_the_mask_becomes_nan():
    def loss_of(params, batch):
        scores = jnp.where(batch[0][:, :1] * jnp.arange(4) > 0, batch[0][:, 1:] @ params["w"], -jnp.inf)
        return jnp.mean((jax.nn.softmax(scores)[:, 1:2] - batch[1]) ** 2)  # At this line: softmax.

    found = replayed(functools.partial(bare, loss_of, {"w": jnp.eye(4)}, zip(*planted.data("log"), strict=True)))
    assert (found["operation"], found["source"], found["examples"]) == ("sub", line_of("softmax"), [ROW])
    assert "if a whole row is masked" in found["told"]


@pytest.mark.parametrize("is_tapped", [False, True])
def test_the_layer_is_found_in_a_scan_over_checkpointed_layers(is_tapped):
    def loss_of(params, batch):
        @jax.checkpoint
        def block(h, own):
            w, is_planted = own
            h = jnp.tanh(h @ w) + jnp.log(jnp.where(is_planted, batch[0][:, :1], 1.0))  # At this line: block.
            return osc.tap("block", h) if is_tapped else h, None

        h, _ = jax.lax.scan(block, batch[0][:, 1:], (params["blocks"]["w"], jnp.arange(4) == 2))
        return jnp.mean((h[:, :1] - batch[1]) ** 2)

    params = {"blocks": {"w": jnp.stack([jnp.eye(4)] * 4)}}
    found = replayed(functools.partial(bare, loss_of, params, zip(*planted.data("log"), strict=True)))
    assert (found["operation"], found["source"]) == ("log", line_of("block"))
    assert found["layer"] == ("block/2" if is_tapped else "blocks/2")


def test_the_gradient_of_a_library_function_is_put_down_to_the_users_line():
    def loss_of(params, batch):
        h = batch[0][:, 1:] @ params["w"]
        healthy = jnp.linalg.norm(h, axis=1)
        return jnp.mean(healthy + jnp.linalg.norm(h * batch[0][:, :1], axis=1))  # At this line: norm.

    found = replayed(functools.partial(bare, loss_of, {"w": jnp.eye(4)}, zip(*planted.data("sqrt"), strict=True)))
    assert (found["step"], found["operation"], found["direction"]) == (STEP, "sqrt", "backward")
    assert found["source"] == line_of("norm")


def test_a_divergence_is_followed_back_to_the_jump_in_the_rate():
    def loss_of(params, batch):
        return jnp.mean((batch[0][:, 1:] @ params["w"] - batch[1]) ** 2)

    def rate(count):
        return jnp.where(count >= STEP - 1, 50.0, RATE)

    batches = zip(*planted.data(None, steps=100), strict=True)
    found = replayed(functools.partial(bare, loss_of, {"w": jnp.zeros((4, 1))}, batches, rate=rate))
    assert (found["step"], found["examples"]) == (STEP, [])
    assert "overflows float32" in found["told"]


def test_a_fault_in_the_optimizer_is_no_examples():
    def update(grads, count, params=None):
        factor = 1 / (STEP - 1.0 - count)  # At this line: optimizer.
        return jax.tree.map(lambda g: -RATE * g * jnp.sign(factor) * jnp.maximum(factor, 1), grads), count + 1

    tx = optax.GradientTransformation(lambda _: jnp.zeros(()), update)
    found = replayed(lambda scope: under_watch(None, scope, tx))
    assert (found["step"], found["examples"], found["direction"]) == (STEP, [], None)
    assert (found["operation"], found["source"]) == ("div", line_of("optimizer"))


def test_a_fault_on_the_first_step():
    found = replayed(lambda scope: under_watch("log", scope, steps=1, step=1))
    assert (found["step"], found["examples"], found["layer"]) == (1, [ROW], "middle")


def test_the_first_bad_step_is_found_between_sparse_samples():
    found = replayed(lambda scope: under_watch("sqrt", scope, steps=620, step=333), sample=osc.every(300))
    assert (found["step"], found["examples"], found["operation"]) == (333, [ROW], "sqrt")


def test_rows_count_through_the_micro_batches_of_an_update():
    found = replayed(lambda scope: under_watch("log", scope, optax.MultiSteps(optax.sgd(RATE), 4), step=31))
    assert (found["step"], found["examples"]) == (8, [2 * planted.BATCH + ROW])


def test_a_transient_fault_is_said_not_to_happen_again():
    def once(x):
        calls.append(1)
        return x * np.float32(np.nan if len(calls) == STEP else 1)

    def loss_of(params, batch):
        y = jax.pure_callback(once, jax.ShapeDtypeStruct(batch[1].shape, "float32"), batch[1])
        return jnp.mean((batch[0][:, 1:] @ params["w"] - y) ** 2)

    calls = []
    batches = list(zip(*planted.data(None, steps=STEP), strict=True))
    found = replayed(functools.partial(bare, loss_of, {"w": jnp.zeros((4, 1))}, batches))
    assert (found["step"], found["reproduced"], found["examples"], found["layer"]) == (STEP, False, None, None)
    assert "not deterministic, or the fault was transient" in found["told"]


def test_training_and_its_record_are_as_without_replay():
    def series(replay):
        with reporters.start_run(f"run-{replay}", mlflow=False) as run:
            scope = planted.armed(run, "label", replay)
            state = under_watch("label", scope, steps=400)
            scope.finish()
        log = reporters.read_run(run.directory)
        return jax.tree.leaves((state, *log.series("loss"))), [x["name"] for x in log.events]

    (ours, events), (theirs, _) = series(True), series(False)
    assert "replay/loss" in events
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(a, b)


def test_side_effects_are_not_repeated_and_a_plain_step_keeps_its_counters():
    def loss_of(params, batch):
        jax.debug.callback(lambda: seen.append(1))
        return jnp.mean((gate("log", batch[0][:, 1:] @ params["w"], batch[0]) - batch[1]) ** 2)

    def plain(step):
        def counted(*args):
            counts["calls"] += 1
            history.append(np.random.rand())
            return jitted(*args)

        jitted = jax.jit(step)
        return counted

    seen, history, counts = [], [], {"calls": 0}
    np.random.seed(0)
    batches = zip(*planted.data("log"), strict=True)
    found = replayed(functools.partial(bare, loss_of, {"w": jnp.zeros((4, 1))}, batches, wrap=plain))
    jax.effects_barrier()
    assert (found["step"], found["examples"], found["operation"]) == (STEP, [ROW], "log")
    assert len(seen) == counts["calls"] == planted.STEPS
    assert [*history, np.random.rand()] == list(np.random.RandomState(0).rand(planted.STEPS + 1))


def test_a_step_that_cannot_run_again_is_saved_unexamined():
    def loss_of(params, batch):
        y = jax.experimental.io_callback(lambda y: calls.append(1) or y, batch[1], batch[1])
        return jnp.mean((batch[0][:, 1:] @ params["w"] - y) ** 2)

    calls = []
    xs, ys = planted.data("nan_input")
    found = replayed(functools.partial(bare, loss_of, {"w": jnp.zeros((4, 1))}, zip(xs, ys, strict=True)))
    assert (found["reproduced"], len(calls)) == (None, planted.STEPS)
    assert "were not examined: the step gets values from an io_callback" in found["told"]
    assert f"'batch/0' was not finite when it was given to step {STEP}." in found["told"]
    incident = reporters.read_run("run").incident()
    assert (incident.step, len(incident.later)) == (1, STEP - 1)
    np.testing.assert_array_equal(incident.later[-1]["batch/0"], xs[STEP - 1])


def test_rows_are_not_blamed_for_a_rate_that_rises_until_training_diverges():
    def loss_of(params, batch):
        hidden = jax.nn.relu(batch[0][:, 1:] @ params["first"]["w"])
        return jnp.mean((hidden @ params["last"]["w"] - batch[1]) ** 2)

    rng = np.random.default_rng(0)
    params = {"first": {"w": rng.normal(size=(4, 16)) / 2}, "last": {"w": rng.normal(size=(16, 1)) / 5}}
    batches, rate = zip(*planted.data(None, steps=600), strict=True), optax.linear_schedule(0.01, 2.0, 600)
    found = replayed(functools.partial(bare, loss_of, jax.tree.map(jnp.asarray, params), batches, rate=rate))
    assert found["examples"] == []
    assert "The learning rate has risen" in found["told"]


def test_an_operation_on_the_input_is_on_the_way_to_the_first_weights_and_is_replayed_once():
    def loss_of(params, batch):
        return jnp.mean((jnp.log(batch[0][:, :1]) @ params["first"]["w"] - batch[1]) ** 2)

    def with_two_alarms(scope):
        scope.add_alarm("loss", osc.alarms.spike(), replay=True)
        bare(loss_of, {"first": {"w": jnp.ones((1, 1))}}, zip(*planted.data("log"), strict=True), scope)

    assert "on the way to 'first', log gives an infinity" in replayed(with_two_alarms)["told"]
