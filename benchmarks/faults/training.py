"""Trains a program with `auto` as the only added line, and scores it on test data without Oscilloscope."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import keras
import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.faults.data import Data
from benchmarks.faults.program import Program
from oscilloscope import auto

Predict = Callable[[np.ndarray], np.ndarray]


def train(program: Program, directory: Path) -> float:
    """Records a run, and returns the test accuracy or R², which is NaN if the predictions are not finite."""
    x, y = program.data()
    classes = int(y.max()) + 1 if y.dtype.kind == "i" else 0
    x, test_x, y, test_y = train_test_split(x, y, test_size=0.25, random_state=0)
    if program.scale_inputs:
        x, test_x = _standardized(x, test_x)
    if program.scale_targets and not classes:
        y, test_y = _standardized(y, test_y)
    x, y = program.prepare(x, y)
    units = classes if classes > 2 else 1

    keras.backend.clear_session()
    keras.utils.set_random_seed(program.seed)
    loop = {"fit": _fit, "jax": _jax_loop, "tensorflow": _tensorflow_loop}[program.loop]
    predict = loop(program, x.astype("float32"), y.astype("float32")[:, None], units, directory)

    outputs = np.asarray(predict(test_x.astype("float32")), "float64")
    if not np.isfinite(outputs).all():
        return float("nan")
    if not classes:
        return float(1 - np.mean((outputs[:, 0] - test_y) ** 2) / test_y.var())
    guesses = outputs.argmax(1) if units > 1 else outputs[:, 0] > (0.5 if program.output else 0)
    return float(np.mean(guesses == test_y))


def _standardized(known: np.ndarray, test: np.ndarray) -> Data:
    axis = 0 if known.ndim == 2 else None  # A table by column; images and series as a whole.
    mean, deviation = known.mean(axis), known.std(axis)
    return (known - mean) / deviation, (test - mean) / deviation


def _batches(program: Program, x: np.ndarray, y: np.ndarray) -> Iterator[Data]:
    rng = np.random.default_rng(program.seed)
    for _ in range(program.epochs):
        order = rng.permutation(len(x))
        for end in range(program.batch_size, len(x) + 1, program.batch_size):
            rows = order[end - program.batch_size : end]
            yield x[rows], y[rows]


def _model(program: Program, x: np.ndarray, units: int) -> keras.Model:
    layers = [keras.Input(x.shape[1:]), *program.front()]
    if x.ndim == 4:
        layers.append(keras.layers.Flatten())
    for width in program.hidden:
        layers.append(keras.layers.Dense(width, program.activation, **program.dense_options))
        if program.dropout:
            layers.append(keras.layers.Dropout(program.dropout))
    return keras.Sequential([*layers, keras.layers.Dense(units, program.output, **program.dense_options)])


def _optimizer(program: Program) -> keras.Optimizer:
    config = {"learning_rate": program.learning_rate, **program.optimizer_options}
    return keras.optimizers.get({"class_name": program.optimizer, "config": config})


def _fit(program: Program, x: np.ndarray, y: np.ndarray, units: int, directory: Path) -> Predict:
    model = _model(program, x, units)
    model.compile(_optimizer(program), keras.losses.get(program.loss), metrics=list(program.metrics))
    model.fit(
        x,
        y,
        program.batch_size,
        program.epochs,
        validation_split=program.validation_split,
        verbose=0,
        callbacks=[auto.keras_callback(directory=directory, mlflow=False)],
    )
    return model.predict_on_batch


def _tensorflow_loop(program: Program, x: np.ndarray, y: np.ndarray, units: int, directory: Path) -> Predict:
    import tensorflow as tf

    model, optimizer, loss_of = _model(program, x, units), _optimizer(program), keras.losses.get(program.loss)

    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(y, model(x, training=True))) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    train_step = auto.tensorflow_step(train_step, directory=directory, mlflow=False)
    for batch in _batches(program, x, y):
        train_step(*batch)
    train_step.close()
    return model


def _jax_loop(program: Program, x: np.ndarray, y: np.ndarray, units: int, directory: Path) -> Predict:
    import jax
    import optax

    initializer = program.dense_options.get("kernel_initializer", "glorot_uniform")
    params = {
        f"layer{index}": {"w": np.asarray(keras.initializers.get(initializer)(shape)), "b": np.zeros(shape[1], "f4")}
        for index, shape in enumerate(pairwise([x[0].size, *program.hidden, units]))
    }
    optimizer = getattr(optax, program.optimizer)(program.learning_rate, **program.optimizer_options)
    # As is usual with optax, the losses of classes take logits.
    loss_of = {
        "mse": lambda outputs, y: (outputs - y) ** 2,
        "binary_crossentropy": optax.sigmoid_binary_cross_entropy,
        "sparse_categorical_crossentropy": lambda outputs, y: optax.softmax_cross_entropy_with_integer_labels(
            outputs, y[:, 0].astype(int)
        ),
    }[program.loss]

    def forward(params, x):
        x = x.reshape(len(x), -1)
        for index, activation in enumerate([program.activation] * len(program.hidden) + [program.output]):
            layer = params[f"layer{index}"]
            x = getattr(jax.nn, activation or "identity")(x @ layer["w"] + layer["b"])
        return x

    @jax.jit
    def train_step(params, state, x, y):
        loss, grads = jax.value_and_grad(lambda params: loss_of(forward(params, x), y).mean())(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    train_step = auto.jax_step(train_step, directory=directory, mlflow=False)
    state = optimizer.init(params)
    for batch in _batches(program, x, y):
        params, state, _ = train_step(params, state, *batch)
    train_step.close()
    return lambda x: jax.jit(forward)(params, x)
