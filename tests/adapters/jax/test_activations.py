"""When the adapters capture activations, of which parts, and at what cost. The network is that of `tests.inside`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan, watch
from oscilloscope.arrays.backends._jax_capture import call_with_taps
from tests.adapters.jax.steps import by_donating, by_instrument
from tests.inside import INPUTS, KEYS, RATE, STEPS, TARGETS, WEIGHTS, Inside, expected, passes
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

BATCHES = (INPUTS, TARGETS)


def loss_fun(params, batch, tap=osc.tap):
    x = tap("hidden", batch[0] @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    x = tap("head", tap("tanh", jnp.tanh(x)) @ params["head"]["kernel"] + params["head"]["bias"])
    return jnp.mean((x - batch[1]) ** 2)


def step_of(optimizer, tap=osc.tap):
    def train_step(carry, batch):
        loss, grads = jax.value_and_grad(loss_fun)(carry[0], batch, tap)
        updates, opt_state = optimizer.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), opt_state), {"loss": loss, "grads": grads}

    return train_step


def by_watch(step, scope, carry, batches, accumulation_steps=1, jit=jax.jit, **options):
    step = watch(jit(step), scope, **options)
    for batch in zip(*batches, strict=True):
        carry, _ = step(jax.tree.map(jnp.array, carry), batch)
    return carry


def by_donating_watch(*args, **options):
    return by_watch(*args, jit=functools.partial(jax.jit, donate_argnums=0), **options)


def train(run, scope, batches=BATCHES, count=1, **options):
    optimizer = optax.sgd(RATE) if count == 1 else optax.MultiSteps(optax.sgd(RATE), count)
    carry = run(
        step_of(optimizer), scope, (WEIGHTS, optimizer.init(WEIGHTS)), batches, accumulation_steps=count, **options
    )
    scope.finish()
    return carry


PURE = [by_watch, by_instrument, scan]
DONATING = [by_donating_watch, by_donating]


@pytest.mark.parametrize("run", PURE + DONATING)
def test_every_adapter_captures_on_due_steps_beside_other_measurements(run):
    inside = Inside(osc.every(2))
    inside.add("loss", osc.every(1), measurements.value("loss"))
    train(run, inside.scope)
    inside.check([2])
    assert inside.steps("loss") == [1, 2, 3]


@pytest.mark.parametrize("run", [by_donating_watch, by_instrument, scan])
def test_under_accumulation_it_covers_the_whole_update(run):
    inside = Inside(osc.at(1, 3))
    train(run, inside.scope, [x.reshape(2 * STEPS, 2, -1) for x in BATCHES], count=2)
    inside.check([1, 3])


@pytest.mark.parametrize("run", PURE)
def test_micro_batches_count_by_their_weights(run):
    recorded, batches = Recorded(), (INPUTS[:2], TARGETS[:2])
    recorded.add("grads", osc.every(1), lambda state: state["activation_grads"]["head"], compiled=True)
    train(run, recorded.scope, batches, count=2, size=lambda batch: abs(batch[0][0, 0]))
    shares = abs(INPUTS[:2, 0, 0]) / abs(INPUTS[:2, 0, 0]).sum()
    parts = [share * passes(WEIGHTS, x, y)[0][KEYS[1]]["head"] for share, x, y in zip(shares, *batches, strict=True)]
    np.testing.assert_allclose(recorded.series("grads")[1], np.concatenate(parts), 1e-5)


def test_gradients_that_the_step_accumulates_itself_have_no_known_share():
    with pytest.raises(KeyError, match="share of each micro-batch"):
        train(by_instrument, Inside().scope, (INPUTS[:2], TARGETS[:2]), count=2, averaged=())


@pytest.mark.parametrize("run", PURE)
def test_a_pure_step_is_run_again_for_the_host_and_for_the_last_step(run):
    inside = Inside(osc.at_end(), whole=False)
    train(run, inside.scope)
    inside.check([STEPS])
    recorded = Recorded()
    recorded.add("host", osc.at(2), lambda state: np.asarray(state["activation_grads"]["tanh"]))
    recorded.add("listed", osc.at(2), lambda state: sum(key in KEYS for key in state))
    train(run, recorded.scope)
    np.testing.assert_allclose(recorded.series("host")[2], expected()[2]["activation_grads"]["tanh"], 1e-4)
    assert recorded.series("listed") == {2: 0}


@pytest.mark.parametrize(
    ("run", "compiled", "reason"),
    [
        (by_donating_watch, False, "compiled=True"),
        (by_donating, False, "compiled=True"),
        (functools.partial(by_watch, jit=lambda step: step), True, "plain Python"),
    ],
)
def test_what_cannot_be_had_says_why(run, compiled, reason):
    recorded = Recorded()
    recorded.add("rms", osc.every(1), measurements.norm("activations"), compiled=compiled)
    with pytest.raises(KeyError, match=reason):
        train(run, recorded.scope)


def test_so_do_a_step_without_taps_and_a_population():
    recorded = Recorded()
    recorded.add("rms", osc.every(1), measurements.norm("activations"))
    with pytest.raises(KeyError, match="taps nothing"):
        watch(jax.jit(jnp.sin), recorded.scope)(1.0)
    with pytest.raises(KeyError, match="population"):
        instrument(lambda x: (osc.tap("x", x), {}), recorded.scope, population=2)(np.ones(2))


def test_the_last_step_of_a_donating_loop_has_no_activations_and_says_so():
    with pytest.raises(KeyError, match="fires during training"):
        train(by_donating, Inside(osc.at_end(), whole=False).scope)


def test_the_stacks_of_a_scan_over_layers_split_and_keep_the_norm_of_the_whole():
    def step(params, opt_state):
        grads = jax.grad(lambda params: jax.lax.scan(lambda x, w: (x * w, None), 1.0, params["blocks"])[0])(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    recorded, optimizer, params = Recorded(), optax.sgd(0.5), {"blocks": jnp.array([2.0, 6.0])}
    layers = {"params": [1, 5], "grads": [6, 2], "updates": [3, 1]}
    for key in layers:
        recorded.add(key, osc.every(1), measurements.norm(key, per_layer=True, stacked="blocks"))
        recorded.add(f"whole_{key}", osc.every(1), measurements.norm(key, stacked="blocks"))
    watch(jax.jit(step), recorded.scope)(params, optimizer.init(params))
    for key, norms in layers.items():
        assert [recorded.series(f"{key}/blocks/{layer}")[1] for layer in range(2)] == norms
        assert recorded.series(f"whole_{key}")[1] == pytest.approx(np.hypot(*norms))


def test_a_steps_own_entry_is_left_as_it_is():
    recorded = Recorded()
    recorded.add("own", osc.every(1), measurements.norm("activations"))
    instrument(lambda x: (osc.tap("x", x), {"activations": {"twice": 2 * x}}), recorded.scope)(jnp.float32(3))
    assert recorded.series("own") == {1: 6}


@pytest.fixture
def programs(tmp_path):
    """Returns the text of each train step that has been compiled, without names and places in the source."""
    before = jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))

    def read():
        texts = [path.read_text() for path in sorted(tmp_path.glob("*train_step*"))]
        return [re.sub(r"(?m)^#loc.*\n| loc\(.*", "", text) for text in texts]

    yield read
    jax.config.update("jax_dump_ir_to", before)


@pytest.mark.parametrize("run", [by_watch, by_instrument])
def test_steps_that_read_no_activations_run_the_programs_of_a_model_without_taps(run, programs):
    optimizer = optax.sgd(RATE)
    for tap, recorded in ((lambda name, x: x, Recorded()), (osc.tap, Inside(osc.at(3), whole=False))):
        recorded.add("loss", osc.at(2), measurements.value("loss"))
        recorded.add("norm", osc.at(3), measurements.norm("grads"))
        run(step_of(optimizer, tap), recorded.scope, (WEIGHTS, optimizer.init(WEIGHTS)), BATCHES)
    plain, measuring, *with_taps = programs()
    assert len(with_taps) == 3
    assert with_taps[0] == plain
    assert len(with_taps[1].splitlines()) == len(measuring.splitlines()) < len(with_taps[2].splitlines())


def test_paths_decide_what_is_captured():
    def summary(ops, x):
        shapes.append(x.shape)
        return ops.sum(x)

    shapes, step = [], jax.grad(loss_fun)
    args = (WEIGHTS, (INPUTS[0], TARGETS[0]))
    _, entries = call_with_taps(step, args, lambda _, entries: entries["activations"].reduce(summary, ["head"]))
    assert set(shapes) == {(4, 2)}
    with pytest.raises(ValueError, match="did not keep"):
        entries["activations"].reduce(summary, ["tanh"])


def test_a_due_step_holds_no_activations_and_checkpoint_keeps_its_saving():
    def step(wrap, weights, x):
        def layer(x, w):
            wide = osc.tap("wide", jnp.tanh(osc.tap("input", x) @ w))
            return osc.tap("output", wide @ w.T), None

        return jax.grad(lambda weights: jax.lax.scan(wrap(layer), x, weights)[0].sum())(weights)

    rms = [measurements.norm(key, kind="rms", per_layer=True) for key in KEYS]

    def due(wrap, *args):
        grads, entries = call_with_taps(functools.partial(step, wrap), args, lambda _, x: [f(x) for f in rms])
        return grads, [f(entries) for f in rms]

    def memory(function, wrap):
        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((32, 8, 256), (512, 8))]
        return jax.jit(functools.partial(function, wrap)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    saving, keeping = memory(step, jax.checkpoint), memory(step, lambda layer: layer)
    assert memory(due, lambda layer: layer) < 1.1 * keeping
    assert memory(due, jax.checkpoint) < saving + 3 * 512 * 256 * 4 < keeping / 8  # Of 32 layers, three.


@pytest.mark.parametrize("attach", [lambda step, scope: watch(jax.jit(step), scope), instrument])
def test_what_python_drew_while_tracing_is_drawn_the_same(attach):
    def run(trigger):
        np.random.seed(0)
        recorded, x = Recorded(), jnp.float32(1)
        recorded.add("x", trigger, measurements.norm("activations"))
        step = attach(lambda x: (osc.tap("x", x * np.random.rand()), {}), recorded.scope)
        for _ in range(3):
            x = jax.tree.leaves(step(x))[0]
        return float(x), np.random.rand()

    assert run(osc.at(2)) == run(osc.never())


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: lambda w: jax.lax.map(f, w[None])])
def test_a_relu_is_found_after_a_value_that_leaves_a_function_or_a_loop(wrap):
    def loss_of(w):
        return jax.nn.relu(wrap(lambda w: osc.tap("h", w * np.float32([[-1, 1, 1, 1]])))(w)).sum()

    (recorded := Recorded()).add("dead", osc.at(1), measurements.dead_units())
    watch(jax.jit(jax.value_and_grad(loss_of)), recorded.scope)(jnp.ones(4))
    assert recorded.series("dead") == {1: 0.25}
