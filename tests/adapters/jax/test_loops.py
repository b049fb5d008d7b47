"""What `instrument` and `scan` have in common."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import scan
from tests.adapters.jax.steps import loss_fun, train_step
from tests.support import RATE, Recorded, descend, problem

W, XS, YS = problem()
EXPECTED = descend(W, XS, YS)


def test_compiled_and_host_measurements_on_any_trigger(loop):
    recorded = Recorded().add_usual(lambda step: step % 3 == 1)
    ticks = itertools.count()
    recorded.add("host", osc.at(2, 4, 12), lambda s: float(np.linalg.norm(s["grads"]["w"])))
    recorded.add("tick", osc.every(6), lambda s: next(ticks))
    recorded.add("step", osc.every(5), lambda s: s["step"] * s["batch"][0].shape[0], compiled=True)
    carry = loop(train_step, recorded.scope, {"w": W}, (XS, YS))
    recorded.assert_matches(EXPECTED, [1, 4, 7, 10])
    assert recorded.series("host") == pytest.approx({k: EXPECTED["grad_norm"][k] for k in (2, 4, 12)}, rel=1e-5)
    assert (recorded.series("tick"), recorded.series("step")) == ({6: 0, 12: 1}, {5: 40, 10: 80})
    np.testing.assert_allclose(carry["w"], EXPECTED["weights"][12], rtol=1e-5)


def test_a_compiled_measurement_runs_on_due_steps_only(loop):
    ran = []

    def spy(state):
        jax.debug.callback(lambda step: ran.append(int(step)), state["step"])
        return 0

    recorded = Recorded().add_usual(osc.every(2))
    recorded.add("spy", osc.at(4, 7), spy, compiled=True)
    loop(train_step, recorded.scope, {"w": W}, (XS, YS))
    jax.effects_barrier()
    assert sorted(ran) == [4, 7]


@pytest.mark.parametrize("jitted", [False, True])
def test_final_measurements_need_no_bookkeeping(loop, jitted):
    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("w", osc.never(), lambda s: s["params"]["w"])
    carry = loop(jax.jit(train_step) if jitted else train_step, recorded.scope, {"w": W}, (XS, YS))
    assert recorded.scope.last_step == 12
    assert recorded.scope.record(measurement_list=["w"])["w"].tolist() == carry["w"].tolist()
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [5, 10, 12])


def test_steps_continue_and_start_step_overrides(loop):
    recorded = Recorded().add_usual(osc.every(4))
    carry = loop(train_step, recorded.scope, {"w": W}, (XS[:6], YS[:6]))
    loop(train_step, recorded.scope, carry, (XS[6:], YS[6:]))
    recorded.assert_matches(EXPECTED, [4, 8, 12])
    loop(train_step, recorded.scope, {"w": W}, (XS[:6], YS[:6]), start_step=100)
    assert recorded.steps("loss")[3:] == [104]


def test_multi_steps_gives_one_point_per_update(loop):
    optimizer = optax.MultiSteps(optax.sgd(RATE), 2)

    def micro_step(carry, batch):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(loss_fun)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
        return (params, opt_state), {"params": params, "loss": loss, "grads": grads}

    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("inputs", osc.at(3), lambda s: s["batch"][0])
    params = {"w": jnp.asarray(W)}
    halves = (XS.reshape(24, 4, 3), YS.reshape(24, 4))
    loop(micro_step, recorded.scope, (params, optimizer.init(params)), halves, accumulation_steps=2)
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [5, 10, 12])
    np.testing.assert_array_equal(recorded.series("inputs")[3], XS[2])


def test_a_population_gets_one_series_each(loop):
    starts = np.stack([W, 2 * W])
    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("host", osc.at(3), lambda s: float(s["loss"]))
    recorded.add("mean", osc.at(4), measurements.window(measurements.value("loss")))
    loop(jax.vmap(train_step, (0, None)), recorded.scope, {"w": starts}, (XS, YS), population=["a", "b"])
    recorded.scope.finish()
    for name, start in zip("ab", starts, strict=True):
        expected = descend(start, XS, YS)
        recorded.assert_matches(expected, [5, 10, 12], suffix=f"/{name}")
        assert recorded.series(f"host/{name}") == pytest.approx({3: expected["loss"][3]}, rel=1e-5)
        mean = np.mean([expected["loss"][step] for step in range(1, 5)])
        assert recorded.series(f"mean/{name}") == pytest.approx({4: mean}, rel=1e-5)


def test_a_population_of_the_wrong_size_is_refused(loop):
    with pytest.raises(ValueError, match="population of 5"):
        loop(jax.vmap(train_step, (0, None)), osc.MetricCallback(), {"w": np.stack([W, W])}, (XS, YS), population=5)


def test_an_error_in_tracing_arrives_when_its_measurement_is_due(loop):
    def broken(state):
        raise LookupError("mine")

    recorded = Recorded().add_usual(osc.at(2, 4))
    recorded.add("broken", osc.at(4), broken, compiled=True)
    with pytest.raises(LookupError, match="'broken' at step 4"):
        loop(train_step, recorded.scope, {"w": W}, (XS, YS))
    recorded.assert_matches(EXPECTED, [2, 4])


def test_lazy_entries_and_histograms_cross_the_compiled_boundary(loop):
    def step(params, batch):
        params, state = train_step(params, batch)
        return params, state | {"twice": osc.lazy(lambda: 2 * state["loss"]), "unread": osc.lazy(lambda: 1 / 0)}

    recorded = Recorded()
    recorded.add("twice", osc.at(2), measurements.value("twice"))
    recorded.add("bins", osc.at(3), lambda s: osc.Histogram(*jnp.histogram(s["batch"][1], 4)), compiled=True)
    loop(step, recorded.scope, {"w": W}, (XS, YS))
    assert recorded.series("twice") == pytest.approx({2: 2 * EXPECTED["loss"][2]}, rel=1e-5)
    assert recorded.series("bins")[3].counts.tolist() == np.histogram(YS[2], 4)[0].tolist()


def test_budget_runs_a_compiled_measurement(loop):
    recorded = Recorded()
    recorded.add("grad_norm", osc.budget(1e-9), measurements.norm("grads"))
    loop(train_step, recorded.scope, {"w": W}, (XS, YS))
    recorded.assert_matches(EXPECTED, [1, 2], names=["grad_norm"])


def test_an_alarm_stops_the_loop_and_final_measurements_follow(loop):
    w, xs, ys = problem(steps=600)
    xs[70] = np.nan
    recorded = Recorded()
    recorded.add("loss", osc.at_end(), measurements.value("loss"))
    recorded.scope.add_alarm("loss", osc.alarms.nonfinite(), before=50, after=0, action="stop")
    loop(train_step, recorded.scope, {"w": w}, (xs, ys))
    recorded.scope.finish()
    last = recorded.scope.last_step
    assert 71 <= last <= 71 + 256
    assert [event["step"] for event in recorded.memory.events] == [71]
    assert set(recorded.steps("loss")) == {*range(21, 72), last}
    assert recorded.series("loss")[70] == pytest.approx(descend(w, xs[:70], ys[:70])["loss"][70], rel=1e-4)


@pytest.mark.slow
def test_equinox_models_keep_their_functions_and_settings(loop):
    import equinox as eqx

    model = eqx.nn.Sequential(
        [
            eqx.nn.Linear(3, "scalar", use_bias=False, key=jax.random.key(0)),
            eqx.nn.Dropout(0.5, inference=True),
            eqx.nn.Lambda(lambda x: x),
        ]
    )

    def step(model, batch):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(batch[0]) - batch[1]) ** 2))(model)
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -RATE * g, grads))
        return model, {"params": model, "loss": loss, "grads": grads}

    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("p", osc.at(1), lambda s: s["params"].layers[1].p)
    trained = loop(step, recorded.scope, model, (XS, YS))
    recorded.scope.finish()
    recorded.assert_matches(descend(model.layers[0].weight[0], XS, YS), [5, 10, 12])
    assert (type(trained), recorded.series("p")) == (eqx.nn.Sequential, {1: 0.5})


@pytest.mark.slow
@pytest.mark.parametrize("flavour", ["linen", "nnx"])
def test_flax_trees(loop, flavour):
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    if flavour == "linen":
        params, apply = {"kernel": W[:, None]}, lambda p, x: linen.Dense(1, use_bias=False).apply({"params": p}, x)
    else:
        layer = nnx.Linear(3, 1, use_bias=False, kernel_init=lambda *_: jnp.asarray(W[:, None]), rngs=nnx.Rngs(0))
        graph, params = nnx.split(layer)
        apply = lambda p, x: nnx.merge(graph, p)(x)  # noqa: E731

    def step(state, batch):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((apply(p, batch[0])[:, 0] - batch[1]) ** 2))(state.params)
        state = state.apply_gradients(grads=grads)
        return state, {"params": state.params, "loss": loss, "grads": grads}

    recorded = Recorded().add_usual(osc.every(5) | osc.at_end())
    recorded.add("layer", osc.at(1), measurements.norm("grads", per_layer=True))
    loop(step, recorded.scope, TrainState.create(apply_fn=None, params=params, tx=optax.sgd(RATE)), (XS, YS))
    recorded.scope.finish()
    recorded.assert_matches(EXPECTED, [5, 10, 12])
    assert recorded.series("layer/kernel") == pytest.approx({1: EXPECTED["grad_norm"][1]}, rel=1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [(lambda c, b: c, r"must return \(carry, dynamic_state\)"), (lambda c, b: (c, 1.0), "as a mapping")],
)
def test_a_step_of_the_wrong_form_is_refused(loop, step, message):
    with pytest.raises(TypeError, match=message):
        loop(step, osc.MetricCallback(), {"w": W}, (XS, YS))


@pytest.mark.parametrize("spacing", [1, 50])
def test_an_alarm_judges_each_step_of_a_scan_once_and_in_order(spacing):
    w, xs, ys = problem(steps=400)
    judged, losses = [], list(descend(w, xs, ys)["loss"].values())
    with reporters.start_run("run", mlflow=False) as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("loss", osc.every(spacing), measurements.value("loss"))
        scope.add_alarm("loss", lambda loss: judged.append(loss) or len(judged) == 333, before=2, after=0)
        scan(train_step, scope, {"w": w}, (xs, ys))
    log = reporters.read_run("run")
    np.testing.assert_allclose(judged, losses, rtol=1e-3)
    assert [event["step"] for event in log.events] == [333]
    steps, values = log.series("loss")
    assert list(steps) == sorted({*range(spacing, 401, spacing), 331, 332, 333})
    np.testing.assert_allclose(values, np.array(losses)[steps - 1], rtol=1e-3)


def test_an_action_finds_its_step_of_a_scan_reported_and_a_checkpoint_can_follow():
    class Slow(reporters.MemoryReporter):
        def report_all(self, step, values):
            time.sleep(0.01)
            super().report_all(step, values)

    w, xs, ys = problem(steps=8)
    xs[7] = np.nan
    stored, memory = [], Slow()
    scope = osc.MetricCallback(reporter=memory)
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    scope.add_alarm("loss", osc.alarms.nonfinite(), action=lambda _: stored.append(len(memory.store["loss"])))
    scan(train_step, scope, {"w": w}, (xs, ys))
    scope.load_state_dict(scope.state_dict())
    assert (stored, scope.last_step) == ([8], 8)


@pytest.mark.slow
@pytest.mark.parametrize("step", [41, 169, 297])
def test_a_slow_alarm_stops_a_scan_within_its_bound(step):
    def slowly(loss):
        time.sleep(0.001)
        return np.isnan(loss)

    w, xs, ys = problem(steps=900)
    xs[step - 1] = np.nan
    recorded = Recorded()
    recorded.add("loss", osc.every(100), measurements.value("loss"))
    recorded.scope.add_alarm("loss", slowly, action="stop")
    scan(train_step, recorded.scope, {"w": w}, (xs, ys))
    assert step <= recorded.scope.last_step <= step + 256
