"""Arrays whose first axis counts layers. The formulas of one tree are in test_inside.py."""

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from oscilloscope.arrays._tap_sites import Loop, Site
from oscilloscope.arrays._taps import Recording
from tests.measurements.helpers import DIFFERENTIABLE, FRAMEWORKS, convert, once, series
from tests.processes import run_script

RNG = np.random.default_rng(0)
X, Y = ({"blocks": RNG.normal(size=(3, 4)).astype("f"), "head": RNG.normal(size=4).astype("f")} for _ in range(2))
OPTIONS = {"per_layer": True, "stacked": "blocks"}
norm = np.linalg.norm


def layers(tree):
    return {f"blocks/{index}": x for index, x in enumerate(tree["blocks"])} | {"head": tree["head"]}


def expect(formula, rel=1e-5):
    return pytest.approx({path: formula(x, layers(Y)[path]) for path, x in layers(X).items()}, rel=rel)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_built_ins_of_two_trees(framework):
    x, y = convert(framework, (X, Y))
    state = {"params": x, "updates": y}
    assert once(m.update_ratio(**OPTIONS), state) == expect(lambda x, y: norm(y) / norm(x))
    assert once(m.distance(reference=y, **OPTIONS), state) == expect(lambda x, y: norm(x - y))
    cosines = series(m.successive_cosine(**OPTIONS), [{"grads": x}, {"grads": y}], name="x/blocks/1")
    a, b = X["blocks"][1], Y["blocks"][1]
    assert cosines == {2: pytest.approx(a @ b / norm(a) / norm(b))}
    histograms = once(m.histogram("params", bins=3, **OPTIONS), state)
    for path, weights in layers(X).items():
        assert histograms[path].counts.tolist() == np.histogram(weights, 3)[0].tolist()
    assert once(m.norm("params", True), state)["blocks"] == pytest.approx(norm(X["blocks"]))


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_curvature_and_noise(framework):
    scales = np.float32([1, 2, 6])

    def loss_fun(params, batch):
        """The Hessian is diagonal, 3·Y², and example i has the gradient scales[i]·Y²·X."""
        ops = osc.arrays.ops_for(params)
        return ops.sum(batch) / batch.shape[0] * sum(ops.sum((params[path] * Y[path]) ** 2) for path in Y) / 2

    state = convert(framework, {"params": X, "batch": scales}) | {"loss_fun": loss_fun}
    assert once(m.sharpness(iterations=4, **OPTIONS), state) == expect(lambda _, y: 3 * max(y**2), 1e-3)
    assert once(m.hessian_trace(probes=1, **OPTIONS), state) == expect(lambda _, y: 3 * sum(y**2))
    assert once(m.norm_test(**OPTIONS), state) == expect(lambda *_: scales.std(ddof=1) / 3**0.5 / 3)
    assert once(m.gradient_snr(**OPTIONS), state) == expect(lambda *_: 9 / scales.var(ddof=1))
    state["batch"] = convert(framework, scales * np.nan)
    assert np.isnan(once(m.gradient_snr(), state))


@pytest.mark.parametrize("factory", [m.norm, m.dead_units, m.attention_entropy, m.zero_fraction])
def test_the_program_does_not_grow_with_the_layers(factory):
    import jax

    def lines(count):
        stacked, tapped = factory("x", True, stacked="*"), factory("activations", True)

        def measure(x):
            taps = Recording([Site("h", x.shape[1:], x.dtype, (Loop(0, count),))], jax.numpy.zeros)
            return stacked({"x": {"w": x}}).vector, tapped({"activations": taps}).vector

        return jax.jit(measure).lower(np.ones((count, 4, 4), "f")).as_text().count("\n")

    assert lines(48) == lines(3)


@pytest.mark.slow
def test_many_stacks_of_singular_values_do_not_deadlock():
    source = """
        import jax.numpy as jnp, measurements
        state = {"params": [jnp.ones((48, 64, 64)) for _ in range(8)]}
        spectral_norm = measurements.spectral_norm(stacked="*")
        print({round(float(spectral_norm(state))) for _ in range(3)})
    """
    assert run_script(source)[:2] == (0, "{64}\n")
