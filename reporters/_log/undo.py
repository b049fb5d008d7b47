"""Brings back what a rewind superseded, by appending those lines again."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import orjson

from reporters._log.format import line_of, parse
from reporters._log.lines import read_lines
from reporters._log.scan import Scan, rewind_ceilings


class _Line(NamedTuple):
    """A line of values or an event. `key` is the same for its copies."""

    start: int
    end: int
    step: int
    names: frozenset[str]
    key: int
    is_amendment: bool


class _Rewind(NamedTuple):
    """`undoes` is the time of an earlier rewind, if this one was written to undo that.

    It begins at the start record that it follows, if it is that of a `resume_from`.
    """

    begin: int
    end: int
    step: int
    time: float
    undoes: float | None


def _standing(lines: list[_Line], rewinds: list[_Rewind]) -> list[_Line]:
    ends, ceilings = rewind_ceilings([(x.end, x.step, x.time) for x in rewinds])
    return [line for line in lines if line.step <= ceilings[bisect.bisect(ends, line.start)]]


class Undo:
    """The undoing of a rewind to `step` that superseded anything. It can be repeated, or cut short and redone.

    What was recorded since stays, unless it has the name and step of a point that comes back.

    Args:
        number: Which of several, from 1. Without it the last is meant, unless an earlier one superseded further steps.
    """

    def __init__(self, scan: Scan, step: int, number: int | None) -> None:
        self._log, self._step = scan.path, step
        self._lines: list[_Line] = []
        self._rewinds: list[_Rewind] = []
        self._read(scan.offset)
        made = [rewind for rewind in self._rewinds if rewind.undoes is None]
        found = [(x, max(line.step for line in own)) for x in made if x.step == step and (own := self._hidden_by(x))]
        if not found:
            steps = sorted({rewind.step for rewind in made if self._hidden_by(rewind)})
            advice = f"Those that did went back to {steps}." if steps else "It has none that did."
            raise ValueError(f"{self._log} has no rewind to step {step} that superseded anything. {advice}")
        reaches = [reach for _, reach in found]
        if number is None and reaches[-1] == max(reaches):
            number = len(found)
        if number is None or not 1 <= number <= len(found):
            choices = "; ".join(f"({step}, {n}) brings back steps up to {x}" for n, x in enumerate(reaches, 1))
            raise ValueError(f"Say which rewind of {self._log} to step {step} is meant. As undo_rewind, {choices}.")
        self._rewind = found[number - 1][0]

    def run_before(self) -> Scan | None:
        """Returns a scan of the log before the mistake, unless the run has got further since, and so is another's."""
        scan = Scan(self._log, quiet=True).advance(stop=self._rewind.begin)
        later = (
            line.step for line in _standing(self._lines, self._rewinds) if line.start >= self._rewind.end and line.names
        )
        return scan if max(later, default=0) <= (scan.last_step or 0) else None

    def lines(self, now: float) -> Iterator[tuple[bytes, bool]]:
        """Yields the lines to append, each with whether an amendment recorded it."""
        rewind, hidden = self._rewind, self._hidden_by(self._rewind)
        keys, names_at = {line.key for line in hidden}, dict[int, frozenset[str]]()
        for line in hidden:
            names_at[line.step] = names_at[line.step] | line.names if line.step in names_at else line.names

        def clashes(line: _Line) -> bool:
            return line.key not in keys and not line.names.isdisjoint(names_at.get(line.step, ()))

        standing = _standing(self._lines, self._rewinds)
        # MLflow would show both of two values at one step, and only a rewind moves it to a run without the other.
        if any(map(clashes, standing)):
            yield line_of("rewind", now, step=self._step, undoes=rewind.time), False
            standing = []
        others = _standing(self._lines, [x for x in self._rewinds if x.undoes != rewind.time])
        since = {x.key: x for x in others if x.start >= rewind.end and x.step > self._step and x.key not in keys}
        there = {line.key for line in standing}
        with open(self._log, "rb") as file:
            for line in (*hidden, *since.values()):
                if line.key in there:
                    continue
                [(_, text, _)] = read_lines(file, line.start, line.end)
                if clashes(line):
                    record = orjson.loads(text)
                    record["values"] = {k: x for k, x in record["values"].items() if k not in names_at[line.step]}
                    text = orjson.dumps(record) if record["values"] else b""
                if text and hash(text) not in there:
                    there.add(hash(text))
                    yield text + b"\n", line.is_amendment

    def _hidden_by(self, rewind: _Rewind) -> list[_Line]:
        before = [line for line in self._lines if line.start < rewind.end and line.step > rewind.step]
        return _standing(before, [other for other in self._rewinds if other.end < rewind.end])

    def _read(self, stop: int) -> None:
        opening: int | None = None
        is_amendment = False
        start, folder, layouts = 0, self._log.resolve().parent, dict[frozenset[str], frozenset[str]]()
        with open(self._log, "rb") as file:
            for end, text, _ in read_lines(file, 0, stop):
                record = parse(text, folder) or {"kind": None}
                if record["kind"] == "rewind":
                    self._rewinds.append(
                        _Rewind(opening or start, end, record["step"], record["time"], record.get("undoes"))
                    )
                elif record["kind"] in ("values", "event"):
                    names = frozenset(record["values"] if record["kind"] == "values" else ())
                    names = layouts.setdefault(names, names)
                    self._lines.append(_Line(start, end, record["step"], names, hash(text), is_amendment))
                elif record["kind"] == "start":
                    is_amendment = record.get("amends") == "values"
                start, opening = end, start if record["kind"] == "start" else None
