"""The points that MLflow still lacks, in two lanes, so that the loss never waits behind the layers."""

import abc
import array
import collections
import itertools
import operator
import time
from collections.abc import Callable, Collection

import numpy as np

from reporters._log.format import Record
from reporters._log.scan import Scan
from reporters._mlflow.keys import StoreKind
from reporters._mlflow.points import Keys, MetricPoint, Stamps, count_points, end_of_line, line_digest
from reporters._mlflow.receipt import Receipt
from reporters._mlflow.thinning import Thinning

BATCH = 1000
# MLflow takes a batch of few keys half as fast again, so this many crowded points are sorted by key at a time.
WINDOW = 100_000
_SLICE_SECONDS = 0.5


class Lane(abc.ABC):
    """Some of the points after the line whose digest is `mark`, in batches that can be sent again.

    A digest finds its line even in a log that an editor has rewritten. If the line is gone, all is sent again.

    Attributes:
        mark: The digest of the last line whose points were all confirmed.
        offset: How far the log has been read.
        delivered: Where the line of the first mark ends.
    """

    def __init__(self, scan: Scan, keys: Keys, mark: str | None) -> None:
        self._scan, self._keys, self._stamps = scan, keys, Stamps()
        self.offset, self.delivered = 0, end_of_line(scan, mark)
        self.mark, self._seen = mark if self.delivered else None, 0
        # With the last point of a line goes the mark that its confirmation sets.
        self._queue: collections.deque[tuple[MetricPoint, str | None]] = collections.deque()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def has_advanced(self) -> bool:
        """Returns whether it has got further through the log since the last call."""
        before, self._seen = self._seen, self.offset
        return self._seen > before

    def peek(self) -> list[MetricPoint]:
        """Returns the next batch, which stays the next until it is confirmed."""
        self._fill()
        return [point for point, _ in itertools.islice(self._queue, BATCH)]

    def confirm(self, count: int) -> None:
        for _ in range(count):
            self.mark = self._queue.popleft()[1] or self.mark

    @abc.abstractmethod
    def _fill(self) -> None:
        """Reads on, if too few points are queued."""

    def _enqueue(self, points: list[MetricPoint], line: bytes) -> None:
        """Queues the points that complete the log up to this line."""
        self._queue.extend((point, None) for point in points)
        if self._queue:
            self._queue[-1] = self._queue[-1][0], line_digest(line)
        else:
            self.mark = line_digest(line)


class Replay(Lane):
    """All the points of some keys."""

    def __init__(self, scan: Scan, keys: Keys, only: Collection[str]) -> None:
        super().__init__(scan, keys, None)
        self._only = set(only)

    def _fill(self) -> None:
        for end, line, record in self._scan.records(self.offset) if self.queued < BATCH else ():
            layout, numbers = self._keys.numbers(record, end)
            pairs = (pair for pair in zip(layout.keys, numbers, strict=True) if pair[0] in self._only)
            self._enqueue(self._stamps.points(record, pairs), line)
            self.offset = end
            if self.queued >= BATCH:
                return


class Headline(Lane):
    """The events and the series that are not crowded, in the order of the log.

    Attributes:
        crowded_seen: How many crowded numbers it has passed that lie after `crowded_from`.
    """

    def __init__(self, scan: Scan, keys: Keys, mark: str | None) -> None:
        super().__init__(scan, keys, mark)
        self.crowded_seen = self.crowded_from = 0
        self._counted = self._unread = 0

    def unread(self) -> int:
        """Returns how many points of either lane are in the lines that it has yet to read, at most."""
        if self._counted <= (start := max(self.offset, self.delivered)):
            self._unread, self._counted = 0, start
        self._unread += sum(count_points(record) for _, _, record in self._scan.records(self._counted))
        self._counted = self._scan.offset
        return self._unread

    def _fill(self) -> None:
        if self.queued >= BATCH:
            return
        for end, line, record in self._scan.records(self.offset):
            layout, numbers = self._keys.numbers(record, end)
            points = self._stamps.points(record, ((layout.keys[at], numbers[at]) for at in layout.headline))
            self.offset = end
            self.crowded_seen += len(layout.crowded) * (end > self.crowded_from)
            if end > self.delivered:
                self._unread -= count_points(record) if end <= self._counted else 0
                self._enqueue(points, line)
                if self.queued >= BATCH:
                    return
        self.offset = self._scan.offset


