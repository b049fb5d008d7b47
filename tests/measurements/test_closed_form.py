"""Every built-in against a closed form: in each framework from a host loop, and under each adapter."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from tests.measurements import least_squares as problem
from tests.measurements.helpers import FRAMEWORKS, convert, watched

STATIC = {"loss_fun": problem.loss_fun, "orthogonal": problem.ORTHOGONAL}


@pytest.mark.parametrize("name", problem.cases())
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_from_a_host_loop(framework, name):
    case = problem.cases()[name]
    scope, store = watched(case.measurement, osc.at(problem.STEPS), STATIC)

    def train():
        for step, state in enumerate(convert(framework, problem.STATES), 1):
            scope.record(step, state)

    if framework == "numpy" and case.differentiates:
        with pytest.raises(TypeError, match="NumPy cannot differentiate"):
            train()
    else:
        train()
        problem.check(store, "x", case.expected)


def _jax(scope, scanned):
    import jax

    from oscilloscope.adapters.jax import instrument, scan

    def train_step(params, batch):
        loss, grads = jax.value_and_grad(problem.loss_fun)(params, batch)
        updates = jax.tree.map(lambda g: -problem.RATE * g, grads)
        params = jax.tree.map(jax.numpy.add, params, updates)
        return params, {"params": params, "grads": grads, "updates": updates, "loss": loss, "batch": batch}

    params = convert("jax", problem.as_tree(problem.START))
    if scanned:
        scan(train_step, scope, params, (problem.INPUTS, problem.TARGETS))
        return
    step = instrument(train_step, scope, donate=True)
    for batch in problem.BATCHES:
        params = step(params, batch)


def _tensorflow(scope, probed=False):
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import Probe, instrument

    params = osc.arrays.map_arrays(tf.Variable, problem.as_tree(problem.START))

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = problem.loss_fun(params, (x, y))
        grads = tape.gradient(loss, params)
        updates = tf.nest.map_structure(lambda g: -problem.RATE * g, grads)
        tf.nest.map_structure(lambda variable, update: variable.assign_add(update), params, updates)
        return {"params": params, "grads": grads, "updates": updates, "loss": loss, "batch": (x, y)}

    if probed:
        probe = Probe(scope)

        @tf.function
        def loop(dataset):
            for index, (x, y) in dataset.enumerate(1):
                probe(index, train_step(x, y))

        with probe:
            loop(tf.data.Dataset.from_tensor_slices((problem.INPUTS, problem.TARGETS)))
        return
    step = instrument(train_step, scope, input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])])
    for batch in problem.BATCHES:
        step(*batch)


def _keras(scope):
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    inputs = keras.Input((3,))
    model = keras.Model(inputs, keras.layers.Dense(1, name="dense")(inputs))
    start = problem.as_tree(problem.START)["dense"]
    model.set_weights([start["kernel"], start["bias"]])
    model.compile(keras.optimizers.SGD(problem.RATE), lambda y, predicted: (y - predicted)[:, 0] ** 2 / 2)
    x, y = np.concatenate(problem.INPUTS), np.concatenate(problem.TARGETS)
    model.fit(x, y, batch_size=problem.B, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])


@pytest.mark.parametrize(
    "train",
    [
        pytest.param(lambda scope: _jax(scope, False), id="jax"),
        pytest.param(lambda scope: _jax(scope, True), id="scan"),
        pytest.param(_tensorflow, id="tensorflow"),
        pytest.param(lambda scope: _tensorflow(scope, True), id="probe"),
        pytest.param(_keras, id="keras"),
    ],
)
@pytest.mark.slow
def test_under_each_adapter(train):
    memory = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback({"orthogonal": problem.ORTHOGONAL} if train is _keras else STATIC, reporter=memory)
    cases = problem.cases(per_layer=False)
    for name, case in cases.items():
        scope.add_measurement(name, osc.at(problem.STEPS), case.measurement)
    scope.add_measurement("steps", osc.at(problem.STEPS), measurements.steps_per_second())
    scope.add_measurement("examples", osc.at(problem.STEPS), measurements.examples_per_second())
    train(scope)
    for name, case in cases.items():
        problem.check(memory.store, name, case.expected)
    assert [point["step"] for name in ("steps", "examples") for point in memory.store[name]] == [problem.STEPS] * 2
    assert memory.store["steps"][0]["value"] > 0


def test_each_member_of_a_population_gets_its_own_value():
    import jax

    from oscilloscope.adapters.jax import instrument

    memory = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback(STATIC, reporter=memory)
    cases = {name: case for name, case in problem.cases().items() if name in ("sharpness", "norm_test", "histogram")}
    for name, case in cases.items():
        scope.add_measurement(name, osc.at(problem.STEPS), case.measurement)
    state = {key: problem.STATES[-1][key] for key in ("params", "batch")}
    both = jax.tree.map(lambda x: jax.numpy.stack([2 * x, x]), state)
    step = instrument(lambda carry: (carry, carry), scope, population=["other", "ours"], start_step=problem.STEPS - 1)
    step(both)
    for name, case in cases.items():
        problem.check(memory.store, f"{name}/ours", case.expected)
    assert memory.store["sharpness/other"][0]["value"] > 2 * cases["sharpness"].expected


@pytest.mark.parametrize("name", measurements.__all__)
def test_the_docstring_gives_formula_keys_and_cost(name):
    assert all(f"{part}: " in getattr(measurements, name).__doc__ for part in ("Formula", "Reads", "Cost"))
