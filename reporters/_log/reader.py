"""Reads a log back."""

import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._common.files import PathLike, local_path
from reporters._common.params import Params
from reporters._log.format import LOG_NAME, Record
from reporters._log.scan import Scan

_Steps = NDArray[np.int64]
_Array = NDArray[Any]


class History(NamedTuple):
    """The points of one name, by ascending step. `times` are seconds since the Unix epoch."""

    steps: _Steps
    values: _Array
    times: NDArray[np.float64]


def _objects(values: Iterable[object]) -> _Array:
    return np.fromiter(values, dtype=object)


def _as_array(values: list[Any]) -> _Array:
    kinds = set(map(type, values))
    if kinds <= {float, int, bool} or (kinds == {np.ndarray} and len({value.shape for value in values}) == 1):
        return np.array(values)
    return _objects(values)


def _history(steps: "array.array[int]", values: list[Any], times: "array.array[float]") -> History:
    # Searching from the end makes the later of two values at one step stand.
    distinct, from_end = np.unique(np.asarray(steps, dtype=np.int64)[::-1], return_index=True)
    chosen = len(steps) - 1 - from_end
    return History(distinct, _as_array([values[index] for index in chosen]), np.asarray(times)[chosen])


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
        self.path = find_log(path)
        self._scan = Scan(self.path).advance()
        self._status = self._scan.status()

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
        return self._scan.metadata.get("experiment")

    @property
    def tags(self) -> dict[str, str]:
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
        if self._scan.is_stale():
            self._scan = Scan(self.path)
        records: list[Record] = []
        self._status = self._scan.advance(records.append).status()
        return records

    def series(self, name: str) -> tuple[_Steps, _Array]:
        """Returns the steps of one name, ascending, and its values. Of two values at one step, the later counts.

        Numbers, and arrays of one shape, come as one numeric array; anything else as an array of objects.
        """
        return self.histories([name])[name][:2]

    def histories(self, names: Iterable[str] | None = None) -> dict[str, History]:
        """Returns the steps, values and record times of these names, or of all, in one pass over the file."""
        chosen = self.names if names is None else [names] if isinstance(names, str) else list(names)
        for name in chosen:
            if name not in self._scan.first_steps:
                raise KeyError(f"{self.path} has no values named {name!r}. {osc.did_you_mean(name, self.names)}")
        if self._scan.is_stale():
            self.refresh()
        columns = {name: (array.array("q"), list[object](), array.array("d")) for name in chosen}
        for _, _, record in self._scan.records(wanted=orjson.dumps(chosen[0]) if len(chosen) == 1 else b""):
            for name, value in record.get("values", {}).items():
                if column := columns.get(name):
                    column[0].append(record["step"])
                    column[1].append(value)
                    column[2].append(record["time"])
        return {name: _history(*columns.pop(name)) for name in list(columns)}

    def to_dataframe(self, names: Iterable[str] | None = None, *, long: bool = False) -> Any:
        """Returns a pandas frame indexed by step, with a column for each name and NaN where it was not measured.

        With `long` it has one row for each point, and the columns "name", "step", "time" and "value".
        """
        pandas = osc.require("pandas", "tables", "to_dataframe")
        columns = {
            name: (steps, values if values.ndim == 1 else _objects(values), times)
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
