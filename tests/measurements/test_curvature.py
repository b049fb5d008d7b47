"""Curvature and noise, beyond the least-squares table."""

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements import least_squares as problem
from tests.measurements.helpers import DIFFERENTIABLE, convert, f32, once, series

pytestmark = pytest.mark.slow
each_framework = pytest.mark.parametrize("framework", DIFFERENTIABLE)
LEAST_SQUARES = problem.STATES[-1] | {"loss_fun": problem.loss_fun}
SHARPNESS = np.linalg.eigvalsh(problem.HESSIAN)[-1]


def quadratic_loss(params, hessian):
    return osc.arrays.ops_for(params).sum(params[:, None] * hessian * params) / 2


def quadratic(framework, hessian):
    hessian = np.asarray(hessian, np.float32)
    return convert(
        framework, {"params": np.ones(len(hessian), np.float32), "batch": hessian, "loss_fun": quadratic_loss}
    )


@each_framework
def test_sharpness_is_signed_and_survives_a_used_up_space(framework):
    measure = m.sharpness()
    for diagonal, expected in [([-50, 2, 1], 2), ([-3, -3, -3], -3), ([-3, -1, -2], -1), ([0, 0, 0], 0)]:
        assert once(measure, quadratic(framework, np.diag(diagonal))) == pytest.approx(expected, abs=1e-4)
    assert np.isnan(once(measure, quadratic(framework, np.diag([1, np.nan, 1]))))


def test_sharpness_of_a_network_matches_its_whole_hessian():
    import jax

    random = np.random.default_rng(0)
    x, theta = (random.normal(size=shape).astype(np.float32) for shape in [(20, 8), 108])

    def loss_fun(params, x):
        return ((jax.numpy.tanh(x @ params[:96].reshape(8, 12)) @ params[96:] - x[:, 0]) ** 2).mean()

    expected = np.linalg.eigvalsh(np.asarray(jax.jit(jax.hessian(loss_fun))(theta, x), float))[-1]
    state = convert("jax", {"params": theta, "batch": x, "loss_fun": loss_fun})
    assert once(m.sharpness(), state) == pytest.approx(expected, rel=1e-4)


def test_the_trace_has_the_mean_and_variance_of_hutchinsons_estimator():
    hessian = np.ones((6, 6)) + np.eye(6)
    estimates = list(series(m.hessian_trace(probes=10), [quadratic("jax", hessian)] * 400).values())
    variance = 2 * 30 / 10
    assert np.mean(estimates) == pytest.approx(12, abs=4 * np.sqrt(variance / 400))
    assert np.var(estimates) == pytest.approx(variance, rel=0.3)


def test_probes_are_private_and_alike_in_both_frameworks():
    import tensorflow as tf

    tf.random.set_seed(1)
    expected = tf.random.uniform([3])
    tf.random.set_seed(1)
    rough = [m.hessian_trace(probes=1), m.hessian_trace(probes=1, seed=1), m.sharpness(iterations=1)]
    hessian = np.cov(np.random.default_rng(0).normal(size=(12, 5)))
    found = [[once(x, quadratic(framework, hessian), step=7) for x in rough] for framework in ("jax", "tensorflow")]
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert found[0][0] != pytest.approx(found[0][1], rel=1e-3)
    np.testing.assert_array_equal(tf.random.uniform([3]), expected)


@each_framework
def test_it_compiles_once(framework):
    traces = []

    def loss_fun(params, batch):
        traces.append(1)
        return problem.loss_fun(params, batch)

    states = [state | {"loss_fun": loss_fun} for state in convert(framework, problem.STATES)]
    assert len(set(series(m.sharpness(iterations=4), states).values())) == 3
    assert len(traces) == 1


def test_the_norm_test_splits_into_the_other_two():
    state = convert("jax", LEAST_SQUARES)
    whole, inner, across = (once(f(), state) for f in (m.norm_test, m.inner_product_test, m.orthogonality_test))
    assert whole**2 == pytest.approx(inner**2 + across**2, rel=1e-5)


