"""Where steps start, and how a fit ends."""

import threading

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.keras import KerasCallback
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, batches, train
from tests.adapters.keras.support import OnBatch, assert_close, assert_recorded, fit, network, of_unknown_length, watch


def test_steps_continue_across_fits_a_new_optimizer_and_a_reloaded_model():
    model, scope = network(), watch(osc.every(3))
    fit(model, scope)
    fit(model, scope)
    model.save("model.keras")
    model.compile(keras.optimizers.SGD(RATE), "mse")
    fit(model, scope)
    expected = train(batches(4) * 3)
    assert_recorded(scope, expected, range(3, 19, 3))
    fit(keras.saving.load_model("model.keras"), fresh := watch(osc.every(3)))
    assert_recorded(fresh, expected, [15, 18])


def test_start_step_overrides_for_the_first_fit():
    model, scope = network(), watch(osc.every(3), ["epoch"])
    fit(model, scope)
    callback = KerasCallback(scope, start_step=30)
    for _ in range(2):
        fit(model, None, after=[callback])
    assert scope.reporter.steps["epoch"] == [3, 6, 33, 36, 39, 42]


@pytest.mark.oldest
def test_a_compile_in_the_middle_of_a_fit():
    def recompile(epoch, logs):
        model.compile(keras.optimizers.SGD(RATE / 2), "mse")
        model.evaluate(X, Y, verbose=0)
        model.make_train_function()

    model, scope = network(), watch(osc.every(3))
    fit(model, scope, epochs=2, after=[keras.callbacks.LambdaCallback(on_epoch_end=recompile)])
    assert_recorded(scope, train(batches(4) * 2, rate=lambda step: RATE / (1 + (step > 6))), [3, 6, 9, 12])


def crash(_):
    raise InterruptedError


@pytest.mark.parametrize(("restart", "order"), [(False, "before"), (True, "after")])
def test_the_run_rewinds_with_backup_and_restore(restart, order, tmp_path):
    def start(**options):
        run = reporters.start_run("run", mlflow=False, **options)
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
        return run, scope

    def attempt(model, scope, *more):
        backup = keras.callbacks.BackupAndRestore("backup")
        fit(model, scope, epochs=2, **{order: [backup, *more]})

    # After a new optimizer, the step is no longer the optimizer's count.
    model, (run, scope) = network(), start()
    fit(model, scope)
    model.compile(keras.optimizers.SGD(RATE), "mse")
    with pytest.raises(InterruptedError):
        attempt(model, scope, OnBatch(9, crash))
    assert scope.last_step == 15
    if restart:
        run.close()
        model, (run, scope) = network(), start(resume_from="last")
    with run:
        attempt(model, scope)
    steps, losses = reporters.read_run("run").series("loss")
    assert list(steps) == list(range(1, 19))
    assert_close(losses, [state["loss"] for state in train(batches(4) * 3).values()])
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_end_measures_the_weights_that_early_stopping_restores(order):
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    fit(network(), scope := watch(osc.at_end()), epochs=5, **{order: [stopping]})
    expected = train(batches(4) * 2)
    assert_recorded(scope, {12: expected[12] | {"params": expected[6]["params"]}})
    assert scope.reporter.flushes == 1


def test_the_distance_at_the_end_is_that_of_the_restored_weights():
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True)
    scope = watch(keys=[])
    scope.add_measurement("distance", osc.epoch_end() | osc.at_end(), measurements.distance())
    fit(network(), scope, epochs=5, after=[stopping])
    best = train(batches(4))[6]["params"]
    expected = sum(((best[path] - WEIGHTS[path]) ** 2).sum() for path in best) ** 0.5
    assert scope.reporter.steps["distance"] == [6, 12, 12]
    assert scope.reporter.values["distance"][12] == pytest.approx(expected, rel=1e-4)


def test_the_end_has_the_last_update_when_a_callback_stops_mid_epoch():
    stop = OnBatch(3, lambda model: setattr(model, "stop_training", True))
    fit(network(), scope := watch(osc.every(2) | osc.at_end()), after=[stop])
    assert_recorded(scope, train(batches(4)), [2, 3])


def test_measuring_after_fit_needs_no_arguments():
    fit(network(), scope := watch(osc.never()))
    scope.record(measurement_list=list(scope.measurements))
    assert_recorded(scope, train(batches(4)), [6])


def test_a_fit_of_no_epochs_still_finishes():
    fit(network(), scope := watch(osc.at_end(), ["params"]), epochs=0)
    assert scope.reporter.steps == {"params": [0]}


@pytest.mark.parametrize("parts", [1, 2])
def test_an_alarm_stops_fit_with_final_measurements(parts):
    scope = watch(osc.at_end())
    scope.add_measurement("clock", osc.at(3), lambda s: 1.0)
    scope.add_alarm("clock", lambda value: value > 0, action="stop", sample=osc.never())
    # Alarms are judged on another thread. This waits for it, so that the step is known.
    scope.add_measurement("wait", osc.at(4), lambda s: scope.reporter.flush() or 0)
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=parts if parts > 1 else None)
    history = fit(network(optimizer=optimizer), scope, batch_size=2 // parts, epochs=3).history
    assert scope.last_step in (3, 4) and len(history["loss"]) == 1
    assert_recorded(scope, train(batches(2)), [scope.last_step])


def test_a_stop_that_arrives_between_due_steps_ends_on_a_captured_one():
    scope = watch(osc.at_end())
    in_step_2 = threading.Event()
    scope.add_measurement("clock", osc.at(1), lambda s: 1.0)
    scope.add_alarm("clock", lambda value: in_step_2.wait(60), action="stop", sample=osc.never())

    def loss(y, predicted):
        """Lets the alarm on step 1 fire while step 2 runs uncaptured."""
        if scope.last_step == 1:
            in_step_2.set()
            scope.reporter.flush()
        return keras.losses.mean_squared_error(y, predicted)

    fit(network(loss=loss, run_eagerly=True), scope, epochs=2)
    assert_recorded(scope, train(batches(4)), [3])


def test_a_corrupt_batch_is_caught_with_the_steps_before_it():
    x = X.copy()
    x[17] = np.nan
    store = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback(reporter=store)
    scope.add_measurement("loss", osc.every(100), measurements.value("loss"))
    scope.add_alarm("loss", osc.alarms.nonfinite(), before=3, after=0)
    fit(network(), scope, of_unknown_length(batches(4, x, Y)), None)
    assert [event["step"] for event in store.events] == [5]
    losses = {point["step"]: point["value"] for point in store.store["loss"]}
    assert np.isnan(losses.pop(5))
    assert_close(losses, {step: train(batches(4))[step]["loss"] for step in (2, 3, 4)})


def test_a_clock_trigger_is_asked_once_an_update():
    ticks = iter(range(10**6))
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)
    scope = watch(osc.every_seconds(2), clock=lambda: next(ticks))
    fit(network(optimizer=optimizer), scope, batch_size=2)
    assert_recorded(scope, train(batches(4)), [1, 3, 5])
