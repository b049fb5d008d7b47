"""Steps in the shapes that Keras's guides and examples teach, old and new, which know nothing of this library."""

import keras
import numpy as np
import pytest

import oscilloscope as osc
from oscilloscope.adapters.keras import evaluate
from tests.adapters.keras import reference
from tests.adapters.keras.reference import RATE, X, Y, batches, train
from tests.adapters.keras.support import (
    ON_JAX,
    assert_close,
    assert_recorded,
    assert_same_weights,
    assert_unavailable,
    fit,
    network,
    only_jax,
    only_tensorflow,
    watch,
)

if ON_JAX:
    import jax
else:
    import tensorflow as tf

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")
EAGER = {"run_eagerly": True}


def results(model):
    return {metric.name: metric.result() for metric in model.metrics}


def descend(model, tape, loss):
    grads = tape.gradient(loss, model.trainable_variables)
    model.optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))


class Keras2Guide(keras.Model):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compiled_loss(y, predicted, sample_weight=weights, regularization_losses=self.losses)
        descend(self, tape, loss)
        self.compiled_metrics.update_state(y, predicted, sample_weight=weights)
        return results(self)

    def test_step(self, data):
        x, y = data
        predicted = self(x, training=False)
        self.compiled_loss(y, predicted)
        self.compiled_metrics.update_state(y, predicted)
        return results(self)


def step_that(log, loss_of=lambda model, y, predicted: model.compute_loss(y=y, y_pred=predicted), times=None):
    """A model class whose steps end in `log(model, y, predicted, loss)`. `times` scales what is differentiated."""

    class Model(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                predicted = self(x, training=True)
                loss = loss_of(self, y, predicted)
                target = loss if times is None else loss * times
            descend(self, tape, target)
            return log(self, y, predicted, loss)

        def test_step(self, data):
            predicted = self(data[0])
            return log(self, data[1], predicted, loss_of(self, data[1], predicted))

    return Model


def as_the_guide(model, y, predicted, loss):
    for metric in model.metrics:
        if metric.name == "loss":
            metric.update_state(loss)
        else:
            metric.update_state(y, predicted)
    return results(model)


def as_the_deprecation_warning(model, y, predicted, loss):
    for metric in model.metrics:
        metric.update_state(y, predicted)
    return results(model)


def as_the_shim(model, y, predicted, loss):
    for metric in model.metrics:
        metric.update_state(*([predicted] if isinstance(metric, keras.metrics.Mean) else [y, predicted]))
    return results(model)


def through_the_shim(model, y, predicted, loss):
    model.compiled_metrics.update_state(y, tf.nn.softmax(predicted))
    return results(model)


def with_both(model, y, predicted, loss):
    model.metrics[0].update_state(loss)
    return through_the_shim(model, y, predicted, loss)


def without_tracking(model, y, predicted, loss):
    return model.compute_metrics(None, y, predicted)


def as_it_is(model, y, predicted, loss):
    return {"loss": tf.reduce_mean(loss), "error": model.compute_metrics(None, y, predicted).get("mae", 0.0)}


def by_formula(model, y, predicted):
    return tf.reduce_mean((y - predicted) ** 2)


def by_example(model, y, predicted):
    return keras.losses.mean_squared_error(y, predicted)


def by_object(model, y, predicted):
    return keras.losses.MeanSquaredError()(y, predicted)


@only_tensorflow
@pytest.mark.oldest
@pytest.mark.parametrize("options", [{}, EAGER, {"jit_compile": True}])
def test_compiled_metrics_do_not_make_the_mean_prediction_the_loss(options):
    inputs = keras.Input((1,))
    model = Keras2Guide(inputs, keras.layers.Dense(1, use_bias=False)(inputs))
    model.set_weights([np.array([[-2.0]])])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"], **options)
    history = fit(model, scope := watch(keys=["loss"]), np.ones((8, 1)), np.ones((8, 1))).history
    assert history["loss"] == [-2]
    assert scope.reporter.values["loss"] == {1: 9, 2: 9}


@only_tensorflow
def test_compiled_metrics_with_sample_weights():
    weights = np.linspace(0.2, 2, len(X), dtype="float32")
    fit(model := network(Keras2Guide), scope := watch(), sample_weight=weights)
    fit(plain := network(Keras2Guide), None, sample_weight=weights)
    assert_recorded(scope, train(batches(4, X, Y, weights)))
    assert_same_weights(model, plain)


@only_tensorflow
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (step_that(as_the_guide), {}),
        (step_that(as_the_guide, by_formula), {}),
        (step_that(as_the_deprecation_warning), {}),
        (step_that(as_the_shim), EAGER),
        (step_that(through_the_shim, by_object), {}),
        (step_that(with_both, by_formula), {}),
        (step_that(without_tracking), {}),
        (step_that(as_it_is, by_formula), {}),
        (step_that(as_it_is, by_formula), EAGER),
    ],
)
def test_the_loss_is_the_true_one(cls, options):
    fit(network(cls, metrics=["mae"], **options), scope := watch(), batch_size=10)
    assert_recorded(scope, train(batches(10)))


