"""The arithmetic of plots: smoothing, thinning and rebinning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc

Floats = NDArray[np.float64]

# Beyond this, the arithmetic of an axis overflows.
_LARGEST = 1e150


def drawable(values: NDArray[Any]) -> Floats:
    """Returns the values as floats, with NaN for those that no axis can hold."""
    numbers = np.asarray(values, dtype=np.float64)
    return np.where(np.abs(numbers) <= _LARGEST, numbers, np.nan)


def smoothed(values: Floats, weight: float) -> Floats:
    """Returns the debiased exponential moving average with decay `weight`. A NaN stays, and spoils no later value."""
    result, mean, mass = [], 0.0, 0.0
    for value in values.tolist():
        if not math.isnan(value):
            mass = weight * mass + 1
            value = mean = mean + (value - mean) / mass
        result.append(value)
    return np.array(result)


def _starts(positions: Floats, buckets: int) -> NDArray[np.intp]:
    """Splits ascending positions into equal buckets, and returns the first index of each that is not empty."""
    bounds = np.linspace(positions[0], positions[-1], buckets, endpoint=False)
    return np.unique(np.searchsorted(positions, bounds))


def thinned(positions: Floats, values: Floats, buckets: int) -> NDArray[np.intp]:
    """Returns the indices to draw: each bucket's first, last, lowest and highest points, and one gap."""
    if len(values) <= 4 * buckets:
        return np.arange(len(values))
    kept: list[np.intp] = []
    starts = _starts(positions, buckets)
    for start, part in zip(starts, np.split(values, starts[1:]), strict=True):
        gaps = np.isnan(part)
        kept += [start, start + len(part) - 1, start + gaps.argmax()]
        if not gaps.all():
            kept += [start + np.nanargmin(part), start + np.nanargmax(part)]
    return np.unique(kept)


def _shares(histogram: osc.Histogram, edges: Floats) -> Floats:
    """Returns the share of the values between each two `edges`, taking them as uniform within their own bins."""
    counts, own = np.asarray(histogram.counts, dtype=np.float64), drawable(histogram.edges)
    if not counts.sum() or np.isnan(own).any():
        return np.zeros(len(edges) - 1)
    below = np.interp(edges, own, np.concatenate([[0], counts.cumsum()]) / counts.sum())
    below[0], below[-1] = 0, 1
    return np.asarray(np.diff(below))


def density(
    positions: Floats, histograms: Sequence[osc.Histogram], columns: int, rows: int
) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Rebins histograms. Returns each column's first index, the common edges, and the shares by row and column.

    A column that stands for several histograms has the greatest share of each row, so that an outlier stays.
    """
    summaries = [histogram.summary() for histogram in histograms]
    bounds = drawable(np.array([summary[key] for summary in summaries for key in ("min", "max") if key in summary]))
    bounds = bounds[~np.isnan(bounds)]
    low, high = (bounds.min(), bounds.max()) if bounds.size else (0.0, 0.0)
    margin = 0.0 if high - low > 1e-9 * abs(high) else max(0.5, abs(high) / 2)
    edges = np.linspace(low - margin, high + margin, rows + 1)
    starts = np.arange(len(histograms)) if len(histograms) <= columns else _starts(positions, columns)
    shares = np.array([_shares(histogram, edges) for histogram in histograms])
    return starts, edges, np.maximum.reduceat(shares, starts).T
