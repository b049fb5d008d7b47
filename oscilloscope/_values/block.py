"""Carries many steps' scalars to a background thread as one task, which spares each step the way through the queue."""

import bisect
import collections
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from oscilloscope._util.worker import Worker
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.snapshot import Snapshot
from oscilloscope.arrays import Array, to_numpy, transfers_allowed

# A step, when it was recorded, and its host values by flat name.
Row = tuple[int, float, dict[str, Value]]
_Waiting = tuple[int, float, Sequence[Array]]


class Block:
    """Steps that follow a snapshot, and differ from it only in their vectors. It grows while it waits in a queue.

    Args:
        like: That snapshot, all of whose values are in vectors.
        step: Its step.
        worker: The queue, which it joins at once.
        store: Is called on the worker's thread, with some of the steps each time.
        following: The vectors of the next steps, if they are known already. They join whether or not there is room.
    """

    def __init__(
        self,
        like: Snapshot,
        step: int,
        worker: Worker,
        store: Callable[[list[Row]], None],
        following: Sequence[Sequence[Array]] = (),
    ) -> None:
        self.like, self.step, self.time = like, step + len(following), time.time()
        self._worker = worker
        self._step_size = like.size()
        self._rows: collections.deque[_Waiting] = collections.deque(
            zip(itertools.count(step + 1), itertools.repeat(self.time), following)
        )
        self._is_closed = False
        worker.submit(lambda block: block._hand_to(store), self, step)
        worker.count_added(len(following), self._step_size)

    def add(self, step: int, vectors: Sequence[Array]) -> bool:
        """Adds a later step, or returns False if that must take the usual way."""
        rows = self._rows
        if self._is_closed or step <= self.step or not self._worker.can_grow(self):
            return False
        rows.append((step, time.time(), vectors))
        if self._is_closed and self._take_back():  # It was closed just now, so the step may have come too late.
            return False
        self.step = step
        self._worker.count_added(1, self._step_size)
        return True

    def _take_back(self) -> bool:
        try:
            self._rows.pop()
        except IndexError:  # The thread has it.
            return False
        return True

    def _hand_to(self, store: Callable[[list[Row]], None]) -> None:
        taken = self._take()
        try:
            store(self._fetch(taken))
        finally:  # Only now, or the loop could run further ahead of an alarm than the queue is long.
            self._worker.count_removed(len(taken), self._step_size)

    def _take(self) -> list[_Waiting]:
        """Closes the block, and removes and returns the steps that the device has finished."""
        self._is_closed = True
        rows, like = self._rows, self.like
        waiting = list(rows)
        taken = []
        for _ in range(bisect.bisect(waiting, False, key=lambda row: not like.with_vectors(row[2]).is_ready())):
            try:
                taken.append(rows.popleft())
            except IndexError:  # The last was taken back.
                break
        return taken

    def _fetch(self, taken: list[_Waiting]) -> list[Row]:
        like = self.like
        names, _, cells = zip(*like.contents.points, strict=True)
        try:
            with transfers_allowed():
                columns = zip(*(vectors for _, _, vectors in taken), strict=True)
                tables = [to_numpy(np.array(list(map(np.asarray, column)))).T.tolist() for column in columns]
        except Exception:  # One failed computation must not cost the other steps, and a snapshot logs the failure.
            return [(step, at, like.with_vectors(vectors).to_host().flat()) for step, at, vectors in taken]
        values = zip(*(tables[vector][position] for vector, position in cells), strict=True) if taken else ()
        return [
            (step, at, dict(zip(names, own, strict=True))) for (step, at, _), own in zip(taken, values, strict=True)
        ]

    # What the work queue asks.

    @property
    def has_more(self) -> bool:
        return bool(self._rows)

    def is_ready(self) -> bool:
        return all(self.like.with_vectors(row[2]).is_ready() for row in list(self._rows)[:1])

    def size(self) -> int:
        return 0  # Its steps are counted as they come.

    def pending(self) -> dict[str, Future[Value]]:
        return {}

    def split(self) -> list["Block"]:
        return [self]
