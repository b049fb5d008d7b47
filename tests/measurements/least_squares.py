"""Gradient descent on least squares, and what each built-in must give on its last step, in plain NumPy.

The loss is ‖Xθ − y‖²/2B. So the Hessian is XᵀX/B, and example i's gradient is rᵢxᵢ.
"""

import re
from typing import Any, NamedTuple

import numpy as np

import measurements as m
import oscilloscope as osc

STEPS, B, RATE = 3, 10, 0.125
_random = np.random.default_rng(0)
_inputs = _random.normal(size=(STEPS, B, 3)) + 0.5
INPUTS = _inputs.astype(np.float32)
TARGETS = (_inputs @ [[2.0], [-1.0], [3.0]] + 0.3 * _random.normal(size=(STEPS, B, 1))).astype(np.float32)
BATCHES = list(zip(INPUTS, TARGETS, strict=True))
START = np.array([0.5, 0.25, -1.0, 0.125])
BLOCKS = {"dense/kernel": slice(0, 3), "dense/bias": slice(3, 4)}
# Its columns are orthogonal, so its Hessian is diagonal and Hutchinson's estimate is exact.
ORTHOGONAL = (np.array([[1, 2, 3], [1, -2, -3], [-1, 2, -3], [-1, -2, 3]], np.float32), TARGETS[0, :4])
TEST_SET = [(INPUTS[0, :7], TARGETS[0, :7]), (INPUTS[0, 7:], TARGETS[0, 7:])]


def as_tree(theta):
    return {"dense": {"kernel": theta[:3, None].astype(np.float32), "bias": theta[3:].astype(np.float32)}}


def loss_fun(params, batch):
    ops = osc.arrays.ops_for(params)
    x, y = map(ops.asarray, batch)
    residual = x @ params["dense"]["kernel"] + params["dense"]["bias"] - y
    return ops.sum(residual * residual) / ops.asarray(2 * ops.size(x, 0), "float32")


def _design(batch):
    return np.c_[batch[0].astype(float), np.ones(len(batch[0]))]


def _residuals(theta, batch):
    return _design(batch) @ theta - batch[1][:, 0]


def _loss(theta, batch):
    return np.mean(_residuals(theta, batch) ** 2) / 2


THETAS, GRADS, LOSSES = [START], [], []
for _batch in BATCHES:
    LOSSES.append(_loss(THETAS[-1], _batch))
    GRADS.append(_design(_batch).T @ _residuals(THETAS[-1], _batch) / B)
    THETAS.append(THETAS[-1] - RATE * GRADS[-1])

STATES = [
    {
        "params": as_tree(theta),
        "grads": as_tree(grad),
        "updates": as_tree(-RATE * grad),
        "loss": np.float32(loss),
        "batch": batch,
    }
    for theta, grad, loss, batch in zip(THETAS[1:], GRADS, LOSSES, BATCHES, strict=True)
]

THETA, GRAD, X = THETAS[-1], GRADS[-1], _design(BATCHES[-1])
HESSIAN = X.T @ X / B
PER_EXAMPLE = _residuals(THETA, BATCHES[-1])[:, None] * X
length = np.linalg.norm


def _cosine(t, s):
    return GRADS[t][s] @ GRADS[t - 1][s] / length(GRADS[t][s]) / length(GRADS[t - 1][s])


def _norm_test(s):
    each, g = PER_EXAMPLE[:, s], PER_EXAMPLE[:, s].mean(0)
    return np.sqrt((np.sum(each**2) / (g @ g) - B) / (B * (B - 1)))


def _inner_test(s):
    each, g = PER_EXAMPLE[:, s], PER_EXAMPLE[:, s].mean(0)
    return np.sqrt((np.sum((each @ g) ** 2) / (g @ g) ** 2 - B) / (B * (B - 1)))


def _orthogonality_test(s):
    return np.sqrt(max(0.0, _norm_test(s) ** 2 - _inner_test(s) ** 2))


def _noise_scale(s, debias=True):
    noise, g = PER_EXAMPLE[:, s].var(0, ddof=1).sum(), PER_EXAMPLE[:, s].mean(0)
    signal = g @ g - debias * noise / B
    return noise / signal if signal > 0 else np.inf


def _snr(s):
    return np.mean(PER_EXAMPLE[:, s].mean(0) ** 2 / PER_EXAMPLE[:, s].var(0, ddof=1))


def _summary(s):
    return {"mean": THETA[s].mean(), "std": THETA[s].std(), "min": THETA[s].min(), "max": THETA[s].max()}


def _histogram(s):
    x = THETA[s]
    if x.size == 1:
        return osc.Histogram([1, 0, 0], np.full(4, x[0]), 0, x[0], 0.0)
    return osc.Histogram(*np.histogram(x, 3), 0, x.mean(), x.std())


class Case(NamedTuple):
    measurement: Any
    expected: Any
    differentiates: bool = False


