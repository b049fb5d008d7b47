"""Chooses the points of crowded series that a thinned replica holds."""

import dataclasses
import math
from collections.abc import Iterator

from reporters._mlflow.points import MetricPoint

# A series keeps this many points whole. From there on, each doubling of its length is cut into `_STRETCHES`.
WHOLE, _STRETCHES = 64, 16


@dataclasses.dataclass(slots=True)
class _Series:
    """`least`, `greatest` and `nonfinite` are of the open stretch. `last` is None if that point has been kept."""

    count: int = 0
    stretch_end: int = 0
    step: int = -1
    least: MetricPoint | None = None
    greatest: MetricPoint | None = None
    nonfinite: MetricPoint | None = None
    last: MetricPoint | None = None

    def chosen(self, *more: MetricPoint | None) -> list[MetricPoint]:
        points = (self.least, self.greatest, self.nonfinite, *more)
        return sorted({id(x): x for x in points if x is not None}.values(), key=lambda point: point[3])


class Thinning:
    """Keeps each stretch's least and greatest point, and its first that is not finite.

    The choice depends only on the order of a series' points, so a feeder that starts again makes the same one.
    """

    def __init__(self) -> None:
        self._series: dict[str, _Series] = {}

    def add(self, point: MetricPoint, keeps: bool = False) -> list[MetricPoint]:
        """Returns the points that are now known to be kept. With `keeps`, this one is."""
        key, value, _, step = point
        if (series := self._series.get(key)) is None:
            series = self._series[key] = _Series()
        # A second value at a step must not leave the first one standing, and a late one belongs to no stretch.
        if series.count < WHOLE or keeps or step <= series.step:
            series.count += series.count < WHOLE
            if step >= series.step:
                series.step, series.last = step, None
            return [point]
        if series.count >= series.stretch_end:
            series.stretch_end = series.count + 2 ** (series.count.bit_length() - 1) // _STRETCHES
        series.count, series.step, series.last = series.count + 1, step, point
        if not math.isfinite(value):
            series.nonfinite = series.nonfinite or point
        else:
            if series.least is None or value < series.least[1]:
                series.least = point
            if series.greatest is None or value > series.greatest[1]:
                series.greatest = point
        if series.count < series.stretch_end:
            return []
        chosen = series.chosen()
        series.least = series.greatest = series.nonfinite = None
        series.last = None if any(x is point for x in chosen) else point
        return chosen

    def rest(self) -> Iterator[MetricPoint]:
        """Yields what is kept of the open stretches, and the last point of each series."""
        for series in self._series.values():
            yield from series.chosen(series.last)