@only_tensorflow
@pytest.mark.parametrize("log", [as_the_guide, as_it_is])
def test_a_loss_for_each_example_is_averaged(log):
    # The tape sums it.
    fit(network(step_that(log, by_example, times=1 / 4)), scope := watch())
    assert_recorded(scope, train(batches(4)))


@only_tensorflow
@pytest.mark.parametrize(
    "cls",
    [
        step_that(through_the_shim, by_formula),
        step_that(as_the_shim, by_formula),
        step_that(as_the_deprecation_warning, by_formula),
        # As in a distiller, the result of compute_loss is not all that is minimised.
        step_that(through_the_shim, times=0.5),
    ],
)
def test_where_nothing_else_shows_the_loss_it_is_refused(cls):
    fit(network(cls), scope := watch(osc.never()))
    assert_unavailable(scope, "loss", "gives labels or predictions.*Mean named 'loss'")


@only_tensorflow
def test_compiled_metrics_in_a_step_under_its_own_tf_function(caplog):
    class Compiled(Keras2Guide):
        train_step = tf.function(Keras2Guide.train_step)
        test_step = tf.function(Keras2Guide.test_step)

    scope = watch(keys=["grads"])
    scope.add_measurement("loss", osc.never(), lambda s: s["loss"])
    scope.add_measurement("test", osc.at_end(), evaluate(X, Y))
    fit(network(Compiled, metrics=["mae"]), scope, validation_data=(X, Y), validation_batch_size=32)
    assert_recorded(scope, train(batches(4)), keys=["grads"])
    assert_unavailable(scope, "loss", "gives labels or predictions")
    assert list(scope.reporter.values["test"][6]) == ["mae"]


@only_tensorflow
def test_a_running_mean_in_a_function_that_was_traced_before_is_refused():
    mean = keras.metrics.Mean()

    @tf.function
    def track(loss):
        mean.update_state(loss)
        return mean.result()

    track(tf.constant(0.0))
    fit(network(step_that(lambda model, y, _, loss: {"loss": track(loss)}, by_formula)), scope := watch(osc.never()))
    assert_unavailable(scope, "loss", "may be a running mean")


@only_tensorflow
def test_an_eager_step_with_a_compiled_loss_function():
    cls = step_that(as_it_is, tf.function(lambda model, y, predicted: model.compute_loss(y=y, y_pred=predicted)))
    fit(network(cls, **EAGER), scope := watch())
    assert_recorded(scope, train(batches(4)))


@only_tensorflow
def test_a_tracked_loss_that_was_scaled_is_unscaled():
    cls = step_that(as_the_guide, lambda model, *pair: model.optimizer.scale_loss(by_formula(model, *pair)))
    fit(network(cls, optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 64.0)), scope := watch())
    assert_recorded(scope, train(batches(4)))


@only_tensorflow
def test_a_root_mean_square_is_not_recorded_as_its_square():
    root = keras.metrics.RootMeanSquaredError(name="loss")

    def log(model, y, predicted, loss):
        root.update_state(y, predicted)
        return {"loss": root.result()}

    cls = step_that(log, lambda *arguments: tf.sqrt(by_formula(*arguments)))
    fit(network(cls), scope := watch(osc.never()))
    assert_unavailable(scope, "loss", "does not show its loss")


