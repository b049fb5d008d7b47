import re

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements.helpers import DIFFERENTIABLE, FRAMEWORKS, convert, f32, once, series

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


@each_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_narrow_types_are_reduced_in_float32(framework, dtype):
    import ml_dtypes

    state = convert(framework, {"g": np.full(9, 100, getattr(ml_dtypes, dtype, dtype))})
    assert once(m.norm("g"), state) == 300
    assert once(m.norm("g", kind="l1"), state) == 900


@pytest.mark.parametrize("framework", ["numpy", DIFFERENTIABLE[1]])
def test_float64_keeps_its_digits_beside_float32(framework):
    state = convert(framework, {"g": [np.array([1 + 1e-12]), f32(0)]})
    assert once(m.norm("g"), state) == pytest.approx(1 + 1e-12, abs=1e-15)


@each_framework
def test_none_text_empty_and_other_leaves_are_skipped(framework):
    tree = {"w": f32(3, 4), "frozen": None, "name": "relu", "f": abs, "count": 7, "empty": f32()}
    state = {"g": convert(framework, tree) | {"labels": np.array(["a"])}}
    assert once(m.norm("g", per_layer=True, kind="max"), state) == {"w": 4, "empty": 0}
    assert once(m.summary("g"), state) == {"mean": 3.5, "std": 0.5, "min": 3, "max": 4}


@each_framework
def test_complex_entries_count_by_magnitude(framework):
    z = np.array([3 + 4j, 0], np.complex64)
    assert once(m.norm("g", kind="l1"), convert(framework, {"g": [z, f32(2)]})) == 7
    assert once(m.distance("g", reference=-z), convert(framework, {"g": z})) == 10
    assert series(m.successive_cosine("g"), convert(framework, [{"g": z}, {"g": -z}])) == {2: pytest.approx(-1)}


@each_framework
def test_nan_is_never_hidden(framework):
    state = convert(framework, {"g": [f32(1, 0), f32(*range(40), np.nan, *range(40)), f32(np.inf, -np.inf, 0)]})
    assert once(m.nonfinite("g", per_layer=True), state) == {"0": 0, "1": 1, "2": 2}
    assert once(m.zero_fraction("g"), state) == pytest.approx(4 / 86)
    assert np.isnan([once(m.norm("g", kind="max"), state), *once(m.summary("g"), state).values()]).all()


@each_framework
def test_a_small_spread_about_a_large_mean(framework):
    assert once(m.summary("g"), convert(framework, {"g": f32(9999, 10001)}))["std"] == 1


def test_a_python_number_is_a_tree():
    assert once(m.nonfinite("loss"), {"loss": float("nan")}) == 1
    assert once(m.norm("loss", per_layer=True), {"loss": -2}) == 2


@each_framework
def test_histogram_counts_agree_with_its_edges(framework):
    finite = np.r_[np.random.default_rng(0).normal(size=2000), np.linspace(-4, 4, 65)].astype(np.float32)
    state = convert(framework, {"g": [finite[:1000].reshape(10, 100), finite[1000:], f32(np.nan, np.inf, -np.inf)]})
    found = once(m.histogram("g"), state)
    np.testing.assert_allclose(found.edges, np.linspace(-4, 4, 65))
    np.testing.assert_array_equal(found.counts, np.histogram(finite, 64)[0])
    assert (found.nonfinite, found.mean, found.std) == pytest.approx((3, finite.mean(), finite.std()), abs=1e-6)


@each_framework
def test_histograms_of_awkward_values(framework):
    trees = {"zero": f32(0, 0), "same": f32(7, 7), "none": f32(np.nan, np.inf), "wide": f32(-3e38, 3e38)}
    found = once(m.histogram("g", per_layer=True, bins=4), convert(framework, {"g": trees}))
    counts = {name: list(histogram.counts) for name, histogram in found.items()}
    assert counts == {"zero": [2, 0, 0, 0], "same": [2, 0, 0, 0], "none": [0, 0, 0, 0], "wide": [1, 0, 0, 1]}
    assert all(np.isfinite(x.edges).all() and (np.diff(x.edges) > 0).all() for x in found.values())
    assert found["same"].summary() == pytest.approx(
        {"count": 2, "nonfinite": 0, "min": 7, "max": 7, "mean": 7, "std": 0}
    )


@pytest.mark.parametrize("paths", ["*/w", ["a/w", "b/?"], re.compile("w$"), lambda path: path.endswith("w")])
def test_ways_to_filter(paths):
    state = {"g": {"a": {"w": f32(3), "bias": f32(9)}, "b": {"w": f32(4)}}}
    assert once(m.norm("g", paths=paths), state) == 5


def test_a_count_beyond_32_bits():
    huge = np.broadcast_to(np.float32(0), (2**20, 2**13))
    assert once(m.param_count(), {"params": [huge, convert("jax", f32(1))]}) == 2**33 + 1


def test_update_ratio_covers_only_what_was_updated():
    state = {"params": {"w": f32(3, 4), "frozen": f32(100)}, "updates": {"w": f32(0, 1), "frozen": None}}
    assert once(m.update_ratio(), state) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: m.norm("g", kind="l3"), ValueError, "l2"),
        (lambda: m.norm({"step": 1}), TypeError, "register what it returns"),
        (lambda: m.norm("g", "l1"), TypeError, "per_layer"),
        (lambda: m.norm("g", paths=3), TypeError, "glob"),
        (lambda: m.histogram("g", bins=0), ValueError, "bins"),
        (lambda: m.sharpness(iterations=2.5), TypeError, "iterations"),
        (lambda: m.window("loss", "median"), ValueError, "mean"),
        (lambda: m.window(3), TypeError, "measurement"),
        (lambda: m.moving_average("loss", 1), ValueError, "decay"),
        (lambda: m.distance(reference=f32(1), file="x"), ValueError, "either"),
        (lambda: once(m.norm("g"), {"g": [None]}), ValueError, "holds no arrays"),
        (lambda: once(m.norm("g", paths="kernel"), {"g": {"a/kernel": f32(1)}}), ValueError, "nothing.*a/kernel"),
        (lambda: once(m.update_ratio(), {"updates": [f32(1)], "params": {"w": f32(1)}}), ValueError, "only .'w'"),
        (lambda: once(m.distance(reference=f32(1)), {"params": f32(1, 2)}), ValueError, r"shape \(1,\)"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_many_layers_cost_one_dispatch_and_one_compilation(monkeypatch):
    import jax

    dispatches, real_jit = [], jax.jit

    def counting_jit(function, **options):
        compiled = real_jit(function, **options)
        return lambda *args: dispatches.append(compiled) or compiled(*args)

    state = convert("jax", {"g": [f32(i, 0) for i in range(100)]})
    measure = m.norm("g", per_layer=True)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", counting_jit)
        measure(state)
    before = osc.arrays.compile_seconds()
    assert {path: float(x) for path, x in measure(state).items()} == {str(i): i for i in range(100)}
    assert len(dispatches) == 2
    assert osc.arrays.compile_seconds() == before


def test_the_final_distance_is_that_of_the_final_weights():
    scope = osc.MetricCallback()
    scope.add_measurement("distance", osc.every(1) | osc.at_end(), m.distance())
    scope.record(0, {"params": np.zeros(1)})
    assert scope.record(1, {"params": np.ones(1)}) == {"distance": 1}
    assert scope.finish(1, {"params": np.full(1, 5.0)}) == {"distance": 5}
