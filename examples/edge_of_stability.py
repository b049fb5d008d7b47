"""The edge of stability (Cohen et al., ICLR 2021): under full-batch gradient descent, sharpness rises to 2/η and stays.

python examples/edge_of_stability.py --plot=edge_of_stability.png
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument

STEPS = flags.DEFINE_integer("steps", 4000, "Steps of gradient descent.", lower_bound=1)
EVERY = flags.DEFINE_integer("every", 20, "Steps between measurements of sharpness.", lower_bound=1)
EXAMPLES = flags.DEFINE_integer("examples", 500, "How many digits to train on.", lower_bound=2)
RATE = flags.DEFINE_float("learning_rate", 0.2, "The step size η.", lower_bound=1e-6)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the initial weights.")
PLOT = flags.DEFINE_string("plot", "edge_of_stability.png", "Where to save the plot.")


def initial_params(sizes=(64, 32, 32, 10)):
    """Small enough that training starts well below the edge."""
    random = np.random.default_rng(SEED.value)
    return [
        {"kernel": jnp.asarray(random.normal(0, 0.4 / np.sqrt(n), (n, m)), jnp.float32), "bias": jnp.zeros(m)}
        for n, m in itertools.pairwise(sizes)
    ]


def loss_fun(params, batch):
    x, targets = batch
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    errors = x @ params[-1]["kernel"] + params[-1]["bias"] - targets
    return jnp.mean(jnp.sum(errors**2, axis=1)) / 2


def train_step(params, batch):
    loss, grads = jax.value_and_grad(loss_fun)(params, batch)
    params = jax.tree.map(lambda p, g: p - RATE.value * g, params, grads)
    return params, {"params": params, "loss": loss, "batch": batch}


def plot(series, edge):
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot(*series["sharpness"], label="sharpness")
    top.axhline(edge, color="black", linestyle="--", linewidth=1, label=f"2/η = {edge:g}")
    top.set(ylabel="largest Hessian eigenvalue", ylim=(0, None), title="Gradient descent at the edge of stability")
    top.legend(loc="lower right")
    bottom.plot(*series["loss"], linewidth=1)
    bottom.set(xlabel="step", ylabel="training loss", yscale="log")
    figure.savefig(PLOT.value, dpi=110)


def main(_):
    images, labels = (x[: EXAMPLES.value] for x in load_digits(return_X_y=True))
    # One mean and deviation for all pixels. With one for each, sharpness levels off before it gets to 2/η = 10.
    batch = jnp.asarray((images - images.mean()) / images.std(), jnp.float32), jax.nn.one_hot(labels, 10)

    memory = reporters.MemoryReporter().stepped()
    scope = osc.MetricCallback({"loss_fun": loss_fun}, reporter=memory)
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    scope.add_measurement("sharpness", osc.at(1) | osc.every(EVERY.value), measurements.sharpness())

    step, params = instrument(train_step, scope), initial_params()
    for _ in range(STEPS.value):
        params = step(params, batch)
    scope.finish()

    series = {name: np.array([(p["step"], p["value"]) for p in points]).T for name, points in memory.store.items()}
    edge = 2 / RATE.value
    plot(series, edge)
    steps, sharpness = series["sharpness"]
    print(f"Sharpness began at {sharpness[0]:.2f} and ended at {sharpness[-1]:.2f}; 2/η is {edge:g}.")
    if (reached := np.flatnonzero(sharpness >= edge)).size:
        off = np.abs(sharpness[reached[0] :] / edge - 1)
        print(f"It got there at step {steps[reached[0]]:.0f}, and was then off by {np.median(off):.1%} in the median.")
        if (late := steps >= 500).any():
            print(f"From step 500 on it stayed within {np.abs(sharpness[late] / edge - 1).max():.1%}.")


if __name__ == "__main__":
    app.run(main)
