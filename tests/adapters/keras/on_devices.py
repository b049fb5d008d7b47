"""Data parallelism on four CPU devices. They must be set up first, so test_processes.py runs this on its own."""

import contextlib

import keras
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.keras import evaluate
from tests.adapters.keras import custom, reference, test_guides, test_weighting
from tests.adapters.keras.reference import RATE, X, Y, batches, inside, train
from tests.adapters.keras.support import (
    ON_JAX,
    assert_close,
    assert_inside,
    assert_recorded,
    assert_same_weights,
    assert_unavailable,
    fit,
    network,
    only_jax,
    only_tensorflow,
    watch,
    watch_inside,
)

if ON_JAX:
    import jax

    jax.config.update("jax_num_cpu_devices", 4)
else:
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
    )
    # The collectives of a second strategy would clash with those of the first.
    STRATEGY = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(4)])


@contextlib.contextmanager
def parallel(count=4):
    if ON_JAX:
        with keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu")[:count]).scope():
            yield
    else:
        with STRATEGY.scope():
            yield


@pytest.mark.parametrize("per_execution", [1, 3])
def test_the_loss_and_gradient_are_those_of_the_global_batch(per_execution):
    scope = watch()
    scope.add_measurement("norm", osc.every(1), measurements.norm("grads"))
    scope.add_measurement("x", osc.every(1), lambda s: s["batch"][0])
    scope.add_measurement("loss_fun", osc.at(3), lambda s: s["loss_fun"](s["params"], (X, Y)))
    with parallel():
        model = network(steps_per_execution=per_execution)
        fit(model, scope, batch_size=8, epochs=2)
    kernel = model.weights[0].value
    assert len(kernel.sharding.device_set if ON_JAX else kernel.values) == 4
    expected = train(batches(8) * 2)
    for step, state in expected.items():
        state.update(norm=reference.norm(state["grads"]), x=(batches(8) * 2)[step - 1][0])
    assert_recorded(
        scope, expected, range(per_execution, 7, per_execution), scope.measurements.keys() - {"loss_fun"}, 1e-5
    )
    assert_close(scope.reporter.values["loss_fun"][3], reference.loss_and_grads(expected[3]["params"], X, Y)[0])


def test_float16_with_loss_scaling():
    with parallel():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE), 64.0)
        fit(network(dtype="mixed_float16", optimizer=optimizer), scope := watch(), batch_size=8)
    assert_recorded(scope, train(batches(8)), tolerance=3e-2)


def test_training_and_its_logs_are_undisturbed():
    scope = watch(osc.every(2))
    scope.add_measurement("test", osc.every(2), evaluate(X[:8], Y[:8]))
    with parallel():
        history = fit(model := network(metrics=["mae"]), scope, batch_size=8).history
        expected = fit(plain := network(metrics=["mae"]), None, batch_size=8).history
    assert history == expected
    assert_same_weights(model, plain)
    expected = reference.loss_and_grads(train(batches(8))[2]["params"], X[:8], Y[:8])[0]
    assert_close(scope.reporter.values["test"][2]["loss"], expected)


def after_an_even_batch(model, scope, x, y):
    """Keras cannot begin on a batch that splits unevenly. One of no weight comes first, and changes nothing."""
    even = [np.resize(array, (12, *array.shape[1:])) for array in (x, y)]
    fit(
        model,
        scope,
        *(np.concatenate(pair) for pair in zip(even, (x, y), strict=True)),
        batch_size=12,
        sample_weight=np.repeat([0.0, 1.0], [12, len(x)]),
    )


# JAX splits a batch only evenly. TensorFlow gives four replicas 3, 3, 3 and 1 of ten examples.
@pytest.mark.parametrize(("devices", "copies"), [(2, 1), (4, 2)] if ON_JAX else [(4, 1), (4, 2)])
def test_ten_identical_inputs_with_ten_labels(devices, copies):
    x, labels = np.ones((10 * copies, 3), "float32"), np.arange(10 * copies) % 10
    scope = watch(keys=["loss", "logs"])
    scope.add_measurement("acc_fun", osc.every(1), lambda s: s["acc_fun"](s["params"], s["batch"]))
    with parallel(devices):
        ramp = keras.initializers.Constant(np.arange(10))
        layer = keras.layers.Dense(10, kernel_initializer="zeros", bias_initializer=ramp)
        model = keras.Sequential([keras.Input((3,)), layer])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(5, name="top5")]
        model.compile(keras.optimizers.SGD(0.0), loss, weighted_metrics=metrics)
        if len(x) % devices:
            after_an_even_batch(model, scope, x, labels)
        else:
            fit(model, scope, x, labels, batch_size=len(x))
    values = {name: by_step[scope.last_step] for name, by_step in scope.reporter.values.items()}
    assert_close(values["loss"], np.log(np.exp(np.arange(10)).sum()) - 4.5, 1e-5)
    assert_close([values["acc_fun"], values["logs"]["accuracy"], values["logs"]["top5"]], [0.1, 0.1, 0.5])


