"""Values whose squares leave the range of their type. Each expectation is an ordinary one, scaled."""

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements.helpers import DIFFERENTIABLE, FRAMEWORKS, convert, f32, once, series

SCALES = [1e37, 1e20, 1e13, 1e-12, 1e-25, 1e-36]


def close(expected):
    return pytest.approx(expected, rel=2e-5, abs=0)


def tree(framework, scale, a=(3, 0), b=(4, 12), dtype=np.float32):
    return convert(framework, {"a": np.array(a, dtype) * dtype(scale), "b": np.array(b, dtype) * dtype(scale)})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_norms_and_ratios(framework):
    norm, rms, by_layer, ratio = m.norm("g"), m.norm("g", kind="rms"), m.norm("g", True), m.update_ratio(updates="g")
    distance, summary, histogram = m.distance("g", reference="params"), m.summary("g"), m.histogram("g", bins=5)
    for scale in SCALES:
        state = {"g": tree(framework, scale), "params": tree(framework, 2 * scale)}
        assert [once(f, state) for f in (norm, rms, distance)] == close([13 * scale, 6.5 * scale, 13 * scale])
        assert once(by_layer, state) == close({"a": 3 * scale, "b": 160**0.5 * scale})
        assert once(ratio, state) == close(0.5)
        assert once(ratio, state | {"params": tree(framework, 1)}) == close(scale)
        moments = {"mean": 4.75 * scale, "std": np.std([3, 0, 4, 12]) * scale, "min": 0, "max": 12 * scale}
        assert once(summary, state) == close(moments)
        assert once(histogram, state).counts.tolist() == [1, 2, 0, 0, 1]
        assert once(histogram, state).summary() == close(moments | {"count": 4, "nonfinite": 0})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_cosine_of_gradients_of_any_sizes(framework):
    trees = [tree(framework, scale, b=(4, 12 * (-1) ** index)) for index, scale in enumerate([1e37, *SCALES, 1e37])]
    found = series(m.successive_cosine(), [{"grads": grads} for grads in trees])
    assert list(found.values()) == close([-119 / 169] * 7)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_at_the_very_end_of_the_range(framework):
    huge, low = convert(framework, (np.full(4, 3e38, np.float32), np.full(4, -3e38, np.float32)))
    assert once(m.norm("g"), {"g": huge}) == np.inf  # 6e38 is no float32.
    assert once(m.norm("g", kind="rms"), {"g": huge}) == close(3e38)
    assert once(m.update_ratio(), {"updates": huge, "params": low}) == close(1)
    assert once(m.evaluate(lambda _, x: x, [huge, huge, low]), {"params": huge}) == close(1e38)
    assert series(m.window("x"), [{"x": x[0]} for x in (huge, low, huge)], osc.at(3)) == close({3: 1e38})
    for special in (0, np.inf, np.nan):
        np.testing.assert_equal(once(m.norm("g"), {"g": convert(framework, f32(special, 0))}), special)


@pytest.mark.parametrize("framework", ["numpy", DIFFERENTIABLE[1]])
def test_float64_has_its_own_range(framework):
    for scale in (1e300, 1e160, 1e30, 1e-170, 1e-300):
        state = {"g": tree(framework, scale, dtype=np.float64)}
        assert once(m.norm("g"), state) == close(13 * scale)
        assert once(m.summary("g"), state)["std"] == close(np.std([3, 0, 4, 12]) * scale)


def test_many_layers_of_different_sizes():
    expected = {f"layer_{index}": scale for index, scale in enumerate([*SCALES, 1, 0])}
    grads = convert("jax", {name: f32(0.6, 0.8) * np.float32(scale) for name, scale in expected.items()})
    assert once(m.norm("g", True), {"g": grads}) == close(expected)


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_curvature_and_noise(framework):
    def loss_fun(w, x):
        return osc.arrays.ops_for(w).sum(x * w * w) / 2 / x.shape[0]  # At w = 1, each row is its own gradient.

    x = np.array([[1.0, 4], [2, 6], [3, 11]])
    mean, variance = x.mean(0), x.var(0, ddof=1)
    cases = [
        (m.sharpness(iterations=4), 7, 1),
        (m.hessian_trace(), 9, 1),
        (m.norm_test(), np.sqrt(variance.sum() / 3 / (mean @ mean)), 0),
        (m.inner_product_test(), np.sqrt(np.sum((x @ mean / (mean @ mean) - 1) ** 2) / 6), 0),
        (m.gradient_noise_scale(debias=False), variance.sum() / (mean @ mean), 0),
        (snr := m.gradient_snr(), np.mean(mean**2 / variance), 0),
    ]

    def state(scale):
        return convert(framework, {"params": f32(1, 1), "batch": np.float32(x * scale)}) | {"loss_fun": loss_fun}

    for measurement, expected, power in cases:
        for scale in (1e25, 1e-25):
            assert once(measurement, state(scale)) == close(expected * scale**power)
    assert once(snr, state(np.array([1e25, 1e-25]))) == close(np.mean(mean**2 / variance))
