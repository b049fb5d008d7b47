"""Many small layers of one shape, which JAX does together. Each must keep its own value."""

import dataclasses

import numpy as np
import pytest

import measurements
from tests.measurements.helpers import DIFFERENTIABLE, convert, once

# More than ten in a list, so that their order differs from that of their sorted paths; one is of another shape.
WIDTHS = [3] * 5 + [2] + [3] * 6
RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=width).astype(np.float32) for width in WIDTHS]
UPDATES = [RNG.normal(size=width).astype(np.float32) for width in WIDTHS]
INPUTS = [RNG.normal(size=(6, width)).astype(np.float32) for width in WIDTHS]
RESIDUALS = sum(x.astype(float) @ w for x, w in zip(INPUTS, WEIGHTS, strict=True))


def loss_fun(params, batch):
    residuals = sum((x * w)[:, j] for x, w in zip(batch, params, strict=True) for j in range(x.shape[1]))
    return sum(residuals[i] ** 2 for i in range(residuals.shape[0])) / 2 / residuals.shape[0]


def norm_test(index):
    each = RESIDUALS[:, None] * INPUTS[index]
    return np.sqrt(each.var(axis=0, ddof=1).sum() / len(each)) / np.linalg.norm(each.mean(axis=0))


CASES = {
    "norm": (measurements.norm("params", True), lambda i: np.linalg.norm(WEIGHTS[i])),
    "max": (measurements.norm("params", True, kind="max"), lambda i: np.abs(WEIGHTS[i]).max()),
    "count": (measurements.param_count(per_layer=True), WIDTHS.__getitem__),
    "ratio": (
        measurements.update_ratio(per_layer=True),
        lambda i: np.linalg.norm(UPDATES[i]) / np.linalg.norm(WEIGHTS[i]),
    ),
    "summary": (
        measurements.summary("params", True),
        lambda i: {name: getattr(WEIGHTS[i], name)() for name in ("mean", "std", "min", "max")},
    ),
    "norm_test": (measurements.norm_test(per_layer=True), norm_test),
}


def state_in(framework):
    return convert(framework, {"params": WEIGHTS, "updates": UPDATES, "batch": INPUTS}) | {"loss_fun": loss_fun}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_each_layer_has_its_own_value(framework, name):
    measurement, expected = CASES[name]
    values = once(measurement, state_in(framework))
    assert values == {str(index): pytest.approx(expected(index), rel=1e-4) for index in range(len(WIDTHS))}


def test_each_layer_has_its_own_histogram():
    histograms = once(measurements.histogram("params", True, bins=2), state_in("jax"))
    for index, weights in enumerate(WEIGHTS):
        counts, edges = np.histogram(weights, 2)
        assert histograms[str(index)].counts.tolist() == counts.tolist()
        np.testing.assert_allclose(histograms[str(index)].edges, edges, rtol=1e-5)


def test_the_whole_counts_each_layer_once():
    expected = np.linalg.norm(np.concatenate(WEIGHTS))
    assert once(measurements.norm("params"), state_in("jax")) == pytest.approx(expected)


def test_a_jax_tree_may_have_keys_that_cannot_be_sorted_and_arrays_that_are_not_chosen():
    tree = convert("jax", {1: WEIGHTS[0], "b": WEIGHTS[1]})
    assert once(measurements.norm("x"), {"x": tree}) == pytest.approx(np.linalg.norm(WEIGHTS[:2]))
    tree = {"a": tree[1], "b": tree["b"]}
    tree["b"].delete()
    assert once(measurements.norm("x", paths="a"), {"x": tree}) == pytest.approx(np.linalg.norm(WEIGHTS[0]))


def test_a_function_of_paths_is_asked_on_every_call():
    thawed, tree = {"0"}, convert("jax", WEIGHTS[:2])
    norm = measurements.norm("x", paths=lambda path: path in thawed)
    assert once(norm, {"x": tree}) == pytest.approx(np.linalg.norm(WEIGHTS[0]))
    thawed.add("1")
    assert once(norm, {"x": tree}) == pytest.approx(np.linalg.norm(WEIGHTS[:2]))


def test_what_a_container_holds_beside_its_arrays_is_not_compared():
    import jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weights: jax.Array
        mask: np.ndarray = dataclasses.field(metadata={"static": True})

    norm = measurements.norm("x")
    for weights in WEIGHTS[:2]:
        layers = [Layer(convert("jax", weights), np.arange(3))]
        assert once(norm, {"x": layers}) == pytest.approx(np.linalg.norm(weights))
