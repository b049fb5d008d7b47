import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope import auto
from tests import loops
from tests.processes import run_script

pytestmark = pytest.mark.slow
PROGRAM = """
import keras, numpy as np
from oscilloscope import auto
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
model.compile(keras.optimizers.SGD(0.01), lambda y, predicted: (predicted - y) ** 2 / 2)
x = np.ones((6, 1), "float32")
"""


def line(**options):
    """The problem of `tests.loops`."""
    import keras

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name="only")
    model = keras.Sequential([keras.Input((1,)), layer], name="line")

    model.compile(keras.optimizers.SGD(1 - loops.DECAY), lambda y, out: (out - y) ** 2 / 2, metrics=["mae"], **options)
    return model


def fit(model, callback, steps, **options):
    x = np.ones((steps, 1), "float32")
    return model.fit(x, 0 * x, batch_size=1, verbose=0, callbacks=[callback], **options).history


def series(log, name):
    return dict(zip(*(column.tolist() for column in log.series(name)), strict=True))


@pytest.mark.oldest
def test_one_line_records_the_panel_and_closes_the_run(caplog):
    callback, one = auto.keras_callback(mlflow=False, params={"seed": 3}), np.ones((2, 1), "float32")
    history = fit(line(), callback, 51, epochs=3, validation_data=(one, 0 * one))
    log = reporters.read_run(callback.run.directory)
    steps = [*range(1, 11), *range(12, 25, 2), *range(25, 50, 5), *range(50, 100, 10), 100, 120, 140, 153]
    fewer = [1, 2, 3, 5, 10, 20, 50, 100, 153]
    assert log.status == "finished"
    assert series(log, "loss") == pytest.approx({step: loops.loss(step) for step in steps}, rel=1e-4)
    assert series(log, "grad_norm") == pytest.approx({step: loops.weight(step - 1) for step in fewer}, rel=1e-4)
    before = {step: loops.weight(step - 1) for step in fewer}
    assert series(log, "layer_activation_rms/line/only") == pytest.approx(before, rel=1e-4)
    assert series(log, "layer_dead_units/line/only") == dict.fromkeys(fewer, 0)
    last = {
        name: series(log, name)[153] for name in ("learning_rate", "param_norm", "layer_param_norm/line/only/kernel")
    }
    assert list(last.values()) == pytest.approx([0.01, loops.weight(153), loops.weight(153)], rel=1e-4)
    assert series(log, "update_ratio")[153] == pytest.approx(0.01, rel=0.02)
    for name in ("loss", "mae", "val_loss", "val_mae"):
        assert series(log, f"epoch/{name}") == pytest.approx(dict(zip((51, 102, 153), history[name], strict=True)))
    for name in ("steps_per_second", "system/cpu_percent", "system/memory_bytes"):
        assert max(series(log, name).values()) > 0
    params = reporters.flatten(log.params)
    assert (params["fit/batch_size"], params["fit/epochs"], params["optimizer/momentum"], params["seed"]) == (
        1,
        3,
        0,
        3,
    )
    assert params["environment/packages/numpy"] == np.__version__
    assert "only (Dense)" in (callback.run.directory / "artifacts" / "model_summary.txt").read_text(encoding="utf-8")
    # TensorFlow warns of retracing by what earlier tests have traced.
    warned = [x for x in caplog.records if x.levelname in ("WARNING", "ERROR")]
    assert not [x for x in warned if not (x.name == "tensorflow" and "controlling_retracing" in x.getMessage())]


def test_a_second_fit_and_a_forced_measurement_continue_the_run():
    model, callback = line(), auto.keras_callback(mlflow=False)
    callback.scope.add_measurement("mine", osc.never(), lambda state: state["step"])
    fit(model, callback, 3)
    fit(model, callback, 2)
    callback.scope.record(measurement_list=["mine"])
    callback.run.close()
    [directory] = Path("runs").iterdir()
    log = reporters.read_run(directory)
    assert series(log, "loss") == pytest.approx({step: loops.loss(step) for step in range(1, 6)}, rel=1e-5)
    assert (series(log, "mine"), list(series(log, "epoch/loss")), log.status) == ({5: 5}, [3, 5], "finished")
    resumed = auto.keras_callback(directory=directory, resume_from="last", mlflow=False)
    fit(model, resumed, 1)
    fit(model, resumed, 1, initial_epoch=8, epochs=9)
    assert series(reporters.read_run(directory), "epoch/number") == {3: 1, 5: 2, 6: 3, 7: 9}


