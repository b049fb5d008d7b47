"""Turns a log into the metric points that MLflow should hold, in batches that can be sent again."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np

import oscilloscope as osc
from reporters._log.format import Record
from reporters._log.scan import Scan
from reporters._mlflow.keys import KeyMapper, StoreKind

# The key, the value, the time in milliseconds and the step: MLflow merges points that agree in all four.
MetricPoint = tuple[str, float, int, int]

BATCH = 1000
_FITS = " A vector of up to 128 entries would fit, as would a dict of scalars or a histogram."


def _digest(line: bytes) -> str:
    return hashlib.blake2b(line, digest_size=12).hexdigest()


def _end_of(scan: Scan, digest: str | None) -> int:
    return 0 if digest is None else scan.end_of(lambda line: _digest(line) == digest)


def count_points(record: Record) -> int:
    """Returns how many points a record gives, at most."""
    values = record["values"].values() if record["kind"] == "values" else [1.0] if record["kind"] == "event" else []
    return sum(1 if type(x) is float else len(osc.summarize_value(x)) for x in values)


class MetricPoints:
    """The points after the line whose digest is `mark`.

    A digest finds its line even in a log that an editor has rewritten. If the line is gone, all is sent again.
    Arrays count only after the line whose digest is `arrays_after`.

    Attributes:
        mark: The digest of the last line whose points were all confirmed.
    """

    def __init__(
        self,
        scan: Scan,
        mark: str | None,
        warn: Callable[[str], None],
        store: StoreKind | None = None,
        only: Collection[str] | None = None,
        arrays_after: str | None = None,
    ) -> None:
        self._scan, self._warn, self._store, self._only = scan, warn, store, only
        self._keys = KeyMapper(store)
        self._last: dict[str, tuple[int, str, int]] = {}
        self._unsupported: set[str] = set()
        self._queue: collections.deque[tuple[MetricPoint, str | None]] = collections.deque()
        self._delivered = _end_of(scan, mark)
        self._arrays_after, self._arrays_start = arrays_after, _end_of(scan, arrays_after)
        self.mark = mark if self._delivered else None
        self._offset = self._seen = self._waiting = self._counted = 0

    def replay(self, keys: Collection[str]) -> "MetricPoints":
        """Returns the points of these keys, from the start of the log."""
        return MetricPoints(self._scan, None, self._warn, self._store, set(keys), self._arrays_after)

    def has_advanced(self) -> bool:
        """Returns whether `peek` has got further through the log since the last call."""
        before, self._seen = self._seen, self._offset
        return self._seen > before

    def waiting(self) -> int:
        if self._counted <= (start := max(self._offset, self._delivered)):
            self._waiting, self._counted = 0, start
        self._waiting += sum(count_points(record) for _, _, record in self._scan.records(self._counted))
        self._counted = self._scan.offset
        return self._waiting + len(self._queue)

    def peek(self) -> list[MetricPoint]:
        """Returns the next batch, which stays the next until it is confirmed."""
        if len(self._queue) < BATCH:
            for end, line, record in self._scan.records(self._offset):
                # A key goes to the first name that wants it, so delivered lines are converted too.
                points, self._offset = self._convert(record, end > self._arrays_start), end
                if end <= self._delivered:
                    continue
                self._waiting -= count_points(record)
                if points := [point for point in points if self._only is None or point[0] in self._only]:
                    self._queue.extend((point, None) for point in points[:-1])
                    self._queue.append((points[-1], _digest(line)))
                if len(self._queue) >= BATCH:
                    break
            else:
                self._offset = self._scan.offset
        return [point for point, _ in itertools.islice(self._queue, BATCH)]

    def confirm(self, count: int) -> None:
        for _ in range(count):
            self.mark = self._queue.popleft()[1] or self.mark

    def _convert(self, record: Record, with_arrays: bool) -> list[MetricPoint]:
        step, milliseconds = record["step"], int(record["time"] * 1000)
        points = []
        # Finding a key may fail, and must then change nothing.
        for key, number in list(self._numbers(record, with_arrays)):
            at, text, last = milliseconds, number.hex(), self._last.get(key)
            if last is not None and last[0] == step:
                if last[1] == text:
                    continue  # A final measurement often repeats the last periodic one.
                at = max(at, last[2] + 1)  # Of two in one millisecond, MLflow would show the greater, not the later.
            self._last[key] = step, text, at
            points.append((key, number, at, step))
        return points

    def _numbers(self, record: Record, with_arrays: bool) -> Iterator[tuple[str, float]]:
        if record["kind"] == "event":
            yield self._keys.key_for(f"events/{record['name']}", "event"), float(record["step"])
            return
        # Beside autolog, whose series of these names count epochs.
        by_step = str(self._scan.metadata.get("tags", {}).get("oscilloscope.by_step", "")).split(",")
        for name, value in record["values"].items():
            if not with_arrays and isinstance(value, np.ndarray):
                continue
            name = f"step/{name}" if name in by_step else name
            summary = {"": value} if type(value) is float else osc.summarize_value(value)
            for statistic, number in summary.items():
                key = (f"{name}/{statistic}", type(value).__name__.lower()) if statistic else (name,)
                yield self._keys.key_for(*key), number
            if not summary and name not in self._unsupported:
                self._unsupported.add(name)
                what, advice = ("text", "") if isinstance(value, str) else (f"an array of shape {value.shape}", _FITS)
                self._warn(f"MLflow cannot hold {name!r}, which is {what}. It is in the log only.{advice}")
