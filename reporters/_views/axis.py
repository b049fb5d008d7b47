"""Places points along steps, wall time or another series."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from oscilloscope import logging
from reporters._log.format import Record
from reporters._log.reader import History, LogReader
from reporters._views.groups import labels_of
from reporters._views.params import param_or_series
from reporters._views.series import Floats, drawable
from reporters._views.source import each_series

Steps = NDArray[np.int64]


def is_alarm(event: Record) -> bool:
    return "alarm" in event["name"].split("/")


def first_captured(event: Record) -> int:
    """Returns the step from which an alarm stored its samples."""
    first = event["details"].get("captured_from")
    return first if type(first) is int and 0 <= first <= event["step"] else int(event["step"])


def _as_numbers(history: History) -> Floats:
    """Returns the values, with NaN for those that are not finite numbers."""
    values = history.values
    if values.ndim > 1 or values.dtype == object:
        values = np.array([value if isinstance(value, int | float) else np.nan for value in values])
    return drawable(values)


class Axis:
    """The steps. Subclasses are other things to draw against.

    Attributes:
        name: What it is called in a table.
        label: What it is called on a chart.
    """

    name = label = "step"

    def place(self, run: int, history: History) -> Floats:
        """Returns the position of each point, or NaN where that is not known."""
        return self.locate(run, history.steps)

    def locate(self, run: int, steps: Steps) -> Floats:
        """Returns the positions of the steps of events. Ask once the series have been placed."""
        return steps.astype(np.float64)


class _Clock:
    """Tells when training reached a step. An amendment's points were recorded at quite another time."""

    def __init__(self, run: LogReader) -> None:
        self._run, self._start, self._periods = run, run.started or 0.0, run._amended_periods()

    def _is_amended(self, history: History) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(self._periods, history.times, side="right") % 2 == 1)

    @functools.cached_property
    def _training(self) -> tuple[list[int], list[float]]:
        """Steps and their times, from the series of training that has the most points."""
        run, totals = self._run, self._run._totals()
        known = {0: self._start}
        for name in sorted(totals, key=lambda name: -totals[name].count):
            history = run.histories([name])[name]
            if (own := ~self._is_amended(history)).any():
                known |= zip(history.steps[own].tolist(), history.times[own].tolist(), strict=True)
                break
        known.setdefault(run.last_step or 0, run.updated or self._start)
        return list(known), list(known.values())

    def seconds(self, history: History) -> Floats:
        times = history.times
        if self._periods and (amended := self._is_amended(history)).any():
            times = np.where(amended, np.interp(history.steps, *self._training), times)
        # A point that was stored late was measured no later than the steps after it.
        return np.minimum.accumulate(times[::-1])[::-1] - self._start


class _Time(Axis):
    name, label = "seconds", "seconds since the start"

    def __init__(self, runs: Sequence[LogReader]) -> None:
        self._clocks = list(map(_Clock, runs))
        self._marks = [
            np.unique([step for event in run.events for step in (event["step"], first_captured(event))]) for run in runs
        ]
        # The time of an event's step is taken from the series that has a point nearest to it.
        self._times = [np.full(len(marks), np.nan) for marks in self._marks]
        self._distances = [np.full(len(marks), np.inf) for marks in self._marks]

    def place(self, run: int, history: History) -> Floats:
        seconds = self._clocks[run].seconds(history)
        marks, steps = self._marks[run], history.steps
        after = np.searchsorted(steps, marks)
        distances = np.minimum(*(np.abs(steps.take(index, mode="clip") - marks) for index in (after, after - 1)))
        if (nearer := distances < self._distances[run]).any():
            self._times[run][nearer] = np.interp(marks[nearer], steps, seconds)
            self._distances[run][nearer] = distances[nearer]
        return seconds

    def locate(self, run: int, steps: Steps) -> Floats:
        return self._times[run][np.searchsorted(self._marks[run], steps)]


class _Series(Axis):
    def __init__(self, runs: Sequence[LogReader], name: str) -> None:
        self.name = self.label = name
        self._points: dict[int, tuple[Steps, Floats]] = {}
        [(_, histories)] = each_series(runs, [name])
        for run, history in histories.items():
            values = _as_numbers(history)
            if (known := ~np.isnan(values)).any():
                self._points[run] = history.steps[known], values[known]
        if not self._points:
            raise ValueError(f"{name!r} cannot be the x axis: it holds no finite numbers.")
        if lacking := [label for run, label in enumerate(labels_of(runs)) if run not in self._points]:
            logging.warning("These runs have no %r, so their points have no place on that axis: %s.", name, lacking)

    def locate(self, run: int, steps: Steps) -> Floats:
        if run not in self._points:
            return np.full(len(steps), np.nan)
        return np.asarray(np.interp(steps, *self._points[run], left=np.nan, right=np.nan))


def axis_of(runs: Sequence[LogReader], x: str | None) -> tuple[Axis, str | None]:
    """Returns the axis that `x` names. If it names a param, that is returned beside the steps."""
    if x in (None, "step"):
        return Axis(), None
    if x == "time":
        return _Time(runs), None
    name, is_param = param_or_series(x, runs)
    return (Axis(), name) if is_param else (_Series(runs, name), None)
