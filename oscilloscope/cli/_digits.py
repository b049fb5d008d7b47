"""The demo's training: one network, from the same weights and batches, in four frameworks.

Each loop records `auto`'s panel to the enclosing run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import oscilloscope as osc
from oscilloscope import auto
from oscilloscope.arrays import Array, Tree
from oscilloscope.auto._panel import add_panel
from oscilloscope.auto._session import Session

_HIDDEN, _BATCH, _MOMENTUM, _SEED = 64, 32, 0.9, 0
SETTINGS = {"hidden_units": _HIDDEN, "batch_size": _BATCH, "momentum": _MOMENTUM, "seed": _SEED}

Weights = dict[str, Array]
# Adds the demo's own measurements to the panel.
Extend = Callable[[Session], None]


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
    hidden = osc.tap("hidden", tanh(images @ w["hidden/kernel"] + w["hidden/bias"]))
    return hidden, osc.tap("output", hidden @ w["output/kernel"] + w["output/bias"])


def classify(params: Tree, batch: tuple[Array, Array]) -> tuple[Array, Array]:
    """Returns the logits of a batch, and its labels."""
    weights = {path: osc.arrays.to_numpy(array) for path, array in osc.arrays.leaves(params).items()}
    return _forward(weights, batch[0], np.tanh)[1], batch[1]


def _log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def losses(params: Tree, batch: tuple[Array, Array]) -> Array:
    logits, labels = classify(params, batch)
    return -_log_softmax(logits)[np.arange(len(labels)), labels]


def is_right(params: Tree, batch: tuple[Array, Array]) -> Array:
    logits, labels = classify(params, batch)
    return logits.argmax(axis=1) == labels


def _numpy(extend: Extend, params: Weights, xs: Array, ys: Array, rate: float) -> None:
    """`auto` cannot see into a NumPy loop, so this one hands the same panel its state."""
    session = Session({}, "numpy")
    add_panel(session)
    extend(session)
    updates = {path: np.zeros_like(array) for path, array in params.items()}
    for step, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
        hidden, logits = _forward(params, x, np.tanh)
        log_p = _log_softmax(logits)
        d_logits = (np.exp(log_p) - y) / len(x)
        d_hidden = d_logits @ params["output/kernel"].T * (1 - hidden**2)
        grads = {
            "hidden/kernel": x.T @ d_hidden,
            "hidden/bias": d_hidden.sum(axis=0),
            "output/kernel": hidden.T @ d_logits,
            "output/bias": d_logits.sum(axis=0),
        }
        for path, gradient in grads.items():
            updates[path] = _MOMENTUM * updates[path] - rate * gradient
            params[path] += updates[path]
        state = {"params": params, "grads": grads, "updates": updates, "learning_rate": rate}
        state |= {"loss": -(y * log_p).sum() / len(x), "activations": {"hidden": hidden, "output": logits}}
        session.scope.record(step, state)
    session.scope.finish(step, state)
    session.note_finished()


class _Momentum(NamedTuple):
    """An optimizer in the form of optax's, which the demo does without."""

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


def _jax(extend: Extend, params: Weights, xs: Array, ys: Array, rate: float) -> None:
    import jax

    from oscilloscope.adapters.jax import observe

    def update(grads: Tree, velocity: Tree, params: Tree) -> tuple[Tree, Tree]:
        velocity = jax.tree.map(lambda v, g: _MOMENTUM * v - rate * g, velocity, grads)
        return velocity, velocity

    optimizer = observe(_Momentum(lambda w: jax.tree.map(jax.numpy.zeros_like, w), update), learning_rate=rate)

    def loss_of(params: Weights, x: Array, y: Array) -> Array:
        return -(y * jax.nn.log_softmax(_forward(params, x, jax.numpy.tanh)[1])).sum() / len(x)

    def train_step(params: Weights, velocity: Tree, batch: Tree) -> Tree:
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        updates, velocity = optimizer.update(grads, velocity, params)
        return jax.tree.map(jax.numpy.add, params, updates), velocity, loss

    step = auto.jax_step(jax.jit(train_step))
    extend(step._session)
    params, velocity = jax.device_put(params), optimizer.init(params)
    for batch in zip(xs, ys, strict=True):
        params, velocity, _ = step(params, velocity, batch)
    step.close()


def _compiled_model(weights: Weights, rate: float) -> Any:
    import keras

    images = keras.Input([64])
    hidden = keras.layers.Dense(_HIDDEN, "tanh", name="hidden")(images)
    model = keras.Model(images, keras.layers.Dense(10, name="output")(hidden))
    model.set_weights(list(weights.values()))
    model.compile(keras.optimizers.SGD(rate, _MOMENTUM), keras.losses.CategoricalCrossentropy(from_logits=True))
    return model


def _tensorflow(extend: Extend, weights: Weights, xs: Array, ys: Array, rate: float) -> None:
    import tensorflow as tf

    model = _compiled_model(weights, rate)

    def train_step(x: Array, y: Array) -> Array:
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    step = auto.tensorflow_step(tf.function(train_step))
    extend(step._session)
    for x, y in zip(xs, ys, strict=True):
        step(tf.constant(x), tf.constant(y))
    step.close()


def _keras(extend: Extend, weights: Weights, xs: Array, ys: Array, rate: float) -> None:
    model, callback = _compiled_model(weights, rate), auto.keras_callback()
    extend(callback._session)
    model.fit(xs.reshape(-1, 64), ys.reshape(-1, 10), _BATCH, shuffle=False, verbose=0, callbacks=[callback])


LOOPS: dict[str, Callable[[Extend, Weights, Array, Array, float], None]] = {
    "numpy": _numpy,
    "keras": _keras,
    "tensorflow": _tensorflow,
    "jax": _jax,
}
