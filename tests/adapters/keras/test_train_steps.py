"""Gradient accumulation, steps of the model's own, and what cannot be had."""

import keras
import numpy as np
import pytest

import oscilloscope as osc
from oscilloscope.adapters.keras import KerasCallback
from tests.adapters.keras import custom
from tests.adapters.keras.reference import RATE, X, Y, batches, train
from tests.adapters.keras.support import (
    assert_close,
    assert_recorded,
    assert_unavailable,
    fit,
    network,
    of_unknown_length,
    only_jax,
    only_tensorflow,
    watch,
)


def accumulating(rate=RATE, parts=2):
    return keras.optimizers.SGD(rate, gradient_accumulation_steps=parts)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
def test_the_optimizer_accumulates(options):
    # Keras gives a schedule the number of micro-batches so far.
    schedule = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.9)
    scope = watch(osc.every(2) | osc.at_end())
    scope.add_measurement("x", osc.at(2), lambda s: s["batch"][0])
    fit(network(optimizer=accumulating(schedule), **options), scope, batch_size=2, epochs=1, steps_per_epoch=11)
    assert_recorded(scope, train(batches(4), rate=lambda step: RATE * 0.9 ** (2 * step - 1)), [2, 4, 5])
    assert_close(scope.reporter.values["x"][2], X[4:8])


def test_an_update_may_span_epochs_and_fits_and_hold_a_short_batch():
    model, scope = network(optimizer=accumulating()), watch()
    fit(model, scope, batch_size=10, epochs=3)
    fit(model, scope, batch_size=10)
    assert_recorded(scope, train(batches(10) * 4, parts=2))


def test_an_update_that_began_unwatched_is_skipped_with_a_warning(caplog):
    model, scope = network(optimizer=accumulating()), watch()
    fit(model, None, batch_size=8)
    fit(model, scope, batch_size=8)
    expected = train(batches(8) * 2, parts=2)
    assert_recorded(scope, expected, [3], ["loss", "grads"])
    assert_recorded(scope, expected, [2, 3], ["params"])
    assert "began before this fit" in caplog.text


@pytest.mark.oldest
@pytest.mark.parametrize("batch_size", [5, 6])
def test_accumulation_over_data_of_unknown_length(batch_size):
    # Before Keras 3.16, TensorFlow's optimizer takes the end of the data for a batch, which shifts its updates.
    fit(network(optimizer=accumulating()), scope := watch(), of_unknown_length(batches(batch_size)), None, epochs=2)
    values = scope.reporter.values
    assert max(values["grads"]) >= 4
    for step, grads in values["grads"].items():
        assert_close(values["updates"][step], {path: -RATE * grad for path, grad in grads.items()}, 1e-3)


def test_accumulation_with_several_steps_an_execution():
    scope = watch()
    fit(network(optimizer=accumulating(), steps_per_execution=3), scope, batch_size=2)
    assert_recorded(scope, train(batches(4)), [1, 3, 4, 6])


def test_accumulation_leaves_out_a_batch_that_loss_scaling_withheld():
    x = X.copy()
    x[2] = np.nan
    fit(network(optimizer=keras.optimizers.LossScaleOptimizer(accumulating())), scope := watch(), x, batch_size=2)
    assert_recorded(scope, train(batches(2)[:1] + batches(2)[2:], parts=2))


@pytest.mark.parametrize("options", [{"jit_compile": False}, {"jit_compile": True}, {"run_eagerly": True}])
def test_the_train_step_accumulates(options):
    model, scope = network(custom.Accumulating, **options), watch()
    for _ in range(2):
        fit(model, scope, batch_size=8, callback={"accumulation_steps": 2})
    assert_recorded(scope, train(batches(8) * 2, parts=2))


@pytest.mark.oldest
def test_an_untold_factor_is_an_error_and_not_a_stale_gradient():
    with pytest.raises(KeyError, match="accumulation_steps"):
        fit(network(custom.Accumulating), scope := watch(osc.at(2, 3), ["grads"]))
    assert scope.reporter.steps["grads"] == [2]


@pytest.mark.parametrize("cls", [custom.Custom, custom.ReturnsItsLoss, custom.NamedTracker, custom.UnlistedTracker])
def test_a_train_step_of_the_models_own(cls):
    fit(network(cls), scope := watch())
    assert_recorded(scope, train(batches(4)))


@only_tensorflow
def test_a_train_step_under_its_own_tf_function():
    import tensorflow as tf

    class Compiled(custom.NamedTracker):
        @tf.function
        def train_step(self, data):
            return self.tensorflow_step(data)

    fit(network(Compiled), scope := watch(), batch_size=10)
    assert_recorded(scope, train(batches(10)))


