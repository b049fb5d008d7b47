"""Reduces a curve or a series of histograms to a number of bytes, keeping what stands out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._views.axis import Steps
from reporters._views.curves import Curve
from reporters._views.report.packing import packed
from reporters._views.series import Floats, bucket_starts, density, extremes
from reporters._views.sketch import column_bounds, is_broken

Data = dict[str, Any]
Indices = NDArray[np.intp]

# A browser draws no more than this quickly.
_MOST_POINTS, _MOST_BUCKETS = 25_000, 5000
_LEAST_BUCKETS = 16
_BYTES_PER_BUCKET = 14
# A jump this many times the usual one is kept even beside a greater.
_SPIKE = 8
_AFTER_ALARM = 10
_ROWS, _MOST_COLUMNS = 48, 300


def _spikes(values: Floats, most: int) -> Indices:
    """Returns the points on both sides of the greatest unusual jumps."""
    jumps = np.nan_to_num(np.abs(np.diff(values)))
    found = np.flatnonzero(jumps > _SPIKE * np.median(jumps[:: len(jumps) // 1000 | 1]))
    if len(found) > most:
        found = found[np.argpartition(jumps[found], -most)[-most:]]
    return np.concatenate([found, found + 1])


def _captured(steps: Steps, captures: Sequence[tuple[int, int]], most: int) -> Indices:
    """Returns the points around alarms, the first alarms' first."""
    found = [np.empty(0, np.intp)]
    for first, last in np.searchsorted(steps, captures[:most]).tolist():
        found.append(np.arange(max(first, last - most // 2), min(last + _AFTER_ALARM, len(steps))))
    return np.concatenate(found)[:most]


def _points(curve: Curve, band: str, kept: Indices | slice) -> Data:
    data: Data = {"name": curve.name, "group": curve.group, "x": curve.x[kept], "y": curve.values[kept]}
    if curve.band is not None:
        low, high = curve.band.bounds(band)
        data |= {"low": low[kept], "high": high[kept], "runs": curve.band.runs[kept], "broken": curve.broken[kept]}
    elif curve.steps is not None and not np.array_equal(curve.steps, curve.x):
        data["steps"] = curve.steps[kept]
    return data


def _thinned(curve: Curve, band: str, captures: Sequence[tuple[int, int]], buckets: int) -> Data:
    values, count = curve.values, len(curve.x)
    # Short buckets at the start, which a log axis spreads out.
    early = np.geomspace(1, max(1, 5 * count // buckets), buckets // 12).astype(np.intp)
    starts = np.union1d(bucket_starts(curve.x, buckets), early[early < count])
    kept = [np.array([0, count - 1]), extremes(values, starts), _spikes(values, buckets // 2)]
    if curve.band is not None:
        outlines = (*curve.band.bounds(band), curve.band.runs.astype(float), curve.broken.astype(float))
        kept += [extremes(outline, starts) for outline in outlines]
    elif curve.steps is not None:
        kept.append(_captured(curve.steps, captures, 2 * buckets))
    # A moving average of the extremes would be wrong, so the page takes it over each bucket's mean.
    counts = np.add.reduceat(~np.isnan(values), starts, dtype=np.int64)
    with np.errstate(invalid="ignore"):
        means = np.add.reduceat(np.nan_to_num(values), starts) / counts
    summary = {"x": curve.x[np.append(starts[1:], count) - 1], "y": means, "counts": counts}
    return _points(curve, band, np.unique(np.concatenate(kept))) | {"count": count, "means": summary}


def reduced_curve(curve: Curve, band: str, captures: Sequence[tuple[int, int]], size: float) -> tuple[Data, int]:
    """Returns the curve, whole if it fits in about `size` bytes, and how many it takes."""
    count = len(curve.x)
    if count <= min(_MOST_POINTS, max(size, 4 * _LEAST_BUCKETS)):
        taken = len(packed(data := _points(curve, band, slice(None))))
        if taken <= size or count <= 4 * _LEAST_BUCKETS:
            return data, taken
    buckets = min(_MOST_BUCKETS, count // 3, int(size / _BYTES_PER_BUCKET))
    while True:
        taken = len(packed(data := _thinned(curve, band, captures, max(buckets, _LEAST_BUCKETS))))
        if taken <= 1.1 * size or buckets <= _LEAST_BUCKETS:
            return data, taken
        buckets = int(buckets * size / taken)


def reduced_histograms(steps: Steps, x: Floats, histograms: list[osc.Histogram], size: float) -> Data | None:
    """Returns the shares by row and column as `levels`: -50 log10(share), or -1 where there is nothing."""
    if not (order := np.argsort(x, kind="stable")[: np.count_nonzero(~np.isnan(x))]).size:
        return None
    x, histograms = x[order], [histograms[index] for index in order]
    columns = max(_LEAST_BUCKETS, min(_MOST_COLUMNS, int(size / _ROWS)))
    starts, edges, shares = density(x, histograms, columns, _ROWS)
    levels = np.where(shares > 0, np.rint(-50 * np.log10(np.maximum(shares, 1e-12))), -1)
    broken = np.logical_or.reduceat(np.array(list(map(is_broken, histograms))), starts)
    return {
        "bounds": column_bounds(x[starts], x[-1]),
        "steps": steps[order][starts],
        "edges": edges,
        "levels": levels,
        "broken": x[starts][broken],
        "count": len(x),
    }
