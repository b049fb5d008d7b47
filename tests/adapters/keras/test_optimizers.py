"""Several optimizers, this batch's own logs, and loops over `train_on_batch`."""

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters import keras as adapter
from tests.adapters.keras import custom
from tests.adapters.keras.reference import RATE, WEIGHTS, X, Y, batches, predict, train, train_in_turns
from tests.adapters.keras.support import (
    ON_JAX,
    OnBatch,
    assert_close,
    assert_recorded,
    assert_same_weights,
    assert_unavailable,
    dense,
    fit,
    network,
    only_tensorflow,
    watch,
)

if ON_JAX:
    import jax
else:
    import tensorflow as tf

KEYS = ("grads", "updates", "params", "batch_logs")


class Pair(keras.Optimizer):
    """On JAX, a step is given the variables of `model.optimizer`, which must therefore hold those of both."""

    def __init__(self, optimizers):
        super().__init__(0.0)
        self.parts = optimizers

    @property
    def variables(self):
        return [variable for part in self.parts for variable in part.variables]


class InTurns(keras.Model):
    """Updates "hidden" several times a batch and then "out", each with an optimizer and a mean of its own."""

    def compile(self, _, loss, repeats=1, compiled_loop=False, wrap=lambda optimizer: optimizer, **options):
        self.both = [wrap(keras.optimizers.SGD(rate, name=name)) for name, rate in [("first", 0.2), ("second", 0.1)]]
        for optimizer, layer in zip(self.both, self.layers[1:], strict=True):
            optimizer.build(layer.weights)
        super().compile(Pair(self.both) if ON_JAX else None, **options)
        self.repeats, self.compiled_loop = repeats, compiled_loop

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.means = [keras.metrics.Mean("hidden_loss"), keras.metrics.Mean("out_loss")]

    @property
    def metrics(self):
        return self.means

    def tensorflow_step(self, data):
        def update(index):
            optimizer, weights = self.both[index], self.layers[1 + index].weights
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                scaled = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(scaled, weights), weights)
            self.means[index].update_state(loss)

        if self.compiled_loop:
            tf.while_loop(lambda i: i < self.repeats, lambda i: (update(0), [i + 1])[1], [0])
        for _ in range(0 if self.compiled_loop else self.repeats):
            update(0)
        update(1)
        return {mean.name: mean.result() for mean in self.means}

    def jax_step(self, state, data):
        def update(index, carry):
            weights, slots, metrics = map(list, carry)
            optimizer, own = self.both[index], slice(2 * index, 2 * index + 2)

            def loss_of(weights):
                loss = keras.ops.mean((self.stateless_call(weights, [], data[0])[0] - data[1]) ** 2)
                with keras.StatelessScope(list(zip(optimizer.variables, slots[index], strict=True))):
                    return optimizer.scale_loss(loss), loss

            grads, loss = jax.grad(loss_of, has_aux=True)(weights)
            weights[own], slots[index] = optimizer.stateless_apply(slots[index], grads[own], weights[own])
            metrics[own] = self.means[index].stateless_update_state(metrics[own], loss)
            return weights, slots, metrics

        count = len(self.both[0].variables)
        carry = list(state[0]), [list(state[2][:count]), list(state[2][count:])], list(state[3])
        if self.compiled_loop:
            carry = jax.lax.fori_loop(0, self.repeats, lambda _, carry: update(0, carry), carry)
        for _ in range(0 if self.compiled_loop else self.repeats):
            carry = update(0, carry)
        weights, slots, metrics = update(1, carry)
        logs = {mean.name: mean.stateless_result(metrics[2 * i : 2 * i + 2]) for i, mean in enumerate(self.means)}
        return logs, (weights, state[1], slots[0] + slots[1], metrics)

    train_step = jax_step if ON_JAX else tensorflow_step


