"""The mean of several runs' curves, and the band around it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reporters._views.series import Floats, thinned

# Runs whose positions all differ, as their times do, would otherwise cost the square of their number.
_MAX_EVALUATIONS = 10**7


class Band(NamedTuple):
    """Statistics at each `x` over the runs that have a finite value there. `runs` counts those, and `broken` the others
    that reach it."""

    x: Floats
    mean: Floats
    std: Floats
    min: Floats
    max: Floats
    runs: NDArray[np.int64]
    broken: NDArray[np.int64]

    def bounds(self, kind: str) -> tuple[Floats, Floats]:
        if kind == "range":
            return self.min, self.max
        std = np.nan_to_num(self.std)
        return self.mean - std, self.mean + std


def _one_value_each(x: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Averages the points that share a position, as the steps of one epoch do."""
    distinct, starts, counts = np.unique(x, return_index=True, return_counts=True)
    return (x, values) if len(distinct) == len(x) else (distinct, np.add.reduceat(values, starts) / counts)


def _grid(curves: Sequence[tuple[Floats, Floats]]) -> Floats:
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    if len(grid) * len(curves) <= _MAX_EVALUATIONS or len(grid) <= max(len(x) for x, _ in curves):
        return grid
    return np.unique(np.concatenate([x[thinned(x, values, 1000)] for x, values in curves]))


def band_of(curves: Sequence[tuple[Floats, Floats]]) -> Band:
    """Joins curves with ascending positions. Each is interpolated between its own points, and never beyond them."""
    curves = [_one_value_each(*curve) for curve in curves]
    grid = _grid(curves)
    runs, broken = np.zeros((2, len(grid)), np.int64)
    mean, squares = np.zeros((2, len(grid)))
    low, high = np.full((2, len(grid)), np.nan)
    for x, own in curves:
        values = np.interp(grid, x, own, left=np.nan, right=np.nan)
        finite = ~np.isnan(values)
        runs += finite
        broken[np.isin(grid, x[np.isnan(own)])] += 1
        # Welford's update, which is exact for runs that agree.
        change = np.where(finite, values - mean, 0)
        mean += change / np.maximum(runs, 1)
        squares += change * np.where(finite, values - mean, 0)
        low, high = np.fmin(low, values), np.fmax(high, values)
    std = np.sqrt(np.where(runs > 1, squares, np.nan) / np.maximum(runs - 1, 1))
    return Band(grid, np.where(runs > 0, mean, np.nan), std, low, high, runs, broken)