_REFERENCE = {"dense/kernel": np.ones((3, 1), np.float32), "dense/bias": np.ones(1, np.float32)}
# A factory with its arguments, and the closed form for a slice of θ.
_BY_LAYER = {
    "l2": (m.norm, ["grads"], {}, lambda s: length(GRAD[s])),
    "l1": (m.norm, ["grads"], {"kind": "l1"}, lambda s: length(GRAD[s], 1)),
    "max": (m.norm, ["grads"], {"kind": "max"}, lambda s: length(GRAD[s], np.inf)),
    "rms": (m.norm, ["grads"], {"kind": "rms"}, lambda s: np.sqrt(np.mean(GRAD[s] ** 2))),
    "summary": (m.summary, ["params"], {}, _summary),
    "histogram": (m.histogram, ["params"], {"bins": 3}, _histogram),
    "nonfinite": (m.nonfinite, ["grads"], {}, lambda s: 0),
    "zero_fraction": (m.zero_fraction, ["grads"], {}, lambda s: 0.0),
    "param_count": (m.param_count, [], {}, lambda s: THETA[s].size),
    "update_ratio": (m.update_ratio, [], {}, lambda s: RATE * length(GRAD[s]) / length(THETA[s])),
    "distance": (m.distance, [], {}, lambda s: length(THETA[s] - START[s])),
    "distance_given": (m.distance, [], {"reference": _REFERENCE}, lambda s: length(THETA[s] - 1)),
    "cosine": (m.successive_cosine, [], {}, lambda s: _cosine(2, s)),
}
_DIFFERENTIATING = {
    "sharpness": (m.sharpness, [], {}, lambda s: np.linalg.eigvalsh(HESSIAN[s, s])[-1]),
    "trace": (m.hessian_trace, [], {"batch": "orthogonal", "probes": 2}, lambda s: np.array([1, 4, 9, 1])[s].sum()),
    "norm_test": (m.norm_test, [], {"chunk_size": 4}, _norm_test),
    "inner_test": (m.inner_product_test, [], {"chunk_size": 3}, _inner_test),
    "orthogonality_test": (m.orthogonality_test, [], {}, _orthogonality_test),
    "noise_scale": (m.gradient_noise_scale, [], {"chunk_size": 5}, _noise_scale),
    "snr": (m.gradient_snr, [], {}, _snr),
}


def cases(per_layer=True):
    """Fresh measurements by name, each with its value on the last step."""
    table = {
        "value": Case(m.value("loss"), LOSSES[-1]),
        "glob": Case(m.norm("grads", paths="*/kernel"), length(GRAD[:3])),
        "window_mean": Case(m.window("loss"), np.mean(LOSSES)),
        "window_min": Case(m.window(m.norm("grads"), "min"), min(map(length, GRADS))),
        "window_max": Case(m.window("loss", "max"), max(LOSSES)),
        "window_cosine": Case(m.window(m.successive_cosine()), (_cosine(1, np.s_[:]) + _cosine(2, np.s_[:])) / 2),
        "moving_average": Case(m.moving_average("loss", 0.5), np.average(LOSSES, weights=[1, 2, 4])),
        "evaluate": Case(m.evaluate("loss_fun", TEST_SET), _loss(THETA, BATCHES[0])),
        "evaluate_jit": Case(m.evaluate("loss_fun", TEST_SET, jit=True), _loss(THETA, BATCHES[0])),
        "batch_loss": Case(m.measure_batch_loss, LOSSES[-1]),
        "l2_norm": Case(m.measure_l2_norm, length(THETA)),
    }
    for name, (factory, args, options, formula) in (_BY_LAYER | _DIFFERENTIATING).items():
        differentiates = name in _DIFFERENTIATING
        table[name] = Case(factory(*args, **options), formula(np.s_[:]), differentiates)
        if per_layer:
            expected = {path: formula(block) for path, block in BLOCKS.items()}
            table[f"{name}_per_layer"] = Case(factory(*args, per_layer=True, **options), expected, differentiates)
    if per_layer:
        kernel = re.compile("kernel$")
        table["sharpness_regex"] = Case(m.sharpness(paths=kernel), np.linalg.eigvalsh(HESSIAN[:3, :3])[-1], True)
        table["noise_scale_plain"] = Case(m.gradient_noise_scale(debias=False), _noise_scale(np.s_[:], False), True)
    return table


def check(store, name, expected):
    """Compares what a stepped memory reporter holds under `name` with the closed form."""
    if isinstance(expected, dict):
        for key, child in expected.items():
            check(store, f"{name}/{key}", child)
        return
    [point] = store[name]
    assert point["step"] == STEPS
    found = point["value"]
    if isinstance(expected, osc.Histogram):
        found, expected = (np.hstack(list(vars(x).values())) for x in (found, expected))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6, err_msg=name)