@pytest.mark.oldest
@pytest.mark.parametrize(
    "options",
    [
        {"repeats": 1, "run_eagerly": True},
        {"repeats": 3},
        {"repeats": 3, "compiled_loop": True},
        {"repeats": 2, "wrap": lambda optimizer: keras.optimizers.LossScaleOptimizer(optimizer, 8.0, 1)},
    ],
    ids=["eager", "unrolled", "loop", "scaled"],
)
def test_each_weight_has_its_last_gradient_and_each_mean_its_own_batch(options):
    scope = watch(osc.at(1, 3) | osc.at_end(), [*KEYS, "learning_rates"])
    scope.add_measurement("learning_rate", osc.never(), measurements.value("learning_rate"))
    model, plain = network(InTurns, **options), network(InTurns, **options)
    fit(model, scope, batch_size=6)
    assert_recorded(scope, train_in_turns(batches(6), options["repeats"]), [1, 3, 4], KEYS)
    assert_close(scope.reporter.values["learning_rates"][3], {"first": 0.2, "second": 0.1})
    assert_unavailable(scope, "learning_rate", "Read 'learning_rates'")
    if options["repeats"] == 3:
        fit(plain, None, batch_size=6)
        assert_same_weights(model, plain)


def test_an_alarm_on_one_loss_fires_on_the_batch_that_is_bad():
    scope, y = watch(keys=[]), Y.copy()
    y[9] = 1000
    scope.add_measurement("out_loss", osc.every(100), lambda state: state["batch_logs"]["out_loss"], compiled=True)
    scope.add_alarm("out_loss", osc.alarms.above(100), before=0, after=0, action=[])
    fit(network(InTurns), scope, X, y, steps_per_epoch=3)
    expected = train_in_turns(batches(4, X, y)[:3], 1)[3]["batch_logs"]["out_loss"]
    assert_close(scope.reporter.values["out_loss"], {3: expected}, 1e-4)


@only_tensorflow
def test_two_optimizers_that_accumulate():
    def accumulating(optimizer):
        return keras.optimizers.SGD(RATE, gradient_accumulation_steps=2)

    scope = watch(keys=["grads", "updates"])
    fit(network(InTurns, wrap=accumulating), scope, callback={"accumulation_steps": 2})
    for step, grads in scope.reporter.values["grads"].items():
        assert_close(scope.reporter.values["updates"][step], {path: -RATE * x for path, x in grads.items()}, 1e-3)
    assert list(scope.reporter.values["grads"][3]) == list(WEIGHTS)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_a_multi_optimizer_has_a_rate_for_each_part():
    slow, fast = keras.optimizers.SGD(0.0, name="slow"), keras.optimizers.SGD(RATE, name="fast")
    optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(fast, {"hidden/.*": slow}))
    fit(network(optimizer=optimizer), scope := watch(osc.at(1), ["grads", "learning_rates"]))
    assert_recorded(scope, train(batches(4)), [1], ["grads"])
    assert scope.reporter.values["learning_rates"][1] == pytest.approx({"slow": 0, "fast": RATE})


@pytest.mark.oldest
@pytest.mark.parametrize("parts", [1, 2])
def test_the_batch_logs_of_a_plain_model_have_its_compiled_means(parts):
    optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=parts if parts > 1 else None, name="sgd")
    model = network(optimizer=optimizer, metrics=["mae", keras.metrics.RootMeanSquaredError()])
    fit(model, scope := watch(osc.at(2), ["batch_logs", "learning_rates"]))
    states, rows = train(batches(4), parts=parts), slice(4 * parts, 8 * parts)
    error = np.abs(predict(states[1]["params"], X[rows])[1] - Y[rows]).mean()
    assert_close(scope.reporter.values["batch_logs"][2], {"loss": states[2]["loss"], "mae": error})
    assert_close(scope.reporter.values["learning_rates"][2], {"sgd": RATE})


@pytest.mark.oldest
def test_the_batch_logs_have_the_loss_of_each_output():
    inputs = keras.Input((3,))
    hidden = dense("hidden")(inputs)
    model = keras.Model(inputs, [hidden, dense("out")(hidden)])
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mse"])
    fit(model, scope := watch(osc.at(2), ["batch_logs"]), X, [np.zeros((24, 4), "float32"), Y])
    hidden, out = predict(WEIGHTS, X[4:8])
    losses = {"hidden_loss": np.mean(hidden**2), "out_loss": np.mean((out - Y[4:8]) ** 2)}
    assert scope.reporter.values["batch_logs"][2] == pytest.approx({"loss": sum(losses.values()), **losses}, rel=1e-5)


