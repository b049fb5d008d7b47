"""Training, and what Keras itself shows of it, are as without the callback."""

import gc
import weakref

import keras
import numpy as np
import pytest

import oscilloscope as osc
from oscilloscope.adapters.keras import KerasCallback, evaluate
from tests.adapters.keras import reference
from tests.adapters.keras.reference import X, Y, batches, train
from tests.adapters.keras.support import (
    ON_JAX,
    OnBatch,
    assert_close,
    assert_recorded,
    assert_same_weights,
    fit,
    network,
    of_unknown_length,
    only_jax,
    only_tensorflow,
    watch,
)


class Noise(keras.layers.Layer):
    def call(self, x):
        import tensorflow as tf

        return x + tf.random.normal(tf.shape(x))

    def compute_output_shape(self, shape):
        return shape


class AlwaysDrops(keras.layers.Dropout):
    def call(self, x, training=False):
        return super().call(x, training=True)


def stochastic(layer=lambda: keras.layers.Dropout(0.3), **options):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.BatchNormalization(), layer(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam", "mse", metrics=["mae"], **options)
    return model


@pytest.mark.parametrize(
    "options",
    [{"jit_compile": True}, {"jit_compile": False}, {"steps_per_execution": 3}],
    ids=["jit", "no_jit", "three"],
)
def test_dropout_and_batch_norm_end_bit_identical(options):
    plain = stochastic(**options)
    history = fit(plain, None, epochs=3, batch_size=5, shuffle=True).history
    model, scope = stochastic(**options), watch(osc.every(2))
    assert fit(model, scope, epochs=3, batch_size=5, shuffle=True).history == history
    assert_same_weights(model, plain)
    assert len(scope.reporter.steps["grads"]) >= 6


@only_tensorflow
@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 4}, {"run_eagerly": True}])
@pytest.mark.oldest
def test_the_tf_random_stream_goes_on_across_fits_with_and_without_the_callback(options):
    def three_fits(scope):
        model = stochastic(Noise, **options)
        for one in (scope, scope, None):
            fit(model, one, batch_size=5)
        return model, model.train_on_batch(X[:5], Y[:5])

    (model, logs), (plain, plain_logs) = three_fits(scope := watch(osc.every(2))), three_fits(None)
    assert_same_weights(model, plain)
    assert logs == plain_logs and len(scope.reporter.steps["grads"]) >= 3


@only_tensorflow
@pytest.mark.oldest
def test_a_tf_random_stream_that_began_without_the_callback_is_not_restarted():
    def two_fits(scope):
        model = stochastic(Noise)
        fit(model, None)
        fit(model, scope)
        return model

    assert_same_weights(two_fits(scope := watch(osc.never())), two_fits(None))
    with pytest.raises(KeyError, match="Compile it again"):
        scope.measure(measurement_list=["grads"])


def test_kerass_own_dropout_is_captured_after_a_fit_without_the_callback():
    def two_fits(scope):
        model = stochastic()
        fit(model, None)
        fit(model, scope)
        return model

    assert_same_weights(two_fits(scope := watch(osc.every(3))), two_fits(None))
    assert scope.reporter.steps["grads"] == [9, 12]


def test_tracing_the_step_counts_as_compilation():
    before = osc.arrays.compile_seconds()
    fit(network(), watch(keys=[]))
    assert osc.arrays.compile_seconds() > before


class Logs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append(dict(logs))

    on_epoch_end = on_test_batch_end = on_train_batch_end


def test_evaluating_mid_epoch_leaves_logs_history_and_random_state_untouched(capsys):
    def run(scope):
        model = stochastic(lambda: AlwaysDrops(0.3) if ON_JAX else keras.Sequential([AlwaysDrops(0.3), Noise()]))
        history = fit(model, scope, epochs=2, validation_data=(X, Y), after=[logs := Logs()], verbose=2).history
        return model, history, logs.seen, [line.partition("/step")[2] for line in capsys.readouterr().out.splitlines()]

    scope = watch(osc.every(2), ["params"])
    scope.add_measurement("test", osc.every(2) | osc.epoch_end(), evaluate(X[:8], Y[:8]))
    scope.add_measurement("own", osc.every(3), lambda s: s["model"].evaluate(X[:8], Y[:8], verbose=0)[0])
    (model, *shown), (plain, *expected) = run(scope), run(None)
    assert shown == expected and "val_mae" in shown[2][1]
    assert_same_weights(model, plain)
    assert scope.reporter.steps["own"] == [3, 6, 9, 12]


@pytest.mark.oldest
def test_measurements_that_use_the_model_see_this_steps_weights():
    model, scope = network(metrics=["mae"]), watch(osc.every(2))
    scope.add_measurement("closure", osc.every(2), lambda s: model.predict(X[:2], verbose=0))
    scope.add_measurement("test", osc.every(2), evaluate(X[:7], Y[:7], batch_size=4))
    scope.add_measurement("kernel", osc.every(2), lambda s: s["params"]["out/kernel"])
    fit(model, scope)
    expected = train(batches(4))
    assert_recorded(scope, expected, [2, 4, 6])
    for step in (2, 4, 6):
        error = reference.predict(expected[step]["params"], X[:7])[1] - Y[:7]
        assert_close(scope.reporter.values["test"][step], {"loss": np.mean(error**2), "mae": np.mean(abs(error))})
        assert_close(scope.reporter.values["closure"][step], error[:2] + Y[:2])
        assert_close(scope.reporter.values["kernel"][step], expected[step]["params"]["out/kernel"])


