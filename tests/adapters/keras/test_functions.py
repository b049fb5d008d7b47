"""loss_fun and acc_fun."""

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests.adapters.keras import custom, reference
from tests.adapters.keras.reference import X, Y, batches, train
from tests.adapters.keras.support import ON_JAX, assert_close, assert_same_weights, fit, network, watch
from tests.adapters.keras.test_undisturbed import stochastic


def gradient(function, params):
    if ON_JAX:
        import jax

        return jax.grad(function)(params)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(params)
        value = function(params)
    return tape.gradient(value, params)


def test_loss_fun_is_differentiable_twice_and_stays_one_object():
    @osc.arrays.jit
    def derivatives(loss_fun, params, batch):
        def grads(params):
            return gradient(lambda params: loss_fun(params, batch), params)

        return {"grads": grads(params), "curvature": gradient(lambda p: grads(p)["out/bias"][0], params)["out/bias"]}

    model, scope, functions = network(), watch(keys=[]), []
    scope.add_measurement("d", osc.every(3), lambda s: derivatives(s["loss_fun"], s["params"], s["batch"]))
    scope.add_measurement("loss", osc.every(3), lambda s: s["loss_fun"](s["params"], (X, Y)))
    scope.add_measurement("same", osc.every(3), lambda s: functions.append(s["loss_fun"]) or 0)
    fit(model, scope)
    fit(model, scope)
    data = batches(4) * 2
    for step, state in list(train(data).items())[2::3]:
        got = scope.reporter.values["d"][step]
        expected = reference.loss_and_grads(state["params"], *data[step - 1])[1]
        assert_close(dict(sorted(got["grads"].items())), dict(sorted(expected.items())))
        assert_close(got["curvature"], [1, 0])
        assert_close(scope.reporter.values["loss"][step], reference.loss_and_grads(state["params"], X, Y)[0])
    assert len(functions) == 4 and len(set(functions)) == 1


@pytest.mark.oldest
def test_a_compiled_loss_fun_follows_the_moving_statistics_and_changes_nothing():
    def by_hand(state):
        kernel, bias, gamma, beta, mean, variance, out_kernel, out_bias = state["model"].get_weights()
        hidden = (np.maximum(X @ kernel + bias, 0) - mean) / np.sqrt(variance + 1e-3) * gamma + beta
        return np.mean((hidden @ out_kernel + out_bias - Y) ** 2)

    compiled = osc.arrays.jit(lambda loss_fun, params: loss_fun(params, (X, Y)))
    scope = watch(keys=[])
    scope.add_measurement("compiled", osc.every(2), lambda s: compiled(s["loss_fun"], s["params"]))
    scope.add_measurement("eager", osc.every(2), lambda s: s["loss_fun"](s["params"], (X, Y)))
    scope.add_measurement("by_hand", osc.every(2), by_hand)
    model, plain = stochastic(), stochastic()
    assert fit(model, scope).history == fit(plain, None).history
    assert_same_weights(model, plain)
    assert_close(scope.reporter.values["compiled"], scope.reporter.values["by_hand"])
    assert_close(scope.reporter.values["eager"], scope.reporter.values["by_hand"])


@pytest.mark.parametrize("metrics", [["accuracy", "mae"], None])
def test_acc_fun(metrics):
    labels = np.eye(2, dtype="float32")[Y.argmax(1)]
    model = network(loss=keras.losses.CategoricalCrossentropy(from_logits=True), metrics=metrics)
    scope = watch(osc.every(3), ["params"])
    scope.add_measurement("accuracy", osc.every(3), lambda s: s["acc_fun"](s["params"], (X[:7], labels[:7])))
    fit(model, scope, X, labels)
    for step, params in scope.reporter.values["params"].items():
        right = reference.predict(params, X[:7])[1].argmax(1) == Y[:7].argmax(1)
        assert_close(scope.reporter.values["accuracy"][step], right.mean())


@pytest.mark.oldest
def test_acc_fun_without_a_metric_leaves_out_padding():
    tokens, labels = np.array([[1, 2, 0, 0], [2, 2, 1, 0]]), np.array([[1, 2, 0, 0], [2, 1, 0, 0]])
    echo = keras.layers.Embedding(3, 3, embeddings_initializer=keras.initializers.Constant(np.eye(3)), mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), echo])
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    scope = watch(keys=[])
    scope.add_measurement("eager", osc.at(1), measurements.measure_batch_acc)
    scope.add_measurement("compiled", osc.at(1), measurements.evaluate("acc_fun", [(tokens, labels)], jit=True))
    fit(model, scope, tokens, labels)
    assert_close(scope.reporter.values, {"eager": {1: 3 / 5}, "compiled": {1: 3 / 5}})


@pytest.mark.oldest
def test_a_measurement_that_tests_on_a_batch_leaves_history_alone():
    scope = watch(keys=[])
    scope.add_measurement("test", osc.at(3), lambda s: s["model"].test_on_batch(X, Y))
    history, expected = fit(network(), scope).history, train(batches(4))
    losses, sizes = [state["loss"] for state in expected.values()], [len(x) for x, _ in batches(4)]
    assert_close(history["loss"], [np.average(losses, weights=sizes)])
    assert_close(scope.reporter.values["test"][3], reference.loss_and_grads(expected[3]["params"], X, Y)[0])


def test_the_users_functions_win_and_missing_ones_say_why():
    scope = watch(keys=[], static_state={"loss_fun": lambda params, batch: 7})
    scope.add_measurement("own", osc.at(1), lambda s: s["loss_fun"](s["params"], s["batch"]))
    scope.add_measurement("accuracy", osc.at(2), lambda s: s["acc_fun"])
    with pytest.raises(KeyError, match="0 accuracy metrics"):
        fit(network(custom.Custom), scope)
    assert scope.reporter.values["own"] == {1: 7}


def test_built_in_measurements_on_least_squares():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    scope = watch(keys=[])
    measurements.add_starter_set(scope, osc.every(2))
    scope.add_measurement("sharpness", osc.every(2), measurements.sharpness())
    scope.add_measurement("norm_test", osc.at(2), measurements.norm_test())
    scope.add_measurement("mean_loss", osc.every(2), measurements.window(measurements.value("loss")))
    fit(model, scope, X, Y[:, :1], batch_size=6)
    weights, losses, values = np.zeros((3, 1)), [], scope.reporter.values
    for step, (x, y) in enumerate(batches(6, X, Y[:, :1]), start=1):
        losses.append(np.mean((x @ weights - y) ** 2))
        weights = weights - 0.1 * 2 * x.T @ (x @ weights - y) / 6
        if step % 2 == 0:
            assert_close(values["sharpness"][step], np.linalg.eigvalsh(2 * x.T @ x / 6)[-1], 1e-3)
            assert_close(values["mean_loss"][step], np.mean(losses[-2:]))
        if step == 2:
            each = 2 * (x @ weights - y) * x
            expected = np.sqrt(each.var(0, ddof=1).sum() / 6) / np.linalg.norm(each.mean(0))
            assert_close(values["norm_test"][2], expected, 1e-3)
    assert_close(values["loss"], {2: losses[1], 4: losses[3]})
