"""What tests in several directories share: a recording scope, a clock, and a least-squares problem solved in NumPy."""

import numpy as np

import measurements
import oscilloscope as osc
import reporters

RATE = 0.1


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


class Recorded:
    """A scope that records to memory, and the series it has recorded."""

    def __init__(self, static_state=None, **options):
        self.memory = reporters.MemoryReporter().stepped()
        self.store = self.memory.store
        self.scope = osc.MetricCallback(static_state, reporter=self.memory, **options)
        self.add = self.scope.add_measurement

    def series(self, name):
        return {point["step"]: point["value"] for point in self.store[name]}

    def steps(self, name):
        return [point["step"] for point in self.store.get(name, [])]

    def add_usual(self, trigger):
        self.add("loss", trigger, measurements.value("loss"))
        self.add("grad_norm", trigger, measurements.norm("grads"))
        self.add("weight_norm", trigger, measurements.norm("params"))
        return self

    def assert_matches(self, expected, steps, names=("loss", "grad_norm", "weight_norm"), suffix="", rtol=2e-5):
        for name in names:
            assert self.steps(name + suffix) == list(steps)
            values = [point["value"] for point in self.store[name + suffix]]
            np.testing.assert_allclose(values, [expected[name][step] for step in steps], rtol=rtol)


def problem(steps=12, batch=8, seed=0):
    """Initial weights, and inputs and targets stacked by step."""
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=3), rng.normal(size=(steps, batch, 3)), rng.normal(size=(steps, batch))
    return tuple(array.astype(np.float32) for array in arrays)


def descend(w, xs, ys, rate=RATE):
    """Gradient descent on the mean squared error: each series by step, counting from 1."""
    w = np.asarray(w, np.float64)
    series = {"loss": {}, "grad_norm": {}, "weight_norm": {}, "weights": {}}
    for step, (x, y) in enumerate(zip(xs, ys, strict=True), start=1):
        residual = x @ w - y
        gradient = 2 * x.T @ residual / len(x)
        w = w - rate * gradient
        series["loss"][step] = np.mean(residual**2)
        series["grad_norm"][step] = np.linalg.norm(gradient)
        series["weight_norm"][step] = np.linalg.norm(w)
        series["weights"][step] = w
    return series