def test_it_uses_the_enclosing_run_and_leaves_it_open():
    with reporters.start_run("mine", mlflow=False) as run:
        fit(line(steps_per_execution=4), callback := auto.keras_callback(), 42)
        run.report(42, "test", 1.0)
    log = reporters.read_run("mine")
    assert callback.run is run and not Path("runs").exists()
    steps = [*range(4, 41, 4), 42]
    assert series(log, "loss") == pytest.approx({step: loops.loss(step) for step in steps}, rel=1e-4)


def test_a_loss_that_is_not_finite_is_caught_with_its_layers():
    x, callback = np.ones((200, 1), "float32"), auto.keras_callback(mlflow=False)
    x[99] = np.nan
    line().fit(x, 0 * x, batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
    [event] = reporters.read_run(callback.run.directory).events
    assert (event["step"], event["details"]["layers"]) == (100, ["layer_grad_norm/line/only/kernel"])


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(TypeError, match=r"no 'experiment'\. Did you mean 'experiment_name'"):
        auto.keras_callback(experiment="x")


@pytest.mark.skipif(not shutil.which("git"), reason="It needs git.")
def test_the_command_line_and_the_commit_are_recorded_without_secrets():
    Path("train.py").write_text(
        "from oscilloscope import auto\nauto.keras_callback(directory='run', mlflow=False).run\n"
    )
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "train.py"], ["commit", "-m", "Train"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    arguments = ["--lr", "0.1", "--api-key", "abc", "--hf_token=def", "--db=postgresql://ada:ghi@host/db"]
    subprocess.run([sys.executable, "train.py", *arguments], check=True, capture_output=True)
    environment = reporters.read_run("run").params["environment"]
    assert environment["git_commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert environment["git_dirty"] is False
    assert "train.py --lr 0.1 --api-key" in environment["command"]
    assert not any(secret in environment["command"] for secret in ("abc", "def", "ghi"))


def test_beside_autolog_there_is_one_mlflow_run_and_no_series_is_mixed():
    import mlflow

    source = """
import mlflow
mlflow.autolog(log_models=False, log_datasets=False)
callback = auto.keras_callback()
callback.run.report_params({"early": 1})
model.fit(x, 0 * x, batch_size=2, epochs=2, verbose=0, callbacks=[callback])
"""
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    status, _, errors = run_script(PROGRAM + source, env={"MLFLOW_TRACKING_URI": uri})
    assert status == 0, errors
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs(["0"])
    ours = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "step/loss")}
    assert ours == pytest.approx({step: loops.loss(step) for step in range(1, 7)}, rel=1e-5)
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss")) == [0, 1]
    assert (run.info.status, run.data.params["early"], "grad_norm" in run.data.metrics) == ("FINISHED", "1", True)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.oldest
def test_the_last_step_has_its_own_weights_and_not_those_that_are_restored(first):
    import keras

    x, callback = np.ones((51, 1), "float32"), auto.keras_callback(mlflow=False)
    callback.scope.add_measurement("final", osc.at_end(), measurements.norm("params"))
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    callbacks = [callback, stopping] if first else [stopping, callback]
    line().fit(x, 0 * x, batch_size=1, epochs=9, verbose=0, callbacks=callbacks)
    log = reporters.read_run(callback.run.directory)
    norms = series(log, "param_norm")
    assert max(norms) == 153 and norms == pytest.approx({step: loops.weight(step) for step in norms}, rel=1e-4)
    assert series(log, "final") == pytest.approx({153: loops.weight(51)}, rel=1e-4)


def test_a_loop_over_train_on_batch_is_watched_in_one_line():
    model, x = line(), np.ones((1, 1), "float32")
    train_on_batch = auto.tensorflow_step(model.train_on_batch, mlflow=False)
    for _ in range(10):
        train_on_batch(x, 0 * x)
    train_on_batch.close()
    log = reporters.read_run(train_on_batch.run.directory)
    assert series(log, "loss") == pytest.approx({step: loops.loss(step) for step in range(1, 11)}, rel=1e-5)
    assert series(log, "grad_norm")[10] == pytest.approx(loops.weight(9), rel=1e-5)