def test_a_logged_scalar_is_in_the_batch_logs_unless_it_may_be_a_running_value():
    class Logs(custom.OwnFormula):
        def report(self, loss):
            return {"d_loss": loss}

    class Runs(custom.Sums):
        def report(self, loss):
            return {"d_loss": super().report(loss)["loss"] / 6}

    fit(network(Logs), scope := watch(osc.at(2), ["batch_logs"]))
    assert_close(scope.reporter.values["batch_logs"][2], {"d_loss": train(batches(4))[2]["loss"]})
    fit(network(Runs), scope := watch(osc.never(), ["batch_logs"]))
    assert_unavailable(scope, "batch_logs", "keras.metrics.Mean")


@pytest.mark.oldest
@pytest.mark.parametrize("parts", [1, 2])
def test_train_on_batch_records_and_returns_what_it_would(parts):
    def make():
        return network(optimizer=keras.optimizers.SGD(RATE, gradient_accumulation_steps=parts if parts > 1 else None))

    model, plain, scope = make(), make(), watch(osc.at(2) | osc.at_end())
    train_on_batch = adapter.watch(model.train_on_batch, scope)
    for x, y in batches(4):
        assert train_on_batch(x, y=y, return_dict=True) == plain.train_on_batch(x, y, return_dict=True)
    scope.finish()
    assert_recorded(scope, train(batches(4), parts=parts), [2, 6 // parts])
    assert_same_weights(model, plain)


def test_train_on_batch_goes_on_after_a_fit_an_error_and_a_compile():
    model, scope, data = network(), watch(), batches(4)
    train_on_batch = adapter.watch(model.train_on_batch, scope)
    train_on_batch(*data[0])
    fit(model, scope, X[4:12], Y[4:12])
    with pytest.raises(Exception, match=r"(?i)incompatible"):
        train_on_batch(np.ones((4, 9), "float32"), Y[:4])
    train_on_batch(*data[3])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    train_on_batch(*data[4])
    assert_recorded(scope, train(data[:5]))
    assert "make_train_function" not in vars(model)


def test_train_on_batch_with_several_optimizers():
    train_on_batch = adapter.watch(network(InTurns).train_on_batch, scope := watch(keys=KEYS))
    for batch in batches(12):
        train_on_batch(*batch)
    assert_recorded(scope, train_in_turns(batches(12), 1), keys=KEYS)


def test_only_train_on_batch_is_taken():
    with pytest.raises(TypeError, match="For `fit` use KerasCallback"):
        adapter.watch(network().fit, watch())
    with pytest.raises(TypeError, match="MetricCallback"):
        adapter.watch(network().train_on_batch, {})


@pytest.mark.parametrize(("frequency", "crashes", "held"), [("epoch", [9], 6), (4, [9, 1], 8), (4, [5, 5], 8)])
def test_the_run_rewinds_with_a_backup_though_the_models_own_optimizer_is_never_applied(frequency, crashes, held):
    def attempt(*more):
        model, backup = network(InTurns), keras.callbacks.BackupAndRestore("backup", frequency)
        fit(model, scope, epochs=2, before=[backup], after=more)

    def crash(_):
        raise InterruptedError

    scope = watch(keys=["params"])
    for batches_run in crashes:
        with pytest.raises(InterruptedError):
            attempt(OnBatch(batches_run, crash))
    before = len(scope.reporter.steps["params"])
    attempt()
    assert scope.reporter.steps["params"][before] == held + 1
    data = batches(4) * 2 if crashes[0] > 6 else batches(4)[:4] * 2
    expected = train_in_turns([*data[:held], batches(4)[0]], 1)[held + 1]["params"]
    assert_close(scope.reporter.values["params"][held + 1], expected)
