"""What is kept, within what memory, and what is said when a replay cannot be made."""

import gc
import logging
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument, scan, watch
from oscilloscope.arrays.backends._jax import JaxBackend
from oscilloscope.cli import main
from reporters._mlflow.description import with_alarms
from tests.processes import run_script
from tests.replay.planted import armed, replayed
from tests.support import descend, problem

WIDE = 2**18


def step(carry, batch):
    """Least squares, beside a wide array that only takes up memory."""
    (w, wide), (x, y) = carry, batch
    loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
    return (w - 0.1 * grads, wide + 1), {"loss": loss, "grads": grads}


def train(scope, bad=(30,), steps=40, wide=1, after_step=lambda: None):
    w, xs, ys = problem(steps)
    xs[[number - 1 for number in bad], 3, 1] = np.nan
    run, carry = instrument(step, scope, donate=True), (jnp.asarray(w), jnp.zeros(wide))
    # One buffer, filled again for each step, as a loader may do.
    x, y = np.empty_like(xs[0]), np.empty_like(ys[0])
    for number, (x[:], y[:]) in enumerate(zip(xs, ys, strict=True), 1):
        carry = jax.block_until_ready(run(carry, (x, y)))
        carry = (jnp.asarray(w), carry[1]) if number in bad else carry
        after_step()


def test_the_incident_has_the_weights_before_the_step_and_its_batch():
    found = replayed(train)
    assert (found["step"], found["examples"]) == (30, [3])
    w, xs, ys = problem(40)
    expected = descend(w, xs, ys)
    carry, (x, y) = reporters.read_run("run").incident(30).arguments().values()
    np.testing.assert_allclose(carry[0], expected["weights"][29], rtol=1e-4)
    assert carry[1] == 29
    np.testing.assert_array_equal(y, ys[29])
    assert np.argwhere(np.isnan(x)).tolist() == [[3, 1]]


@pytest.mark.parametrize(("factor", "is_told"), [(np.nan, True), (1, False)])
def test_weights_that_the_loop_changed_between_steps_are_named(factor, is_told):
    def loop(scope):
        w, xs, ys = problem(30)
        run, carry = instrument(breaking, scope), (jnp.asarray(w), jnp.zeros(1))
        for number, batch in enumerate(zip(xs, ys, strict=True), 1):
            carry = run((carry[0] * factor, carry[1]) if number == 20 else carry, batch)

    def breaking(carry, batch):
        return step((carry[0] + 0 * jnp.log(25 - carry[1][0]), carry[1]), batch)

    found = replayed(loop)
    assert (found["step"], found["examples"]) == (20 if is_told else 26, [])
    assert ("Before step 20, something other than the step changed 'carry/0'." in found["story"]) == is_told