def test_averages_that_are_swapped_in_do_not_end_the_weights_curve():
    import keras

    model, x, callback = line(), np.ones((13, 1), "float32"), auto.keras_callback(mlflow=False)
    model.compile(keras.optimizers.SGD(1 - loops.DECAY, use_ema=True), model.loss)
    model.fit(x, 0 * x, batch_size=1, verbose=0, callbacks=[keras.callbacks.SwapEMAWeights(True), callback])
    log = reporters.read_run(callback.run.directory)
    norms = series(log, "param_norm")
    assert max(norms) == 10 and norms == pytest.approx({step: loops.weight(step) for step in norms}, rel=1e-4)
    assert series(log, "grad_norm")[13] == pytest.approx(loops.weight(12), rel=1e-4)


def test_a_compiled_measurement_that_evaluates_the_model_leaves_the_history_alone():
    callback, x = auto.keras_callback(mlflow=False), np.ones((2, 1), "float32")
    callback.scope.add_measurement("far", osc.at(2), lambda s: s["model"].evaluate(x, x + 99, verbose=0), compiled=True)
    assert fit(line(), callback, 3)["loss"] == pytest.approx([np.mean([loops.loss(step) for step in (1, 2, 3)])])


# Step 7 has had only its loss recorded, and step 300 its global norms too.
@pytest.mark.parametrize("last", [7, 300])
def test_the_last_step_is_measured_by_code_that_is_compiled_already(last):
    import keras

    class Clock(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.compiled = osc.arrays.compile_seconds()

    callback, clock, x = auto.keras_callback(mlflow=False), Clock(), np.ones((last, 1), "float32")
    line().fit(x, 0 * x, batch_size=1, verbose=0, callbacks=[clock, callback])
    assert osc.arrays.compile_seconds() == clock.compiled
    log = reporters.read_run(callback.run.directory)
    assert series(log, "layer_param_norm/line/only/kernel")[last] == pytest.approx(loops.DECAY**last, rel=1e-5)
    assert series(log, "grad_norm")[last] == pytest.approx(loops.DECAY ** (last - 1), rel=1e-5)


def test_layers_that_are_named_like_logits_keep_their_place():
    import keras

    names = ["first", "attention_output", "last"]
    model = keras.Sequential([keras.Input((1,)), *(keras.layers.Dense(1, name=name) for name in names)])
    model.compile("sgd", "mse")
    fit(model, callback := auto.keras_callback(mlflow=False), 2)
    recorded = reporters.read_run(callback.run.directory).names
    assert [x.rpartition("/")[2] for x in recorded if x.startswith("layer_activation_rms")] == names


def test_weights_that_are_ruined_behind_a_finite_loss_set_off_an_alarm(capsys):
    import keras

    hide = keras.layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x), output_shape=(1,))
    model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), hide]), np.ones((12, 1), "float32")
    model.compile("sgd", "mse")
    x[6], callback = np.nan, auto.keras_callback(mlflow=False)
    model.fit(x, np.zeros(12), batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
    log = reporters.read_run(callback.run.directory)
    assert np.isfinite(log.series("loss")[1]).all()
    assert [(event["step"], event["name"]) for event in log.events] == [(10, "alarm/param_norm/nonfinite")]
    assert "the weights are not finite from step 10" in capsys.readouterr().err


def test_an_earlier_fault_of_the_loss_does_not_silence_the_alarm_on_the_weights():
    import keras

    hide = keras.layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x), output_shape=(1,))
    model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), hide]), np.ones((20, 1), "float32")
    y = np.zeros((20, 1), "float32")
    model.compile("sgd", lambda y, out: out**2 + y)  # A wrong target reaches the loss, and not its gradient.
    y[1], x[14], callback = np.nan, np.nan, auto.keras_callback(mlflow=False)
    model.fit(x, y, batch_size=1, shuffle=False, verbose=0, callbacks=[callback])
    events = [(event["step"], event["name"]) for event in reporters.read_run(callback.run.directory).events]
    assert events == [(2, "alarm/loss/nonfinite"), (20, "alarm/param_norm/nonfinite")]


