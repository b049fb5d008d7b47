"""Plants a fault in a run that stores every 100th step, and lets an alarm find the exact step and the 50 before it.

python examples/catch_a_fault.py --framework jax --fault batch
python examples/catch_a_fault.py --framework keras --fault rate
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags
from sklearn.datasets import load_digits

import measurements
import oscilloscope as osc
import reporters

BATCH, RATE = 64, 0.1


def plan(fault: str, fault_step: int, steps: int) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray]:
    """The first weights, and each step's inputs, labels and learning rate."""
    rng, (images, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    shapes = {"hidden": (64, 32), "output": (32, 10)}
    weights = {name: (rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32) for name, shape in shapes.items()}
    rows = rng.integers(len(labels), size=(steps, BATCH))
    xs, rates = (images[rows] / 16).astype(np.float32), np.full(steps, RATE, np.float32)
    if fault == "batch":
        xs[fault_step - 1] = rng.uniform(0, 255, xs[0].shape)  # A file that was neither decoded nor scaled.
    elif fault == "rate":
        rates[fault_step - 1 :] *= 1000  # A schedule with a slip in it.
    return weights, xs, labels[rows].astype(np.int32), rates


def with_jax(scope: osc.MetricCallback, weights: Any, xs: Any, ys: Any, rates: Any) -> None:
    import jax

    from oscilloscope.adapters.jax import scan

    def loss_fun(params: Any, x: Any, y: Any) -> Any:
        scores = jax.nn.log_softmax(jax.nn.relu(x @ params["hidden"]) @ params["output"])
        return -scores[np.arange(BATCH), y].mean()

    def train_step(params: Any, batch: Any) -> Any:
        x, y, rate = batch
        loss, grads = jax.value_and_grad(loss_fun)(params, x, y)
        updates = jax.tree.map(lambda g: -rate * g, grads)
        return jax.tree.map(jax.numpy.add, params, updates), {"loss": loss, "grads": grads, "updates": updates}

    scan(train_step, scope, weights, (xs, ys, rates))
    scope.finish()


def with_tensorflow(scope: osc.MetricCallback, weights: Any, xs: Any, ys: Any, rates: Any) -> None:
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import instrument

    params = {name: tf.Variable(value) for name, value in weights.items()}

    @instrument(scope=scope)
    def train_step(x: Any, y: Any, rate: Any) -> Any:
        with tf.GradientTape() as tape:
            scores = tf.nn.relu(x @ params["hidden"]) @ params["output"]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, scores))
        grads = tape.gradient(loss, params)
        updates = {name: -rate * g for name, g in grads.items()}
        for name, update in updates.items():
            params[name].assign_add(update)
        return {"loss": loss, "grads": grads, "updates": updates}

    for batch in tf.data.Dataset.from_tensor_slices((xs, ys, rates)):
        train_step(*batch)
        if scope.should_stop:
            break
    scope.finish()


def with_keras(scope: osc.MetricCallback, weights: Any, xs: Any, ys: Any, rates: Any) -> None:
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    hidden = keras.layers.Dense(32, "relu", use_bias=False, name="hidden")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, use_bias=False, name="output")])
    model.set_weights(list(weights.values()))
    changes = np.flatnonzero(np.diff(rates))
    rate = keras.optimizers.schedules.PiecewiseConstantDecay(
        [*changes, len(rates)], [*rates[changes], *[rates[-1]] * 2]
    )
    model.compile(keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(xs.reshape(-1, 64), ys.ravel(), BATCH, shuffle=False, verbose=0, callbacks=[KerasCallback(scope)])


LOOPS: dict[str, Callable[..., None]] = {"jax": with_jax, "tensorflow": with_tensorflow, "keras": with_keras}


def watch(reporter: osc.Reporter, framework: str, fault: str, fault_step: int, steps: int) -> None:
    scope = osc.MetricCallback(reporter=reporter)
    scope.add_measurement("loss", osc.every(100) | osc.at_end(), measurements.value("loss"))
    scope.add_measurement("grad_norm", osc.every(100), measurements.norm("grads", per_layer=True))
    scope.add_measurement("update_norm", osc.every(100), measurements.norm("updates", per_layer=True))
    # A bad rate shows in the update at once, and in the loss only a step later.
    scope.add_alarm("update_norm", osc.alarms.spike(), before=50, capture=["loss", "grad_norm"], action="stop")
    scope.add_alarm("loss", osc.alarms.spike())
    LOOPS[framework](scope, *plan(fault, fault_step, steps))


def main(_: list[str]) -> None:
    options = flags.FLAGS
    with reporters.start_run(experiment_name="faults", run_name=options.fault, mlflow=options.mlflow) as run:
        watch(run, options.framework, options.fault, options.fault_step, options.steps)
    stored = reporters.read_run(run.directory)
    if not stored.events:
        print("No alarm fired.")
    for event in stored.events:
        print(f"{event['name']} at step {event['step']}; first wrong: {event['details']['layers']}")
    for step, loss in zip(*stored.series("loss"), strict=True):
        print(f"step {step:5d}  loss {loss:.4g}")
    print(f"run: {run.directory}")


if __name__ == "__main__":
    flags.DEFINE_enum("framework", "jax", list(LOOPS), "What trains the model.")
    flags.DEFINE_enum("fault", "batch", ["batch", "rate", "none"], "What goes wrong.")
    flags.DEFINE_integer("fault_step", 437, "When it does.", lower_bound=1)
    flags.DEFINE_integer("steps", 1000, "The most steps to take.", lower_bound=1)
    flags.DEFINE_bool("mlflow", True, "Whether to keep a replica of the run in MLflow.")
    flags.register_multi_flags_validator(
        ["fault_step", "steps"], lambda given: given["fault_step"] <= given["steps"], "fault_step must be within steps."
    )
    app.run(main)