@pytest.mark.oldest
def test_a_short_batch_is_compiled_after_a_measurement_has_used_the_model():
    scope = watch(osc.at(1), ["params"])
    scope.add_measurement("test", osc.at(1), evaluate(X, Y))
    fit(model := network(), scope, of_unknown_length(batches(10)), None)
    assert_close({weight.path: weight.numpy() for weight in model.weights}, train(batches(10))[3]["params"])


def test_evaluate_refuses_data_that_would_be_used_up():
    with pytest.raises(TypeError, match="used up"):
        evaluate(iter(batches(4)))


def test_two_callbacks_on_one_model():
    first, second = watch(osc.every(2)), watch(osc.every(3))
    fit(network(), first, after=[KerasCallback(second, start_step=100)])
    expected = train(batches(4))
    assert_recorded(first, expected, [2, 4, 6])
    assert_recorded(second, {100 + step: state for step, state in expected.items()}, [102, 105])


def test_saving_during_and_after():
    model, scope = network(), watch()
    scope.add_measurement("saved", osc.at(2), lambda s: s["model"].save("inside.keras") or 1)
    fit(model, scope, after=[keras.callbacks.ModelCheckpoint("during.keras", save_freq=4)])
    model.save("after.keras")
    expected = train(batches(4))
    for name, step in {"inside": 2, "during": 4, "after": 6}.items():
        loaded = keras.saving.load_model(f"{name}.keras")
        assert_close({weight.path: weight.numpy() for weight in loaded.weights}, expected[step]["params"])
    assert_recorded(scope, expected)


def fail(error):
    def action(_):
        raise error

    return action


@pytest.mark.parametrize("source", ["measurement", "begin", "end"])
def test_an_exception_keeps_the_records_and_leaves_the_model_as_keras_would(source):
    model, scope, other = network(), watch(), watch()
    if source == "measurement":
        error, after = ZeroDivisionError, []
        scope.add_measurement("bad", osc.at(3), fail(error))
    else:
        error = KeyboardInterrupt
        after = [OnBatch(3, fail(error), source)]
    with pytest.raises(error):
        fit(model, scope, after=[KerasCallback(other), *after])
    expected = train(batches(4)[:3] + batches(4)[:1] + batches(4))
    assert_close({weight.path: weight.numpy() for weight in model.weights}, expected[3]["params"])
    assert not {"train_step", "evaluate", "compute_loss"} & set(vars(model))
    assert keras.metrics.Mean.update_state.__module__.startswith("keras.")
    assert not {"apply", "update_state"} & (set(vars(model.optimizer)) | set(vars(model.metrics[0])))
    model.train_on_batch(*batches(4)[0])
    fit(model, None)
    assert_close({weight.path: weight.numpy() for weight in model.weights}, expected[10]["params"])
    assert_recorded(scope, expected, [1, 2, 3])
    assert_recorded(other, expected, [1, 2, 3])


def test_the_model_does_not_keep_the_scope_alive_nor_the_library_the_model():
    model, scope = network(), watch()
    fit(model, scope)
    scope, optimizer = weakref.ref(scope), weakref.ref(model.optimizer)
    gc.collect()
    assert scope() is None
    del model
    gc.collect()
    assert optimizer() is None


def test_the_step_is_traced_a_bounded_number_of_times():
    traces = []

    class Counting(keras.Model):
        def train_step(self, *args):
            traces.append(1)
            return super().train_step(*args)

    fit(network(Counting), None)
    plain, model = len(traces), network(Counting)
    for _ in range(2):
        fit(model, scope := watch(osc.every(4)), epochs=2)
    assert len(traces) - plain == (2 * plain if ON_JAX else plain)
    assert_recorded(scope, train(batches(4) * 4), [16, 20, 24])


@only_jax
def test_kerass_asynchronous_dispatch_stays_on():
    assert keras.callbacks.CallbackList([KerasCallback(watch())])._async_train


@pytest.mark.oldest
def test_a_model_still_tracks_the_layers_that_are_set_during_and_after_fit():
    class Attaching(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            setattr(self.model, f"extra{batch}", {"layer": keras.layers.Identity(name=f"extra{batch}")})

    class Scale(keras.Model):
        def build(self, shape):
            self.w = self.add_weight(())

        def call(self, x):
            return self.w * x

    model, x = Scale(), np.ones((2, 1), "float32")
    model(x)
    model.compile("sgd", "mse")
    model._tracker.unlock()
    model.fit(x, x, batch_size=1, verbose=0, callbacks=[KerasCallback(osc.MetricCallback()), Attaching()])
    model.later = [keras.layers.Identity(name="later")]
    assert [layer.name for layer in model.layers] == ["extra0", "extra1", "later"]
    assert "track" not in vars(model._tracker)


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_trigger_that_raises_before_an_epochs_first_step_leaves_the_weights(epoch):
    def failing(step):
        if step == 6 * epoch + 1:
            raise ZeroDivisionError
        return False

    def set_weights(number, logs):
        model.set_weights([np.full_like(x, number) for x in model.get_weights()])

    model, before = network(), [keras.callbacks.LambdaCallback(on_epoch_begin=set_weights)]
    with pytest.raises(ZeroDivisionError):
        fit(model, watch(failing, ["loss"]), epochs=2, before=before)
    assert all((x == epoch).all() for x in model.get_weights())