@only_tensorflow
def test_two_optimizers_give_gradients_but_no_one_loss_or_rate():
    class Adversarial(keras.Model):
        def compile(self, *args, **kwargs):
            super().compile()
            self.optimizers = [keras.optimizers.SGD(RATE), keras.optimizers.SGD(RATE)]

        def train_step(self, data):
            losses, grads = {}, []
            for name in ("hidden", "out"):
                with tf.GradientTape() as tape:
                    losses[f"{name}_loss"] = by_object(self, data[1], self(data[0]))
                weights = self.get_layer(name).trainable_weights
                grads.append((tape.gradient(losses[f"{name}_loss"], weights), weights))
            for optimizer, pair in zip(self.optimizers, grads, strict=True):
                optimizer.apply(*pair)
            return losses

    fit(network(Adversarial), scope := watch(on_error="warn"))
    assert_recorded(scope, train(batches(4)), keys=["grads", "params", "updates"])
    assert scope.failures == {"loss": 6, "learning_rate": 6}


def evaluated(cls, batch_size):
    """What `evaluate` records after three steps, and the errors of the predictions then."""
    scope = watch(keys=[])
    scope.add_measurement("test", osc.at(2, 3), evaluate(X, Y, batch_size=batch_size))
    fit(network(cls, metrics=["mae"]), scope, batch_size=8)
    return scope.reporter.values["test"][3], reference.predict(train(batches(8))[3]["params"], X)[1] - Y


@only_tensorflow
@pytest.mark.parametrize(("log", "batch_size"), [(as_the_guide, 8), (as_it_is, 24)])
def test_evaluate_gives_the_loss_of_a_test_step_of_the_models_own(log, batch_size):
    values, error = evaluated(step_that(log), batch_size)
    assert_close(values["loss"], np.mean(error**2))


@only_tensorflow
@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Keras2Guide, "gives labels or predictions"),
        (step_that(without_tracking), "does not average"),
        (step_that(lambda *arguments: without_tracking(*arguments) | {"loss": arguments[-1]}), "does not average"),
    ],
)
def test_evaluate_leaves_out_a_loss_that_is_none_and_says_so_once(cls, reason, caplog):
    values, error = evaluated(cls, 8)
    assert "loss" not in values
    assert_close(values["mae"], np.mean(abs(error)))
    assert caplog.text.count(reason) == 1


class JaxGuide(keras.Model):
    """Updates each metric through its stateless methods."""

    def arguments_for(self, metric, y, predicted, loss):
        return (loss,) if metric.name == "loss" else (y, predicted)

    def loss_and_updates(self, weights, others, x, y):
        predicted, others = self.stateless_call(weights, others, x, training=True)
        return self.compute_loss(x, y, predicted), (predicted, others)

    def log(self, variables, y, predicted, loss):
        logs, updated = {}, []
        for metric in self.metrics:
            own = variables[len(updated) : len(updated) + len(metric.variables)]
            own = metric.stateless_update_state(own, *self.arguments_for(metric, y, predicted, loss))
            result = metric.stateless_result(own)
            logs |= result if isinstance(result, dict) else {metric.name: result}
            updated += own
        return logs, updated

    def train_step(self, state, data):
        weights, others, optimizer, metrics = state
        (loss, (predicted, others)), grads = jax.value_and_grad(self.loss_and_updates, has_aux=True)(
            weights, others, *data
        )
        weights, optimizer = self.optimizer.stateless_apply(optimizer, grads, weights)
        logs, metrics = self.log(metrics, data[1], predicted, loss)
        return logs, (weights, others, optimizer, metrics)

    def test_step(self, state, data):
        weights, others, metrics = state
        loss, (predicted, others) = self.loss_and_updates(weights, others, *data)
        logs, metrics = self.log(metrics, data[1], predicted, loss)
        return logs, (weights, others, metrics)


@only_jax
@pytest.mark.oldest
def test_the_guide_for_jax():
    fit(network(JaxGuide, metrics=["mae"]), scope := watch(), batch_size=10)
    assert_recorded(scope, train(batches(10)))
    values, error = evaluated(JaxGuide, 8)
    assert_close(values, {"loss": np.mean(error**2), "mae": np.mean(abs(error))})


@only_jax
def test_a_loop_that_gives_every_metric_the_labels_on_jax():
    class Loop(JaxGuide):
        def arguments_for(self, metric, y, predicted, loss):
            return y, predicted

    fit(network(Loop), scope := watch(osc.never()))
    assert_unavailable(scope, "loss", "gives labels or predictions")
    assert list(evaluated(Loop, 8)[0]) == ["mae"]
