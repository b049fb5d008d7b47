"""The built-ins for activations and weights, against NumPy in float64: on trees, and on taps of several parts."""

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from oscilloscope.arrays._tap_sites import Loop
from oscilloscope.arrays._trees import split
from tests.measurements.helpers import DIFFERENTIABLE, FRAMEWORKS, by_step, convert, f32, once, series, watched
from tests.measurements.taps import tapped

A, G = "activations", "activation_grads"
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def softmax_rows(x, allowed=True):
    """The logits that are left of each row that has any."""
    rows = zip(x.reshape(-1, x.shape[-1]), np.broadcast_to(allowed, x.shape).reshape(-1, x.shape[-1]), strict=True)
    return [row[kept].astype(float) for row, kept in rows if kept.any()]


def entropy(row):
    p = np.exp(row) / np.exp(row).sum()
    return -(p * np.log(p)).sum()


def matrix(x):
    return x.reshape(-1, x.shape[-1])


def rms(x):
    return np.sqrt(np.mean(x**2))


# The factory, its options, the value of one array, and whether a step is spared the arrays: activations, gradients.
CASES = {
    "summary": (m.summary, {}, lambda x: {"mean": x.mean(), "std": x.std(), "min": x.min(), "max": x.max()}, (1, 1)),
    "nonfinite": (m.nonfinite, {}, lambda x: 0, (1, 1)),
    "zeros": (m.zero_fraction, {}, lambda x: np.mean(x == 0), (1, 1)),
    "dead": (m.dead_units, {"threshold": 0.3}, lambda x: np.mean(np.abs(matrix(x)).max(0) <= 0.3), (1, 1)),
    "tanh": (m.saturation, {"kind": "tanh", "margin": 0.3}, lambda x: np.mean(np.abs(x) > 0.7), (1, 0)),
    "logit": (m.max_attention_logit, {}, np.max, (1, 0)),
    "logit_rms": (m.attention_logit_rms, {}, rms, (1, 0)),
    "entropy": (m.attention_entropy, {}, lambda x: np.mean([entropy(row) for row in softmax_rows(x)]), (1, 0)),
    "log_z": (m.log_z, {}, lambda x: np.log(np.exp(x).sum(-1)).mean(), (1, 0)),
    "overflow": (m.overflow, {"dtype": "float16", "scale": 65520}, lambda x: np.mean(np.abs(x) >= 1), (1, 0)),
    "epsilon": (m.epsilon_ratio, {"epsilon": 1e-8}, lambda x: rms(x) / 1e-8, (1, 1)),
    "spectral": (m.spectral_norm, {}, lambda x: np.linalg.norm(matrix(x), 2), (0, 0)),
    "rank": (m.stable_rank, {}, lambda x: np.sum(x**2) / np.linalg.norm(matrix(x), 2) ** 2, (0, 0)),
    "count": (m.param_count, {}, np.size, (0, 0)),
}
# Three layers of six examples. Some units are dead, and one is nearly so.
BLOCKS = normal(3, 6, 4, 5) * f32([1, 1, 0, 1, 0.2], [1, 0, 0, 1, 1], [1, 1, 1, 1, 1])[:, None, None]
HEAD = normal(6, 5, seed=1) + 1


def approximately(expected):
    return {path: pytest.approx(x, rel=2e-5, abs=1e-6) for path, x in expected.items()}


@pytest.mark.parametrize("name", CASES)
@each_framework
def test_taps_of_several_parts_give_the_value_of_the_whole_update(framework, name):
    factory, options, formula, spared = CASES[name]
    calls = [{"block": BLOCKS[:, rows], "head": HEAD[rows], "other": HEAD[rows]} for rows in (slice(4), slice(4, 6))]
    for key, shares, is_spared in zip((A, G), (None, [0.75, 0.25]), spared, strict=True):
        if key == G and framework == "tensorflow" and not is_spared:
            continue  # The same code as for JAX, and slow to trace.
        by = np.repeat(shares or [1, 1], [4, 2])
        whole = {f"block/{i}": x * by[:, None, None] for i, x in enumerate(BLOCKS)} | {"head": HEAD * by[:, None]}
        measurement = factory(key, True, paths=["block", "head"], **options)
        taps = tapped(framework, calls, [measurement], {"block": (Loop(0, 3),)}, shares, key)
        assert once(measurement, {key: taps}) == approximately({path: formula(x) for path, x in whole.items()})
        kept = [tuple(x.shape) for x in split(taps)[0]]
        assert kept.count((4, 5)) == kept.count((3, 4, 4, 5)) == (not is_spared)


