"""What measurements read, against NumPy."""

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests.adapters.keras import reference
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, batches, train
from tests.adapters.keras.support import assert_close, assert_recorded, dense, fit, network, of_unknown_length, watch

MODES = {"jit": {"jit_compile": True}, "no_jit": {"jit_compile": False}, "eager": {"run_eagerly": True}}


@pytest.mark.parametrize("mode", MODES)
def test_every_entry_with_a_short_last_batch_and_sample_weights(mode):
    weights = np.linspace(0.2, 2, len(X), dtype="float32")
    data = batches(10, X, Y, weights) * 2
    scope = watch()
    scope.add_measurement("batch", osc.every(1), lambda s: dict(zip("xyw", s["batch"], strict=True)))
    scope.add_measurement("epoch", osc.every(1), measurements.value("epoch"))
    fit(network(**MODES[mode]), scope, batch_size=10, epochs=2, sample_weight=weights)
    assert_recorded(scope, train(data))
    assert_close(scope.reporter.values["batch"], {i + 1: dict(zip("xyw", b, strict=True)) for i, b in enumerate(data)})
    assert list(scope.reporter.values["epoch"].values()) == [0, 0, 0, 1, 1, 1]


def test_only_due_steps_are_measured_and_gradients_are_unclipped():
    scope = watch(osc.at(1), ["grads", "updates"])
    calls = []
    scope.add_measurement("host", lambda step: step % 4 == 0, lambda s: calls.append(s["step"]) or 0)
    fit(network(optimizer=keras.optimizers.SGD(RATE, global_clipnorm=0.01)), scope, epochs=2)
    assert_recorded(scope, train(batches(4)), [1], ["grads"])
    assert_close(reference.norm(scope.reporter.values["updates"][1]), RATE * 0.01, 1e-3)
    assert calls == [4, 8, 12]


@pytest.mark.parametrize("per_execution", [1, 2])
def test_updates_are_there_when_only_some_measurements_read_them(per_execution):
    scope = watch(osc.every(2), ["loss", "grads"])
    scope.add_measurement("updates", osc.at(8) | osc.at_end(), measurements.value("updates"))
    fit(network(steps_per_execution=per_execution), scope, batch_size=2)
    assert_recorded(scope, train(batches(2)), range(2, 13, 2), ["loss", "grads"])
    assert_recorded(scope, train(batches(2)), [8, 12], ["updates"])


def test_data_of_unknown_length_with_a_schedule():
    schedule = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)
    scope = watch(osc.every(2) | osc.epoch_end())
    model, plain = (network(optimizer=keras.optimizers.SGD(schedule)) for _ in range(2))
    fit(model, scope, of_unknown_length(batches(5)), None, epochs=2)
    fit(plain, None, of_unknown_length(batches(5)), None)
    # Before Keras 3.16, TensorFlow's optimizer also counts the attempt that finds the end of the data.
    extra = int(plain.optimizer.iterations.numpy()) - 5
    expected = train(batches(5) * 2, rate=lambda step: RATE * 0.5 ** (step - 1 + extra * (step > 5)))
    assert_recorded(scope, expected, [2, 4, 5, 6, 8, 10, 10])


def test_a_rate_that_another_callback_sets():
    scope = watch(osc.every(3))
    fit(network(), scope, epochs=2, after=[keras.callbacks.LearningRateScheduler(lambda epoch: RATE / (epoch + 1))])
    assert_recorded(scope, train(batches(4) * 2, rate=lambda step: RATE / (1 + (step > 6))), [3, 6, 9, 12])


def test_frozen_layers_are_left_out():
    model = network()
    model.get_layer("hidden").trainable = False
    model.compile(keras.optimizers.SGD(RATE), "mse")
    fit(model, scope := watch())
    assert_recorded(scope, train(batches(4), frozen=["hidden/kernel", "hidden/bias"]))


def test_several_outputs_with_loss_weights_and_a_regularizer():
    inputs = keras.Input((3,), name="x")
    one = keras.initializers.Ones()
    a = keras.layers.Dense(1, use_bias=False, kernel_initializer=one, kernel_regularizer="l2", name="a")(inputs)
    b = keras.layers.Dense(1, use_bias=False, kernel_initializer=one, name="b")(inputs)
    model = keras.Model({"x": inputs}, [a, b])
    model.compile(keras.optimizers.SGD(RATE), ["mse", "mae"], loss_weights=[1.0, 3.0])
    scope = watch(osc.at(1), ["loss", "grads"])
    start = {"a/kernel": np.ones((3, 1)), "b/kernel": np.ones((3, 1))}
    scope.add_measurement("loss_fun", osc.at(1), lambda s: s["loss_fun"](start, s["batch"]))
    fit(model, scope, {"x": X}, [Y[:, :1], Y[:, 1:]], batch_size=8)
    residual = X[:8].sum(1, keepdims=True) - Y[:8]
    loss = np.mean(residual[:, 0] ** 2) + 3 * np.mean(abs(residual[:, 1])) + 0.01 * 3
    grads = {"a/kernel": X[:8].T @ residual[:, :1] / 4 + 0.02, "b/kernel": 3 * X[:8].T @ np.sign(residual[:, 1:]) / 8}
    assert_recorded(scope, {1: {"loss": loss, "grads": grads, "loss_fun": loss}}, keys=["loss", "grads", "loss_fun"])