@pytest.mark.slow
def test_no_more_is_held_than_replay_memory():
    def note():
        held.append(sum(x.nbytes for x in jax.live_arrays() if x.size == WIDE) // (4 * WIDE))

    held = []
    gc.collect()
    found = replayed(lambda scope: train(scope, (690,), 690, WIDE, note), replay_memory=2.2 * 4 * WIDE)
    assert (found["step"], found["examples"]) == (690, [3])
    assert max(held[:-1]) == 2 + 1  # The loop has one too.


@pytest.mark.slow
@pytest.mark.parametrize("donate", [False, True])
def test_a_part_of_the_state_that_the_loop_replaced_once_is_not_kept_on_every_step(donate):
    def with_counters(carry, batch):
        own, state = step(carry[0], batch)
        return (own, [x + 1 for x in carry[1]]), state

    def loop(scope):
        w, xs, ys = problem(40)
        xs[39, 3, 1] = np.nan
        run = instrument(with_counters, scope, donate=donate)
        carry = (jnp.asarray(w), jnp.zeros(WIDE)), [jnp.zeros(()) + i for i in range(8)]
        for number, batch in enumerate(zip(xs, ys, strict=True), 1):
            carry = run(((carry[0][0], jnp.zeros(WIDE)), carry[1]) if number == 5 else carry, batch)
            held.append(sum(x.size == WIDE for x in jax.live_arrays()))

    held = []
    gc.collect()
    assert replayed(loop)["examples"] == [3]
    assert held[35] == held[10]
    assert reporters.read_run("run").incident().arguments()["carry"][0][1][0] == 40 - 5


@pytest.mark.slow
def test_what_does_not_fit_on_an_accelerator_goes_to_the_host(monkeypatch):
    monkeypatch.setattr("oscilloscope._replay.tape.ON_ACCELERATOR", 0)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(JaxBackend, "is_on_accelerator", lambda self, x: True)
        monkeypatch.setattr(jax, "device_get", lambda xs: [np.array(x) for x in xs])
    held = []
    gc.collect()
    found = replayed(
        lambda scope: train(
            scope, (230,), 230, WIDE, lambda: held.append(sum(x.size == WIDE for x in jax.live_arrays()))
        )
    )
    assert (found["examples"], max(held[:-1])) == ([3], 1)
    assert reporters.read_run("run").incident().arguments()["carry"][1][0] == 229


def test_a_state_that_does_not_fit_is_said_at_once_and_training_goes_on(caplog):
    found = replayed(lambda scope: train(scope, wide=WIDE), replay_memory=4 * WIDE)
    [error] = (x.getMessage() for x in caplog.records if x.levelno == logging.ERROR)
    assert "No step will be replayed" in error
    assert f"replay_memory={4 * WIDE:,}" in error
    assert (found["reproduced"], found["incident"]) == (None, None)
    assert list(reporters.read_run("run").series("loss")[0]) == [10, 20, 30, 40]


def test_batches_too_large_to_keep_are_borrowed_while_a_scan_runs():
    w, xs, ys = problem(300)
    xs[250, 3, 1] = np.nan
    found = replayed(lambda scope: scan(step, scope, (w, jnp.zeros(1)), (xs, ys)), replay_memory=xs.nbytes // 4)
    assert (found["step"], found["examples"]) == (251, [3])


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("length", [5, 30, 300])
def test_the_carries_of_an_earlier_scan_may_be_deleted(length):
    def with_frozen(carry, batch):
        own, state = step(carry[0], batch)
        return (own, carry[1]), state

    def loop(scope):
        carry = (jnp.asarray(w), jnp.zeros(1)), jnp.full(3, 7.0)
        for start in range(0, 3 * length, length):
            result = scan(with_frozen, scope, carry, (xs[start : start + length], ys[start : start + length]))
            seen, carry = (carry, result), jax.tree.map(jnp.copy, result)
            for x in {id(x): x for x in jax.tree.leaves(seen)}.values():
                x.delete()

    w, xs, ys = problem(3 * length)
    xs[2 * length + 2, 3, 1] = np.nan
    found = replayed(loop)
    assert (found["step"], found["examples"]) == (2 * length + 3, [3])
    (weights, count), frozen = reporters.read_run("run").incident().arguments()["carry"]
    np.testing.assert_allclose(weights, descend(w, xs, ys)["weights"][2 * length + 2], rtol=1e-4)
    assert (count, list(frozen)) == (2 * length + 2, [7, 7, 7])


@pytest.mark.slow
def test_weights_that_a_measurement_kept_from_a_scan_may_be_deleted():
    def with_params(carry, batch):
        carry, state = step(carry, batch)
        return carry, {**state, "params": carry[0]}

    def loop(scope):
        scope.add_measurement("best", osc.at(1), lambda state: kept.append(state["params"]))
        carry = scan(with_params, scope, (jnp.asarray(w), jnp.zeros(1)), (xs[:70], ys[:70]))
        kept.pop().delete()
        scan(with_params, scope, carry, (xs[70:], ys[70:]))

    kept, (w, xs, ys) = [], problem(80)
    xs[72, 3, 1] = np.nan
    found = replayed(loop)
    assert (found["step"], found["examples"]) == (73, [3])


@pytest.mark.slow
def test_a_short_scan_in_little_memory_does_not_push_out_the_healthy_state():
    def loop(scope):
        scope.add_measurement("pace", osc.at(201), measurements.steps_per_second())  # It ends a chunk.
        carry = scan(step, scope, (jnp.asarray(w), jnp.zeros(WIDE)), (xs[:200], ys[:200]))
        scan(step, scope, carry, (xs[200:], ys[200:]))
        kept.extend(call.step for call in scope._engine.replayer.tape)

    kept, (w, xs, ys) = [], problem(203)
    with reporters.start_run("run", mlflow=False) as run:
        loop(armed(run, replay_memory=2.9 * 4 * WIDE))
    assert kept[-50:] == list(range(154, 204))


@pytest.mark.slow
def test_an_alarm_is_replayed_three_times():
    with reporters.start_run("run", mlflow=False) as run:
        train(armed(run), bad=(10, 80, 150, 220, 290), steps=300, after_step=run.flush)
    log = reporters.read_run("run")
    assert [x["step"] for x in log.events if x["name"].startswith("alarm")] == [10, 80, 150, 220, 290]
    assert [x["step"] for x in log.events if x["name"].startswith("replay")] == [10, 80, 150]
    assert log.incident(80).step == 80
    with pytest.raises(ValueError, match=r"no incident at step 220, only at \[10, 80, 150\]"):
        log.incident(220)


def test_a_function_on_the_host_is_not_called_again():
    def loss(state):
        calls.append(state["step"])
        return state["loss"]

    def with_own_function(scope):
        scope.add_measurement("loss", osc.every(10), loss, replace=True)
        train(scope)

    calls = []
    assert replayed(with_own_function)["examples"] == [3]
    assert calls == list(range(1, 41))


def test_an_incident_that_cannot_be_written_costs_only_itself():
    def blocked(scope):
        Path("run/incidents").write_text("in the way")
        train(scope)

    found = replayed(blocked)
    assert (found["examples"], found["incident"]) == ([3], None)
    assert "The incident could not be saved" in found["told"]


def test_a_loop_that_records_by_itself_is_told_to_use_an_adapter(caplog):
    def by_hand(scope):
        for number in range(1, 20):
            scope.record(number, {"loss": np.nan if number == 15 else 1.0})

    found = replayed(by_hand)
    assert (found["step"], found["reproduced"]) == (15, None)
    assert "Use `watch`" in found["told"]
    assert "No step will be replayed" in caplog.text
    with pytest.raises(ValueError, match="has no incident"):
        reporters.read_run("run").incident()


@pytest.mark.parametrize(
    ("condition", "options", "message"),
    [
        (osc.alarms.nonfinite(), {"replay": 2**30}, "given as replay_memory="),
        (osc.alarms.nonfinite(), {"replay_memory": 2**30}, "without replay=True"),
        (osc.alarms.nonfinite(), {"replay": True, "replay_memory": "1GB"}, "in bytes, must be a number"),
        (osc.alarms.nonfinite(), {"replay": True, "replay_memory": 0}, "greater than"),
        (osc.alarms.plateau(10), {"replay": True}, "no bad step"),
    ],
)
def test_bad_options(condition, options, message):
    scope = osc.MetricCallback()
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    with pytest.raises((TypeError, ValueError), match=message):
        scope.add_alarm("loss", condition, **options)


def test_show_and_the_description_in_mlflow_tell_the_story(capsys):
    found = replayed(train)
    main(["show", "run"])
    assert "step 30: replay/loss\n  " + "\n  ".join(found["story"]) in capsys.readouterr().out
    events = reporters.read_run("run").events
    description = with_alarms("Mine.", events)
    assert all(f"  - `{line}`" in description for line in found["story"])
    assert with_alarms(description, events) == description
    assert with_alarms(description, []) == "Mine."


def test_an_incident_of_format_1_opens():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "incident-format-1", "run")
    incident = reporters.read_run("run").incident()
    carry, (_, y) = incident.arguments().values()
    w, xs, ys = problem(40)
    np.testing.assert_allclose(carry[0], descend(w, xs, ys)["weights"][29], rtol=1e-4)
    assert (incident.step, y.tolist()) == (30, ys[29].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sharded", "shard_map"])
def test_on_several_devices(how):
    source = """
    import jax, numpy as np, jax.numpy as jnp, optax
    from jax.sharding import NamedSharding, PartitionSpec as P
    from oscilloscope.adapters.jax import watch
    from tests.replay import planted

    mesh, tx = jax.sharding.Mesh(jax.devices(), "rows"), optax.sgd(0.02)

    def loss_of(params, x, y):
        return jnp.mean((planted.gate("log", x[:, 1:] @ params["net"]["w"], x[:, :1], jnp, None) - y) ** 2)

    def on_shards(params, x, y):
        return jax.lax.pmean(loss_of(params, x, y), "rows")

    @jax.jit
    def step(params, state, x, y):
        mapped = jax.shard_map(on_shards, mesh=mesh, in_specs=(P(), P("rows"), P("rows")), out_specs=P())
        loss, grads = jax.value_and_grad(mapped if sys.argv[1] == "shard_map" else loss_of)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def train(scope):
        params = jax.device_put({"net": {"w": jnp.zeros((4, 1))}}, NamedSharding(mesh, P()))
        watched = watch(step, scope)
        for batch in zip(*planted.data("log")):
            params, _, _ = watched(params, tx.init(params), *jax.device_put(batch, NamedSharding(mesh, P("rows"))))
            jax.block_until_ready(params)  # With dozens of steps queued, XLA's virtual CPU devices can deadlock.

    planted.assert_found(planted.replayed(train), "log", "net", "net", "net")
    """
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "PYTHONPATH": str(Path(__file__).parents[2])}
    status, output, errors = run_script(source, how, env=flags | {"JAX_PLATFORMS": "cpu"})
    assert status == 0, output + errors


def test_a_batch_that_the_step_donates_is_copied():
    def donating(scope):
        w, xs, ys = problem(40)
        xs[29, 3, 1] = np.nan
        # Returning an array of the batch's shape lets the step take the batch's memory.
        own = jax.jit(lambda w, x, y: (step((w, 0), (x, y)), x + 1), donate_argnums=(0, 1))
        run, w = watch(own, scope, loss="loss"), jnp.asarray(w)
        for x, y in zip(map(jnp.array, xs), ys, strict=True):
            ((w, _), _), _ = run(w, x, y)
            assert x.is_deleted()

    assert replayed(donating)["examples"] == [3]


@pytest.mark.parametrize("key", ["params", "grads", None])
def test_the_owners_of_weights_stand_in_for_layers_or_the_story_says_why_none_does(key):
    def plain(params, x):
        loss, grads = jax.value_and_grad(lambda params: jnp.mean(jnp.log(x) @ params["first"]["w"]))(params)
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)
        return params, {"loss": loss} | ({key: {"params": params, "grads": grads}[key]} if key else {})

    xs = np.ones((20, 4, 2), "float32")
    xs[9, 2, 0] = -1
    found = replayed(lambda scope: scan(plain, scope, {"first": {"w": jnp.ones(2)}}, xs))
    assert (found["step"], found["examples"], found["layer"]) == (10, [2], key and "first")
    assert ("shows no 'params' or 'grads'" in found["told"]) == (key is None)


def test_under_accumulation_the_story_says_which_figures_are_the_micro_batchs():
    w, xs, ys = problem(640)
    ys[4 * 149 + 1, 3] = 1e3
    rows, carry = xs.shape[1], (jnp.asarray(w), jnp.zeros(1))
    found = replayed(lambda scope: scan(step, scope, carry, (xs, ys), accumulation_steps=4), "label")
    assert (found["step"], found["examples"]) == (150, [rows + 3])
    loss = descend(w, xs, ys)["loss"][4 * 149 + 2]
    assert f"on that micro-batch alone, 'loss' is {loss:.4g}" in found["told"]
    assert f"that one begins at row {rows}." in found["told"]
    assert "with micro-batch 2 of step 150 and the state before it" in found["told"]
    assert reporters.read_run("run").incident().arguments()["batch"][1][3] == 1e3
