"""Fits that measure on every step, for long enough that JAX takes the measurements into the step."""

import functools
import itertools

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests.adapters.keras.reference import X, Y, batches, norm, train
from tests.adapters.keras.support import (
    ON_JAX,
    OnBatch,
    assert_close,
    assert_recorded,
    assert_same_weights,
    fit,
    network,
    only_jax,
    watch,
)

# The last batch of an epoch is short.
DATA = {"x": X[:23], "y": Y[:23], "batch_size": 2, "epochs": 4}
EXPECTED = train(batches(2, X[:23], Y[:23]) * 4)


def watch_scalars():
    scope = watch(keys=["loss", "learning_rate"])
    scope.add_measurement("grad_norm", osc.every(1), measurements.norm("grads", per_layer=True))
    scope.add_measurement("ratio", osc.every(1), measurements.update_ratio())
    return scope


def layer_norms(step):
    return pytest.approx({path: np.linalg.norm(x) for path, x in EXPECTED[step]["grads"].items()}, rel=1e-4)


def assert_scalars(scope):
    assert_recorded(scope, EXPECTED, keys=["loss", "learning_rate"])
    for step, state in EXPECTED.items():
        values = {name: by_step[step] for name, by_step in scope.reporter.values.items() if step in by_step}
        assert values["grad_norm"] == layer_norms(step)
        assert_close(values["ratio"], norm(state["updates"]) / norm(state["params"]), 1e-4)


@pytest.mark.oldest
def test_every_step_is_true_beside_other_schedules_and_the_weights_are_those_of_a_plain_fit():
    scope = watch_scalars()
    scope.add_measurement("grads", osc.every(7) | osc.at_end(), measurements.value("grads"))
    fit(model := network(), scope, **DATA)
    assert_scalars(scope)
    assert_recorded(scope, EXPECTED, [*range(7, 48, 7), 48], ["grads"], 1e-4)
    fit(plain := network(), None, **DATA)
    assert_same_weights(model, plain)


@only_jax
def test_the_measurements_are_then_no_longer_called_on_the_host(monkeypatch):
    loss, calls = measurements.value("loss"), []
    monkeypatch.setattr(
        osc.State,
        "__getitem__",
        lambda state, key, read=osc.State.__getitem__: (calls.append(key), read(state, key))[1],
    )
    scope = watch(keys=[])
    scope.add_measurement("loss", osc.every(1), loss)
    fit(network(), scope, **DATA)
    assert_recorded(scope, EXPECTED, keys=["loss"])
    assert calls.count("loss") == 16 + 4  # The steps before it is compiled, and the last of each epoch.


def test_what_may_change_between_steps_is_not_fixed_in_the_step():
    thawed, count = ["out"], np.zeros(())
    scope = watch(keys=["loss"], static_state={"count": count})
    scope.add_measurement("count", osc.every(1), measurements.value("count"))
    other = watch(keys=[])
    other.add_measurement("norm", osc.every(1), measurements.norm("grads", paths=lambda x: x.split("/")[0] in thawed))

    def change(state):
        count[...], thawed[:] = 1, ["hidden"]
        return 0

    for one in (scope, other):
        count[...], thawed[:] = 0, ["out"]
        one.add_measurement("change", osc.at(30), change)
        fit(network(), one, **DATA)
    assert_recorded(scope, EXPECTED, keys=["loss"])
    assert list(scope.reporter.values["count"].values()) == [0] * 30 + [1] * 18
    for step, state in EXPECTED.items():
        grads = {path: x for path, x in state["grads"].items() if path.startswith("out" if step <= 30 else "hidden")}
        assert_close(other.reporter.values["norm"][step], norm(grads), 1e-4)


def test_arrays_on_every_step_stay_whole():
    fit(network(), scope := watch(), **DATA)
    assert_recorded(scope, EXPECTED, tolerance=1e-4)


def test_a_callback_that_may_stop_on_any_batch_still_leaves_the_last_gradients():
    scope = watch_scalars()
    fit(network(), scope, after=[OnBatch(30, lambda model: setattr(model, "stop_training", True))], **DATA)
    grads = scope.measure(measurement_list=["grad_norm"])["grad_norm"]
    assert {path: float(x) for path, x in grads.items()} == layer_norms(30)


def test_another_scope_on_the_same_model_gets_its_own_values():
    model, first, second = network(), watch_scalars(), watch(keys=["loss"])
    fit(model, first, **DATA)
    fit(model, second, **DATA)
    assert_recorded(second, train(batches(2, X[:23], Y[:23]) * 8), range(49, 97), ["loss"], 1e-4)
    assert set(second.reporter.values) == {"loss"} and max(first.reporter.steps["loss"]) == 48


@pytest.mark.parametrize("every_step", [measurements.value("loss"), measurements.norm("grads")])
@pytest.mark.parametrize("trigger", [osc.at_end(), osc.never()])
def test_after_an_interruption_the_last_gradients_and_updates_can_still_be_had(every_step, trigger):
    keys = ["grads", "updates"] if ON_JAX else ["grads"]  # On TensorFlow, updates are kept only for a due reader.
    scope = watch(trigger, keys)
    scope.add_measurement("each", osc.every(1), every_step)

    class Interrupt(keras.callbacks.Callback):
        """Is as unforeseen as Ctrl-C."""

        _never_stops = True

        def on_train_batch_begin(self, batch, logs=None):
            if scope.last_step == 30:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(network(), scope, before=[Interrupt()], **DATA)
    scope.record(measurement_list=keys)
    assert_recorded(scope, EXPECTED, [30], keys, 1e-4)


def test_a_users_wrapper_around_a_built_in_still_runs_on_every_step():
    loss, count, scope = measurements.value("loss"), itertools.count(1), watch(keys=[])
    scope.add_measurement("scaled", osc.every(1), functools.wraps(loss)(lambda state: loss(state) * next(count)))
    fit(network(), scope, **DATA)
    assert_close(scope.reporter.values["scaled"], {step: step * x["loss"] for step, x in EXPECTED.items()}, 1e-4)
