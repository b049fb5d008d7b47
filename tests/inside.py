"""A small network with fixed weights, and its forward and backward pass written by hand in NumPy.

It is a dense layer "hidden", then "tanh", then a dense layer "head". The loss is the mean squared error,
and each step is plain gradient descent.
"""

import numpy as np

import measurements
import oscilloscope as osc
from tests.support import Recorded

RATE, STEPS, LAYERS = 0.1, 3, ("hidden", "tanh", "head")
KEYS = ("activations", "activation_grads")

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.normal(size=shape).astype("float32")


WEIGHTS = {
    "hidden": {"kernel": _normal(3, 5), "bias": _normal(5)},
    "head": {"kernel": _normal(5, 2), "bias": _normal(2)},
}
# Stacked by step.
INPUTS, TARGETS = _normal(STEPS, 4, 3), _normal(STEPS, 4, 2)


def passes(weights, x, y):
    """Returns both state entries for one batch, and the gradients of the weights."""
    x = np.asarray(x, float)
    hidden = x @ weights["hidden"]["kernel"] + weights["hidden"]["bias"]
    tanh = np.tanh(hidden)
    head = tanh @ weights["head"]["kernel"] + weights["head"]["bias"]
    d_head = 2 * (head - y) / head.size
    d_tanh = d_head @ weights["head"]["kernel"].T
    d_hidden = d_tanh * (1 - tanh**2)
    entries = {
        "activations": {"hidden": hidden, "tanh": tanh, "head": head},
        "activation_grads": {"hidden": d_hidden, "tanh": d_tanh, "head": d_head},
    }
    grads = {
        "hidden": {"kernel": x.T @ d_hidden, "bias": d_hidden.sum(0)},
        "head": {"kernel": tanh.T @ d_head, "bias": d_head.sum(0)},
    }
    return entries, grads


def expected():
    """Returns both entries of each step, counting from 1."""
    weights, steps = WEIGHTS, {}
    for step, (x, y) in enumerate(zip(INPUTS, TARGETS, strict=True), start=1):
        steps[step], grads = passes(weights, x, y)
        weights = {
            layer: {key: w - RATE * grads[layer][key] for key, w in own.items()} for layer, own in weights.items()
        }
    return steps


class Inside(Recorded):
    """A scope that records the RMS of each layer's activation and gradient, and with `whole` the arrays themselves."""

    def __init__(self, trigger=None, whole=True):
        super().__init__()
        self._whole, trigger = whole, osc.every(1) if trigger is None else trigger
        for key in KEYS:
            self.add(f"rms/{key}", trigger, measurements.norm(key, kind="rms", per_layer=True))
            if whole:
                self.add(key, trigger, measurements.value(key))

    def check(self, steps=range(1, STEPS + 1), rtol=1e-4):
        truth = expected()
        for key in KEYS:
            for layer in LAYERS:
                arrays, name = [truth[step][key][layer] for step in steps], f"{key}/{layer}"
                assert self.steps(f"rms/{name}") == list(steps)
                found = list(self.series(f"rms/{name}").values())
                np.testing.assert_allclose(found, [np.sqrt(np.mean(x**2)) for x in arrays], rtol, err_msg=name)
                if self._whole:
                    np.testing.assert_allclose(list(self.series(name).values()), arrays, rtol, 1e-6, err_msg=name)
