"""The arithmetic of plots: smoothing, thinning and rebinning."""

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


def check_smoothing(smoothing: float) -> None:
    if not isinstance(smoothing, int | float) or not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and less than 1, not {smoothing!r}.")


def smoothed(values: Floats, weight: float) -> Floats:
    """Returns the debiased exponential moving average with decay `weight`. A NaN stays, and spoils no later value."""
    finite = ~np.isnan(values)
    sums = np.stack([values[finite], np.ones(finite.sum())])
    # Each round doubles how far back the weighted sums reach.
    reach = 1
    while reach < sums.shape[1] and weight**reach:
        sums[:, reach:] += weight**reach * sums[:, :-reach]
        reach *= 2
    result = values.copy()
    result[finite] = sums[0] / sums[1]
    return result


def bucket_starts(positions: Floats, buckets: int) -> NDArray[np.intp]:
    """Splits positions into equal buckets, and returns the first index of each that is not empty.

    Positions that do not ascend are split into equal counts.
    """
    if positions[0] == positions[-1] or (positions[1:] < positions[:-1]).any():
        positions = np.arange(len(positions), dtype=np.float64)
    bounds = np.linspace(positions[0], positions[-1], buckets, endpoint=False)
    return np.unique(np.searchsorted(positions, bounds))


def first_in_each(chosen: NDArray[np.bool_], starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Returns the first chosen index of each bucket that has one."""
    indices = np.flatnonzero(chosen)
    firsts = np.unique(np.searchsorted(indices, starts))
    return indices[firsts[firsts < len(indices)]]


def extremes(values: Floats, starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Returns the indices of each bucket's lowest and highest points, and of its first gap."""
    sizes = np.diff(starts, append=len(values))
    found = [values == np.repeat(pick.reduceat(values, starts), sizes) for pick in (np.fmin, np.fmax)]
    return np.concatenate([first_in_each(chosen, starts) for chosen in (*found, np.isnan(values))])


def thinned(positions: Floats, values: Floats, buckets: int) -> NDArray[np.intp]:
    """Returns the indices to draw: each bucket's first, last, lowest and highest points, and one gap."""
    if len(values) <= 4 * buckets:
        return np.arange(len(values))
    starts = bucket_starts(positions, buckets)
    return np.unique(np.concatenate([starts, starts[1:] - 1, [len(values) - 1], extremes(values, starts)]))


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
    starts = np.arange(len(histograms)) if len(histograms) <= columns else bucket_starts(positions, columns)
    shares = np.array([_shares(histogram, edges) for histogram in histograms])
    return starts, edges, np.maximum.reduceat(shares, starts).T
