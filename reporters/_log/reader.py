"""Reads a log back."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._common.files import PathLike, local_path
from reporters._common.params import Params
from reporters._log.format import LOG_NAME, Record
from reporters._log.index.summary import SavedScan
from reporters._log.points import Points, objects
from reporters._log.scan import Scan
from reporters._log.source import Source
from reporters._log.totals import Totals

_Steps = NDArray[np.int64]
_Array = NDArray[Any]


class History(NamedTuple):
    """The points of one name: ascending `steps`, their `values`, and their `times` in seconds since the Unix epoch."""

    steps: _Steps
    values: _Array
    times: NDArray[np.float64]


class Point(NamedTuple):
    step: int
    value: Any


class SeriesSummary(NamedTuple):
    """`min` and `max` are the first points with the least and the greatest finite number, if there is one."""

    points: int
    last: Point
    min: Point | None
    max: Point | None


def _as_array(values: list[Any]) -> _Array:
    kinds = set(map(type, values))
    if kinds <= {float, int, bool} or (kinds == {np.ndarray} and len({value.shape for value in values}) == 1):
        return np.array(values)
    return objects(values)


def _totals_of(points: Points) -> Totals:
    totals = Totals(len(points.steps), int(points.steps[-1]), int(points.lines[-1]))
    if (finite := np.flatnonzero(np.isfinite(points.values))).size:
        rows = finite[[points.values[finite].argmin(), points.values[finite].argmax()]]
        totals.min_step, totals.max_step = points.steps[rows].tolist()
        totals.min, totals.max = _decoded(points.at(rows), None)
    return totals


def _decoded(points: Points, folder: Path | None) -> list[Any]:
    values: list[Any] = points.values.tolist()
    for row, other in enumerate(() if points.others is None else points.others):
        if other is not None:
            values[row] = osc.decode_value(orjson.loads(other), folder=folder) if type(other) is bytes else other
    return values


def find_log(path: PathLike) -> Path:
    """Returns the log of a run directory, or the log file itself."""
    place = local_path(path, "run's path")
    log = place / LOG_NAME if place.is_dir() else place
    if not log.is_file():
        below = sorted(place.glob(f"*/{LOG_NAME}"))
        hint = f" It has runs in it, such as {below[-1].parent}." if below else ""
        raise FileNotFoundError(f"There is no run at {place}.{hint}")
    return log


class LogReader:
    """The names, params, events and series of a log, without what a rewind has superseded."""

    def __init__(self, path: PathLike) -> None:
        self._source = self._source_of(path)
        self.path = self._source.path
        self._take(self._source.scan())

    def _source_of(self, path: PathLike) -> Source:
        return Source(find_log(path))

    def _take(self, scan: Scan) -> None:
        self._scan, self._status = scan, self._source.status(scan)

    @property
    def url(self) -> str | None:
        """The URL of a run in a bucket, without credentials. `path` is then a copy of the parts that were needed."""
        return self._source.url

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self.name!r}: {self.status}, last step {self.last_step}, {len(self.names)} names>"
        )

    @property
    def name(self) -> str:
        """The run's name, or else that of its directory or file."""
        return self._scan.metadata.get("name") or (
            self.path.parent.name if self.path.name == LOG_NAME else self.path.stem
        )

    @property
    def experiment(self) -> str | None:
        """The name of its MLflow experiment, if it was given one."""
        return self._scan.metadata.get("experiment")

    @property
    def tags(self) -> dict[str, str]:
        """The labels that it was given."""
        return dict(self._scan.metadata.get("tags", {}))

    @property
    def status(self) -> str:
        """One of "running", "finished", "failed" and "killed", or "crashed" if the writer died without closing."""
        return self._status

    @property
    def started(self) -> float | None:
        """The time of the first record, in seconds since the Unix epoch."""
        return self._scan.started

    @property
    def updated(self) -> float | None:
        """The time of the last record."""
        return self._scan.updated

    @property
    def last_step(self) -> int | None:
        """The highest step that is not superseded, or the step last rewound to if that is higher."""
        return self._scan.last_step

    @property
    def names(self) -> list[str]:
        """The names that have values, in order of first appearance."""
        return list(self._scan.first_steps)

    @property
    def params(self) -> Params:
        """The params as they were nested. Of one that changed, this is the later value."""
        return self._scan.params

    @property
    def events(self) -> list[Record]:
        """The events, each a dict of "step", "name" and "details"."""
        return list(self._scan.events)

    @property
    def damaged_lines(self) -> list[int]:
        """The numbers, from 1, of the lines that could not be read."""
        return list(self._scan.damaged)

    @property
    def dropped(self) -> int:
        """How many records the writer noted that it had dropped while the disk was full."""
        return self._scan.dropped

    def refresh(self) -> list[Record]:
        """Reads what a live run has appended since, and returns those records with their values decoded."""
        records: list[Record] = []
        self._take(self._source.advance(self._scan, records.append))
        self._source.need_media(value for record in records for value in record.get("values", {}).values())
        return records

    def series(self, name: str) -> tuple[_Steps, _Array]:
        """Returns the steps of one name, ascending, and its values. Of two values at one step, the later counts.

        Numbers, and arrays of one shape, come as one numeric array; anything else as an array of objects.
        """
        return self.histories([name])[name][:2]

    def histories(self, names: Iterable[str] | None = None) -> dict[str, History]:
        """Returns the steps, values and record times of these names, or of all. Ask for many at once."""
        chosen, folder, found = self._chosen(names), self.path.resolve().parent, {}
        for name, points in self._points(chosen):
            values = points.values if points.others is None else _as_array(_decoded(points, folder))
            found[name] = History(points.steps, values, points.times)
        self._source.need_media(value for x in found.values() if x.values.dtype == object for value in x.values)
        return {name: found[name] for name in chosen}

    def _chosen(self, names: Iterable[str] | None) -> list[str]:
        chosen = self.names if names is None else [names] if isinstance(names, str) else list(names)
        for name in chosen:
            if name not in self._scan.first_steps:
                raise KeyError(f"{self.path} has no values named {name!r}. {osc.did_you_mean(name, self.names)}")
        if self._source.is_stale(self._scan):
            self._take(self._source.scan())
        return chosen

    def _points(self, names: list[str]) -> Iterator[tuple[str, Points]]:
        """Yields the points of each name that stand, by ascending step."""
        for name, points in self._source.series(names, self._scan.offset):
            if self._scan.rewinds:
                points = points.at(self._scan.stands(points.steps, points.lines))
            if (points.steps[1:] <= points.steps[:-1]).any():
                # Searching from the end makes the later of two values at one step stand.
                points = points.at(len(points.steps) - 1 - np.unique(points.steps[::-1], return_index=True)[1])
            yield name, points

    def _amended_periods(self) -> list[float]:
        """Returns the times at which amendments began and ended, in turn."""
        records = (self._source.record_at(self._scan, offset) for offset in self._scan.amendments)
        return [record["time"] for record in records if record]

    def _totals(self, names: Iterable[str] | None = None) -> dict[str, Totals]:
        """Returns the totals of series. It reads only those that a late point or a rewind has changed."""
        chosen = self._chosen(names)
        known = self._scan.totals
        if unknown := [name for name in chosen if name in known and known[name] is None]:
            known |= {name: _totals_of(points) for name, points in self._points(unknown) if len(points.steps)}
            if isinstance(self._scan, SavedScan):
                self._scan.save_totals()
        return {name: totals for name in chosen if (totals := known.get(name))}

    def _summaries(self, names: Iterable[str] | None = None) -> dict[str, SeriesSummary]:
        """Returns the count, the last point and the extremes of series, in a time that does not grow with the run."""
        all_totals, found = self._totals(names), {}
        record_at = functools.lru_cache(1)(functools.partial(self._source.record_at, self._scan))
        for name, x in sorted(all_totals.items(), key=lambda item: item[1].last_line):
            if name not in (values := (record_at(x.last_line) or {}).get("values", {})):
                raise ValueError(f"{self.path} has been edited since it was opened. Read it again.")
            extremes = (None, None) if x.min_step < 0 else (Point(x.min_step, x.min), Point(x.max_step, x.max))
            found[name] = SeriesSummary(x.count, Point(x.last_step, values[name]), *extremes)
        self._source.need_media(x.last.value for x in found.values())
        return {name: found[name] for name in all_totals}

    def to_dataframe(self, names: Iterable[str] | None = None, *, long: bool = False) -> Any:
        """Returns a pandas frame indexed by step, with a column for each name and NaN where it was not measured.

        With `long` it has one row for each point, and the columns "name", "step", "time" and "value".
        """
        pandas = osc.require("pandas", "tables", "to_dataframe")
        columns = {
            name: (steps, values if values.ndim == 1 else objects(values), times)
            for name, (steps, values, times) in self.histories(names).items()
        }
        if not long:
            series = {name: pandas.Series(values, index=steps) for name, (steps, values, _) in columns.items()}
            return pandas.DataFrame(series).sort_index().rename_axis("step")
        frames = [
            pandas.DataFrame(
                {"name": name, "step": steps, "time": pandas.to_datetime(times, unit="s", utc=True), "value": values}
            )
            for name, (steps, values, times) in columns.items()
        ]
        if not frames:
            return pandas.DataFrame(columns=["name", "step", "time", "value"])
        return pandas.concat(frames, ignore_index=True)
