"""Small logged runs to look at."""

import math

import numpy as np

import oscilloscope as osc
import reporters


def logged(directory, series, events=(), **options):
    """Writes `{name: {step: value}}` and `(step, name)` events as a run, and reads it back."""
    with reporters.start_run(directory, mlflow=False, **options) as run:
        for name, points in series.items():
            for step, value in points.items():
                run.report(step, name, value)
        for step, name in events:
            run.report_event(step, name, {"why": "planted"})
    return reporters.read_run(directory)


def sweep(folder):
    """Writes three rates by two seeds, which differ in steps and length. The last run is the best, then diverges."""
    losses = {
        (0.001, 0): {1: 8.0, 2: 6.0, 3: 4.0},
        (0.001, 1): {1: 6.0, 3: 2.0, 5: 3.0},
        (0.01, 0): {1: 8.0, 2: 0.5, 3: 2.0},
        (0.01, 1): {1: 6.0, 2: 1.5, 3: 1.0},
        (0.1, 0): {1: 8.0, 2: 2.0, 3: 1.2},
        (0.1, 1): {1: 6.0, 2: 0.25, 3: 1e20, 4: math.nan},
    }
    for (rate, seed), loss in losses.items():
        series = {"loss": loss, "tokens": {1: 100 * (1 + seed), 5: 500 * (1 + seed)}, "score": {3: seed - rate}}
        params = {"optim": {"lr": rate, "name": "sgd" if seed else "adam"}, "seed": seed, "width": 8}
        logged(f"{folder}/{rate}-{seed}", series, [(4, "alarm/loss/nonfinite")] * (4 in loss), params=params)
    return reporters.read_runs(folder)


def degenerate_series():
    return {
        "nan": {1: math.nan, 2: math.inf},
        "huge": {1: 1.7e308, 2: -1.7e308, 3: 1.0},
        "zero": {0: 0, 1: False},
        "mixed": {1: "text", 2: 3.0},
        "point": {0: osc.Histogram(np.array([5]), np.array([2.0, 2.0]))},
        "empty": {1: osc.Histogram(np.array([0]), np.array([0.0, 1.0]), 3)},
    }