@only_tensorflow
def test_an_uneven_split_with_an_empty_replica():
    with parallel():
        model = network()
    after_an_even_batch(model, scope := watch(osc.at(2)), X[:5], Y[:5])
    # Keras divides each replica's mean gradient by four, whatever its share: here 2, 2, 1 and 0 examples.
    each = [reference.loss_and_grads(reference.WEIGHTS, *part)[1] for part in batches(2, X[:5], Y[:5])]
    grads = {path: sum(one[path] for one in each) / 4 for path in each[0]}
    updates = {path: -RATE * grad for path, grad in grads.items()}
    expected = {"loss": train(batches(5))[1]["loss"], "grads": grads, "updates": updates}
    assert_recorded(scope, {2: expected}, keys=expected)


@only_tensorflow
def test_a_summed_loss():
    with parallel():
        model = network(loss=keras.losses.MeanSquaredError(reduction="sum"))
    after_an_even_batch(model, scope := watch(), X[:10], Y[:10])
    assert_close(scope.reporter.values["loss"][2], 10 * train(batches(10))[1]["loss"])


def test_a_train_step_of_the_models_own():
    with parallel():
        fit(network(custom.Custom), scope := watch(), batch_size=8)
    assert_recorded(scope, train(batches(8)))


def test_a_masked_loss_is_weighted_by_the_tokens_of_each_replica():
    with parallel():
        model = test_weighting.standing_still(test_weighting.token_model(), parts=None)
        fit(model, scope := watch(keys=["loss"]), test_weighting.TOKENS, test_weighting.ZEROS)
    assert_close(scope.reporter.values["loss"][1], 2.6)


@only_tensorflow
@pytest.mark.parametrize("log", [test_guides.as_the_guide, test_guides.through_the_shim])
def test_a_loss_object_in_a_train_step_of_the_models_own(log):
    with parallel():
        fit(network(test_guides.step_that(log, test_guides.by_object)), scope := watch(), batch_size=8)
    assert_recorded(scope, train(batches(8)))


@only_tensorflow
@pytest.mark.parametrize("own", [True, False])
def test_a_loss_that_may_not_be_divided_among_the_replicas_is_refused(own):
    with parallel():
        model = network(custom.OwnFormula) if own else network(loss=keras.losses.MeanSquaredError(reduction=None))
        fit(model, scope := watch(osc.never()), batch_size=8)
    assert_unavailable(scope, "loss", "already divided among the replicas")


@pytest.mark.parametrize(
    ("loss", "times"),
    [(lambda y, predicted: keras.ops.mean((y - predicted) ** 2), 1), (keras.losses.MeanSquaredError("sum"), len(X))],
)
def test_loss_fun_does_not_depend_on_the_number_of_replicas(loss, times):
    scope = watch(keys=[])
    scope.add_measurement("loss_fun", osc.at(1), lambda s: s["loss_fun"](s["params"], (X, Y)))
    with parallel():
        fit(network(optimizer=keras.optimizers.SGD(0.0), loss=loss), scope, batch_size=24)
    assert_close(scope.reporter.values["loss_fun"][1], times * reference.loss_and_grads(reference.WEIGHTS, X, Y)[0])


@only_tensorflow
def test_keras_2():
    from tests.adapters.keras import test_keras2

    scope = test_keras2.watch()
    scope.add_measurement("test", osc.at(2), evaluate(X[:8], Y[:8]))
    with parallel():
        model = test_keras2.network()
    history, expected = fit(model, scope, batch_size=8).history, train(batches(8))
    assert_recorded(scope, expected, keys=test_keras2.KEYS)
    assert_close(history["loss"], [np.mean([state["loss"] for state in expected.values()])])
    assert_close(
        scope.reporter.values["test"][2]["loss"], reference.loss_and_grads(expected[2]["params"], X[:8], Y[:8])[0]
    )


@only_jax
@pytest.mark.parametrize("own", [False, True])
def test_accumulation(own):
    with parallel():
        optimizer = keras.optimizers.SGD(RATE, gradient_accumulation_steps=None if own else 2)
        model = network(custom.Accumulating if own else keras.Model, optimizer=optimizer)
        fit(model, scope := watch(), callback={"accumulation_steps": 2})
    assert_recorded(scope, train(batches(8)))


@only_jax
def test_loss_fun_with_replicated_moving_statistics():
    compiled = osc.arrays.jit(lambda loss_fun, params, batch: loss_fun(params, batch))
    scope = watch(keys=[])
    scope.add_measurement("loss_fun", osc.every(1), lambda s: compiled(s["loss_fun"], s["params"], s["batch"]))
    scope.add_measurement("keras", osc.every(1), lambda s: s["model"].evaluate(*s["batch"], verbose=0))
    with parallel():
        model = keras.Sequential(
            [keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(2)]
        )
        model.compile("sgd", "mse")
        fit(model, scope, batch_size=8)
    assert_close(scope.reporter.values["loss_fun"], scope.reporter.values["keras"])


def test_the_activations_and_their_gradients_are_those_of_the_global_batch():
    with parallel():
        fit(
            network(optimizer=keras.optimizers.SGD(RATE, loss_scale_factor=8)),
            scope := watch_inside(osc.at(2)),
            batch_size=8,
        )
    assert_inside(scope, inside(batches(8)), [2])