class Crowded(Lane):
    """The crowded series, as far as the headline lane has read. A slice of work may yield no batch yet."""

    def __init__(self, scan: Scan, keys: Keys, mark: str | None, headline: Headline) -> None:
        super().__init__(scan, keys, mark)
        self._headline, self._taken = headline, 0
        headline.crowded_from = self.delivered
        self._window: list[MetricPoint] = []
        self._last_line = b""

    def unread(self) -> int:
        return self._headline.crowded_seen - self._taken + len(self._window)

    @property
    def is_behind(self) -> bool:
        return self.queued + self.unread() > 0

    def finish(self) -> None:
        """Queues what was held back in case the run went on."""

    def _fill(self) -> None:
        if self.queued:
            return
        if not any(self._keys.is_crowded.values()):
            self.offset, self.mark = self._headline.offset, self._headline.mark
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        for end, line, record in self._scan.records(self.offset):
            if end > self._headline.offset:
                self.offset = self._headline.offset
                break
            layout, numbers = self._keys.numbers(record, end)
            points = self._stamps.points(record, ((layout.keys[at], numbers[at]) for at in layout.crowded))
            points, self.offset = self._kept(record, points), end
            if end > self.delivered:
                self._taken, self._last_line = self._taken + len(layout.crowded), line
                self._window += points
            if len(self._window) >= WINDOW:
                break
            if time.monotonic() > deadline:
                return
        else:
            self.offset = self._headline.offset
        if self._last_line:
            self._enqueue(sorted(self._window, key=operator.itemgetter(0)), self._last_line)
            self._window, self._last_line = [], b""

    def _kept(self, record: Record, points: list[MetricPoint]) -> list[MetricPoint]:
        return points


class Thinned(Crowded):
    """What a thinned replica holds of the crowded series: see `Thinning`. It keeps every step around an alarm."""

    def __init__(self, scan: Scan, keys: Keys, mark: str | None, headline: Headline) -> None:
        super().__init__(scan, keys, mark, headline)
        self._thinning, self._has_finished = Thinning(), False
        # The step of each record with crowded points, and an offset at or before its line.
        self._steps, self._starts = array.array("q"), array.array("q")
        # After an alarm: the step up to which all is kept, and for each key how many more points at least.
        self._keeps_until, self._keeps_next = -1, collections.Counter[str]()

    @property
    def is_behind(self) -> bool:
        """Delivered lines count too, since the open stretches are known only from them."""
        return super().is_behind or self.offset < self._headline.offset

    def finish(self) -> None:
        if not self._has_finished and not self.is_behind:
            self._has_finished = True
            self._queue.extend((point, None) for point in self._thinning.rest())

    def _kept(self, record: Record, points: list[MetricPoint]) -> list[MetricPoint]:
        step, details = record["step"], record.get("details", {})
        if type(first := details.get("captured_from")) is int:
            self._keeps_until = max(self._keeps_until, 2 * step - first)
            if type(after := details.get("captures_after")) is int:
                self._keeps_next |= collections.Counter(dict.fromkeys(self._keys.is_crowded, after))
            return self._passed_over(first)
        if points:
            self._has_finished = False
            self._steps.append(step)
            self._starts.append(self.offset)
        kept = []
        for point in points:
            if is_captured := self._keeps_next.get(point[0], 0) > 0:
                self._keeps_next[point[0]] -= 1
            kept += self._thinning.add(point, is_captured or step <= self._keeps_until)
        return kept

    def _passed_over(self, first: int) -> list[MetricPoint]:
        """Returns the points from a step on that have been read already, since an alarm follows what it captures."""
        stamps, points, places = Stamps(), [], np.flatnonzero(np.array(self._steps) >= first)
        for end, _, record in self._scan.records(self._starts[places[0]]) if places.size else ():
            if end > self.offset:
                break
            if record["step"] >= first:
                layout, numbers = self._keys.numbers(record, end)
                points += stamps.points(record, ((layout.keys[at], numbers[at]) for at in layout.crowded))
        return points


class MetricPoints:
    """The lanes of one replica, which start where its receipt says."""

    def __init__(
        self,
        scan: Scan,
        receipt: Receipt,
        warn: Callable[[str], None],
        store: StoreKind | None = None,
        *,
        thins: bool = False,
    ) -> None:
        self._scan, self.thins = scan, thins
        self._keys = Keys(scan, warn, store, end_of_line(scan, receipt.arrays_after))
        self.headline = Headline(scan, self._keys, receipt.headline_mark)
        marks = (receipt.thinned_mark, receipt.mark) if thins else (receipt.mark,)
        mark = max(marks, key=lambda mark: end_of_line(scan, mark)) if len(marks) > 1 else marks[0]
        self.crowded = (Thinned if thins else Crowded)(scan, self._keys, mark, self.headline)

    @property
    def keys(self) -> list[str]:
        """The keys of the lines that have been read, in order of first appearance."""
        return list(self._keys.is_crowded)

    def note_in(self, receipt: Receipt) -> None:
        receipt.headline_mark = self.headline.mark
        if self.thins:
            receipt.thinned_mark = self.crowded.mark
        else:
            receipt.mark = self.crowded.mark

    def replay(self, keys: Collection[str]) -> Lane:
        return Replay(self._scan, self._keys, keys)

    def waiting(self) -> int:
        lanes = (self.headline, self.crowded)
        if self.headline.offset < self.headline.delivered and self.crowded.delivered < self.headline.delivered:
            self.headline.peek()  # It counts the crowded points on its way.
        return sum(lane.unread() + lane.queued for lane in lanes)
