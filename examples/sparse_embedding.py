"""Trains an embedding in a custom TensorFlow loop with a lazy Adam, which updates only the rows that a batch used.

python examples/sparse_embedding.py --dtype float16
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.tensorflow import instrument

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-7


class LazyAdam:
    """`learning_rate` is a number, a tensor, or a function of no arguments."""

    def __init__(self, table: tf.Variable, learning_rate: Any) -> None:
        self.table, self.learning_rate = table, learning_rate
        # In float16 the second moment would underflow.
        self.dtype = tf.float64 if table.dtype == tf.float64 else tf.float32
        self.m, self.v = (tf.Variable(tf.zeros(table.shape, self.dtype)) for _ in range(2))
        self.count = tf.Variable(0, dtype=self.dtype)

    def apply(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """Updates the rows, and returns what was added to them."""
        rate = self.learning_rate() if callable(self.learning_rate) else self.learning_rate
        rate = tf.cast(tf.convert_to_tensor(rate, dtype_hint=self.dtype), self.dtype)
        rows, position = tf.unique(gradient.indices)
        g = tf.math.unsorted_segment_sum(tf.cast(gradient.values, self.dtype), position, tf.size(rows))
        t = self.count.assign_add(1)
        m = BETA1 * tf.gather(self.m, rows) + (1 - BETA1) * g
        v = BETA2 * tf.gather(self.v, rows) + (1 - BETA2) * g**2
        self.m.scatter_update(tf.IndexedSlices(m, rows))
        self.v.scatter_update(tf.IndexedSlices(v, rows))
        change = -rate * (m / (1 - BETA1**t)) / (tf.sqrt(v / (1 - BETA2**t)) + EPSILON)
        update = tf.IndexedSlices(tf.cast(change, self.table.dtype), rows, gradient.dense_shape)
        self.table.scatter_add(update)
        return update


def train(
    start: np.ndarray,
    batches: Iterable[tuple[np.ndarray, np.ndarray]],
    rate: Any,
    reporter: osc.Reporter,
    interval: int,
) -> None:
    """Pulls the rows that each batch names towards its targets."""
    table = tf.Variable(start)
    optimizer = LazyAdam(table, rate)
    scope = osc.MetricCallback(reporter=reporter)
    trigger = osc.every(interval) | osc.at_end()
    scope.add_measurement("loss", trigger, measurements.value("loss"))
    for key in ("grads", "updates", "m", "v"):
        scope.add_measurement(f"norm/{key}", trigger, measurements.norm(key))

    @instrument(scope=scope)
    def train_step(ids: tf.Tensor, targets: tf.Tensor) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.reduce_sum((tf.gather(table, ids) - targets) ** 2, axis=1))
        gradient = tape.gradient(loss, table)
        update = optimizer.apply(gradient)
        return {"loss": loss, "grads": gradient, "updates": update, "m": optimizer.m, "v": optimizer.v}

    for ids, targets in batches:
        train_step(ids, targets)
    scope.finish()


def main(_: list[str]) -> None:
    options, rng = flags.FLAGS, np.random.default_rng(0)
    start, truth = rng.normal(size=(2, options.rows, 16)).astype(options.dtype)
    # As with words, a few ids are common, so that they repeat within a batch.
    batches = [(ids, truth[ids]) for ids in rng.zipf(1.5, (options.steps, 64)) % options.rows]
    with reporters.start_run(experiment_name="sparse-embedding", mlflow=options.mlflow) as run:
        train(start, batches, 0.05, run.plus(reporters.ConsoleReporter()), interval=10)
    print(f"run: {run.directory}")


if __name__ == "__main__":
    flags.DEFINE_enum("dtype", "float32", ["float16", "float32", "float64"], "The type of the table.")
    flags.DEFINE_integer("rows", 10_000, "Rows in the table.", lower_bound=1)
    flags.DEFINE_integer("steps", 500, "Updates.", lower_bound=1)
    flags.DEFINE_bool("mlflow", True, "Whether to keep a replica of the run in MLflow.")
    app.run(main)
