"""Turns the series of runs into curves: one for each run, or a mean for each group."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reporters._log.format import Record
from reporters._log.reader import History, LogReader
from reporters._views.axis import Steps, axis_of, first_captured
from reporters._views.bands import Band, band_of
from reporters._views.groups import Group, GroupBy, groups_of, labels_of
from reporters._views.params import find_param, params_of
from reporters._views.series import Floats, drawable, smoothed

_MAX_ELEMENTS = 32


@dataclasses.dataclass(frozen=True)
class Curve:
    """Numbers, with NaN for those that are not finite. A run's curve has `steps`, and a group's a `band`."""

    group: int
    name: str
    x: Floats
    values: Floats
    steps: Steps | None = None
    band: Band | None = None

    @property
    def broken(self) -> NDArray[np.bool_]:
        return np.isnan(self.values) if self.band is None else self.band.broken > 0


def _numbers(name: str, history: History, most: int) -> Iterator[tuple[str, NDArray[Any] | slice, Floats]]:
    """Yields the numbers, or those of each element of a small array, with which points they are."""
    values = history.values
    if values.dtype == object:
        if (chosen := np.array([isinstance(value, int | float) for value in values], dtype=bool)).any():
            yield name, chosen, drawable(values[chosen])
    elif values.ndim == 1:
        yield name, slice(None), drawable(values)
    elif values[0].size <= most:
        for index in np.ndindex(values.shape[1:]):
            yield f"{name}/{','.join(map(str, index))}", slice(None), drawable(values[:, *index])


class Comparison:
    """Runs, their groups and their x axis.

    Attributes:
        param: The param that `x` named, if it did. The axis is then the steps.
    """

    def __init__(
        self, runs: Sequence[LogReader], group_by: GroupBy = None, x: str | None = None, band: str = "range"
    ) -> None:
        if not runs:
            raise ValueError("There are no runs.")
        if band not in ("range", "std"):
            raise ValueError(f'band must be "range" or "std", not {band!r}.')
        self.runs, self.band, self.labels = runs, band, labels_of(runs)
        self._group_by = [group_by] if isinstance(group_by, str) else list(group_by or ())
        self.groups, self.is_grouped = groups_of(runs, self._group_by), bool(self._group_by)
        self.axis, self.param = axis_of(runs, x)

    def regrouped(self, without: str) -> list[Group]:
        """Returns the groups that the other params make, or none if there are no others."""
        params = params_of(self.runs)
        rest = [name for name in self._group_by if find_param(name, params) != without]
        return groups_of(self.runs, rest) if rest else []

    def curves(
        self, name: str, histories: dict[int, History], smoothing: float = 0.0, elements: int = _MAX_ELEMENTS
    ) -> Iterator[Curve]:
        """Yields the curves of one series. Each run is smoothed before any mean is taken."""
        for index, group in enumerate(self.groups):
            found: dict[str, list[Curve]] = {}
            for run in (run for run in group.members if run in histories):
                positions = self.axis.place(run, histories[run])
                for element, chosen, values in _numbers(name, histories[run], elements):
                    x, steps = positions[chosen], histories[run].steps[chosen]
                    values = smoothed(values, smoothing) if smoothing else values
                    if (placed := ~np.isnan(x)).any():
                        curve = Curve(index, element, x[placed], values[placed], steps[placed])
                        found.setdefault(element, []).append(curve)
            yield from (self._mean(curves) if self.is_grouped else curves[0] for curves in found.values())

    def _mean(self, curves: list[Curve]) -> Curve:
        if any((np.diff(curve.x) < 0).any() for curve in curves):
            raise ValueError(f"Runs cannot be averaged along {self.axis.name!r}, since it falls in the course of one.")
        band = band_of([(curve.x, curve.values) for curve in curves])
        return Curve(curves[0].group, curves[0].name, band.x, band.mean, band=band)

    def others(self, run: int, history: History, kind: Any) -> tuple[Steps, Floats, list[Any]]:
        """Returns the steps, positions and values of a run's points that are of a class, such as histograms."""
        if history.values.dtype != object:
            return history.steps[:0], np.empty(0), []
        chosen = np.array([isinstance(value, kind) for value in history.values], dtype=bool)
        return history.steps[chosen], self.axis.place(run, history)[chosen], list(history.values[chosen])

    def events(self, run: int) -> list[Record]:
        """Returns a run's events, each with its position "x" and that of its first captured step, "x0"."""
        events = self.runs[run].events
        steps = np.array([(event["step"], first_captured(event)) for event in events], np.int64).reshape(-1)
        places = self.axis.locate(run, steps).reshape(-1, 2).tolist()
        return [event | {"x": x, "x0": x0} for event, (x, x0) in zip(events, places, strict=True)]


class Scale:
    """Finds limits for a chart in which runs that diverged would flatten the others."""

    def __init__(self) -> None:
        self._sound: list[float] = []
        self._starts: list[float] = []
        self._peak = 0.0

    def add(self, histories: dict[int, History]) -> None:
        for history in histories.values() if len(histories) > 1 else ():
            for _, _, values in _numbers("", history, 0):
                if not (finite := values[~np.isnan(values)]).size:
                    continue
                # A gradient may blow up, and then drop to zero as the units die.
                is_tame = abs(values[-1]) <= 1e3 * abs(finite[0]) and np.abs(finite).max() <= 1e6 * abs(finite[0])
                if is_tame or (finite[0] == 0 and not np.isnan(values[-1])):
                    self._sound += [finite.min(), finite.max()]
                else:
                    self._starts.append(finite[0])
                    self._peak = max(self._peak, np.abs(finite).max())

    def limits(self) -> tuple[float, float] | None:
        """Returns the range of the other runs, if the diverged ones go far beyond it."""
        if not self._sound:
            return None
        # A run may have diverged before its first point.
        shown = self._sound + [x for x in self._starts if abs(x) <= 3 * max(map(abs, self._sound))]
        low, high = float(min(shown)), float(max(shown))
        return (low, high) if low < high and self._peak > 30 * max(-low, high) else None