def test_chunks_bound_the_memory():
    import jax

    def bytes_needed(examples):
        def run(params, batch):
            loss_fun = lambda w, x: jax.numpy.tanh(x @ w).mean()  # noqa: E731
            return m.gradient_snr(chunk_size=4)({"step": 1, "params": params, "batch": batch, "loss_fun": loss_fun})

        program = jax.jit(run).lower(np.ones((8, 1000), np.float32), np.ones((examples, 8), np.float32)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert bytes_needed(4096) < 20 * 8 * 1000 * 4


@each_framework
def test_an_embedding_with_unused_rows_and_parameters(framework):
    def loss_fun(params, batch):
        ops = osc.arrays.ops_for(params)
        return ops.sum(ops.take(params["table"], batch) ** 2) / (2 * batch.shape[0])

    params = {"table": f32(1, 2, 3), "unused": f32(1), "count": np.array(3, np.int32)}
    state = convert(framework, {"params": params, "batch": np.array([0, 1, 1, 1], np.int32), "loss_fun": loss_fun})
    assert once(m.sharpness(per_layer=True), state) == pytest.approx({"table": 0.75, "unused": 0})
    assert once(m.gradient_snr(), state) == pytest.approx((0.25**2 / 0.25 + 1.5**2 / 1) / 2)


def test_half_precision_parameters():
    state = quadratic("jax", np.diag([1, 300]))
    state |= {key: state[key].astype("float16") for key in ("params", "batch")}
    assert once(m.sharpness(), state) == pytest.approx(300, rel=5e-3)


def test_flax_and_equinox_modules():
    import equinox
    import jax
    from flax import nnx

    state = convert("jax", LEAST_SQUARES)
    for model in (nnx.Linear(3, 1, rngs=nnx.Rngs(0)), equinox.nn.MLP(3, 1, 1, depth=0, key=jax.random.key(0))):
        state |= {"params": model, "loss_fun": lambda f, batch: ((jax.vmap(f)(batch[0]) - batch[1]) ** 2).mean() / 2}
        assert once(m.sharpness(iterations=6), state) == pytest.approx(SHARPNESS, rel=1e-4)


def test_a_batch_without_signal_or_with_one_example():
    state = convert("jax", {"params": f32(1), "loss_fun": lambda w, x: (w * x).mean(), "batch": f32(1, -0.9)})
    assert once(m.gradient_noise_scale(), state) == np.inf
    assert np.isnan(once(m.norm_test(), state | {"batch": f32(1)}))


def test_a_loss_for_each_example_is_refused():
    with pytest.raises(TypeError, match=r"one scalar.*shape \(2,\)"):
        once(m.sharpness(), convert("jax", {"params": f32(1), "batch": f32(1, 2), "loss_fun": lambda w, x: w * x}))


class TestALossThatReadsVariables:
    @pytest.fixture
    def state(self):
        import tensorflow as tf

        variables = osc.arrays.map_arrays(tf.Variable, LEAST_SQUARES["params"])

        def loss_fun(params, batch):
            """Reads the variables for the fit, and its argument for a penalty that adds 1 to every eigenvalue."""
            penalty = sum(tf.reduce_sum(tf.square(x)) for x in tf.nest.flatten(params)) / 2
            return problem.loss_fun(variables, batch) + penalty

        return {"params": variables, "batch": problem.BATCHES[-1], "loss_fun": loss_fun}

    def test_from_the_host_and_under_the_adapter(self, state):
        from oscilloscope.adapters.tensorflow import instrument
        from tests.measurements.helpers import by_step, watched

        assert once(m.sharpness(), state) == pytest.approx(SHARPNESS + 1, rel=1e-4)
        each = problem.PER_EXAMPLE + problem.THETA
        scope, store = watched(m.gradient_snr(), static_state={"loss_fun": state["loss_fun"]})
        instrument(lambda batch: {"params": state["params"], "batch": batch}, scope)(state["batch"])
        assert by_step(store) == {1: pytest.approx(np.mean(each.mean(0) ** 2 / each.var(0, ddof=1)), rel=1e-4)}

    @pytest.mark.parametrize("factory", [m.sharpness, m.norm_test])
    def test_copies_of_the_variables_are_refused(self, state, factory):
        with pytest.raises(ValueError, match="Put the variables themselves"):
            once(factory(), state | {"params": osc.arrays.snapshot(state["params"])})

    def test_a_loss_of_nothing_is_refused(self, state):
        import tensorflow as tf

        with pytest.raises(ValueError, match="does not depend"):
            once(m.sharpness(), state | {"loss_fun": lambda params, batch: tf.reduce_sum(batch[0])})

    def test_a_keras_model_with_mirrored_variables(self):
        import keras
        import tensorflow as tf

        with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])

        def loss_fun(_, batch):
            return tf.reduce_mean((model(batch[0]) - batch[1]) ** 2) / 2

        state = {"params": model.trainable_variables, "batch": problem.BATCHES[-1], "loss_fun": loss_fun}
        assert once(m.sharpness(), state) == pytest.approx(SHARPNESS, rel=1e-4)