def test_a_fit_that_fails_in_its_first_epoch_has_the_models_summary():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="only")])
    model.compile("sgd", "mse")
    failing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: 1 / (2 - batch))
    callbacks = [callback := auto.keras_callback(mlflow=False), failing]
    with reporters.start_run("run", mlflow=False), pytest.raises(ZeroDivisionError):
        model.fit(np.ones((4, 1)), np.ones(4), batch_size=1, verbose=0, callbacks=callbacks)
    assert "only (Dense)" in (callback.run.directory / "artifacts" / "model_summary.txt").read_text(encoding="utf-8")


def test_two_fits_with_the_same_settings_have_the_same_params():
    import keras

    callbacks = [auto.keras_callback(mlflow=False) for _ in range(2)]
    for callback in callbacks:
        (model := line()).compile(keras.optimizers.Adam(), "mse")
        fit(model, callback, 1)
    first, second = (reporters.read_run(callback.run.directory).params["optimizer"] for callback in callbacks)
    assert first == second and first["name"] == "adam"


@pytest.mark.parametrize("stopper", [None, "callback", "alarm", "other scope", "data"])
def test_activations_are_taken_at_an_epochs_end_only_if_training_may_end_there(stopper, monkeypatch):
    import keras

    from oscilloscope.adapters.keras import KerasCallback
    from oscilloscope.adapters.keras._fit import Fit

    callback, x, tapped, advance = auto.keras_callback(mlflow=False), np.ones((7, 1), "float32"), [], Fit.advance

    def noting(fit, updates):
        tapped.extend([fit.step + 1] * bool(fit.wanted.due))
        advance(fit, updates)

    def stop_second(epoch, logs):
        model.stop_training = epoch == 1

    monkeypatch.setattr(Fit, "advance", noting)
    model, others = line(), [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate)]
    if stopper == "callback":
        others.append(keras.callbacks.LambdaCallback(on_epoch_end=stop_second))
    elif stopper == "alarm":
        callback.scope.add_alarm("loss", lambda loss: loss > 9, action="stop")
    elif stopper == "other scope":
        others.append(KerasCallback(osc.MetricCallback()))
    data = {"x": x, "y": 0 * x, "batch_size": 1}
    if stopper == "data":
        data = {"x": ((x[:1], 0 * x[:1]) for _ in range(14)), "steps_per_epoch": 7, "shuffle": False}
    model.fit(**data, epochs=3, verbose=0, callbacks=[callback, *others])
    ends = {None: [21], "callback": [7, 14], "data": [7, 14]}.get(stopper, [7, 14, 21])
    assert [step for step in tapped if step % 7 == 0] == ends
    recorded = series(reporters.read_run(callback.run.directory), "layer_activation_rms/line/only")
    assert recorded[ends[-1]] == pytest.approx(loops.weight(ends[-1] - 1), rel=1e-4)


def test_a_last_update_that_began_in_an_earlier_epoch_has_its_activations():
    import keras

    model, callback = line(), auto.keras_callback(mlflow=False)
    model.compile(keras.optimizers.SGD(1 - loops.DECAY, gradient_accumulation_steps=2), model.loss)
    fit(model, callback, 1, epochs=8)
    recorded = series(reporters.read_run(callback.run.directory), "layer_activation_rms/line/only")
    assert recorded[4] == pytest.approx(loops.weight(3), rel=1e-4)


def test_the_closing_diagnosis_does_not_say_that_an_enclosing_run_goes_on(capsys):
    import keras

    model = line()
    model.compile(keras.optimizers.SGD(0.0), model.loss)
    with reporters.start_run(mlflow=False):
        fit(model, auto.keras_callback(), 120)
    printed = capsys.readouterr().err
    assert "Oscilloscope's diagnosis" in printed and "has not ended" not in printed


def test_a_fit_that_is_refused_before_its_first_step_keeps_the_weights_and_says_no_more(caplog):
    import keras

    model, callback = line(steps_per_execution=4), auto.keras_callback(mlflow=False)
    fit(model, keras.callbacks.Callback(), 8)
    callback.scope.add_alarm("loss", osc.alarms.nonfinite())
    with pytest.raises(ValueError, match=r"sample=osc.every\(4\)"):
        fit(model, callback, 8)
    callback.run.close()
    assert model.get_weights()[0].item() == pytest.approx(loops.weight(8), rel=1e-5)
    assert "does not record" not in caplog.text
