"""The points of a series as columns, and how they are collected from a stretch of a log."""

import array
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from reporters._log.format import parse
from reporters._log.lines import read_lines

_MAX_LAYOUTS = 256


def objects(values: Iterable[object]) -> NDArray[Any]:
    return np.fromiter(values, dtype=object)


class Points(NamedTuple):
    """Points of one name in the order of the log, the superseded ones too.

    Attributes:
        values: Those that are numbers, and NaN for the rest.
        lines: The offset at which each one's line starts.
        others: Each value that is not a float, and None for a float; or None, if all are floats. Bytes are JSON that
            is still to be decoded.
    """

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]
    lines: NDArray[np.int64]
    others: NDArray[Any] | None = None

    def at(self, rows: slice | NDArray[Any]) -> "Points":
        others = None if self.others is None else self.others[rows]
        return Points(self.steps[rows], self.values[rows], self.times[rows], self.lines[rows], others)

    def bytes_held(self) -> int:
        """Returns about how much memory they take, while they are undecoded."""
        return 32 * len(self.steps) + (0 if self.others is None else sum(64 + len(x) for x in self.others if x))


def joined(parts: Sequence[Points]) -> Points:
    others = None
    if any(part.others is not None for part in parts):
        others = np.concatenate([np.full(len(x.steps), None) if x.others is None else x.others for x in parts])
    steps, values, times, lines = (np.concatenate([part[column] for part in parts]) for column in range(4))
    return Points(steps, values, times, lines, others)


class Stretch:
    """The points in the lines of a log from `start` to `stop`.

    Args:
        names: The only names that are wanted.
        as_json: Whether values that are not floats are kept as JSON.
    """

    def __init__(
        self, log: Path, start: int, stop: int, names: Collection[str] | None = None, *, as_json: bool = False
    ) -> None:
        self._ids: dict[str, int] = {}
        # Most records repeat the names of an earlier one.
        self._layouts: dict[tuple[str, ...], array.array[int]] = {}
        self._id_of_point, self._values = array.array("i"), array.array("d")
        self._others: dict[int, dict[int, object]] = {}
        steps, times, lines, ends = array.array("q"), array.array("d"), array.array("q"), array.array("q")
        wanted, folder = None if names is None else set(names), log.resolve().parent
        text = orjson.dumps(min(wanted)) if wanted and len(wanted) == 1 else b""
        with open(log, "rb") as file:
            for end, line, _ in read_lines(file, start, stop):
                record = parse(line, folder) if text in line or b"\\" in line else None
                if record is not None and record["kind"] == "values":
                    values = record["values"]
                    if wanted is not None and not wanted.issuperset(values):
                        values = {name: values[name] for name in values.keys() & wanted}
                    self._add(values, line if as_json else None)
                    steps.append(record["step"])
                    times.append(record["time"])
                    lines.append(start)
                    ends.append(len(self._values))
                start = end
        self._steps, self._times, self._lines, self._ends = map(np.asarray, (steps, times, lines, ends))
        ids = np.asarray(self._id_of_point)
        self._order = np.argsort(ids.astype(np.min_scalar_type(len(self._ids))), kind="stable")
        self._bounds = np.cumsum([0, *np.bincount(ids)])

    def _add(self, values: dict[str, Any], line: bytes | None) -> None:
        if (ids := self._layouts.get(layout := tuple(values))) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            ids = self._layouts[layout] = array.array("i", (self._ids.setdefault(x, len(self._ids)) for x in layout))
        self._id_of_point += ids
        numbers = list(values.values())
        if not {float}.issuperset(map(type, numbers)):
            spelled = line and orjson.loads(line)["values"]
            for place, (name, value) in enumerate(values.items()):
                if type(value) is not float:
                    others = self._others.setdefault(ids[place], {})
                    # A null that an editor put there is spelled too, since None stands for a float.
                    kept = orjson.dumps(spelled[name]) if spelled else b"null" if value is None else value
                    others[len(self._values) + place] = kept
                    numbers[place] = value if isinstance(value, int) else math.nan
        self._values.fromlist(numbers)

    @property
    def names(self) -> Collection[str]:
        return self._ids.keys()

    def points(self, name: str) -> Points:
        """Returns no points for a name that it lacks."""
        index = self._ids.get(name, -1)
        places = self._order[self._bounds[index] : self._bounds[index + 1]] if index >= 0 else self._order[:0]
        records = np.searchsorted(self._ends, places, side="right")
        others = objects(map(self._others[index].get, places.tolist())) if index in self._others else None
        values = np.asarray(self._values)[places]
        return Points(self._steps[records], values, self._times[records], self._lines[records], others)
