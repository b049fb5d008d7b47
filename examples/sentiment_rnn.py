"""Trains a recurrent sentiment classifier in JAX, with everything recorded from one config.

python examples/sentiment_rnn.py --data reviews.tsv --cell gru
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags

import measurements
import oscilloscope as osc
import reporters
import sentiment_data

GATES = {"gru": 3, "lstm": 4, "vanilla": 1}
FLAGS = flags.FLAGS
flags.DEFINE_string("data", None, "A TSV with the columns label (0 or 1) and text.", required=True)
flags.DEFINE_enum("cell", "gru", list(GATES), "The recurrent cell.")
flags.DEFINE_integer("units", 32, "The size of the embedding and of the hidden state.", lower_bound=1)
flags.DEFINE_integer("epochs", 2, "Passes over the training set.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Seeds the split, the weights and the order of batches.")
flags.DEFINE_string("save_location", None, "With job_name, where files go. By default, the run's directory.")
flags.DEFINE_string("job_name", None, "The folder under save_location.")
flags.DEFINE_integer("resume_from", None, "0 trains afresh over an earlier job of that name.", 0, 0)
flags.DEFINE_bool("mlflow", True, "Whether to keep a replica of the run in MLflow.")


def init(key: jax.Array, cell: str, vocabulary: int, units: int) -> dict[str, jax.Array]:
    keys, width = jax.random.split(key, 4), GATES[cell] * units
    return {
        "embedding": 0.1 * jax.random.normal(keys[0], (vocabulary, units)),
        "input": jax.random.normal(keys[1], (units, width)) / units**0.5,
        "recurrent": 0.5 * jax.random.normal(keys[2], (units, width)) / units**0.5,
        "bias": jnp.zeros(width),
        "readout": jax.random.normal(keys[3], (units,)) / units**0.5,
    }


def logits(cell: str, params: Any, batch: Any) -> jax.Array:
    def advance(state: Any, driven: jax.Array) -> Any:
        h, c = state
        recurrent = h @ params["recurrent"]
        if cell == "gru":
            (xr, xz, xn), (hr, hz, hn) = jnp.split(driven, 3, -1), jnp.split(recurrent, 3, -1)
            h += jax.nn.sigmoid(xz + hz) * (jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) - h)
        elif cell == "lstm":
            i, f, o, g = jnp.split(driven + recurrent, 4, -1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
        else:
            h = jnp.tanh(driven + recurrent)
        return (h, c), h

    zeros = jnp.zeros((len(batch["inputs"]), len(params["readout"])))
    driven = jnp.asarray(params["embedding"])[batch["inputs"].T] @ params["input"] + params["bias"]
    _, hidden = jax.lax.scan(advance, (zeros, zeros), driven)
    real = jnp.arange(len(hidden))[:, None] < batch["index"]
    return jnp.mean(hidden @ params["readout"], axis=0, where=real)


def loss(cell: str, params: Any, batch: Any) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits(cell, params, batch), batch["labels"]).mean()


def accuracy(cell: str, params: Any, batch: Any) -> jax.Array:
    return jnp.mean((logits(cell, params, batch) > 0) == batch["labels"])


def train(config: dict[str, Any], reporter: osc.Reporter) -> None:
    cell, size, seed = config["model"]["cell"], config["data"]["batch_size"], config["seed"]
    train_set, test_set, vocabulary = sentiment_data.load(config["data"]["path"], config["data"]["max_length"], seed)
    loss_fun, optimizer = functools.partial(loss, cell), optax.adam(config["learning_rate"])
    params = init(jax.random.key(seed), cell, vocabulary, config["model"]["units"])
    opt_state = (params, optimizer.init(params))

    @jax.jit
    def update(opt_state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss_fun)(opt_state[0], batch)
        updates, moments = optimizer.update(grads, opt_state[1])
        return (optax.apply_updates(opt_state[0], updates), moments), value

    scope = osc.MetricCallback(
        {
            "acc_fun": jax.jit(functools.partial(accuracy, cell)),
            "loss_fun": loss_fun,
            "param_extractor": lambda opt_state: opt_state[0],
            "test_set": sentiment_data.batches(test_set, np.arange(len(test_set["labels"])), 512),
        }
    )
    scope.add_measurement("train_loss", osc.every(1), measurements.measure_batch_loss)
    scope.add_measurement("train_acc", osc.every(20), measurements.measure_batch_acc)
    scope.add_measurement("l2_norm", osc.every(20), measurements.measure_l2_norm)
    scope.add_measurement("test_acc", osc.every(50), measurements.measure_test_acc)
    scope.add_measurement("shuffled_test_acc", osc.every(100), measurements.measure_shuffled_acc)

    step, last_loss, rng = 0, np.nan, np.random.default_rng(seed)
    for _ in range(config["epochs"]):
        for batch in sentiment_data.batches(train_set, rng.permutation(len(train_set["labels"])), size):
            values = scope.measure(step, {"opt_state": opt_state, "batch": batch, "batch_train_loss": last_loss})
            if values is not None:
                reporter.report_all(step, values)
            if step % config["save"]["checkpoint_interval"] == 0:
                reporters.save_dict(config, opt_state[0], f"checkpoint_{step}")
            opt_state, last_loss = update(opt_state, batch)
            step += 1
    final = scope.measure(step, {"opt_state": opt_state}, measurement_list=["test_acc", "shuffled_test_acc"])
    reporter.report_all(step, final)
    reporters.save_dict(config, opt_state[0], "final_params")


def main(_: list[str]) -> None:
    config = {
        "data": {"path": FLAGS.data, "batch_size": 64, "max_length": 60},
        "model": {"cell": FLAGS.cell, "units": FLAGS.units},
        "save": {
            "save_location": FLAGS.save_location,
            "job_name": FLAGS.job_name,
            "resume_from": FLAGS.resume_from,
            "checkpoint_interval": 100,
        },
        "learning_rate": 3e-3,
        "epochs": FLAGS.epochs,
        "seed": FLAGS.seed,
    }
    store: dict[str, list[Any]] = {}
    with (
        reporters.start_run(experiment_name="sentiment", run_name=FLAGS.cell, mlflow=FLAGS.mlflow) as run,
        reporters.active_reporter(reporters.MLFlowReporter()),
    ):
        reporters.report_params(reporters.flatten(config))
        reporters.save_config(config)
        with reporters.build_reporters(config["save"], store) as reporter:
            train(config, reporter)
    for name in ("test_acc", "shuffled_test_acc"):
        print(f"{name}: {store[name][-1]['value']:.4f}")
    print(f"run: {run.directory}")


if __name__ == "__main__":
    app.run(main)
