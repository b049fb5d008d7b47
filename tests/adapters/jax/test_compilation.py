"""What the adapters compile, and that it leaves training as it was."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan, watch
from tests.adapters.jax.steps import by_instrument, train_step
from tests.support import RATE, Clock, Recorded, descend, problem

pytestmark = pytest.mark.slow
W, XS, YS = problem(steps=220)


def overlapping():
    recorded = Recorded()
    for n in (2, 3, 5, 7):
        recorded.add(f"norm{n}", osc.every(n), measurements.norm("grads"))
    return recorded


def test_instrument_compiles_twice_however_triggers_overlap(compilations):
    traces, recorded = [], overlapping()
    step = instrument(lambda *args: traces.append(1) or train_step(*args), recorded.scope)
    carry = jax.device_put({"w": W})
    for batch in zip(XS, YS, strict=True):
        carry = step(carry, batch)
    assert (len(traces), len(compilations)) == (1, 2)
    assert recorded.steps("norm7") == list(range(7, 221, 7))


def tapped_loss(params, batch):
    return jnp.mean((osc.tap("output", batch[0] @ params["w"]) - batch[1]) ** 2)


def instrumented(scope):
    def step(params, batch):
        loss, grads = jax.value_and_grad(tapped_loss)(params, batch)
        params = {"w": params["w"] - RATE * grads["w"]}
        return params, {"loss": loss, "grads": grads, "params": params}

    return instrument(step, scope)


def watched(scope):
    def step(params, batch):
        optimizer = optax.sgd(RATE)
        loss, grads = jax.value_and_grad(tapped_loss)(params, batch)
        return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params), params)[0]), loss

    step = watch(jax.jit(step), scope)
    return lambda params, batch: step(params, batch)[0]


@pytest.mark.oldest
@pytest.mark.parametrize("attach", [instrumented, watched])
def test_a_step_with_only_every_step_measurements_holds_no_others(attach, compilations):
    recorded, traced = Recorded(), []
    recorded.add("weight_norm", osc.every(4), measurements.norm("params"))
    recorded.add(
        "grad_norm", osc.every(3), lambda s: traced.append(1) or jnp.linalg.norm(s["grads"]["w"]), compiled=True
    )
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step, carry = attach(recorded.scope), jax.device_put({"w": W})
    for index in range(13):
        assert bool(traced) == (index >= 3)
        carry = step(carry, (XS[index], YS[index]))
    assert len(compilations) == 2
    for name, n in (("loss", 1), ("grad_norm", 3), ("weight_norm", 4)):
        recorded.assert_matches(descend(W, XS, YS), range(n, 14, n), [name])


@pytest.mark.oldest
@pytest.mark.parametrize("attach", [instrumented, watched])
def test_finding_a_reader_of_activations_leaves_later_steps_on_jaxs_fast_path(attach):
    recorded = Recorded().add_usual(osc.every(2))
    recorded.add("rms", osc.at(2), lambda s: jnp.sqrt(jnp.mean(s["activations"]["output"] ** 2)), compiled=True)
    step, carry = attach(recorded.scope), jax.device_put({"w": W})
    for index in range(8):
        with jax.no_tracing(index >= 4):  # It refuses any call that is dispatched in Python.
            carry = step(carry, (XS[index], YS[index]))
    recorded.assert_matches(descend(W, XS, YS), [2, 4, 6, 8])
    assert recorded.steps("rms") == [2]


def test_a_second_scan_compiles_nothing(compilations):
    recorded = overlapping()
    batches = (XS[:211], YS[:211])  # The last step is plain, so both loops are needed wherever the chunks end.
    carry = scan(train_step, recorded.scope, jax.device_put({"w": W}), batches)
    assert len(compilations) <= 5
    compilations.clear()
    scan(train_step, recorded.scope, carry, batches)
    assert compilations == []


def test_no_variant_holds_a_host_callback():
    program = instrument(train_step, overlapping().scope)._program
    inputs = ({"w": W}, ((XS[0], YS[0]),))
    texts = [program.plain.lower(*inputs), program.measuring.function.lower(*inputs, 1, np.ones(4, bool))]
    assert ["callback" in lowered.as_text(debug_info=False) for lowered in texts] == [False, False]


def adam_problem():
    optimizer, rng = optax.adam(1e-2), np.random.default_rng(0)
    params = {"a": jnp.asarray(rng.normal(size=(3, 16)), jnp.float32), "b": jnp.full(16, 0.1)}

    def loss(params, batch):
        decay = 1e-2 * sum(jnp.sum(x**2) for x in params.values())
        return jnp.mean((jnp.tanh(batch[0] @ params["a"]) @ params["b"] - batch[1]) ** 2) + decay

    def step(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], batch)
        updates, opt_state = optimizer.update(grads, carry[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, opt_state), {"params": params, "grads": grads, "loss": value}

    return step, (params, optimizer.init(params)), (XS[:, :1], YS[:, :1])


@pytest.mark.parametrize(
    ("mixed", "exact", "tolerance"), [(False, False, 0), (True, False, 1e-5), (True, True, 0)], ids=str
)
def test_weights_match_the_plain_step(mixed, exact, tolerance):
    step, start, batches = adam_problem()
    plain, expected = jax.jit(lambda carry, batch: step(carry, batch)[0]), start
    for batch in zip(*batches, strict=True):
        expected = plain(expected, batch)
    recorded = Recorded().add_usual(osc.every(3))
    if mixed:
        recorded.add("other", osc.every(2), measurements.norm("grads", per_layer=True))
        recorded.add("host", osc.every(5), lambda s: s["loss"])
    carry = by_instrument(step, recorded.scope, start, batches, exact=exact)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), carry[0], expected[0])


def test_weights_match_a_plain_scan():
    step, start, batches = adam_problem()
    expected, _ = jax.lax.scan(lambda carry, batch: (step(carry, batch)[0], None), start, batches)
    carry = scan(step, Recorded().add_usual(osc.every(3)).scope, start, batches)
    tolerance = 0 if jax.__version_info__ < (0, 11) else 1e-6  # Later compilers round the two loops differently.
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance), carry[0], expected[0])


def test_donation_happens_and_spoils_no_value():
    recorded = Recorded()
    with osc.BackgroundReporter(recorded.memory) as reporter:
        scope = osc.MetricCallback(reporter=reporter)
        scope.add_measurement("compiled", osc.every(2), lambda s: s["params"]["w"], compiled=True)
        scope.add_measurement("host", osc.every(3), lambda s: s["params"]["w"])
        scope.add_measurement("late", osc.never(), lambda s: s["grads"]["w"])
        step, carry = instrument(train_step, scope, donate=True), {"w": jnp.array(W)}
        for batch in zip(XS[:7], YS[:7], strict=True):
            before, carry = carry, step(carry, batch)
            assert before["w"].is_deleted()
        with pytest.raises(KeyError, match=r"donated. Pass keep=\['grads'\]"):
            scope.record(measurement_list=["late"])
    expected = descend(W, XS, YS)["weights"]
    for name, steps in (("compiled", [2, 4, 6]), ("host", [3, 6])):
        np.testing.assert_allclose(list(recorded.series(name).values()), [expected[k] for k in steps], rtol=1e-5)


def test_kept_entries_come_back_on_every_step():
    expected = list(descend(W, XS[:9], YS[:9])["loss"].values())
    recorded = Recorded().add_usual(osc.every(4))
    recorded.add("host", osc.at(6), lambda s: 0)
    step, carry, losses = instrument(train_step, recorded.scope, keep=["loss"]), {"w": W}, []
    for batch in zip(XS[:9], YS[:9], strict=True):
        carry, kept = step(carry, batch)
        losses.append(kept["loss"])
    _, stacked = scan(train_step, recorded.scope, {"w": W}, (XS[:9], YS[:9]), keep=["loss"], start_step=0)
    np.testing.assert_allclose([losses, stacked["loss"]], [expected, expected], rtol=1e-5)


def test_a_measurement_added_later_runs():
    recorded = Recorded()
    step, carry = instrument(train_step, recorded.scope), {"w": W}
    for index in range(4):
        if index == 2:
            recorded.add_usual(osc.every(1))
        carry = step(carry, (XS[index], YS[index]))
    recorded.assert_matches(descend(W, XS, YS), [3, 4])


def test_scan_reports_while_it_runs_and_reads_the_clock_between_chunks():
    clock, reached = Clock(), []

    class Ticking(osc.Reporter):
        def report_all(self, step, values):
            clock.now += 1
            reached.append((step, scope.last_step, "timed" in values))

    scope = osc.MetricCallback(reporter=Ticking(), clock=clock)
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    scope.add_measurement("timed", osc.every_seconds(1), measurements.value("loss"))
    _, xs, ys = problem(steps=3000)
    scan(train_step, scope, {"w": W}, (xs, ys))
    assert [step for step, _, _ in reached] == list(range(1, 3001))
    assert max(ahead - step for step, ahead, _ in reached) <= 512
    assert 5 <= sum(timed for _, _, timed in reached) < 1500


def test_misuse():
    scope = osc.MetricCallback()
    with pytest.raises(TypeError, match="population="):
        jax.jit(instrument(train_step, scope))({"w": W}, (XS[0], YS[0]))
    with pytest.raises(ValueError, match="first axis of one length"):
        scan(train_step, scope, {"w": W}, (XS, YS[:3]))
    with pytest.raises(ValueError, match="whole updates"):
        scan(train_step, scope, {"w": W}, (XS, YS), accumulation_steps=3)
    with pytest.raises(ValueError, match="keep names 'los'"):
        scan(train_step, scope, {"w": W}, (XS, YS), keep=["los"])


def test_a_removed_measurement_is_not_kept_alive():
    scope, carry = Recorded().add_usual(osc.every(1)).scope, {"w": W}
    step, test_set = instrument(train_step, scope), np.ones(3)
    scope.add_measurement("x", osc.every(1), lambda s, held=test_set: s["loss"] * len(held), compiled=True)
    alive = weakref.ref(test_set)
    del test_set
    carry = step(carry, (XS[0], YS[0]))
    scope.remove_measurement("x")
    for index in (1, 2):
        carry = step(carry, (XS[index], YS[index]))
    gc.collect()
    assert alive() is None
