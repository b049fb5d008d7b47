"""Reduces curves and histograms to what a picture of them needs."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._log.reader import History
from reporters._views.curves import Comparison, Curve, Scale
from reporters._views.series import Floats, density, drawable, thinned

_COLUMNS, _ROWS = 200, 48
_MARKS = 100


@dataclasses.dataclass(frozen=True)
class Line:
    """Points as (x, y). A group's mean has the `band` (x, low, high), and is `whole` where it is of all its runs."""

    group: int
    name: str
    points: tuple[Floats, Floats]
    raw: tuple[Floats, Floats] | None
    broken: Floats
    band: tuple[Floats, Floats, Floats] | None = None
    whole: NDArray[np.bool_] | None = None


@dataclasses.dataclass
class Lines:
    title: str
    lines: list[Line] = dataclasses.field(default_factory=list)
    scale: Scale = dataclasses.field(default_factory=Scale)


@dataclasses.dataclass(frozen=True)
class Shading:
    """A run's histograms: the shares by row and column, and the bounds of those."""

    title: str
    group: int
    run: int
    x: Floats
    edges: Floats
    shares: Floats
    broken: Floats


def column_bounds(x: Floats, last: float) -> Floats:
    """Returns the bounds of columns that start at `x`."""
    if len(x) == 1:
        return np.array([0.95 * x[0], 1.05 * x[0] + 0.5])
    return np.concatenate([x[:1], (x[1:] + x[:-1]) / 2, [last]])


def is_broken(histogram: osc.Histogram) -> bool:
    return bool(histogram.nonfinite) or bool(np.isnan(drawable(histogram.edges)).any())


class Sketcher:
    """Reduces one series at a time."""

    def __init__(self, comparison: Comparison, smoothing: float, log_x: bool) -> None:
        self._comparison, self._smoothing, self._log_x = comparison, smoothing, log_x

    def _positions(self, x: Floats) -> Floats:
        return np.sign(x) * np.log1p(np.abs(x)) if self._log_x else x

    def _marks(self, x: Floats) -> Floats:
        return x[thinned(self._positions(x), np.zeros(len(x)), _MARKS)]

    def lines(self, name: str, histories: dict[int, History], buckets: int) -> list[Line]:
        raw = list(self._comparison.curves(name, histories))
        smooth = list(self._comparison.curves(name, histories, self._smoothing)) if self._smoothing else raw
        return [self._line(*pair, buckets) for pair in zip(raw, smooth, strict=True)]

    def _line(self, raw: Curve, curve: Curve, buckets: int) -> Line:
        positions, broken = self._positions(curve.x), self._marks(raw.x[raw.broken])
        kept = thinned(positions, curve.values, buckets)
        if (band := curve.band) is None:
            behind = thinned(positions, raw.values, buckets) if curve is not raw and len(positions) > 1 else None
            faint = None if behind is None else (raw.x[behind], raw.values[behind])
            return Line(curve.group, curve.name, (curve.x[kept], curve.values[kept]), faint, broken)
        low, high = band.bounds(self._comparison.band)
        kept = np.union1d(kept, thinned(positions, band.runs.astype(np.float64), buckets))
        outline = np.union1d(thinned(positions, low, buckets), thinned(positions, high, buckets))
        whole = band.runs[kept] == len(self._comparison.groups[curve.group].members)
        points, shade = (curve.x[kept], curve.values[kept]), (curve.x[outline], low[outline], high[outline])
        return Line(curve.group, curve.name, points, None, broken, shade, whole)

    def shadings(self, name: str, histories: dict[int, History]) -> Sequence[Shading]:
        """Returns the histograms of the first run in each group that has any."""
        found = []
        for index, group in enumerate(self._comparison.groups):
            for run in (run for run in group.members if run in histories):
                _, x, values = self._comparison.others(run, histories[run], osc.Histogram)
                if (order := np.argsort(x, kind="stable")[: np.count_nonzero(~np.isnan(x))]).size:
                    x, values = x[order], [values[i] for i in order]
                    starts, edges, shares = density(self._positions(x), values, _COLUMNS, _ROWS)
                    broken = self._marks(x[list(map(is_broken, values))])
                    found.append(Shading(name, index, run, column_bounds(x[starts], x[-1]), edges, shares, broken))
                    break
        return found
