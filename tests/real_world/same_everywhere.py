"""One model, from the same weights, trained in each way under one set of definitions."""

import sys

import measurements
import oscilloscope as osc
import reporters
from tests.support import RATE, problem

W, XS, YS = problem()
PATH = "line/kernel"


def definitions():
    scope = osc.MetricCallback()
    scope.add_measurement("loss", osc.every(2), measurements.value("loss"))
    scope.add_measurement("mean_loss", osc.every(4), measurements.window(measurements.value("loss")))
    scope.add_measurement("grad_norm", lambda step: step % 3 == 0, measurements.norm("grads", per_layer=True))
    scope.add_measurement("weight_norm", osc.at(5) | osc.at_end(), measurements.norm("params"))
    scope.add_measurement("on_host", osc.at(7), lambda state: float(state["loss"]))
    return scope


def with_keras(scope):
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    inputs = keras.Input((3,))
    model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="line")(inputs))
    model.set_weights([W[:, None]])
    model.compile(keras.optimizers.SGD(RATE), "mse")
    model.fit(XS.reshape(-1, 3), YS.reshape(-1, 1), 8, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])


def with_tensorflow(scope):
    from oscilloscope.adapters.tensorflow import instrument
    from tests.adapters.tensorflow.steps import Line, run

    line = Line(W)
    step = instrument(lambda x, y: named(line.step(x, y)), scope)
    run(step, XS, YS)
    scope.finish()


def with_jax(scope, loop):
    from tests.adapters.jax.steps import LOOPS, train_step

    def step(params, batch):
        params, state = train_step(params, batch)
        return params, named(state)

    LOOPS[loop](step, scope, {"w": W}, (XS, YS))
    scope.finish()


def named(state):
    return state | {"grads": {"line": {"kernel": state["grads"]["w"]}}}


if __name__ == "__main__":
    with reporters.JSONReporter(sys.argv[1]) as reporter:
        with_keras(definitions().copy(reporter=reporter))
