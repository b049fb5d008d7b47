"""Models of Keras 2, the `tf_keras` package."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters import keras as adapter
from oscilloscope.adapters.keras import evaluate
from tests.adapters.keras import reference
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, batches, train
from tests.adapters.keras.support import (
    assert_close,
    assert_recorded,
    assert_same_weights,
    assert_unavailable,
    fit,
    of_unknown_length,
    only_tensorflow,
)
from tests.adapters.keras.support import watch as watch_keys

pytestmark = only_tensorflow
KEYS = ("params", "updates", "learning_rate")


def watch(trigger=None, keys=KEYS):
    return watch_keys(trigger, keys)


def network(cls=tf_keras.Model, optimizer=None, **options):
    inputs, dense = tf_keras.Input((3,)), tf_keras.layers.Dense
    model = cls(inputs, dense(2, name="out")(dense(4, "tanh", name="hidden")(inputs)))
    model.set_weights(list(WEIGHTS.values()))
    model.compile(optimizer or tf_keras.optimizers.SGD(RATE), "mse", **options)
    return model


def on_batch_end(action):
    return tf_keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: action(batch))


def test_train_on_batch():
    train_on_batch = adapter.watch(network().train_on_batch, scope := watch())
    losses = [train_on_batch(*batch) for batch in batches(8)]
    assert_close(losses, [state["loss"] for state in train(batches(8)).values()])
    assert_recorded(scope, train(batches(8)), keys=KEYS)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_weights_logs_and_epochs(options):
    scope = watch(osc.every(2) | osc.at_end())
    scope.add_measurement("logs", osc.at(2) | osc.epoch_end(), measurements.value("logs"))
    scope.add_measurement("epoch", osc.every(3), measurements.value("epoch"))
    scope.add_measurement("kernel", osc.at(4), lambda s: s["model"].get_weights()[0])
    history = fit(network(**options), scope, batch_size=8, epochs=3, validation_data=(X, Y)).history
    expected, values = train(batches(8) * 3), scope.reporter.values
    assert_recorded(scope, expected, [2, 4, 6, 8, 9], KEYS)
    assert_close(values["logs"][2], {"loss": (expected[1]["loss"] + expected[2]["loss"]) / 2})
    assert values["logs"][9] == {name: series[2] for name, series in history.items()}
    assert values["epoch"] == {3: 0, 6: 1, 9: 2}
    assert_close(values["kernel"][4], expected[4]["params"]["hidden/kernel"])


def test_what_cannot_be_had_says_why_on_any_step(caplog):
    scope = watch(osc.never(), ["loss", "grads", "batch", "loss_fun", "acc_fun"])
    fit(network(), scope)
    for key in scope.measurements:
        assert_unavailable(scope, key, "Keras 2.*Build the model with Keras 3")
    with pytest.raises(KeyError, match=r"running mean.*logs\['loss'\]"):
        fit(network(), watch(osc.at(2), ["loss"]))
    measurements.add_starter_set(scope := watch(keys=[]), osc.every(3))
    fit(network(), scope)
    assert_close(scope.reporter.values["param_norm"][6], reference.norm(train(batches(4))[6]["params"]))
    assert "loss" not in scope.reporter.values and "'loss'" in caplog.text


def halving():
    return tf_keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)


@pytest.mark.parametrize(
    ("optimizer", "rate"),
    [
        (lambda: tf_keras.optimizers.SGD(halving()), lambda step: RATE * 0.5 ** (step - 1)),
        (lambda: tf_keras.optimizers.legacy.SGD(halving()), lambda step: RATE * 0.5 ** (step - 1)),
        (lambda: tf_keras.optimizers.legacy.SGD(RATE, decay=0.5), lambda step: RATE / (1 + 0.5 * (step - 1))),
        (
            lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(halving())),
            lambda step: RATE * 0.5 ** (step - 1),
        ),
    ],
)
@pytest.mark.parametrize("per_execution", [1, 2])
def test_the_learning_rate_is_the_one_that_the_update_used(optimizer, rate, per_execution):
    keys = ["params", "learning_rate"]
    fit(network(optimizer=optimizer(), steps_per_execution=per_execution), scope := watch(osc.every(2), keys))
    assert_recorded(scope, train(batches(4), rate=rate), [2, 4, 6], keys)


def test_a_rate_that_another_callback_changes_at_the_end_of_an_epoch():
    model, scope = network(), watch(osc.epoch_end())
    halve = tf_keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.optimizer.lr.assign(model.optimizer.lr / 2))
    fit(model, scope, epochs=2, before=[halve])
    assert_recorded(scope, train(batches(4) * 2, rate=lambda step: RATE / (1 + (step > 6))), [6, 12], KEYS)


def test_a_step_with_an_optimizer_of_its_own_has_no_learning_rate():
    optimizer = tf_keras.optimizers.legacy.SGD(RATE)

    class Own(tf_keras.Model):
        def train_step(self, data):
            optimizer.minimize(lambda: tf.reduce_mean((self(data[0]) - data[1]) ** 2), self.trainable_variables)
            return {}

    scope = watch(osc.every(3), ["params"])
    scope.add_measurement("learning_rate", osc.never(), lambda s: s["learning_rate"])
    fit(network(Own, optimizer="adam"), scope)
    assert_recorded(scope, train(batches(4)), [3, 6], ["params"])
    assert_unavailable(scope, "learning_rate", "did not apply model.optimizer")


@pytest.mark.oldest
def test_several_steps_an_execution():
    scope = watch(keys=["params"])
    scope.add_measurement("updates", osc.never(), lambda s: s["updates"])
    scope.add_measurement("test", osc.every(1), evaluate(X, Y, batch_size=8))
    fit(network(steps_per_execution=4), scope, epochs=2)
    expected = train(batches(4) * 2)
    assert_recorded(scope, expected, [4, 6, 10, 12], ["params"])
    assert_close(scope.reporter.values["test"][10]["loss"], reference.loss_and_grads(expected[10]["params"], X, Y)[0])
    assert_unavailable(scope, "updates", "steps_per_execution")


@pytest.mark.parametrize(("per_execution", "options"), [(1, {"epochs": 2}), (4, {"steps_per_epoch": 8})])
def test_data_that_runs_out(per_execution, options):
    scope = watch(osc.epoch_end(), ["params"])
    fit(network(steps_per_execution=per_execution), scope, of_unknown_length(batches(4)), None, **options)
    steps = [6, 12] if per_execution == 1 else [6]
    assert_recorded(scope, train(batches(4) * 2), steps, ["params"])


def test_steps_go_on_in_a_second_fit_and_with_a_reloaded_model():
    model, scope = network(), watch(osc.every(3), [*KEYS, "epoch"])
    fit(model, scope)
    fit(model, scope, initial_epoch=1, epochs=2)
    model.save("model.h5")
    expected = train(batches(4) * 3)
    assert_recorded(scope, expected, [3, 6, 9, 12], KEYS)
    fit(
        tf_keras.models.load_model("model.h5"),
        fresh := watch(osc.every(3), [*KEYS, "epoch"]),
        initial_epoch=2,
        epochs=3,
    )
    assert_recorded(fresh, expected, [15, 18], KEYS)
    assert fresh.reporter.values["epoch"] == {15: 2, 18: 2}


@pytest.mark.parametrize("frequency", ["epoch", 4])
def test_the_run_rewinds_with_backup_and_restore(frequency, tmp_path):
    def attempt(model, *more, **options):
        with reporters.start_run("run", mlflow=False, **options) as run:
            scope = osc.MetricCallback(reporter=run)
            scope.add_measurement("norm", osc.every(1), measurements.norm("params"))
            fit(model, scope, epochs=2, after=[tf_keras.callbacks.BackupAndRestore("backup", frequency), *more])

    def crash(batch):
        if int(model.optimizer.iterations) == 11:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        attempt(model := network(), on_batch_end(crash))
    attempt(network(), resume_from="last")
    steps, norms = reporters.read_run("run").series("norm")
    # Keras 2 resumes in mid-epoch with the first batches of the data.
    data = batches(4) * 2 if frequency == "epoch" else batches(4) + batches(4)[:2] + batches(4)[:4]
    assert list(steps) == list(range(1, 13))
    assert_close(norms, [reference.norm(state["params"]) for state in train(data).values()])
    assert not any(path.is_file() for path in (tmp_path / "backup").rglob("*"))


def test_the_end_measures_the_weights_that_early_stopping_restores():
    stopping = tf_keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    fit(network(), scope := watch(osc.at_end(), ["params"]), epochs=5, after=[stopping])
    assert_recorded(scope, {12: train(batches(4))[6]}, keys=["params"])


def test_an_alarm_stops_fit_with_final_measurements():
    x = X.copy()
    x[9] = np.nan
    scope = watch(osc.at_end(), ["learning_rate"])
    scope.add_measurement("mean_loss", osc.every(100), lambda s: s["logs"]["loss"])
    scope.add_alarm("mean_loss", osc.alarms.nonfinite(), action="stop", after=0)
    # Alarms are judged on another thread. This waits for it, so that the step is known.
    history = fit(network(), scope, x, epochs=3, after=[on_batch_end(lambda _: scope.reporter.flush())]).history
    assert scope.last_step in (3, 4) and len(history["loss"]) == 1
    assert scope.reporter.steps["learning_rate"] == [scope.last_step]


@pytest.mark.oldest
def test_training_logs_and_history_are_undisturbed():
    def run(scope):
        tf_keras.utils.set_random_seed(1)
        layers = tf_keras.layers
        model = tf_keras.Sequential(
            [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
        )
        model.compile("adam", "mse", metrics=["mae"])
        seen = []
        logs = tf_keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: seen.append(logs))
        history = fit(model, scope, epochs=2, batch_size=5, shuffle=True, validation_data=(X, Y), after=[logs]).history
        return model, history, seen, model.train_on_batch(X, Y)

    scope = watch(osc.every(2))
    scope.add_measurement("test", osc.every(3) | osc.at_end(), evaluate(X[:8], Y[:8]))
    scope.add_measurement("own", osc.every(4), lambda s: s["model"].evaluate(X, Y, verbose=0)[0])
    (model, *shown), (plain, *expected) = run(scope), run(None)
    assert shown == expected
    assert_same_weights(model, plain)
    assert scope.reporter.steps["test"] == [3, 6, 9, 10]
    model.save("saved")
    assert_same_weights(tf_keras.models.load_model("saved"), plain)


@pytest.mark.parametrize("tracks", [True, False])
def test_evaluate_with_a_test_step_of_the_models_own(tracks, caplog):
    class Own(tf_keras.Model):
        def test_step(self, data):
            loss = self.compiled_loss(data[1], self(data[0]))
            return {"loss": self.metrics[0].result() if tracks else loss, "one": 1.0}

    scope = watch(keys=[])
    scope.add_measurement("test", osc.at(3), evaluate(X, Y, batch_size=8))
    fit(network(Own), scope)
    loss = {"loss": reference.loss_and_grads(train(batches(4))[3]["params"], X, Y)[0]} if tracks else {}
    assert_close(scope.reporter.values["test"][3], loss | {"one": 1})
    assert ("does not average its loss" in caplog.text) != tracks


@pytest.mark.oldest
def test_tf_keras_as_tensorflows_keras():
    program = """
import tensorflow as tf, oscilloscope as osc
from oscilloscope.adapters.keras import KerasCallback
model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="line")])
model.compile(tf.keras.optimizers.SGD(0.25), "mse")
scope = osc.MetricCallback()
scope.add_measurement("w", osc.every(1), lambda s: print(s["step"], float(s["params"]["line/kernel"][0, 0])) or 0)
model.fit(tf.ones((2, 1)), tf.zeros((2, 1)), batch_size=1, verbose=0, callbacks=[KerasCallback(scope)])
print(type(model).__module__.partition(".")[0])
"""
    environment = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == ["1 0.5", "2 0.25", "tf_keras"], done.stderr
