"""`watch` on descent of |w|²/2 times the batch's mean, whose gradient is w times that mean."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, observe, scan, watch
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

ONES = np.ones(2, "float32")
SCHEDULE = optax.linear_schedule(0.4, 0.0, 4)


def start():
    return {"w": jnp.array([3.0, 4.0])}


def loss_fun(params, batch):
    return jnp.sum(params["w"] ** 2) / 2 * batch.mean()


def step_of(optimizer):
    def train_step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fun)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return train_step


class Reads:
    """Keeps some state entries of each due step, by path, or else the reason why there is none."""

    def __init__(self, *keys, trigger=None):
        self.recorded, self.steps = Recorded(), {}
        self.scope = self.recorded.scope
        self.recorded.add("reads", osc.every(1) if trigger is None else trigger, functools.partial(self._read, keys))

    def _read(self, keys, state):
        found = self.steps[state["step"]] = {}
        for key in keys:
            try:
                for path, x in osc.arrays.leaves(state[key], strict=True).items():
                    found[f"{key}/{path}".rstrip("/")] = pytest.approx(np.asarray(x).tolist(), rel=1e-5)
            except KeyError as error:
                found[key] = str(error)
        return 0


def train(optimizer, reads, batches=(ONES, ONES), jit=jax.jit, **options):
    step, params = watch(jit(step_of(optimizer)), reads.scope, **options), start()
    opt_state = optimizer.init(params)
    for batch in batches:
        params, opt_state, _ = step(params, opt_state, batch)
    return reads.steps


def unjitted(step):
    return step


def in_python(step):
    jitted = jax.jit(step, donate_argnums=(0, 1))
    return lambda params, opt_state, batch: jitted(params, opt_state, batch)


donating = functools.partial(jax.jit, donate_argnums=(0, 1))
every_kind = pytest.mark.parametrize("jit", [jax.jit, donating, unjitted, in_python])


@every_kind
def test_gradients_are_before_clipping_and_weights_after_the_update(jit):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5))
    steps = train(optimizer, Reads("loss", "grads", "updates", "params", "learning_rate", "batch"), jit=jit)
    moved = {"grads/w": [2.7, 3.6], "updates/w": [-0.3, -0.4], "params/w": [2.4, 3.2]}
    assert steps[2] == {"loss": 4.5**2 / 2, "learning_rate": 0.5, "batch": [1, 1], **moved}
    assert type(vars(optax.GradientTransformation)["update"]) is type(vars(optax.GradientTransformation)["init"])


def custom_rate():
    return optax.stateless(lambda grads, params: jax.tree.map(lambda x: -0.1 * x, grads))


RATES = {
    "schedule": (lambda: optax.adamw(SCHEDULE), 0.3),
    "momentum after": (lambda: optax.rmsprop(0.2, momentum=0.9), 0.2),
    "by hand": (lambda: optax.chain(optax.scale_by_adam(), optax.scale_by_schedule(SCHEDULE), optax.scale(-1)), 0.3),
    "injected": (lambda: optax.inject_hyperparams(optax.sgd)(SCHEDULE), 0.3),
    "if finite": (lambda: optax.apply_if_finite(optax.sgd(1.0), 3), 1.0),
    "given": (lambda: observe(optax.chain(optax.scale(0.5), optax.sgd(SCHEDULE)), learning_rate=SCHEDULE), 0.3),
    "two factors": (lambda: optax.chain(optax.scale(0.5), optax.sgd(0.1)), None),
    "clipped after": (lambda: optax.chain(optax.sgd(0.1), optax.clip(0.01)), None),
    "adjusts another": (lambda: optax.chain(custom_rate(), optax.scale(0.5)), None),
}


@pytest.mark.parametrize("name", RATES)
def test_the_learning_rate_is_the_updates_own_or_is_not_given(name):
    make, expected = RATES[name]
    rate = train(make(), Reads("learning_rate"))[2]["learning_rate"]
    assert "observe(optimizer, learning_rate=" in rate if expected is None else rate == expected


def test_each_part_of_a_multi_transform_has_its_rate():
    parts = {"slow": optax.sgd(0.1), "fast": optax.adam(SCHEDULE), "frozen": optax.set_to_zero()}
    steps = train(optax.multi_transform(parts, {"w": "slow"}), Reads("learning_rates", "learning_rate", "grads"))
    assert "Read 'learning_rates'" in steps[2].pop("learning_rate")
    assert steps[2] == {"learning_rates/slow": 0.1, "learning_rates/fast": 0.3, "grads/w": [2.7, 3.6]}


def test_two_optimizers_are_named_by_their_arguments_and_repeated_updates_add_up():
    from flax.training.train_state import TrainState

    @jax.jit
    def train_step(generator, critic):
        for _ in range(2):
            critic = critic.apply_gradients(grads=critic.params)
        return generator.apply_gradients(grads=generator.params), critic

    reads = Reads("grads", "updates", "params", "learning_rates")
    states = [TrainState.create(apply_fn=None, params=start(), tx=optax.sgd(rate)) for rate in (0.1, 0.5)]
    watch(train_step, reads.scope)(*states)
    assert reads.steps[1] == {
        "grads/generator/w": [3, 4],
        "updates/generator/w": [-0.3, -0.4],
        "params/generator/w": [2.7, 3.6],
        "grads/critic/w": [1.5, 2],
        "updates/critic/w": [-2.25, -3],
        "params/critic/w": [0.75, 1],
        "learning_rates/generator": 0.1,
        "learning_rates/critic": 0.5,
    }


@pytest.mark.parametrize(("jit", "k"), [(donating, 2), (jax.jit, lambda step: 2), (in_python, 2)])
def test_under_multi_steps_a_step_is_one_update(jit, k):
    reads = Reads("loss", "grads", "params", "batch", "learning_rate", trigger=osc.at(2) | osc.at_end())
    batches = [ONES, ONES, ONES, np.full(6, 3, "float32"), ONES, 2 * ONES, 9 * ONES]
    steps = train(optax.MultiSteps(optax.sgd(0.1), k), reads, batches, jit)
    reads.scope.finish()
    # The loss weights its micro-batches by their examples, which MultiSteps does not.
    weighted = {"loss": 2.5 * 4.5**2 / 2, "grads/w": [2.5 * 2.7, 2.5 * 3.6], "batch": [1] * 2 + [3] * 6}
    assert list(steps) == [2, 3]
    assert steps[2] == {**weighted, "params/w": [2.16, 2.88], "learning_rate": 0.1}
    assert (steps[3]["loss"], steps[3]["params/w"]) == (1.5 * 3.6**2 / 2, [0.85 * 2.16, 0.85 * 2.88])
    assert "were not kept" in steps[3]["grads"]


def test_an_update_that_began_before_watching_has_no_loss():
    optimizer, reads = optax.MultiSteps(optax.sgd(0.1), 2), Reads("loss")
    *state, _ = step_of(optimizer)(start(), optimizer.init(start()), ONES)
    step = watch(jax.jit(step_of(optimizer)), reads.scope)
    for _ in range(3):
        *state, _ = step(*state, ONES)
    assert "began before" in reads.steps[1]["loss"]
    assert reads.steps[2] == {"loss": 4.5**2 / 2}


def _update(params, grads):
    optimizer = optax.sgd(0.5)  # Made inside the step.
    return optax.apply_updates(params, optimizer.update(grads, optimizer.init(params))[0])


def _scanned(params, length=2):
    return jax.lax.scan(lambda p, _: (_update(p, p), None), params, length=length)[0]


def _branched(params, is_taken):
    return jax.lax.cond(is_taken, _update, lambda p, _: p, params, {"w": 2 * params["w"]})


def _clipped_by_hand(params):
    clipped, _ = optax.clip(1.0).update(params, optax.EmptyState())
    average = optax.ema(0.9)
    average.update(params, average.init(params))
    return jax.tree.map(lambda x: x.clip(max=3), _update(params, clipped))


@pytest.mark.parametrize(
    ("step", "grads", "updates", "params"),
    [
        (jax.checkpoint(lambda p: jax.jit(_update)(p, p)), [3, 4], [-1.5, -2], [1.5, 2]),
        (_scanned, [1.5, 2], [-2.25, -3], [0.75, 1]),
        (lambda p: _branched(p, p["w"][0] > 0), [6, 8], [-3, -4], [0, 0]),
        (lambda p: _branched(p, p["w"][0] < 0), [6, 8], [0, 0], [3, 4]),
        (_clipped_by_hand, [3, 4], [-0.5, -0.5], [2.5, 3]),
        (lambda p: _update(p, jax.grad(lambda p: loss_fun(_update(p, p), ONES))(p)), [0.75, 1], [-0.375, -0.5], None),
    ],
    ids=["checkpoint", "scan", "taken", "not taken", "chained by hand", "differentiated"],
)
def test_an_update_is_found_wherever_it_is_made(step, grads, updates, params):
    reads = Reads("grads", "updates", "params")
    watch(jax.jit(step), reads.scope)(start())
    assert reads.steps[1] == {"grads/w": grads, "updates/w": updates, "params/w": params or [2.625, 3.5]}


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda p: {"w": p["w"] / 2}, "observe(optimizer)"),
        (jax.vmap(lambda p: _update(p, p)), "population="),
        (lambda p: jax.lax.while_loop(lambda p: p["w"][0] > 1, lambda p: _update(p, p), p), "inside a while_loop"),
        (lambda p: _scanned(p, 100), "scan of 100 steps"),
        (lambda p: jax.lax.cond(p["w"][0] > 0, lambda: _update(p, {"w": 2 * p["w"]}), lambda: p), "one branch"),
    ],
)
def test_a_gradient_that_cannot_be_had_says_why(step, reason):
    reads = Reads("grads")
    np.testing.assert_array_equal(watch(jax.jit(step), reads.scope)(start())["w"], step(start())["w"])
    assert reason in reads.steps[1]["grads"]


def test_observe_shows_an_optimizer_that_was_taken_apart_and_keeps_its_state():
    for wrap, expected in ((unjitted, "grads"), (observe, "grads/w")):
        init, update = wrap(optax.adam(0.1))
        assert jax.tree.structure(init(start())) == jax.tree.structure(optax.adam(0.1).init(start()))
        reads = Reads("grads")
        watch(jax.jit(lambda params, state: update(params, state)), reads.scope)(start(), init(start()))  # noqa: B023
        assert list(reads.steps[1]) == [expected]
    assert not observe(accumulating := optax.MultiSteps(optax.sgd(1), 2)).has_updated(accumulating.init(start()))


def test_the_loss_and_the_batch_are_named_where_they_cannot_be_told():
    step, reads = jax.jit(lambda x, y: (x.sum(), {"error": y.sum()})), Reads("loss", "batch")
    watch(step, reads.scope)(ONES, y=2 * ONES)
    watch(step, reads.scope, loss="error", batch=["x", "y"], start_step=10)(ONES, y=2 * ONES)
    assert "loss='0'" in reads.steps[1]["loss"]
    assert "batch=" in reads.steps[1]["batch"]
    assert reads.steps[11] == {"loss": 4, "batch/0": [1, 1], "batch/1": [2, 2]}


def test_bad_input_is_refused():
    scope = osc.MetricCallback()
    with pytest.raises(ValueError, match="no argument of the step"):
        watch(lambda data: 0, scope, batch="date")
    with pytest.raises(TypeError, match="outermost function"):
        jax.jit(watch(lambda x: x, scope))(1.0)
    with pytest.raises(TypeError, match="optax transformation"):
        observe(optax.adam)
    with pytest.raises(TypeError, match="number or a schedule"):
        observe(optax.adam(0.1), learning_rate="0.1")


def test_a_method_is_watched_bound_or_by_a_decorator():
    reads, calls = Reads("grads", "params"), []

    class Trainer:
        def __init__(self):
            self.params, self.optimizer = start(), optax.sgd(0.5)

        @functools.partial(jax.jit, static_argnums=0)
        def update(self, params, batch):
            return step_of(self.optimizer)(params, self.optimizer.init(params), batch)

        @functools.partial(watch, scope=reads.scope)
        def step(self, batch):
            calls.append(batch)
            self.params, _, loss = self.update(self.params, batch)
            return float(loss)

    trainer = Trainer()
    assert [trainer.step(ONES), trainer.step(batch=ONES), len(calls)] == [12.5, 3.125, 2]
    watch(trainer.update, reads.scope)(trainer.params, ONES)
    assert reads.steps[2] == {"grads/w": [1.5, 2], "params/w": [0.75, 1]}
    assert reads.steps[3] == {"grads/w": [0.75, 1], "params/w": [0.375, 0.5]}


def test_a_step_donates_when_due_and_compiles_twice(compilations):
    recorded, optimizer = Recorded(), optax.sgd(0.5)
    recorded.add("grad", osc.every(2), measurements.norm("grads"))
    step, params = watch(donating(step_of(optimizer)), recorded.scope), start()
    opt_state = optimizer.init(params)
    compilations.clear()
    for _ in range(6):
        old, (params, opt_state, _) = params, step(params, opt_state, ONES)
        assert old["w"].is_deleted()
    assert len(compilations) == 2
    assert recorded.series("grad") == {2: 2.5, 4: 0.625, 6: 0.15625}


@every_kind
def test_the_last_step_gives_what_it_left_and_is_run_again_only_if_that_is_harmless(jit):
    reads = Reads("loss", "params", "opt_state", "grads", trigger=osc.at_end())
    train(optax.sgd(0.5, momentum=0.0), reads, jit=jit)
    reads.scope.finish()
    last = reads.steps[2]
    assert last.pop("grads/w") == [1.5, 2] if jit is jax.jit else "cannot be run again" in last.pop("grads")
    assert last == {"loss": 3.125, "params/w": [0.75, 1], "opt_state/0/trace/w": [1.5, 2]}


def test_what_an_alarm_measured_on_the_last_step_is_recorded_despite_donation():
    recorded = Recorded()
    recorded.add("loss", osc.at_last_step(), measurements.value("loss"))
    recorded.add("grad", osc.at_last_step(), measurements.norm("grads"))
    recorded.add("weight", osc.at_last_step(), measurements.norm("params"))
    recorded.scope.add_alarm("loss", osc.alarms.nonfinite(), before=2, capture=["grad"])
    recorded.steps = None
    train(optax.sgd(0.5), recorded, jit=donating)
    recorded.scope.finish()
    assert [recorded.series(name) for name in ("loss", "grad", "weight")] == [{2: 3.125}, {2: 2.5}, {2: 1.25}]


def test_side_effects_and_random_draws_happen_once():
    def run(attach):
        np.random.seed(0)
        seen = []

        @jax.jit
        def step(params):
            jax.debug.callback(seen.append, params["w"][0])
            return _update(params, {"w": params["w"] * np.random.rand()})

        step, params = attach(step), start()
        for _ in range(3):
            params = step(params)
        if attach is not unjitted:
            reads.scope.finish()
        jax.effects_barrier()
        return [float(x) for x in seen], params["w"].tolist(), np.random.rand()

    reads = Reads("grads", trigger=osc.at(2) | osc.at_end())
    assert run(lambda step: watch(step, reads.scope)) == run(unjitted)
    assert "side effects" in reads.steps[3]["grads"]


def test_a_measurements_error_carries_the_outputs_of_a_donating_step():
    reads = Reads()
    reads.recorded.add("bad", osc.at(2), lambda state: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        train(optax.sgd(0.5), reads, jit=donating)
    assert caught.value.outputs[0]["w"].tolist() == [0.75, 1]


def test_flops_are_those_of_the_plain_step_or_say_why_not():
    a, b, reads = jnp.ones((8, 3)), jnp.ones((3, 3)), Reads("flops")
    watch(jax.jit(jnp.matmul), reads.scope)(a, b)
    instrument(lambda a, b: (a @ b, {"unread": a @ b.T}), reads.scope)(a, b)
    watch(jax.jit(lambda a: jax.lax.while_loop(lambda a: a[0, 0] < 9, lambda a: a @ b, a)), reads.scope)(a)
    watch(lambda a: jax.lax.dot(a, b), reads.scope)(a)
    assert reads.steps[1] == reads.steps[2] == {"flops": 2 * 8 * 3 * 3}
    assert "how often a while_loop runs" in reads.steps[3]["flops"]
    assert "not compiled" in reads.steps[4]["flops"]


def test_flops_under_multi_steps_are_those_of_all_calls_of_an_update():
    @jax.jit
    def step(w, opt_state, x):
        updates, opt_state = optimizer.update(jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w), opt_state)
        return w + updates, opt_state

    optimizer, w, reads = optax.MultiSteps(optax.sgd(0.1), 3), jnp.zeros((32, 32)), Reads("flops")
    watched, state = watch(step, reads.scope), (w, optimizer.init(w))
    for _ in range(3):
        state = watched(*state, jnp.ones((512, 32)))
    assert reads.steps[1]["flops"].expected == pytest.approx(3 * 2 * 2 * 512 * 32 * 32, rel=0.03)


def test_the_body_of_a_scan_counts_as_often_as_it_runs():
    def layers(a, _=None):
        def layer(a, _):
            return jax.lax.fori_loop(0, 3, lambda _, a: a @ a, a), a @ a.T  # Nothing reads the second.

        return jax.lax.scan(layer, a, length=5, unroll=2)[0], {}

    a, reads = jnp.ones((32, 32)), Reads("flops")
    watch(jax.jit(layers), reads.scope)(a)
    scan(layers, reads.scope, a, np.zeros(1))
    scan(layers, reads.scope, a, np.zeros(4), accumulation_steps=4)
    counts = [step["flops"].expected / (15 * 2 * 32**3) for step in reads.steps.values()]
    assert counts == pytest.approx([1, 1, 4], rel=1e-3)


@pytest.mark.parametrize("name", ["schedule", "by hand", "injected", "given"])
@pytest.mark.parametrize("count", [1, 2])
def test_the_last_rate_of_a_donating_step_comes_from_the_state_that_it_left(name, count):
    optimizer, reads = RATES[name][0](), Reads("learning_rate", trigger=osc.at_end())
    train(optimizer if count == 1 else optax.MultiSteps(optimizer, 2), reads, [ONES] * (3 * count - 1), donating)
    reads.scope.finish()
    assert reads.steps == {2: {"learning_rate": 0.3}}


def test_it_does_not_if_the_update_may_have_been_skipped():
    reads = Reads("learning_rate", trigger=osc.at_end())
    train(optax.apply_if_finite(optax.sgd(SCHEDULE), 3), reads, jit=donating)
    reads.scope.finish()
    assert "cannot be run again" in reads.steps[2]["learning_rate"]


def test_a_last_step_whose_batch_was_refilled_is_not_run_again_on_other_data():
    reads, batch = Reads("grads", trigger=osc.at_end()), ONES.copy()
    jax.block_until_ready(watch(jax.jit(step_of(optax.sgd(0.1))), reads.scope)(start(), ((), ()), batch))
    batch *= 2
    reads.scope.finish()
    assert "have been changed since" in reads.steps[1]["grads"]


def test_a_reset_of_multi_steps_is_noticed_before_an_update_is_recorded():
    optimizer, reads = optax.MultiSteps(optax.sgd(0.1), 2), Reads("loss")
    step, state = watch(jax.jit(step_of(optimizer)), reads.scope), (start(), optimizer.init(start()))
    for call in range(6):
        *state, _ = step(state[0], optimizer.init(start()) if call == 3 else state[1], ONES)
    assert list(reads.steps) == [1, 2]
    assert "began before" in reads.steps[2]["loss"]


def test_what_another_thread_draws_while_the_step_is_traced_is_not_drawn_again():
    drawn = []

    def step(params):
        loader = threading.Thread(target=lambda: drawn.append(np.random.rand()))
        loader.start()
        loader.join()
        return _update(params, params)

    watch(jax.jit(step), osc.MetricCallback())(start())
    assert len({*drawn, np.random.rand()}) == len(drawn) + 1


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="Older versions have no set_mesh.")
def test_a_python_step_may_set_a_mesh():
    def step(params):
        with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
            return jax.jit(_update)(params, params)

    reads = Reads("grads")
    watch(step, reads.scope)(start())
    assert reads.steps[1] == {"grads/w": [3, 4]}


@pytest.mark.parametrize("donate", [(), (0, 1)])
def test_a_forced_measurement_that_the_last_step_took_returns_its_numbers(donate):
    recorded, optimizer, params = Recorded(), optax.sgd(0.5), start()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    recorded.add("norms", osc.every(2) | osc.at_end(), measurements.norm("grads", per_layer=True))
    step, opt_state = watch(jax.jit(step_of(optimizer), donate_argnums=donate), recorded.scope), optimizer.init(params)
    for _ in range(2):
        params, opt_state, _ = step(params, opt_state, ONES)
    expected = {"loss": 2.5**2 / 2, "norms": {"w": 2.5}}
    assert recorded.scope.measure(measurement_list=["loss", "norms"]) == expected
    assert recorded.scope.record(measurement_list=["loss", "norms"]) == expected
    assert recorded.scope.finish() == {"norms": {"w": 2.5}}


@pytest.mark.parametrize("donate", [(), (0, 1, 2)])
def test_under_multi_steps_returned_metrics_are_averaged(donate):
    optimizer, recorded, params = optax.MultiSteps(optax.sgd(0.1), 2), Recorded(), {"w": jnp.array(3.0)}

    def train_step(params, opt_state, running, batch):
        params, opt_state, loss = step_of(optimizer)(params, opt_state, batch)
        metrics = {"loss": loss, "hits": batch.mean(), "n": len(batch), "aux": {"misses": 1 - batch.mean()}}
        return params, opt_state, {"total": running["total"] + 1}, metrics

    keys = {"hits": "3/hits", "misses": "3/aux/misses", "n": "3/n", "w": "0/w"} | (
        {"total": "2/total"} if donate else {}
    )
    for name, key in keys.items():
        recorded.add(name, osc.at(1) | osc.at_end(), measurements.value(f"outputs/{key}"))
    step = watch(jax.jit(train_step, donate_argnums=donate), recorded.scope)
    state = params, optimizer.init(params), {"total": jnp.zeros(())}
    for batch in [ONES, np.zeros(6, "float32"), np.zeros(2, "float32"), ONES]:
        *state, metrics = step(*state, batch)
    recorded.scope.finish()
    assert metrics["aux"]["misses"] == 0
    assert recorded.series("hits") == pytest.approx({1: 2 / 8, 2: 2 / 4})
    assert recorded.series("misses") == pytest.approx({1: 6 / 8, 2: 2 / 4})
    assert recorded.series("n") == {1: 6, 2: 2}
    assert recorded.series("w") == pytest.approx({1: 3 * 0.95, 2: 3 * 0.95**2})
    assert not donate or recorded.series("total") == {1: 2, 2: 4}
