"""`at_last_step()` where `fit` cannot tell which step will be its last."""

import contextlib

import keras
import numpy as np
import pytest

import oscilloscope as osc
from tests.adapters.keras import reference
from tests.adapters.keras.reference import RATE, X, Y
from tests.adapters.keras.support import (
    OnBatch,
    assert_recorded,
    assert_same_weights,
    assert_unavailable,
    fit,
    network,
    of_unknown_length,
    only_jax,
    watch,
)

pytestmark = pytest.mark.oldest
LAST = osc.at(1000) | osc.at_last_step()
LEFT = ("loss", "learning_rate", "params")


def stop(model):
    model.stop_training = True


def interrupt(model):
    raise KeyboardInterrupt


@pytest.mark.parametrize("end", [stop, interrupt])
@pytest.mark.parametrize(
    ("options", "parts", "calls", "last"),
    [({}, 1, 5, 5), ({"steps_per_execution": 3}, 1, 2, 6), ({"run_eagerly": True}, 1, 5, 5), ({}, 2, 6, 3)],
    ids=["plain", "executions", "eager", "accumulated"],
)
def test_a_fit_that_is_cut_short_leaves_its_last_loss_and_rate(end, options, parts, calls, last):
    def model():
        rate = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)
        sgd = keras.optimizers.SGD(rate, gradient_accumulation_steps=parts if parts > 1 else None)
        return network(optimizer=sgd, **options)

    def decaying(step):
        return RATE / 2 ** (parts * step - 1)  # Keras's schedules count batches.

    watched, plain, scope = model(), model(), watch(LAST, LEFT)
    for one, its_scope in ((watched, scope), (plain, None)):
        with contextlib.suppress(KeyboardInterrupt):
            fit(one, its_scope, batch_size=2, after=[OnBatch(calls, end)])
    scope.finish()
    assert_recorded(scope, reference.train(reference.batches(2), rate=decaying, parts=parts), [last], LEFT)
    assert_same_weights(watched, plain)


def test_the_loss_of_unequal_micro_batches_is_weighted_and_no_part_of_the_gradients_is_given():
    data = [(X[start:end], Y[start:end]) for start, end in [(0, 4), (4, 8), (8, 15), (15, 16)]]
    model = network(optimizer=keras.optimizers.SGD(RATE, gradient_accumulation_steps=2))
    fit(model, scope := watch(LAST, ["loss"]), of_unknown_length(data), None)
    scope.add_measurement("grads", osc.never(), lambda state: state["grads"])
    assert_recorded(scope, reference.train(data, parts=2), [2], ["loss"])
    assert_unavailable(scope, "grads", "not captured")


@pytest.mark.parametrize("per_execution", [1, 4, 8])
def test_data_of_unknown_length_leaves_the_loss_and_from_the_second_epoch_all(per_execution):
    data = reference.batches(4)
    expected = reference.train(2 * data)
    once, twice = watch(LAST, LEFT), watch(LAST)
    fit(network(steps_per_execution=per_execution), once, of_unknown_length(data), None)
    fit(network(steps_per_execution=per_execution), twice, of_unknown_length(data), None, epochs=2)
    assert_recorded(once, expected, [6], LEFT)
    assert_recorded(twice, expected, [12])


@pytest.mark.parametrize("key", ["grads", "updates"])
def test_a_measurement_that_failed_before_it_read_an_entry_still_gets_it(key):
    def late(state):
        if state["step"] == 2:
            raise ValueError("Not yet.")
        return state[key]

    scope = watch(keys=(), on_error="warn")
    scope.add_measurement(key, osc.every(2) | osc.at_last_step(), late, compiled=True)
    fit(network(), scope, batch_size=2)
    assert_recorded(scope, reference.train(reference.batches(2)), range(4, 13, 2), [key])


def test_a_users_measurement_may_begin_to_read_the_gradients_late():
    scope = watch(keys=())
    scope.add_measurement(
        "grads", osc.every(2) | LAST, lambda state: state["grads"] if state["step"] > 3 else None, compiled=True
    )
    fit(network(), scope, batch_size=2)
    assert_recorded(scope, reference.train(reference.batches(2)), range(4, 13, 2), ["grads"])


@only_jax
def test_a_step_that_cannot_be_observed_trains_as_it_would(caplog):
    class Shy(keras.Model):
        def train_step(self, state, data):
            if "compute_loss" in vars(self):
                raise RuntimeError("Watched.")
            return super().train_step(state, data)

    scope = watch(LAST, ["params"])
    fit(network(Shy), scope)
    np.testing.assert_allclose(
        scope.reporter.values["params"][6]["out/bias"],
        reference.train(reference.batches(4))[6]["params"]["out/bias"],
        1e-5,
    )
    assert caplog.text.count("Training goes on, but capturing the model's train_step failed") == 1
