"""A sweep of learning rates and seeds on scikit-learn's digits, and what `read_runs` makes of it.

python examples/sweep.py --directory=runs/sweep
oscilloscope report runs/sweep --group-by lr --x lr --out sweep.html
"""

import itertools
from pathlib import Path

import numpy as np
from absl import app, flags
from sklearn.datasets import load_digits

import measurements
import oscilloscope as osc
import reporters

DIRECTORY = flags.DEFINE_string("directory", "runs/sweep", "Where the runs and the plots go.")
RATES = flags.DEFINE_list("rates", ["0.001", "0.003", "0.01", "0.03", "0.1", "0.3"], "The learning rates.")
SEEDS = flags.DEFINE_integer("seeds", 3, "Runs for each rate.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 600, "Steps of each run.", lower_bound=1)
MLFLOW = flags.DEFINE_bool("mlflow", False, "Whether to feed MLflow too.")
BATCH = 32


def forward(params, x):
    hidden = np.tanh(x @ params["hidden"])
    return hidden, hidden @ params["output"]


def loss_and_grads(params, x, labels):
    """The squared error, which too high a rate takes to infinity."""
    hidden, outputs = forward(params, x)
    errors = (outputs - np.eye(10, dtype=np.float32)[labels]) / len(x)
    grads = {"hidden": x.T @ (errors @ params["output"].T * (1 - hidden**2)), "output": hidden.T @ errors}
    return np.sum(errors**2) * len(x) / 2, grads


def train(directory, rate, seed, training, held_out):
    random = np.random.default_rng(seed)
    shapes = {"hidden": (64, 64), "output": (64, 10)}
    params = {name: random.normal(0, 1 / 8, shape).astype(np.float32) for name, shape in shapes.items()}

    def validate(state):
        accuracy = np.mean(forward(state["params"], held_out[0])[1].argmax(1) == held_out[1])
        return {"loss": loss_and_grads(state["params"], *held_out)[0], "accuracy": accuracy}

    settings = {"lr": rate, "seed": seed, "batch_size": BATCH}
    with reporters.start_run(directory, experiment_name="sweep", params=settings, mlflow=MLFLOW.value) as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
        scope.add_measurement("val", osc.at(1) | osc.every(20) | osc.at_end(), validate)
        scope.add_measurement("examples", osc.every(1), lambda state: state["step"] * BATCH)
        for step in range(1, STEPS.value + 1):
            rows = random.integers(len(training[0]), size=BATCH)
            loss, grads = loss_and_grads(params, training[0][rows], training[1][rows])
            params = {name: params[name] - rate * grads[name] for name in params}
            scope.record(step, {"loss": loss, "params": params})
            if not np.isfinite(loss):
                break
        scope.finish(step, {"params": params})


def main(_):
    images, labels = load_digits(return_X_y=True)
    images = ((images - images.mean()) / images.std()).astype(np.float32)
    data, folder = ((images[:1500], labels[:1500]), (images[1500:], labels[1500:])), Path(DIRECTORY.value)
    with np.errstate(all="ignore"):
        for rate, seed in itertools.product(map(float, RATES.value), range(SEEDS.value)):
            train(folder / f"lr-{rate:g}-seed-{seed}", rate, seed, *data)

    runs = reporters.read_runs(folder)
    print(runs.summary("val/loss", group_by="lr").to_string(index=False))
    runs.plot(["loss", "val"], group_by="lr", x="examples", smoothing=0.8, log_y=True).savefig(folder / "curves.png")
    runs.plot("val", x="lr").savefig(folder / "rates.png")
    best = runs.best("val/loss")
    print(f"The best run has lr={best.params['lr']:g} and seed={best.params['seed']}. The plots are in {folder}.")
    print(f"run: {best.path.parent}")


if __name__ == "__main__":
    app.run(main)
