"""The demo's training: one network, from the same weights and batches, in four frameworks.

Each loop returns its last state, or None where an adapter has told the scope of it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import oscilloscope as osc
from oscilloscope.arrays import Array, Tree

_HIDDEN, _BATCH, _MOMENTUM, _SEED = 64, 32, 0.9, 0
SETTINGS = {"hidden_units": _HIDDEN, "batch_size": _BATCH, "momentum": _MOMENTUM, "seed": _SEED}

Weights = dict[str, Array]


class Digits(NamedTuple):
    """Images of 8 by 8 pixels, and their labels."""

    train: tuple[Array, Array]
    test: tuple[Array, Array]

    def batches(self, steps: int) -> tuple[Array, Array]:
        """Returns images and one-hot labels, stacked by step."""
        images, labels = self.train
        chosen = np.random.default_rng(_SEED).integers(len(labels), size=(steps, _BATCH))
        return images[chosen], np.eye(10, dtype=np.float32)[labels[chosen]]


def load() -> Digits:
    images, labels = osc.require("sklearn.datasets", "demo", "The demo").load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    test, train = np.split(np.random.default_rng(_SEED).permutation(len(labels)), [len(labels) // 5])
    return Digits((images[train], labels[train]), (images[test], labels[test]))


def initial_weights() -> Weights:
    generator, weights = np.random.default_rng(_SEED), {}
    for layer, shape in {"hidden": (64, _HIDDEN), "output": (_HIDDEN, 10)}.items():
        weights[f"{layer}/kernel"] = generator.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        weights[f"{layer}/bias"] = np.zeros(shape[1], np.float32)
    return weights


def _forward(w: Weights, images: Array, tanh: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Returns the hidden layer's activations and the logits."""
    hidden = tanh(images @ w["hidden/kernel"] + w["hidden/bias"])
    return hidden, hidden @ w["output/kernel"] + w["output/bias"]


def accuracy(params: Tree, images: Array, labels: Array) -> float:
    weights = {path: osc.arrays.to_numpy(array) for path, array in osc.arrays.leaves(params).items()}
    return float(np.mean(_forward(weights, images, np.tanh)[1].argmax(axis=1) == labels))


def _numpy(scope: osc.MetricCallback, params: Weights, xs: Array, ys: Array, rate: float) -> Tree:
    velocity = {path: np.zeros_like(array) for path, array in params.items()}
    for step, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
        hidden, logits = _forward(params, x, np.tanh)
        logits -= logits.max(axis=1, keepdims=True)
        log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        d_logits = (np.exp(log_p) - y) / len(x)
        d_hidden = d_logits @ params["output/kernel"].T * (1 - hidden**2)
        grads = {
            "hidden/kernel": x.T @ d_hidden,
            "hidden/bias": d_hidden.sum(axis=0),
            "output/kernel": hidden.T @ d_logits,
            "output/bias": d_logits.sum(axis=0),
        }
        for path, gradient in grads.items():
            velocity[path] = _MOMENTUM * velocity[path] - rate * gradient
            params[path] += velocity[path]
        state = {"params": params, "grads": grads, "loss": -(y * log_p).sum() / len(x)}
        scope.record(step, state)
    scope.finish(step, state)
    return state


def _jax(scope: osc.MetricCallback, params: Weights, xs: Array, ys: Array, rate: float) -> None:
    import jax

    from oscilloscope.adapters.jax import instrument

    def loss_of(params: Weights, x: Array, y: Array) -> Array:
        return -(y * jax.nn.log_softmax(_forward(params, x, jax.numpy.tanh)[1])).sum() / len(x)

    def train_step(carry: Tree, batch: Tree) -> Tree:
        params, velocity = carry
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        velocity = jax.tree.map(lambda v, g: _MOMENTUM * v - rate * g, velocity, grads)
        params = jax.tree.map(jax.numpy.add, params, velocity)
        return (params, velocity), {"params": params, "grads": grads, "loss": loss}

    step = instrument(train_step, scope)
    carry = jax.device_put((params, jax.tree.map(np.zeros_like, params)))
    for batch in zip(xs, ys, strict=True):
        carry = step(carry, batch)
    scope.finish()


def _tensorflow(scope: osc.MetricCallback, weights: Weights, xs: Array, ys: Array, rate: float) -> Tree:
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import instrument

    params = {path: tf.Variable(array) for path, array in weights.items()}
    velocity = {path: tf.Variable(tf.zeros_like(array)) for path, array in weights.items()}

    def train_step(x: Array, y: Array) -> Tree:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(y, _forward(params, x, tf.tanh)[1]))
        grads = tape.gradient(loss, params)
        for path, gradient in grads.items():
            params[path].assign_add(velocity[path].assign(_MOMENTUM * velocity[path] - rate * gradient))
        return {"params": params, "grads": grads, "loss": loss}

    step = instrument(train_step, scope)
    for x, y in zip(xs, ys, strict=True):
        step(tf.constant(x), tf.constant(y))
    scope.finish()
    return {"params": params}


def _keras(scope: osc.MetricCallback, weights: Weights, xs: Array, ys: Array, rate: float) -> Tree:
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    images = keras.Input([64])
    hidden = keras.layers.Dense(_HIDDEN, "tanh", name="hidden")(images)
    model = keras.Model(images, keras.layers.Dense(10, name="output")(hidden))
    model.set_weights(list(weights.values()))
    model.compile(keras.optimizers.SGD(rate, _MOMENTUM), keras.losses.CategoricalCrossentropy(from_logits=True))
    callbacks = [KerasCallback(scope)]
    model.fit(xs.reshape(-1, 64), ys.reshape(-1, 10), _BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    return {"params": dict(zip(weights, model.get_weights(), strict=True))}


LOOPS: dict[str, Callable[[osc.MetricCallback, Weights, Array, Array, float], Tree | None]] = {
    "numpy": _numpy,
    "keras": _keras,
    "tensorflow": _tensorflow,
    "jax": _jax,
}
