"""One network, with the same weights in every framework, gives the activations and gradients of NumPy's passes."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from tests.inside import INPUTS, RATE, TARGETS, WEIGHTS, Inside
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def _watch_jax(scope, apply, params):
    import jax
    import optax

    from oscilloscope.adapters.jax import watch

    optimizer = optax.sgd(RATE)

    @jax.jit
    def train_step(params, opt_state, x, y):
        grads = jax.grad(lambda params: ((apply(params, x) - y) ** 2).mean())(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    train_step, state = watch(train_step, scope), (params, optimizer.init(params))
    for x, y in zip(INPUTS, TARGETS, strict=True):
        state = train_step(*state, x, y)


def plain_jax(scope):
    import jax.numpy as jnp

    def apply(params, x):
        x = osc.tap("hidden", x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
        return osc.tap("head", osc.tap("tanh", jnp.tanh(x)) @ params["head"]["kernel"] + params["head"]["bias"])

    _watch_jax(scope, apply, WEIGHTS)


def linen(scope):
    import flax.linen as nn

    class Tanh(nn.Module):
        def __call__(self, x):
            return nn.tanh(x)

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="head")(Tanh(name="tanh")(nn.Dense(5, name="hidden")(x)))

    _watch_jax(scope, lambda params, x: Network().apply({"params": params}, x), WEIGHTS)


def nnx(scope):
    import jax.numpy as jnp
    from flax import nnx

    def dense(kernel, bias):
        given = {"kernel_init": lambda *_: jnp.asarray(kernel), "bias_init": lambda *_: jnp.asarray(bias)}
        return nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0), **given)

    class Tanh(nnx.Module):
        def __call__(self, x):
            return nnx.tanh(x)

    class Network(nnx.Module):
        def __init__(self):
            self.hidden, self.tanh, self.head = dense(**WEIGHTS["hidden"]), Tanh(), dense(**WEIGHTS["head"])

        def __call__(self, x):
            return self.head(self.tanh(self.hidden(x)))

    graph, params = nnx.split(Network())
    _watch_jax(scope, lambda params, x: nnx.merge(graph, params)(x), params)


def _keras_network():
    import keras

    def dense(name):
        initializers = {f"{key}_initializer": keras.initializers.Constant(x) for key, x in WEIGHTS[name].items()}
        return keras.layers.Dense(len(WEIGHTS[name]["bias"]), name=name, **initializers)

    inputs = keras.Input((3,))
    model = keras.Model(inputs, dense("head")(keras.layers.Activation("tanh", name="tanh")(dense("hidden")(inputs))))
    model.compile(keras.optimizers.SGD(RATE), "mse")
    return model


def keras_fit(scope):
    """On the backend that KERAS_BACKEND selects. tests/adapters/keras/test_inside.py runs it on both."""
    from oscilloscope.adapters.keras import KerasCallback

    x, y = INPUTS.reshape(-1, 3), TARGETS.reshape(-1, 2)
    _keras_network().fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])


def tensorflow_loop(scope):
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import watch

    model = _keras_network()

    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    train_step = watch(train_step, scope)
    for x, y in zip(INPUTS, TARGETS, strict=True):
        train_step(x, y)


@pytest.mark.parametrize("train", [plain_jax, linen, nnx, keras_fit, tensorflow_loop])
def test_every_framework_gives_the_activations_and_gradients_of_a_hand_written_pass(train):
    inside = Inside()
    train(inside.scope)
    inside.scope.finish()
    inside.check()


# Of four units, the first is never positive, and none is ever zero.
BIAS = np.float32([-50, 50, 50, 50])


def linen_relus(scope):
    import flax.linen as nn
    import jax

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            a, b, c, d = (nn.Dense(4, bias_init=lambda *_: BIAS, name=name)(x) for name in "abcd")
            return (nn.relu(a) + jax.numpy.maximum(b, 0) + nn.relu(c) + c + nn.leaky_relu(d))[:, :2]

    _watch_jax(scope, Network().apply, Network().init(jax.random.key(0), INPUTS[0]))


def keras_relus(scope, **options):
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    inputs, bias = keras.Input((3,)), keras.initializers.Constant(BIAS)
    a, b, c, d = (keras.layers.Dense(4, bias_initializer=bias, name=name)(inputs) for name in "abcd")
    total = keras.ops.relu(a) + keras.layers.ReLU()(b) + keras.ops.relu(c) + c + keras.ops.leaky_relu(d)
    model = keras.Model(inputs, total[:, :2])
    model.compile("sgd", "mse", **options)
    model.fit(INPUTS[0], TARGETS[0], verbose=0, callbacks=[KerasCallback(scope)])


@pytest.mark.parametrize("train", [linen_relus, keras_relus, lambda scope: keras_relus(scope, run_eagerly=True)])
def test_an_output_that_goes_only_into_a_relu_is_dead_where_it_is_never_positive(train):
    (recorded := Recorded()).add("dead", osc.at(1), measurements.dead_units(per_layer=True))
    train(recorded.scope)
    assert [recorded.series(f"dead/{name}")[1] for name in "abcd"] == [0.25, 0.25, 0, 0]