@pytest.mark.parametrize(
    ("options", "parts"), [({}, 1), ({"jit_compile": True}, 1), ({"steps_per_execution": 2}, 1), ({}, 2)]
)
def test_an_embedding_with_repeated_indices(options, parts):
    table = np.arange(10.0).reshape(5, 2) / 10
    tokens = np.array([1, 1, 3, 1, 0, 3, 3, 3])
    inputs = keras.Input((), dtype="int32")
    layer = keras.layers.Embedding(5, 2, embeddings_initializer=keras.initializers.Constant(table), name="table")
    model = keras.Model(inputs, layer(inputs))
    model.compile(keras.optimizers.SGD(0.0, gradient_accumulation_steps=parts if parts > 1 else None), "mse", **options)
    scope = watch(keys=[])
    scope.add_measurement("grads", osc.at_end(), lambda s: {k: osc.arrays.to_numpy(v) for k, v in s["grads"].items()})
    scope.add_measurement("norm", osc.at_end(), measurements.norm("grads"))
    fit(model, scope, tokens, Y[:8], batch_size=4)
    last = slice(8 - 4 * parts, 8)
    grad = np.zeros_like(table)
    np.add.at(grad, tokens[last], (table[tokens[last]] - Y[last]) / (4 * parts))
    expected = {"grads": {"table/embeddings": grad}, "norm": np.linalg.norm(grad)}
    assert_recorded(scope, {2 // parts: expected}, keys=["grads", "norm"])


@pytest.mark.parametrize("scaling", ["dynamic", "dynamic_jit", "fixed"])
def test_mixed_precision_gradients_are_unscaled(scaling):
    if scaling == "fixed":
        optimizer = keras.optimizers.SGD(RATE, loss_scale_factor=64.0)
    else:
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 64.0, dynamic_growth_steps=2)
    model = network(dtype="mixed_float16", optimizer=optimizer, **MODES["jit"] if scaling == "dynamic_jit" else {})
    fit(model, scope := watch())
    assert_recorded(scope, train(batches(4)), tolerance=3e-2)


@pytest.mark.oldest
def test_an_update_that_loss_scaling_skips_is_a_step():
    x = X.copy()
    x[5] = np.nan
    model = network(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE)))
    fit(model, scope := watch(), x)
    values, expected = scope.reporter.values, train(batches(4)[:1] + batches(4)[2:])
    assert scope.reporter.steps["loss"] == [1, 2, 3, 4, 5, 6]
    assert np.isnan(values["loss"][2]) and reference.norm(values["updates"][2]) == 0
    assert_close(values["grads"][6], expected[5]["grads"])


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
def test_a_model_that_builds_on_its_first_batch(options):
    model = keras.Sequential([dense("hidden"), dense("out")], name="net")
    model.compile(keras.optimizers.SGD(RATE), "mse", **options)
    fit(model, scope := watch(osc.at(1), ["updates"]), X[:4], Y[:4])
    updates = train(batches(4))[1]["updates"]
    assert_close(scope.reporter.values["updates"][1], {f"net/{path}": update for path, update in updates.items()})


def test_layers_of_one_name_get_distinct_paths():
    def block(name, layer):
        layer.name = "dense"
        inputs = keras.Input((WEIGHTS[f"{name}/kernel"].shape[0],))
        return keras.Model(inputs, layer(inputs), name=name)

    inputs = keras.Input((3,))
    model = keras.Model(inputs, block("out", dense("out"))(block("hidden", dense("hidden"))(inputs)))
    model.compile(keras.optimizers.SGD(RATE), "mse")
    fit(model, scope := watch(osc.at(1), ["grads"]))
    paths = ["dense/kernel", "dense/bias", "dense.2/kernel", "dense.2/bias"]
    assert_close(
        scope.reporter.values["grads"][1], dict(zip(paths, train(batches(4))[1]["grads"].values(), strict=True))
    )


@pytest.mark.parametrize("known_length", [True, False])
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
@pytest.mark.oldest
def test_a_due_measurement_fires_once_an_execution_at_the_step_reached(known_length, options):
    data = batches(2, X[:20], Y[:20])
    arguments = (
        {"x": X[:20], "y": Y[:20], "batch_size": 2} if known_length else {"x": of_unknown_length(data), "y": None}
    )
    scope = watch(osc.at(1, 2, 9, 15, 20))
    fit(network(steps_per_execution=4, **options), scope, epochs=2, **arguments)
    assert_recorded(scope, train(data * 2), [4, 10, 18, 20])
    assert scope.last_step == 20


def test_a_measurement_that_needs_every_step_refuses_several_an_execution():
    scope = watch(osc.every(4), ["loss"])
    scope.add_alarm("loss", osc.alarms.nonfinite())
    with pytest.raises(ValueError, match="steps_per_execution=1"):
        fit(network(steps_per_execution=2), scope)


def test_keras_logs_in_one_line():
    scope = osc.MetricCallback(reporter=(record := watch().reporter))
    scope.add_measurement("keras", osc.at(2) | osc.epoch_end(), measurements.value("logs"))
    history = fit(network(metrics=["mae"]), scope, epochs=2, validation_data=(X[:5], Y[:5])).history
    expected = train(batches(4) * 2)
    assert_close(record.values["keras"][2]["loss"], (expected[1]["loss"] + expected[2]["loss"]) / 2)
    assert_close(
        record.values["keras"][6]["val_loss"], reference.loss_and_grads(expected[6]["params"], X[:5], Y[:5])[0]
    )
    assert record.values["keras"][12] == {name: values[1] for name, values in history.items()}