@pytest.mark.parametrize("name", [*CASES, "norm"])
@each_framework
def test_stacked_arrays_give_a_value_for_each_layer(framework, name):
    factory, options, formula, _ = CASES.get(name, (m.norm, {}, np.linalg.norm, ()))
    state = {"x": convert(framework, {"blocks": {"w": BLOCKS}, "head": HEAD})}
    layers = {f"blocks/w/{i}": x for i, x in enumerate(BLOCKS)} | {"head": HEAD}
    found = once(factory("x", True, stacked="blocks/*", **options), state)
    assert found == approximately({path: formula(x.astype(float)) for path, x in layers.items()})


@pytest.mark.parametrize("name", [*CASES, "norm"])
def test_without_per_layer_the_arrays_are_pooled(name):
    factory, options, formula, _ = CASES.get(name, (m.norm, {}, np.linalg.norm, ()))
    layers = [matrix(x).astype(float) for x in (*BLOCKS, HEAD)]
    expected = {
        "dead": np.mean([CASES["dead"][2](x) for x in layers]),
        "spectral": max(np.linalg.norm(x, 2) for x in layers),
        "rank": sum(np.sum(x**2) for x in layers) / max(np.linalg.norm(x, 2) for x in layers) ** 2,
    }.get(name) or formula(np.concatenate(layers))
    tree = {"block": BLOCKS, "head": HEAD}
    assert once(factory("x", stacked="block", **options), {"x": tree}) == pytest.approx(expected, rel=1e-5)
    taps = tapped("numpy", [tree], None, {"block": (Loop(0, 3),)})
    assert once(factory(A, **options), {A: taps}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_alike_layers_that_are_done_together_keep_their_own_values(framework):
    weights = {f"{i}/w": normal(2, 5, seed=i) for i in range(6)}
    state = {"x": convert(framework, weights | {f"{i}/ids": np.int32([i]) for i in range(6)})}
    for name in ("dead", "spectral", "overflow", "entropy"):
        factory, options, formula, _ = CASES[name]
        found = once(factory("x", True, paths="*" if name in ("dead", "spectral") else "*/w", **options), state)
        assert found == approximately({path: formula(x) for path, x in weights.items()})


@pytest.mark.parametrize("name", ["summary", "zeros", "dead", "tanh", "logit", "entropy", "overflow", "epsilon"])
def test_a_part_with_no_examples_changes_nothing(name):
    factory, options, formula, _ = CASES[name]
    taps = tapped("numpy", [{"h": BLOCKS[0, :0]}, {"h": BLOCKS[0]}])
    assert once(factory(A, **options), {A: taps}) == pytest.approx(formula(BLOCKS[0]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [1, 2])
def test_every_built_in_under_a_watched_step(parts):
    import jax
    import optax

    from oscilloscope.adapters.jax import observe, watch

    optimizer = observe(optax.MultiSteps(optax.sgd(0.0), parts) if parts > 1 else optax.sgd(0.0))

    def loss_fun(w, batch):
        """Each layer's output is its rows of the batch, and its gradient those over the number of examples."""
        _, outputs = jax.lax.scan(lambda w, x: (w, osc.tap("block", w * x)), w, batch.swapaxes(0, 1))
        return (outputs**2).sum() / 2 / len(batch)

    @jax.jit
    def step(w, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fun)(w, batch)
        updates, opt_state = optimizer.update(grads, opt_state)
        return w + updates, opt_state, loss

    scope, store = watched(m.dead_units(per_layer=True, window=True), osc.at(2))
    for key in (A, G):
        for name, (factory, options, _, _) in CASES.items():
            scope.add_measurement(f"{key}/{name}", osc.at(2), factory(key, True, **options))
    step, w = watch(step, scope), jax.numpy.ones(1)
    opt_state = optimizer.init(w)
    for batch in np.split(BLOCKS.swapaxes(0, 1), parts) * 2:
        w, opt_state, _ = step(w, opt_state, batch)
    assert [by_step(store, f"x/block/{layer}")[2] for layer in range(3)] == pytest.approx([0.2, 0.4, 0])
    for key, x in ((A, BLOCKS[1]), (G, BLOCKS[1] / 6)):
        for name, (_, _, formula, _) in CASES.items():
            expected, path = (x.std(), "block/1/std") if name == "summary" else (formula(x), "block/1")
            assert by_step(store, f"{key}/{name}/{path}") == {2: pytest.approx(expected, rel=1e-4)}, (key, name)


def test_a_key_that_reaches_into_taps_is_reduced_in_place_too():
    readers = [m.log_z(f"{A}/block", True), m.log_z(f"{A}/head", True)]
    taps = tapped("jax", [{"block": BLOCKS, "head": HEAD}], readers, {"block": (Loop(0, 3),)})
    assert [x.shape for x in split(taps)[0]] == [(3, 2), (2,)]
    formula, state = CASES["log_z"][2], osc.State(1, {A: taps})
    assert dict(readers[0](state)) == approximately({str(i): formula(x) for i, x in enumerate(BLOCKS)})
    assert readers[1](state) == pytest.approx(formula(HEAD))
    with pytest.raises(KeyError, match="Did you mean 'head'"):
        m.log_z(f"{A}/hed")(state)


@each_framework
def test_the_other_built_ins_take_taps(framework):
    def state(by):
        call = {"h": HEAD * by, "bad": f32(1, np.nan, np.inf)}
        return {key: tapped(framework, [call, call], shares=shares) for key, shares in ((A, None), (G, [0.5, 0.0]))}

    assert once(m.nonfinite(A), state(1)) == 4
    assert once(m.nonfinite(G), state(1)) == 2
    assert once(m.histogram(A, bins=3, paths="h"), state(1)).counts.tolist() == list(2 * np.histogram(HEAD, 3)[0])
    assert once(m.update_ratio(updates=G, params=A, paths="h"), state(1)) == pytest.approx(0.5 / 2**0.5)
    states = [state(1), state(-3)]
    assert series(m.successive_cosine(A, paths="h"), states) == {2: pytest.approx(-1)}
    assert series(m.window(m.norm(A, True, kind="rms", paths="h")), states, osc.at(2), name="x/h") == {
        2: pytest.approx(2 * rms(HEAD))
    }
    average = series(m.moving_average(f"{A}/h", 0.5), states, osc.at(2))[2]
    np.testing.assert_allclose(average, np.tile(HEAD, (2, 1)) * (0.5 - 3) / 1.5, rtol=1e-5)


# Units.


@each_framework
def test_dead_units_make_sense_of_any_output(framework):
    image = np.maximum(normal(2, 3, 3, 4), 0) * f32(1, 0, 1, 1)
    outputs = {
        "conv": image.astype(np.float16),
        "lstm": (f32([0, 1], [0, 0]), f32([0, np.nan])),
        "score": f32(0, 2, 0),
        "loss": np.float32(0),
        "ids": np.int32([[0, 1]]),
        "mask": np.zeros((2, 2), bool),
        "empty": np.zeros((0, 3), np.float32),
    }
    state = {A: convert(framework, outputs)}
    assert once(m.dead_units(per_layer=True), state) == {
        "conv": 0.25,
        "lstm/0": 0.5,
        "lstm/1": 0.5,
        "score": 0,
        "loss": 1,
    }
    assert m.dead_units(paths=["ids", "mask"])(state) is None
    assert once(m.dead_units(axis=1), {A: convert(framework, image.transpose(0, 3, 1, 2))}) == 0.25


@each_framework
def test_a_unit_is_dead_in_a_window_only_if_it_never_fired(framework):
    fired = np.eye(4, dtype=np.float32)[[0, 1, 0, 3, 3, 3]]
    measurement = m.dead_units(per_layer=True, window=True)
    calls = [{"h": np.stack([row[None], 0 * row[None]])} for row in fired]
    states = [{A: tapped(framework, [call], [measurement], {"h": (Loop(0, 2),)})} for call in calls]
    scope, _ = watched(measurement, osc.every(3))
    for step in (1, 2):
        scope.record(step, states[step - 1])
    resumed, store = watched(measurement, osc.every(3))
    resumed.load_state_dict(scope.state_dict())
    for step in range(3, 7):
        resumed.record(step, states[step - 1])
    assert by_step(store, "x/h/0") == {3: 0.5, 6: 0.75}
    assert by_step(store, "x/h/1") == {3: 1, 6: 1}


@each_framework
def test_saturation_counts_both_limits(framework):
    x = normal(50, 8) * 4
    state = convert(framework, {"s": 1 / (1 + np.exp(-x)), "t": np.tanh(x)})
    assert once(m.saturation("s", kind="sigmoid"), state) == pytest.approx(np.mean(np.abs(x) > np.log(99)))
    assert once(m.saturation("t", kind="tanh"), state) == pytest.approx(np.mean(np.abs(x) > np.arctanh(0.99)))


def test_masked_entries_are_left_out_of_shares():
    state = {"x": np.ma.array([1.0, 0.5, 1e9], mask=[0, 0, 1])}
    assert (
        once(m.saturation("x", kind="tanh"), state) == once(m.overflow("x", dtype="float16", scale=1e5), state) == 0.5
    )


# Logits.

LOGITS = normal(2, 3, 4, 4) * 3 + np.triu(np.full((4, 4), 20, np.float32), 1)  # The largest are in the future.
REAL = np.array([[1, 1, 1, 0], [0, 1, 1, 1]], bool)  # A padded query has no key left.
CAUSAL = np.tril(np.ones((4, 4), bool))
ALLOWED = CAUSAL & REAL[:, None, None, :] & REAL[:, None, :, None]


def check_attention(framework, given, logits, allowed, state=None, **options):
    rows = softmax_rows(logits, allowed)
    state = osc.State(1, convert(framework, {"x": given, **(state or {})}))
    assert float(m.max_attention_logit("x", **options)(state)) == max(map(max, rows))
    assert float(m.attention_entropy("x", **options)(state)) == pytest.approx(np.mean([*map(entropy, rows)]), rel=1e-5)
    assert float(m.attention_logit_rms("x", **options)(state)) == pytest.approx(rms(np.concatenate(rows)), rel=1e-5)


@each_framework
def test_logits_that_have_outgrown_the_mildest_mask_count_in_their_rms(framework):
    state = osc.State(1, convert(framework, {"x": f32([1e4, -7e4], [-1e9, -1e9])}))
    assert float(m.attention_logit_rms("x")(state)) == pytest.approx(5e4)


@pytest.mark.parametrize("how", ["-inf", "-1e9", "finfo.min", "added -1e4", "float16"])
@each_framework
def test_attention_respects_a_mask_in_the_logits(framework, how):
    logits = LOGITS.astype(np.float16 if how == "float16" else np.float32)
    fill = {"-inf": -np.inf, "-1e9": -1e9, "added -1e4": logits - 1e4}.get(how, np.finfo(logits.dtype).min)
    check_attention(framework, np.where(ALLOWED, logits, fill).astype(logits.dtype), logits, ALLOWED)


@each_framework
def test_attention_respects_a_mask_that_it_is_given(framework):
    check_attention(framework, LOGITS, LOGITS, CAUSAL, causal=True)
    check_attention(framework, LOGITS, LOGITS, ALLOWED, {"mask": ALLOWED}, mask="mask")
    check_attention(framework, LOGITS, LOGITS, ALLOWED, {"mask": np.float32(~ALLOWED) * -1e9}, mask="mask")
    check_attention(framework, LOGITS, LOGITS, True, {"mask": np.zeros_like(LOGITS)}, mask="mask")
    keys, state = CAUSAL & REAL[:, None, None, :], {"batch": {"real": np.int32(REAL)}}
    check_attention(framework, LOGITS, LOGITS, keys, state, causal=True, mask=lambda s: s["batch/real"][:, None, None])


@each_framework
def test_extreme_logits(framework):
    rows = {
        "huge": f32([1e30, 1e30, 0]),
        "low": f32([-2e4, -2e4]),
        "none": f32([-np.inf]),
        "nan": f32([np.nan, 0], [0, 0]),
    }
    state, nan = {"x": convert(framework, rows)}, np.nan
    for measurement, expected in [
        (m.max_attention_logit("x", True), [1e30, nan, nan, nan]),
        (m.attention_entropy("x", True, masked_below=-np.inf), [np.log(2), np.log(2), nan, nan]),
        (m.log_z("x", True), [1e30, np.log(2) - 2e4, nan, nan]),
    ]:
        assert once(measurement, state) == pytest.approx(dict(zip(rows, expected, strict=True)), nan_ok=True)


def test_log_z_leaves_out_padding():
    logits = normal(2, 4, 7)
    found = once(m.log_z("x", mask=lambda state: REAL[..., None]), {"x": logits})
    assert found == pytest.approx(np.log(np.exp(logits[REAL]).sum(-1)).mean())


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_tensorflow_graphs_with_unknown_dimensions(xla):
    import tensorflow as tf

    panel = [
        m.attention_entropy("x", causal=True),
        m.dead_units("x"),
        m.overflow("x", dtype="float8_e4m3fn", scale=100),
    ]
    panel += [m.norm("x", True, stacked="*"), m.spectral_norm("x")]
    step = tf.function(
        lambda x: [one({"x": x}) for one in panel],
        [tf.TensorSpec([2, None, None, None])],
        jit_compile=xla,
        autograph=False,
    )
    expected = [np.mean([*map(entropy, softmax_rows(LOGITS, CAUSAL))]), 0, np.mean(np.abs(LOGITS) > 4.64)]
    expected += [*map(np.linalg.norm, LOGITS), np.linalg.norm(matrix(LOGITS), 2)]
    assert [float(x) for x in tf.nest.flatten(step(LOGITS))] == pytest.approx(expected, rel=1e-5)
    assert tf.function(lambda x: panel[1]({"x": x}) is None, [tf.TensorSpec(None)], autograph=False)(LOGITS)


# Precision.


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@each_framework
def test_underflow_and_overflow_are_what_a_cast_does(framework, dtype):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    # Every float32 with nine significant bits, and the ties of float16, each with both its neighbours.
    bits = np.concatenate([np.arange(2**17, dtype=np.uint32) << 15, f32(65520, -65520).view(np.uint32)])
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        cast = x.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)
    state = {"x": convert(framework, x)}
    assert round(once(m.underflow("x", dtype=dtype), state) * x.size) == np.sum((x != 0) & (cast == 0))
    assert round(once(m.overflow("x", dtype=dtype), state) * x.size) == np.sum(~np.isnan(x) & ~np.isfinite(cast))


@pytest.mark.parametrize("given", [np.float16, np.float64])
@each_framework
def test_a_scale_moves_what_underflows(framework, given):
    state = {"x": convert(framework, np.array([0, 2**-12, -(2**-14), 1], given))}
    found = [once(m.underflow("x", dtype="float8_e4m3fn", scale=scale), state) for scale in (1, 8, 32)]
    assert found == [0.5, 0.25, 0]


# The optimizer and the weights.


@each_framework
def test_the_share_of_steps_clipped(framework):
    grads = [(3, 4), (3, 4.1), (0, 1), (np.nan, 0), (6, 0), (1, 1), (1, 1), (1, 1)]
    states = [{"grads": convert(framework, {"a": f32(a), "b": f32(b)})} for a, b in grads]
    assert series(m.clipped_fraction(limit=5), states, osc.every(4)) == pytest.approx({4: 0.5, 8: 0.25})
    each = m.clipped_fraction(per_layer=True, limit=3.5, kind="max")
    assert series(each, states, osc.every(4), name="x/b") == pytest.approx({4: 0.5, 8: 0})


@each_framework
def test_singular_values_of_any_weight(framework):
    weights = {"wide": normal(2, 2, 9), "huge": HEAD * 1e30, "tiny": HEAD * 1e-30, "half": HEAD.astype(np.float16)}
    weights["complex"] = HEAD + 1j * HEAD[::-1]
    values = {path: np.linalg.svd(matrix(x).astype(complex), compute_uv=False) for path, x in weights.items()}
    odd = {"bias": f32(9, 9), "zero": 0 * HEAD, "nan": HEAD * np.nan}
    state = {"params": convert(framework, weights | odd)}
    norms = {path: s[0] for path, s in values.items()} | {"zero": 0, "nan": np.nan}
    ranks = {path: np.sum(s**2) / s[0] ** 2 for path, s in values.items()} | {"zero": np.nan, "nan": np.nan}
    assert once(m.spectral_norm(per_layer=True), state) == pytest.approx(norms, rel=1e-5, abs=0, nan_ok=True)
    assert once(m.stable_rank(per_layer=True), state) == pytest.approx(ranks, rel=1e-5, nan_ok=True)
    first = np.linalg.norm(weights["wide"].reshape(2, -1), 2)
    assert once(m.spectral_norm(axis=0, paths="wide"), state) == pytest.approx(first, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: m.norm("x", True, stacked="block*"), r"stacked='block\*' matches nothing"),
        (lambda: m.norm("x", True, stacked="*"), r"'step', whose shape \(\) has no first axis"),
        (lambda: m.norm("x", stacked=True), "`stacked` must be a glob"),
        (lambda: m.norm(A, stacked="*"), "Leave out `stacked`"),
        (lambda: m.norm(G), "is empty. Mark the values"),
        (lambda: m.dead_units(), "results of different shapes for 'h'"),
        (lambda: m.histogram(A), "cannot be joined into one 'h'"),
        (lambda: m.dead_units("x", axis=2), "has no axis 2"),
        (lambda: m.dead_units(threshold=-1), "`threshold` must be"),
        (lambda: m.saturation("x", kind="relu"), "`kind` must be one of"),
        (lambda: m.saturation("x", kind="sigmoid", margin=0.99), "every output"),
        (lambda: m.attention_entropy("x"), "Choose the logits with `paths`"),
        (lambda: m.attention_entropy("x", causal=True, paths="w"), "as many of each"),
        (lambda: m.attention_entropy("x", mask=lambda state: np.ones(5), paths="w"), "Give it as many axes"),
        (lambda: m.attention_entropy("x", mask=REAL), "`mask` must name a state entry"),
        (lambda: m.attention_entropy("x", mask="x", paths="w"), "The mask must be one array"),
        (lambda: m.underflow("x", dtype="fp8"), "float8_e4m3fn"),
        (lambda: m.spectral_norm("x", paths="step"), "needs a matrix"),
        (lambda: m.epsilon_ratio(epsilon=0), "`epsilon` must be finite and above 0"),
    ],
)
def test_misuse_is_refused(make, message):
    state = {"x": {"w": HEAD, "step": np.int32(1)}, G: tapped("numpy", [{}])}
    state[A] = tapped("numpy", [{"h": HEAD}, {"h": HEAD[:, :2]}])
    with pytest.raises((TypeError, ValueError), match=message):
        once(make(), state)
