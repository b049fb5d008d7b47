"""A small network and its training by SGD, in NumPy alone."""

import numpy as np

_rng = np.random.default_rng(0)
X = _rng.normal(size=(24, 3)).astype("float32")
Y = _rng.normal(size=(24, 2)).astype("float32")
WEIGHTS = {
    "hidden/kernel": _rng.normal(size=(3, 4)) / 2,
    "hidden/bias": _rng.normal(size=4) / 2,
    "out/kernel": _rng.normal(size=(4, 2)) / 2,
    "out/bias": _rng.normal(size=2) / 2,
}
RATE = 0.1


def predict(weights, x):
    hidden = np.tanh(x @ weights["hidden/kernel"] + weights["hidden/bias"])
    return hidden, hidden @ weights["out/kernel"] + weights["out/bias"]


def loss_and_grads(weights, x, y, sample_weight=None):
    """Mean squared error, and its gradient."""
    hidden, out = predict(weights, x)
    share = (np.ones(len(x)) if sample_weight is None else sample_weight)[:, None] / y.size
    d_out = 2 * share * (out - y)
    d_hidden = d_out @ weights["out/kernel"].T * (1 - hidden**2)
    grads = [x.T @ d_hidden, d_hidden.sum(0), hidden.T @ d_out, d_out.sum(0)]
    return np.sum(share * (out - y) ** 2), dict(zip(WEIGHTS, grads, strict=True))


def batches(size, *arrays):
    arrays = arrays or (X, Y)
    return [tuple(array[i : i + size] for array in arrays) for i in range(0, len(arrays[0]), size)]


def train(data, *, rate=lambda step: RATE, parts=1, frozen=(), weights=WEIGHTS):
    """The state after each update, by step. An update averages the gradients of `parts` batches."""
    states = {}
    for step in range(1, len(data) // parts + 1):
        group = data[(step - 1) * parts : step * parts]
        losses, each = zip(*(loss_and_grads(weights, *batch) for batch in group), strict=True)
        grads = {path: np.mean([one[path] for one in each], axis=0) for path in weights if path not in frozen}
        updates = {path: -rate(step) * grad for path, grad in grads.items()}
        weights = {path: weight + updates.get(path, 0) for path, weight in weights.items()}
        states[step] = {
            "loss": np.average(losses, weights=[len(batch[0]) for batch in group]),
            "grads": grads,
            "updates": updates,
            "params": {path: weights[path] for path in grads},
            "learning_rate": rate(step),
        }
    return states


def train_in_turns(data, repeats):
    """The state after each batch, which updates "hidden" `repeats` times at rate 0.2 and then "out" at 0.1."""
    states, weights = {}, dict(WEIGHTS)
    for step, batch in enumerate(data, start=1):
        before, grads, losses = dict(weights), {}, {}
        for layer, rate in [("hidden", 0.2)] * repeats + [("out", 0.1)]:
            loss, of_all = loss_and_grads(weights, *batch)
            losses.setdefault(f"{layer}_loss", []).append(loss)
            for path in (f"{layer}/kernel", f"{layer}/bias"):
                grads[path] = of_all[path]
                weights[path] = weights[path] - rate * grads[path]
        states[step] = {
            "grads": grads,
            "updates": {path: weights[path] - before[path] for path in weights},
            "params": dict(weights),
            "batch_logs": {name: np.mean(values) for name, values in losses.items()},
        }
    return states


def norm(tree):
    return np.sqrt(sum(np.sum(leaf**2) for leaf in tree.values()))


def inside(data, parts=1, weights=WEIGHTS):
    """The activations of each update and their gradients, by step. Its batches count equally."""
    after = train(data, parts=parts, weights=weights)
    steps = {}
    for step, state in after.items():
        rows = []
        for x, y in data[(step - 1) * parts : step * parts]:
            hidden, out = predict(weights, x)
            d_out = 2 * (out - y) / y.size / parts
            rows.append((hidden, out, d_out @ weights["out/kernel"].T, d_out))
        hidden, out, d_hidden, d_out = map(np.concatenate, zip(*rows, strict=True))
        steps[step] = {
            "activations": {"hidden": hidden, "out": out},
            "activation_grads": {"hidden": d_hidden, "out": d_out},
        }
        weights = state["params"]
    return steps
