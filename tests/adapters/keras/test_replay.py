"""Planted faults under `fit` and `train_on_batch`."""

import functools

import keras
import numpy as np
import pytest

import reporters
from oscilloscope.adapters.keras import KerasCallback, watch
from tests.replay import planted
from tests.replay.keras_model import model_for
from tests.replay.planted import BATCH, FAULTS, HIGH_RATE, RATE, ROW, STEP, assert_found, replayed
from tests.support import Recorded, descend, problem


class Jump(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == STEP - 1:
            self.model.optimizer.learning_rate = HIGH_RATE


def compiled(fault, seed=0, optimizer=None, **options):
    model = model_for(fault, seed)
    model.compile(optimizer or keras.optimizers.SGD(RATE, momentum=0.5), "mse", **options)
    return model


def fit(fault, scope, model=None, epochs=1, **data):
    model, (xs, ys) = model or compiled(fault), planted.data(fault, **data)
    callbacks = [*([Jump()] if fault == "rate" else []), *([KerasCallback(scope)] if scope else [])]
    model.fit(np.concatenate(xs), np.concatenate(ys), BATCH, epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return model


@pytest.mark.parametrize("fault", [pytest.param(x, marks=[pytest.mark.oldest] * (x == "sqrt")) for x in FAULTS])
def test_planted_faults(fault):
    found = replayed(functools.partial(fit, fault), fault)
    assert_found(found, fault, "first", "middle", "last")


def test_training_is_as_without_replay_and_the_incident_gives_the_loss():
    plain = fit("label", planted.armed(None, "label", replay=False), epochs=2)
    model = compiled("label")
    with reporters.start_run("run", mlflow=False) as run:
        fit("label", planted.armed(run, "label", before=1), model, epochs=2)
    for ours, theirs in zip(
        model.variables + model.optimizer.variables, plain.variables + plain.optimizer.variables, strict=True
    ):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    log, fresh = reporters.read_run("run"), compiled("label", seed=1)
    incident = log.incident()
    incident.restore(fresh)
    assert int(fresh.optimizer.iterations) == STEP - 1
    recorded = dict(zip(*log.series("loss"), strict=True))[STEP]
    assert float(fresh.train_on_batch(**incident.arguments())) == pytest.approx(recorded, rel=1e-5)


def test_a_fault_on_the_first_step():
    found = replayed(functools.partial(fit, "log", steps=3, step=1), action="stop")
    assert (found["step"], found["examples"], found["layer"]) == (1, [ROW], "middle")


def test_several_steps_in_an_execution():
    model = compiled("sqrt", steps_per_execution=4)
    found = replayed(lambda scope: fit("sqrt", scope, model), sample=planted.osc.every(20))
    assert_found(found, "sqrt", "first", "middle", "last")


def test_rows_count_through_the_micro_batches_of_an_update():
    model = compiled("log", optimizer=keras.optimizers.SGD(RATE, gradient_accumulation_steps=4))
    found = replayed(lambda scope: fit("log", scope, model, step=31))
    assert (found["step"], found["examples"], found["layer"]) == (8, [2 * BATCH + ROW], "middle")


def test_train_on_batch():
    def train(scope):
        step = watch(compiled("log").train_on_batch, scope)
        for x, y in zip(*planted.data("log"), strict=True):
            step(x, y)

    assert_found(replayed(train), "log", "first", "middle", "last")


def test_a_fault_inside_a_recurrent_layer_after_an_embedding():
    class Cell(keras.layers.SimpleRNNCell):
        def call(self, x, states, training=False):
            return super().call(x + keras.ops.log(keras.ops.abs(x)), states)  # At this line: cell.

    def train(scope):
        keras.utils.set_random_seed(0)
        embedding = keras.layers.Embedding(10, 3, weights=[np.repeat(np.arange(10.0)[:, None], 3, 1)])
        model = keras.Sequential([embedding, keras.layers.RNN(Cell(4), name="rnn"), keras.layers.Dense(1)], name="net")
        model.compile("sgd", "mse")
        x = np.random.default_rng(0).integers(1, 10, (10 * BATCH, 6))
        x[7 * BATCH + ROW, 3] = 0
        model.fit(x, x[:, 0] / 10, BATCH, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])

    found = replayed(train)
    assert (found["step"], found["examples"], found["layer"]) == (8, [ROW], "net/rnn")
    assert (found["operation"].lower(), found["source"]) == ("log", planted.line_of("cell"))


def test_an_incident_loads_into_a_model_whose_metrics_are_not_built():
    def with_metric(seed):
        return compiled("log", seed, metrics=[keras.metrics.Precision([0.1, 0.5, 0.9])])

    model, fresh = with_metric(0), with_metric(1)
    replayed(lambda scope: fit("log", scope, model, steps=3, step=3))
    reporters.read_run("run").incident().restore(fresh)
    assert int(fresh.optimizer.iterations) == 2


def test_gradients_are_right_between_steps_that_give_only_the_loss():
    w, xs, ys = problem(steps=45)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([w[:, None]])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    recorded = Recorded()
    recorded.add("loss", planted.osc.every(1), planted.measurements.value("loss"))
    recorded.add("grad_norm", planted.osc.at(30, 40) | planted.osc.at_end(), planted.measurements.norm("grads"))
    callbacks = [KerasCallback(recorded.scope)]
    model.fit(np.concatenate(xs), np.concatenate(ys), 8, shuffle=False, verbose=0, callbacks=callbacks)
    recorded.assert_matches(descend(w, xs, ys), range(1, 46), ["loss"], rtol=1e-4)
    recorded.assert_matches(descend(w, xs, ys), [30, 40, 45], ["grad_norm"], rtol=1e-4)


def test_the_last_gradients_can_be_forced_after_an_alarm_has_stopped_the_fit():
    w, xs, ys = problem(steps=400)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([w[:, None]])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    scope = planted.osc.MetricCallback()
    scope.add_measurement("loss", planted.osc.every(100), planted.measurements.value("loss"))
    scope.add_measurement("grad_norm", planted.osc.at(1), planted.measurements.norm("grads"))
    scope.add_alarm("loss", planted.osc.alarms.above(100), action="stop")
    ys[39] = 30
    model.fit(np.concatenate(xs), np.concatenate(ys), 8, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])
    assert 40 <= scope.last_step < 400
    expected = descend(w, xs, ys)["grad_norm"][scope.last_step]
    assert float(scope.measure(measurement_list=["grad_norm"])["grad_norm"]) == pytest.approx(expected, rel=1e-3)
