"""What the jobs and their tests share. Each job records scenarios as runs, which the tests then read."""

import contextlib
import sys
from pathlib import Path

import numpy as np

import measurements
import oscilloscope as osc
import reporters
from tests.support import descend, problem

W, XS, YS = problem(steps=6)
EXPECTED = descend(W, XS, YS)
# Ten identical inputs get one ranking of ten classes, and each has another label.
LABELS = np.arange(10)
LOGITS = np.random.default_rng(0).permutation(10).astype(np.float32)


def arguments():
    return Path(sys.argv[1]), int(sys.argv[2])


@contextlib.contextmanager
def scenario(name, values=("loss",), norms=True, **options):
    with reporters.start_run(arguments()[0] / name, mlflow=False, **options) as run:
        scope = osc.MetricCallback(reporter=run)
        for key in values:
            scope.add_measurement(key, osc.every(1), measurements.value(key))
        if norms:
            scope.add_measurement("grad_norm", osc.every(2), measurements.norm("grads"))
            scope.add_measurement("weight_norm", osc.at(3) | osc.at_end(), measurements.norm("params"))
        yield scope


def refusals():
    """The messages with which a job refuses what could make its processes disagree."""
    scope = osc.MetricCallback()
    scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
    attempts = [
        lambda: scope.add_measurement("a", osc.every(5) | osc.every_seconds(1), len),
        lambda: scope.add_measurement("a", osc.budget(0.1), len),
        lambda: scope.add_alarm("loss", osc.alarms.nonfinite(), action="stop"),
        lambda: osc.MetricCallback(on_error="warn"),
    ]
    for attempt in attempts:
        try:
            attempt()
        except ValueError as error:
            print("refused:", error, flush=True)


def assert_global_series(path, rtol=1e-5):
    run = reporters.read_run(path)
    for name, steps in (("loss", [1, 2, 3, 4, 5, 6]), ("grad_norm", [2, 4, 6]), ("weight_norm", [3, 6])):
        recorded_steps, values = run.series(name)
        assert list(recorded_steps) == steps
        np.testing.assert_allclose(values, [EXPECTED[name][step] for step in steps], rtol=rtol)


def assert_own_series(path):
    """Each of two workers had half of every batch."""
    weights = [W, *EXPECTED["weights"].values()]
    for rank, rows in enumerate([slice(0, 4), slice(4, 8)]):
        expected = [np.mean((XS[k, rows] @ weights[k] - YS[k, rows]) ** 2) for k in range(6)]
        np.testing.assert_allclose(reporters.read_run(path / f"worker-{rank}").series("loss")[1], expected, rtol=1e-5)


def assert_accuracies(path, steps):
    run = reporters.read_run(path)
    np.testing.assert_allclose([run.series("top1")[1], run.series("top5")[1]], [[0.1] * steps, [0.5] * steps], 1e-6)
