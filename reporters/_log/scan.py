"""Reads a log line by line, in constant memory, whatever has happened to it."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import orjson
from numpy.typing import NDArray

import oscilloscope as osc
from oscilloscope import logging
from reporters._common import lock
from reporters._common.params import Params, merged
from reporters._log import totals
from reporters._log.format import FIRST_BYTES, NewerFormat, Record, parse
from reporters._log.lines import read_lines

_TAIL_BYTES = 128
# The attributes that a saved scan holds, beside the first steps and the totals.
_SAVED = (
    *("metadata", "sessions", "opened_at", "end", "started", "updated", "last_step", "params", "params_version"),
    *("events", "rewinds", "artifacts", "dropped", "damaged", "amendments", "_is_amending", "_line"),
)


def _lines(path: Path, start: int, stop: float = math.inf) -> Iterator[tuple[int, bytes, bool]]:
    with open(path, "rb") as file:
        yield from read_lines(file, start, stop)


def rewind_ceilings(rewinds: Sequence[tuple[int, int, float]]) -> tuple[list[int], list[int]]:
    """Returns where the rewinds end, and the highest step that stands before each, and after the last."""
    ceilings = itertools.accumulate((step for _, step, _ in rewinds[::-1]), min, initial=2**63 - 1)
    return [end for end, _, _ in rewinds], [*ceilings][::-1]


class Scan:
    """A summary of a log up to `offset`. `advance` reads what has been appended since.

    Attributes:
        offset: The end of the last line read. A torn last line lies beyond it.
        metadata: The fields of the start records, later ones over earlier.
        sessions: How many times the log was opened for writing.
        opened_at: The last step when it was last opened.
        end: The end record of the last session, if it has one.
        updated: The time of the last record that is not an amendment's.
        amendments: The offsets at which the values of amendments begin and end, in turn.
        first_steps: For each name, its lowest step that is not superseded.
        params_version: How many times params were reported.
        rewinds: The end offset, step and time of each rewind.
        artifacts: For each name, when it was last logged.
    """

    def __init__(self, path: Path, *, quiet: bool = False) -> None:
        self.path = path
        self.offset = 0
        self.metadata: Record = {}
        self.sessions = 0
        self.opened_at: int | None = None
        self.end: Record | None = None
        self.started: float | None = None
        self.updated: float | None = None
        self.last_step: int | None = None
        self.first_steps: dict[str, int] = {}
        self.params: Params = {}
        self.params_version = 0
        self.events: list[Record] = []
        self.rewinds: list[tuple[int, int, float]] = []
        self.artifacts: dict[str, float] = {}
        self.dropped = 0
        self.damaged: list[int] = []
        self.torn = self._is_amending = False
        self.amendments: list[int] = []
        self._folder = path.resolve().parent  # A link to a log has no files beside it.
        self._line = 1
        self._tail = b""
        self._quiet, self._warned = quiet, 0
        self._totals: totals.AllTotals | bytes = {}

    @property
    def totals(self) -> totals.AllTotals:
        """The totals of each series. Those of a saved scan are decoded only now, since few readers want them."""
        if isinstance(self._totals, bytes):
            self._totals = totals.from_json(self._totals)
        return self._totals

    def state(self) -> list[bytes]:
        """Returns lines of JSON from which `restore` continues this scan."""
        fields = osc.encode_value({name: getattr(self, name) for name in _SAVED})
        return [orjson.dumps(fields), orjson.dumps(self.first_steps), totals.as_json(self.totals)]

    def restore(self, offset: int, state: list[bytes]) -> None:
        vars(self).update(osc.decode_value(orjson.loads(state[0])))
        self.rewinds = [(end, step, time) for end, step, time in self.rewinds]
        self.first_steps, self._totals = orjson.loads(state[1]), state[2]
        self.offset = offset
        self._tail = self._read_tail()

    def advance(self, on_record: Callable[[Record], object] | None = None, stop: float = math.inf) -> "Scan":
        """Reads on, and warns of damage that it has not yet warned of."""
        self.read(on_record, stop)
        if (new := self.damaged[self._warned :]) and not self._quiet:
            more = f" and {len(new) - 10:,} more" if len(new) > 10 else ""
            logging.warning("%s is damaged at line %s%s. The rest is read.", self.path, str(new[:10])[1:-1], more)
        self._warned = len(self.damaged)
        return self

    def read(self, on_record: Callable[[Record], object] | None = None, stop: float = math.inf) -> None:
        """Reads the lines that start before `stop`."""
        start, self.torn = self.offset, False
        for end, line, whole in _lines(self.path, self.offset, stop):
            try:
                record = parse(line, self._folder) if line else None
            except NewerFormat as error:
                raise ValueError(f"{self.path} {error}.") from None
            if record is not None:
                self._apply(record, end)
                if on_record is not None:
                    on_record(record)
            elif not whole:
                self._check_tail(line)
                break
            elif line:
                self.damaged.append(self._line)
            self.offset = end
            self._line += whole
        if self.offset != start:
            self._tail = self._read_tail()
        if self.damaged and self.started is None:
            raise self._not_a_log()

    def is_stale(self) -> bool:
        """Returns whether the file has been edited so that `offset` is no longer where the next line starts."""
        return self._read_tail() != self._tail

    def _read_tail(self) -> bytes:
        with open(self.path, "rb") as file:
            return file.read(self.offset - file.seek(max(0, self.offset - _TAIL_BYTES)))

    def status(self) -> str:
        """Returns how the last session ended, as of the last `advance`."""
        if self.end is None and not lock.is_held(self.path):
            # The writer may have closed since, and then its end record is there.
            closed = any(b'"end"' in line for _, line, whole in _lines(self.path, self.offset) if whole)
            return "running" if closed else "crashed"
        return "running" if self.end is None else str(self.end["status"])

    def records(self, start: int = 0, wanted: bytes = b"") -> Iterator[tuple[int, bytes, Record]]:
        """Yields the values and events that are not superseded, each with its end offset and its line.

        Lines that cannot hold the text `wanted` are passed over unparsed.
        """
        ends, ceilings = rewind_ceilings(self.rewinds)
        for end, line, _ in _lines(self.path, start, self.offset):
            record = parse(line, self._folder) if wanted in line or b"\\" in line else None
            if (
                record
                and record["kind"] in ("values", "event")
                and record["step"] <= ceilings[bisect.bisect(ends, end)]
            ):
                yield end, line, record

    def stands(self, steps: NDArray[np.int64], lines: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns for each point, given its step and where its line starts, whether no rewind has superseded it."""
        ends, ceilings = rewind_ceilings(self.rewinds)
        return steps <= np.array(ceilings)[np.searchsorted(ends, lines, side="right")]

    def record_at(self, offset: int) -> Record | None:
        return next((parse(line, self._folder) for _, line, _ in _lines(self.path, offset)), None)

    def end_of(self, is_wanted: Callable[[bytes], bool]) -> int:
        """Returns the end offset of the first line that is wanted, or 0 if there is none."""
        return next((end for end, line, _ in _lines(self.path, 0, self.offset) if is_wanted(line)), 0)

    def _not_a_log(self) -> ValueError:
        return ValueError(f"{self.path} is not an Oscilloscope log: it has no record in UTF-8 JSON Lines.")

    def _check_tail(self, line: bytes) -> None:
        """Raises unless an unfinished last line is one that a crash cut short, since a writer will remove it."""
        if b"\r{" in line:
            raise ValueError(f"The lines of {self.path} end in CR alone. Convert them to LF or CRLF.")
        if self.started is None and not FIRST_BYTES.startswith(line[: len(FIRST_BYTES)]):
            raise self._not_a_log()
        self.torn = bool(line)

    def _apply(self, record: Record, end: int) -> None:
        kind = record["kind"]
        if kind == "start":
            self._is_amending = "amends" in record
            if (record.get("amends") == "values") != len(self.amendments) % 2:
                self.amendments.append(self.offset)
        if not self._is_amending:
            self.updated = record["time"]
        if self.started is None:
            self.started = record["time"]
        if kind == "values":
            step, first_steps = record["step"], self.first_steps
            for name in record["values"]:
                if step < first_steps.get(name, math.inf):
                    first_steps[name] = step
            totals.add_values(self.totals, step, self.offset, record["values"])
            if self.last_step is None or step > self.last_step:
                self.last_step = step
        elif kind == "start":
            self.metadata |= {key: value for key, value in record.items() if value is not None}
            self.sessions += 1
            self.opened_at, self.end = record.get("step"), self.end if self._is_amending else None
        elif kind == "params":
            self.params = merged(self.params, record["params"])
            self.params_version += 1
        elif kind == "event":
            self.events.append({key: record[key] for key in ("step", "name", "details")})
        elif kind == "rewind":
            self.last_step = step = record["step"]
            self.rewinds.append((end, step, record["time"]))
            self.first_steps = {name: first for name, first in self.first_steps.items() if first <= step}
            self._totals = totals.after_rewind(self.totals, step, self.first_steps)
            self.events = [event for event in self.events if event["step"] <= step]
        elif kind == "artifact":
            self.artifacts[record["name"]] = record["time"]
        elif kind == "dropped":
            self.dropped += record["count"]
        elif kind == "end":
            self.end = record
            if type(step := record.get("step")) is int:
                self.last_step = max(step, self.last_step or 0)
