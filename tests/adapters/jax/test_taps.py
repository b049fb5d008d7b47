"""`osc.tap` under JAX's transformations. Most steps descend a loss whose gradients can be read off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import watch
from oscilloscope.adapters.jax._observe import optimizers_observed
from oscilloscope.arrays.backends._jax_capture import call_with_taps, mark_weight_gradients
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

X = np.array([1.0, 2.0], "float32")


def taps_of(step, *args):
    """Returns the activations and their gradients as lists, or else the reason why there is none."""

    def read(taps, path):
        try:
            return np.asarray(taps[path]).tolist()
        except ValueError as error:
            return str(error)

    _, entries = call_with_taps(step, args, None)
    return [{path: read(taps, path) for path in taps} for taps in entries.values()]


def of_loss(loss, w=X):
    return taps_of(lambda w: mark_weight_gradients(jax.grad(loss)(w)), w)


def square(w):
    """h = 3w, and the gradient of |h|²/2 is h."""
    return (osc.tap("h", 3 * w) ** 2).sum() / 2


def with_custom_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda w: jax.vjp(function, w), lambda pullback, cotangent: pullback(cotangent))
    return custom


@pytest.mark.parametrize(
    "loss",
    [
        square,
        jax.jit(square),
        jax.checkpoint(jax.jit(square)),
        jax.checkpoint(square, policy=jax.checkpoint_policies.everything_saveable),
        lambda w: jax.vmap(square)(w).sum(),
        lambda w: jax.lax.cond(w[0] > 0, square, jnp.sum, w),
        lambda w: jax.lax.cond(w[0] > 0, square, lambda w: square(2 * w), w),
        lambda w: jax.lax.cond(w[0] < 0, lambda w: square(2 * w), square, w),
        with_custom_vjp(square),
    ],
    ids=["grad", "jit", "checkpoint", "saved", "vmap", "cond", "first of two", "second of two", "custom_vjp"],
)
def test_a_tap_and_its_gradient_come_through(loss):
    assert of_loss(loss) == [{"h": [3, 6]}, {"h": [3, 6]}]


def test_a_tap_is_the_identity_when_nothing_watches():
    tree = {"b": jnp.ones(2), "a": None}
    assert osc.tap("tree", tree) is tree
    assert jax.grad(square)(X).tolist() == [9, 18]
    assert "oscilloscope" not in str(jax.make_jaxpr(jax.grad(square))(X))


def test_the_axes_of_vmap_come_first_and_a_tree_keeps_its_order():
    def loss(w):
        tapped = osc.tap("t", {"b": w, "a": w.argmax()})
        assert list(tapped) == ["b", "a"]
        return tapped["b"] @ X

    w = np.arange(6, dtype="float32").reshape(2, 3)
    expected = [{"t/b": w.T.tolist(), "t/a": [1, 1, 1]}, {"t/b": [[1, 2]] * 3}]
    assert of_loss(lambda w: jax.vmap(loss, 1)(w).sum(), w) == expected
    assert taps_of(lambda w: mark_weight_gradients(jax.vmap(jax.grad(loss), 1)(w).sum(0)), w) == expected


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_layers_of_a_scan_split_in_forward_order(wrap, reverse):
    def layer(x, w):
        return osc.tap("out", osc.tap("product", x * w) + 1), None

    weights = np.array([2, 3, 5], "float32")[:: -1 if reverse else 1]
    values, grads = of_loss(lambda w: jax.lax.scan(wrap(layer), 1.0, w, reverse=reverse)[0], weights)
    assert list(values) == ["product/0", "out/0", "product/1", "out/1", "product/2", "out/2"]
    assert list(values.values()) == [2, 3, 9, 10, 50, 51]
    assert grads == dict(zip(values, [15, 15, 5, 5, 1, 1], strict=True))


def test_checkpointed_layers_inside_checkpointed_blocks_are_all_there():
    layer = jax.checkpoint(lambda x, w: (osc.tap("product", x * w), None))
    block = jax.checkpoint(lambda x, w: jax.lax.scan(layer, x, w))
    values, grads = of_loss(lambda w: jax.lax.scan(block, 1.0, w)[0], np.array([[2, 3], [5, 7]], "float32"))
    assert values == {"product/0": 2, "product/1": 6, "product/2": 30, "product/3": 210}
    assert grads == dict(zip(values, [105, 35, 7, 1], strict=True))


def test_a_function_that_is_traced_once_and_called_twice_has_two_paths():
    layer = jax.jit(lambda x: osc.tap("h", 2 * x))
    assert of_loss(lambda w: 5 * layer(layer(w))[0]) == [
        {"h/0": [2, 4], "h/1": [4, 8]},
        {"h/0": [10, 0], "h/1": [5, 0]},
    ]


def test_so_it_has_in_the_branches_of_a_cond():
    layer = jax.jit(lambda x: osc.tap("h", 2 * x))
    found = of_loss(lambda w: 5 * jax.lax.cond(w > 0, lambda w: layer(layer(w)), layer, w), np.float32(1))
    assert found == [{"h/0": 2, "h/1": 4}, {"h/0": 10, "h/1": 5}]


_DOUBLE = jax.jit(lambda x: osc.tap("h", 2 * x))


def _pulled_back_in_forward_order(w):
    (_, first), (_, second) = jax.vjp(_DOUBLE, w), jax.vjp(_DOUBLE, 10 * w)
    return first(3.0), second(5.0)


def _used_in_another_order(w):
    first, second = (_DOUBLE(x) for x in (w, 10 * w))
    return 5 * second + 3 * first


def _scanned(body):
    return lambda w: jax.lax.scan(lambda x, _: (body(x), None), w, length=1)[0]


@pytest.mark.parametrize(
    "step",
    [
        _pulled_back_in_forward_order,
        jax.grad(_used_in_another_order),
        jax.grad(jax.checkpoint(_used_in_another_order)),
        jax.value_and_grad(jax.checkpoint(_scanned(jax.checkpoint(_used_in_another_order)))),
        jax.grad(lambda w: jax.lax.scan(lambda x, _: (5 * _DOUBLE(10 * x) + 3 * _DOUBLE(w), None), w, length=1)[0]),
    ],
    ids=["two vjps", "another order", "checkpoint", "nested checkpoints", "moved out of a scan"],
)
def test_each_call_of_one_jitted_function_has_its_own_gradient(step):
    assert taps_of(step, np.float32(1)) == [{"h/0": 2, "h/1": 20}, {"h/0": 3, "h/1": 5}]


def test_a_call_that_is_not_pulled_back_takes_no_others_gradient():
    def twice_and_never(w):
        (_, first), _ = jax.vjp(_DOUBLE, w), jax.vjp(_DOUBLE, 10 * w)
        return first(3.0), first(5.0)

    one = np.float32(1)
    assert of_loss(lambda w: 3 * _DOUBLE(w) + jax.lax.stop_gradient(_DOUBLE(10 * w)), one)[1] == {"h/0": 3}
    [(path, reason)] = taps_of(twice_and_never, one)[1].items()
    assert path == "h/0" and "no one gradient" in reason


def test_numpy_arrays_and_python_numbers_are_recorded_and_come_back_as_they_are():
    def loss(w):
        assert osc.tap("numpy", X) is X
        tree = osc.tap("tree", {"w": w, "large": 2**40, "text": "a", "words": np.array(["a"])})
        assert type(tree["large"]) is int
        return osc.tap("number", 0.5) * tree["w"].sum()

    values = {"numpy": [1, 2], "tree/w": [1, 2], "tree/large": 2**40, "number": 0.5}
    assert of_loss(loss) == [values, {"tree/w": [0.5, 0.5]}]


def test_a_value_that_is_the_same_in_each_layer_has_each_layers_gradient():
    def loss(w):
        return jax.lax.scan(lambda x, _: (x * osc.tap("same", 2 * w), None), 1.0, length=2)[0] * 3

    assert of_loss(loss, np.float32(2)) == [{"same/0": 4, "same/1": 4}, {"same/0": 12, "same/1": 12}]


def _dropping_layers(w, runs):
    """Each layer that runs multiplies by its weight."""

    def layer(x, own):
        return jax.lax.cond(own[1], lambda: osc.tap("h", x * own[0]), lambda: x), None

    return jax.lax.scan(layer, jnp.array([1.0, -2.0]), (w, runs))[0].sum()


@pytest.mark.parametrize("compiled", [True, False])
def test_a_branch_that_is_not_taken_records_nothing_and_fires_no_alarm(compiled, caplog):
    recorded, m = Recorded(), measurements
    each = m.norm("activations", kind="l1", per_layer=True)
    built_ins = {
        "each": each,
        "grads": m.norm("activation_grads", kind="max", per_layer=True),
        "pooled": m.summary("activations"),
        "top": m.max_attention_logit("activations"),
        "dead": m.dead_units(threshold=5),
        "whole": m.value("activations"),
        "bins": m.histogram("activations", bins=2),
        "tiny": m.underflow("activation_grads", per_layer=True, dtype="float16"),
    }
    for name, measurement in built_ins.items():
        recorded.scope.add_measurement(name, osc.every(1), measurement, compiled=compiled)
    recorded.add("mean", osc.at(1, 4), m.window(each))
    recorded.add("dead_window", osc.at(1, 3), m.dead_units(per_layer=True, window=True, threshold=5))
    recorded.scope.add_alarm("each", osc.alarms.nonfinite(), action="stop")
    step = watch(jax.jit(lambda w, runs: mark_weight_gradients(jax.grad(_dropping_layers)(w, runs))), recorded.scope)
    for runs in ([False, False], [False, True], [True, True], [True, False]):
        step(np.array([2, -3], "float32"), np.array(runs))
    recorded.scope.finish()

    expected = {
        "each/h/0": {3: 6, 4: 6},
        "each/h/1": {2: 9, 3: 18},
        "grads/h/0": {3: 3, 4: 1},
        "pooled/mean": {2: 1.5, 3: 1, 4: -1},
        "top": {2: 6, 3: 12, 4: 2},
        "dead": {2: 0, 3: 0.5, 4: 1},
        "tiny/h/1": {2: 0, 3: 0},
        "mean/h/0": {4: 6},
        "mean/h/1": {4: 13.5},
        "dead_window/h/0": {3: 1},
    }
    assert {name: recorded.series(name) for name in expected} == expected
    assert {step: x.tolist() for step, x in recorded.series("whole/h/1").items()} == {2: [-3, 6], 3: [-6, 12]}
    assert recorded.steps("bins") == [3]
    assert not recorded.scope.should_stop and not caplog.text


def test_a_micro_batch_that_skips_a_tap_does_not_count_in_its_statistics():
    def step(w):
        def grads(x):
            return jax.grad(lambda w: jax.lax.cond(x[0] > 1, square, jnp.sum, w * x))(w)

        mark_weight_gradients(jax.lax.map(grads, MICRO).sum())

    recorded = Recorded()
    recorded.add("h", osc.every(1), measurements.summary("activations/h"))
    watch(jax.jit(step), recorded.scope)(1.0)
    assert (recorded.series("h/mean"), recorded.series("h/min")) == ({1: 13.5}, {1: 9})


def _guarded(state):
    taps = state["activations"]
    return osc.arrays.Conditional(taps.computed("h").all(), {"sum": taps["h"].sum()})


@pytest.mark.parametrize(
    ("other", "function", "steps", "warns"),
    [
        (jnp.sum, lambda state: {"sum": state["activations/h"].sum()}, [1, 2], True),
        (lambda w: square(2 * w), lambda state: {"sum": state["activations/h"].sum()}, [1, 2], False),
        (jnp.sum, _guarded, [1], False),
    ],
)
def test_a_function_that_reads_a_tap_that_a_branch_lacks_is_told_how_to_ask(other, function, steps, warns, caplog):
    recorded = Recorded()
    recorded.scope.add_measurement("own", osc.every(1), function, compiled=True)
    step = watch(jax.jit(lambda w: jax.lax.cond(w[0] < 0, square, other, w)), recorded.scope)
    step(-X), step(X)
    assert caplog.text.count("Only some branches of a cond compute the activations ['h']") == warns
    assert (recorded.steps("own/sum"), recorded.series("own/sum")[1]) == (steps, -9)


def test_a_custom_derivative_shows_the_value_and_no_made_up_gradient():
    custom = jax.custom_vjp(square)
    custom.defvjp(lambda w: (custom(w), w), lambda w, cotangent: (cotangent * w,))
    assert of_loss(jax.jit(custom)) == [{"h": [3, 6]}, {}]


def _unused(w):
    osc.tap("unused", 2 * w)
    return w.sum()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_tap_whose_result_is_unused_is_recorded_and_its_gradient_refused(wrap):
    assert taps_of(wrap(_unused), X) == [{"unused": [2, 4]}, {}]
    values, grads = of_loss(wrap(_unused))
    assert values == {"unused": [2, 4]}
    assert "x = osc.tap(name, x)" in grads["unused"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize(
    ("other", "values"),
    [
        (lambda x, w: osc.tap("h", 10 * x), [10, 2, 20, 6]),
        (lambda x, w: osc.tap("h", 7.0), [7, 2, 6]),
        (lambda x, w: osc.tap("h", jnp.ones(()) * 7), [7, 2, 6]),
    ],
    ids=["unused", "number", "constant"],
)
def test_in_a_scan_an_unused_or_constant_tap_is_recorded_beside_another_of_its_name(wrap, other, values):
    def layer(x, w):
        wrap(lambda x, w: [other(x, w), None][1])(x, w)
        return osc.tap("h", x * w), None

    found, grads = of_loss(lambda w: jax.lax.scan(layer, 1.0, w)[0], np.array([2, 3], "float32"))
    assert found == {f"h/{index}": x for index, x in enumerate(values)}
    assert [x for x in grads.values() if not isinstance(x, str)] == [3, 1]


def test_a_tap_in_an_unbounded_while_is_an_error_only_when_asked_for():
    def step(w):
        return osc.tap("end", jax.lax.while_loop(lambda w: w[0] < 9, lambda w: osc.tap("inner", 3 * w), w))

    recorded = Recorded()
    recorded.add("end", osc.every(1), measurements.norm("activations", kind="max", paths="end"))
    recorded.add("all", osc.at(2), measurements.norm("activations"))
    step = watch(jax.jit(step), recorded.scope)
    step(X)
    with pytest.raises(ValueError, match="'inner' cannot be had: it is inside a while_loop"):
        step(X)
    assert recorded.series("end") == {1: 18, 2: 18}


def test_a_gradient_penalty_gives_the_gradient_of_the_whole_loss():
    def loss(w, wrap=lambda f: f):
        # The critic is h²/2 with h = wx, and the penalty its slope in x, which is hw.
        critic = wrap(lambda x: osc.tap("h", w * x) ** 2 / 2)
        return 10 * jax.grad(critic)(2.0)

    assert of_loss(loss, np.float32(3)) == [{"h": 6}, {"h": 30}]
    assert "twice under jax.checkpoint" in of_loss(functools.partial(loss, wrap=jax.checkpoint), np.float32(3))[1]["h"]


def test_each_training_pass_counts_and_an_evaluation_pass_does_not():
    def step(w):
        before = square(10 * w)
        mark_weight_gradients(first := jax.grad(square)(w))
        mark_weight_gradients(jax.grad(lambda w: 2 * square(w))(w + first))
        return before, osc.tap("outside", w)

    assert taps_of(step, X) == [{"h/0": [3, 6], "h/1": [30, 60], "outside": [1, 2]}, {"h/0": [3, 6], "h/1": [60, 120]}]


def test_a_pass_with_several_gradients_is_refused():
    def step(w):
        _, pullback = jax.vjp(square, w)
        return pullback(1.0), pullback(2.0)

    assert "no one gradient" in taps_of(step, X)[1]["h"]


def _clipped(grads):
    return grads * jnp.minimum(1, 0.1 / jnp.linalg.norm(grads))


@pytest.mark.parametrize(
    "finish",
    [
        lambda grads, scale: grads / scale,
        lambda grads, scale: _clipped(grads * (1 / scale)),
        lambda grads, scale: (g := grads / scale) * 0.1 / jnp.maximum(jnp.linalg.norm(g), 0.1),
        lambda grads, scale: jnp.where((n := jnp.linalg.norm(g := grads / scale)) < 0.1, g, g * 0.1 / n),
        lambda grads, scale: jnp.where(jnp.isfinite(grads).all(), grads / 1024.0, 0) + 0.1 * X,
        lambda grads, scale: optax.clip_by_global_norm(0.1).update(grads / scale, ())[0],
    ],
)
def test_a_loss_scale_is_taken_out_and_clipping_is_not_put_in(finish):
    def step(w, scale):
        mark_weight_gradients(finish(jax.grad(lambda w: scale * square(w))(w), scale))

    assert taps_of(step, X, np.float32(1024))[1] == {"h": [3, 6]}


@pytest.mark.parametrize(
    "step",
    [
        lambda w, scale: w - 0.1 * jax.grad(lambda w: scale * square(w))(w) / scale,
        lambda w, scale: w - 0.1 / scale * jax.grad(lambda w: square(w) * scale)(w),
        lambda w, scale: w - 0.1 * (jax.grad(lambda w: 1024 * square(w))(w) * (1 / 1024)),
    ],
)
def test_a_loss_scale_that_is_undone_within_a_hand_written_update_is_refused(step):
    assert "gradient of a scaled loss" in taps_of(step, X, np.float32(1024))[1]["h"]
    assert taps_of(lambda w, rate: w - rate * jax.grad(square)(w) / 3, X, np.float32(0.5))[1] == {"h": [3, 6]}


def test_a_factor_that_may_or_may_not_belong_to_clipping_is_refused():
    def step(w):
        grads = jax.grad(square)(w)
        mark_weight_gradients(0.25 * grads / jnp.linalg.norm(grads))

    assert "scale is unknown" in taps_of(step, X)[1]["h"]


def _two_layers(w, taps):
    """With w = (1, 2): h = 3 and out = 6, whose gradients are 12 and 6."""
    h = osc.tap("h", 3 * w[0])
    return ((osc.tap("out", h * w[1]) if "out" in taps else h * w[1]) ** 2).sum() / 2


@pytest.mark.parametrize("taps", [("h",), ("h", "out")])
@pytest.mark.parametrize("rates", [(0.1, 1), (1, 10)])
def test_a_rate_for_some_layers_is_not_put_in(taps, rates):
    def step(w):
        grads = jax.grad(_two_layers)(w, taps)
        mark_weight_gradients([g if rate == 1 else rate * g for rate, g in zip(rates, grads, strict=True)])

    assert taps_of(step, [X[:1], X[1:]])[1] == {name: [{"h": 12, "out": 6}[name]] for name in taps}


@pytest.mark.parametrize("passes", [2, 3])
def test_the_size_of_a_trial_step_is_not_put_in_the_gradients_that_it_came_from(passes):
    def step(w):
        for _ in range(passes):
            grads = jax.grad(_two_layers)(w, ["out"])
            w = [x - g / 64 for x, g in zip(w, grads, strict=True)]
        mark_weight_gradients(grads)

    expected, (a, b) = {}, X
    for index in range(passes):
        out = 3 * a * b
        expected |= {f"h/{index}": [pytest.approx(out * b)], f"out/{index}": [pytest.approx(out)]}
        a, b = a - 3 * out * b / 64, b - 3 * a * out / 64
    assert taps_of(step, [X[:1], X[1:]])[1] == expected


def test_the_radius_of_sharpness_aware_minimisation_is_not_put_in():
    def step(w):
        grads = jax.grad(_two_layers)(w, ["out"])
        length = jnp.linalg.norm(jnp.concatenate(grads))
        nearby = [x + 0.05 * g / length for x, g in zip(w, grads, strict=True)]
        mark_weight_gradients(jax.grad(_two_layers)(nearby, ["out"]))

    found = taps_of(step, [X[:1], X[1:]])[1]
    assert (found["h/0"], found["out/0"]) == ([12], [6])


def test_a_mean_of_cotangents_keeps_its_factor_through_a_chained_vjp():
    def step(w):
        h, pull_back = jax.vjp(lambda w: 3 * w, w)
        parts = [jax.grad(lambda h, name=name: (osc.tap(name, h) ** 2).sum() / 2)(h) for name in "ab"]
        mark_weight_gradients(pull_back(sum(parts) / 2))

    assert taps_of(step, X)[1] == {"a": [1.5, 3], "b": [1.5, 3]}


def test_clipping_by_the_norm_of_the_scaled_gradient_leaves_the_scale_taken_out():
    def step(w, scale):
        grads = jax.grad(lambda w: scale * square(w))(w)
        mark_weight_gradients(grads / scale * jnp.minimum(1, scale / jnp.linalg.norm(grads)))

    assert taps_of(step, X, np.float32(1024))[1] == {"h": [3, 6]}


def test_a_weight_in_the_loss_is_not_taken_for_a_scale():
    def step(w):
        optimizer = optax.sgd(optax.cosine_decay_schedule(0.1, 10))
        with optimizers_observed():
            return optimizer.update(jax.grad(lambda w: 10 * square(w))(w), optimizer.init(w))

    assert taps_of(step, X)[1] == {"h": [30, 60]}


def test_the_dynamic_scale_of_flax_is_taken_out():
    from flax.training.dynamic_scale import DynamicScale

    def step(w, scale):
        mark_weight_gradients(scale.value_and_grad(square)(w)[3])

    assert taps_of(step, X, DynamicScale(scale=256.0))[1] == {"h": [3, 6]}


MICRO = np.array([[1, 2], [3, 4], [5, 6]], "float32")


def _micro_grads(w, x):
    return jax.grad(lambda w: square(w * x))(w)


def _summed(w, shares):
    return jax.lax.scan(lambda total, x: (total + x[1] * _micro_grads(w, x[0]), None), 0.0, (MICRO, shares))[0]


def _running_mean(w, shares):
    def body(mean, x):
        return mean + (_micro_grads(w, x[0]) - mean) / x[1], None

    return jax.lax.scan(body, 0.0, (MICRO, jnp.arange(1.0, 4.0)))[0]


@pytest.mark.parametrize(
    ("grads", "shares"),
    [
        (lambda w, shares: jax.lax.map(functools.partial(_micro_grads, w), MICRO).mean(), [1 / 3] * 3),
        (lambda w, shares: _summed(w, shares) / shares.sum(), [0.125, 0.25, 0.625]),
        (_running_mean, "scale is unknown"),
        (lambda w, shares: jax.lax.map(functools.partial(_micro_grads, w), MICRO) @ shares, "scale is unknown"),
        (lambda w, shares: [_summed(w, shares), None][1], "share in the update is unknown"),
    ],
)
def test_a_scan_over_micro_batches_gives_the_whole_update(grads, shares):
    values, found = taps_of(lambda *args: mark_weight_gradients(grads(*args)), 1.0, np.array([1, 2, 5], "float32"))
    assert values == {"h": (3 * MICRO).ravel().tolist()}
    if isinstance(shares, str):
        assert shares in found["h"]
    else:
        assert found["h"] == pytest.approx((3 * MICRO * np.array(shares)[:, None]).ravel())


@pytest.mark.parametrize(
    ("grads", "is_known"),
    [
        (lambda each: _clipped(jax.vmap(each)(MICRO).mean()), True),
        (lambda each: _clipped(jax.lax.map(each, MICRO).mean()), True),
        (lambda each: jax.vmap(each)(MICRO) @ np.array([0.5, 0.25, 0.25]), False),
        (lambda each: jax.vmap(lambda x: _clipped(each(x)))(MICRO).mean(), False),
        (lambda each: jax.lax.map(lambda x: _clipped(each(x)), MICRO).mean(), False),
    ],
    ids=["vmap", "scan", "weighted", "each clipped under vmap", "each clipped in a scan"],
)
def test_the_gradients_of_examples_are_averaged_or_else_refused(grads, is_known):
    found = taps_of(lambda w: mark_weight_gradients(grads(functools.partial(_micro_grads, w))), 1.0)[1]["h"]
    assert np.ravel(found) == pytest.approx(MICRO.ravel()) if is_known else "scale is unknown" in found


def test_a_scan_over_updates_gives_each_its_own_path():
    def update(w, _):
        mark_weight_gradients(grads := jax.grad(square)(w))
        return w - grads, None

    both = {"h/0": [3, 6], "h/1": [-24, -48]}
    assert taps_of(lambda w: jax.lax.scan(update, w, length=2), X) == [both, both]