def test_what_a_train_step_hides_is_an_error_and_the_rest_works():
    fit(network(custom.Opaque), scope := watch(on_error="warn"))
    assert_recorded(scope, train(batches(4)), keys=["params", "updates"])
    assert scope.failures == {"loss": 6, "grads": 6, "learning_rate": 6}
    fit(network(custom.Opaque), scope := watch(osc.never()))
    assert_unavailable(scope, "grads", "did not hand gradients")
    assert_unavailable(scope, "loss", "does not show its loss")


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}])
@pytest.mark.parametrize("cls", [custom.Sums, custom.AveragesASum, custom.AveragesByHand, custom.TracksAMean])
def test_a_running_value_is_not_taken_for_the_loss(cls, options):
    fit(network(cls, **options), scope := watch(osc.never()))
    assert_unavailable(scope, "loss", "Pass the loss once to a keras.metrics.Mean named 'loss'")


def test_two_gradients_of_one_weight_are_an_error():
    fit(network(custom.AppliesTwice), scope := watch(osc.never()))
    assert_unavailable(scope, "grads", "more than once")


@pytest.mark.parametrize("per_execution", [1, 4])
def test_a_train_function_that_is_not_kerass(per_execution):
    class Moved(keras.Model):
        def make_train_function(self, force=False):
            super().make_train_function(force)
            original = self.train_function
            self.train_function = lambda *args: original(*args)

    scope = watch(osc.every(4) | osc.at_end(), ["params"])
    scope.add_measurement("grads", osc.never(), lambda s: s["grads"])
    fit(network(Moved, steps_per_execution=per_execution), scope)
    assert_recorded(scope, train(batches(4)), [4, 6], ["params"])
    assert_unavailable(scope, "grads", "train function of its own")


def test_a_keras_that_no_longer_builds_on_train_step(monkeypatch):
    def make_train_function(self, force=False):
        self.train_function = self.train_function or self._make_function(type(self).train_step.__get__(self))

    monkeypatch.setattr(keras.Model, "make_train_function", make_train_function)
    scope = watch(osc.every(3), ["params"])
    scope.add_measurement("loss", osc.never(), lambda s: s["loss"])
    fit(network(), scope)
    assert_recorded(scope, train(batches(4)), [3, 6], ["params"])
    assert_unavailable(scope, "loss", "did not build its train function")


@only_tensorflow
def test_another_backend(monkeypatch):
    class Elsewhere(KerasCallback):
        def on_epoch_begin(self, epoch, logs=None):
            with monkeypatch.context() as patch:
                patch.setattr(keras.config, "backend", lambda: "torch")
                super().on_epoch_begin(epoch, logs)

    scope = watch(osc.every(3), ["params"])
    scope.add_measurement("grads", osc.never(), lambda s: s["grads"])
    fit(network(), None, after=[Elsewhere(scope)])
    assert_recorded(scope, train(batches(4)), [3, 6], ["params"])
    assert_unavailable(scope, "grads", "not on torch")


@only_jax
def test_a_step_that_cannot_be_captured_still_trains():
    import jax

    class Mapped(custom.Custom):
        def update(self, optimizer, grads, weights):
            both = jax.vmap(lambda grads: self.optimizer.stateless_apply(optimizer, grads, weights))
            return jax.tree.map(lambda x: x[0], both(jax.tree.map(lambda x: x[None], grads)))

    scope = watch(osc.every(3), ["params"])
    scope.add_measurement("grads", osc.never(), lambda s: s["grads"])
    fit(network(Mapped), scope)
    assert_recorded(scope, train(batches(4)), [3, 6], ["params"])
    assert_unavailable(scope, "grads", "train_step")


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="MetricCallback"):
        KerasCallback({})
    with pytest.raises(ValueError, match="accumulation_steps"):
        KerasCallback(watch(), accumulation_steps=0)
    with pytest.raises(ValueError, match="start_step"):
        KerasCallback(watch(), start_step=-1)
    with pytest.raises(ValueError, match="contradicts"):
        fit(network(optimizer=accumulating()), watch(), callback={"accumulation_steps": 3})
    with pytest.raises(ValueError, match="share one scope"):
        fit(network(), scope := watch(), X, Y, after=[KerasCallback(scope)])
    with pytest.raises(ValueError, match="disagree"):
        fit(network(), None, after=[KerasCallback(watch(), accumulation_steps=factor) for factor in (2, 3)])


@only_tensorflow
def test_a_new_compile_leaves_nothing_of_the_last_in_gradients_under_a_condition():
    model = network(custom.Conditional, optimizer=keras.optimizers.SGD(0.0, loss_scale_factor=64.0))
    fit(model, watch(), batch_size=24)
    model.get_layer("hidden").trainable = False
    model.compile(keras.optimizers.SGD(RATE), "mse")
    fit(model, scope := watch(keys=["grads"]), batch_size=8)
    assert_recorded(scope, train(batches(8), frozen=["hidden/kernel", "hidden/bias"]), keys=["grads"])


@only_tensorflow
def test_branches_that_update_different_weights_are_an_error_and_not_a_stale_gradient():
    model = network(custom.Alternating)
    model.optimizer.build(model.trainable_variables)
    fit(model, scope := watch(osc.never()), batch_size=8)
    assert_unavailable(scope, "grads", "control flow")
