"""Three ways to take steps of 100 digits under `model.fit`, which record the same curves.

python examples/keras_accumulation.py
KERAS_BACKEND=jax python examples/keras_accumulation.py
"""

import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from absl import app, flags
from sklearn import datasets

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.keras import KerasCallback, evaluate

EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the 1,500 training digits.", lower_bound=1)
OUTPUT = flags.DEFINE_string("output", None, "Where the runs and models go; by default a new directory in runs/.")
MLFLOW = flags.DEFINE_bool("mlflow", False, "Whether to copy the runs to MLflow.")


@keras.saving.register_keras_serializable()
class Classifier(keras.Model):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.hidden = keras.layers.Dense(32, "tanh", name="hidden")
        self.logits = keras.layers.Dense(10, name="logits")

    def build(self, shape: Any) -> None:
        self.hidden.build(shape)
        self.logits.build((None, 32))

    def call(self, x: Any) -> Any:
        return self.logits(self.hidden(x))


@keras.saving.register_keras_serializable()
class AccumulatingClassifier(Classifier):
    """Keeps the gradient of every other batch, and applies its mean with that of the next."""

    def build(self, shape: Any) -> None:
        super().build(shape)
        self.kept = [self.add_weight(weight.shape, "zeros", trainable=False) for weight in self.trainable_weights]
        self.batches = self.add_weight((), "zeros", "int32", trainable=False)

    def train_step(self, *args: Any) -> Any:
        return self.jax_step(*args) if keras.config.backend() == "jax" else self.tensorflow_step(*args)

    def tensorflow_step(self, data: Any) -> Any:
        import tensorflow as tf

        x, y = data
        with tf.GradientTape() as tape:
            logits = self(x, training=True)
            loss = self.compute_loss(x, y, logits)
        grads = tape.gradient(loss, self.trainable_weights)
        mean = [(grad + kept) / 2 for grad, kept in zip(grads, self.kept, strict=True)]
        tf.cond(self.batches % 2 == 1, lambda: self.optimizer.apply(mean, self.trainable_weights), lambda: None)
        for kept, grad in zip(self.kept, grads, strict=True):
            kept.assign(grad)
        self.batches.assign_add(1)
        return self.compute_metrics(x, y, logits) | {"loss": loss}

    def jax_step(self, state: Any, data: Any) -> Any:
        import jax

        weights, others, optimizer, metrics = state
        *kept, batches = others
        x, y = data
        loss, grads = jax.value_and_grad(lambda w: self.loss(y, self.stateless_call(w, others, x)[0]))(weights)
        mean = [(grad + earlier) / 2 for grad, earlier in zip(grads, kept, strict=True)]
        weights, optimizer = jax.lax.cond(
            batches % 2 == 1,
            lambda: self.optimizer.stateless_apply(optimizer, mean, weights),
            lambda: (weights, optimizer),
        )
        return {"loss": loss}, (weights, [*grads, batches + 1], optimizer, metrics)


def main(_: Sequence[str]) -> None:
    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype("float32"), labels[order]
    train, test = (images[:1500], labels[:1500]), (images[1500:], labels[1500:])
    if OUTPUT.value is None:
        pathlib.Path("runs").mkdir(exist_ok=True)
    output = pathlib.Path(OUTPUT.value or tempfile.mkdtemp(prefix="accumulation-", dir="runs"))

    panel = osc.MetricCallback()
    panel.add_measurement("loss", osc.every(5), measurements.value("loss"))
    panel.add_measurement("grad_norm", osc.every(5), measurements.norm("grads"))
    panel.add_measurement("test", osc.every(20) | osc.at_end(), evaluate(*test, batch_size=len(test[0])))

    ways = {
        # The model, the batch size, the optimizer's factor, and the factor that the callback must be told.
        "whole": (Classifier, 100, None, None),
        "optimizer": (Classifier, 50, 2, None),
        "train_step": (AccumulatingClassifier, 50, None, 2),
    }
    for name, (cls, batch_size, optimizers_factor, own_factor) in ways.items():
        keras.utils.set_random_seed(0)
        model = cls()
        model.build((None, 64))
        model.compile(
            keras.optimizers.SGD(0.5, gradient_accumulation_steps=optimizers_factor),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        with reporters.start_run(output / name, run_name=name, mlflow=MLFLOW.value) as run:
            callback = KerasCallback(panel.copy(reporter=run), accumulation_steps=own_factor)
            model.fit(*train, batch_size, EPOCHS.value, shuffle=False, verbose=0, callbacks=[callback])
        model.save(output / f"{name}.keras")

        record = reporters.read_run(output / name)
        (steps, losses), norms = record.series("loss"), record.series("grad_norm")[1]
        logits = keras.saving.load_model(output / f"{name}.keras").predict(test[0], verbose=0)
        print(
            f"{name:>10}: step {steps[-1]}, loss {losses[-1]:.5f}, gradient norm {norms[-1]:.5f}, "
            f"test accuracy {record.series('test/accuracy')[1][-1]:.4f}, "
            f"after loading {np.mean(logits.argmax(1) == test[1]):.4f}"
        )
    print(f"The runs and models are in {output}.")


if __name__ == "__main__":
    app.run(main)
