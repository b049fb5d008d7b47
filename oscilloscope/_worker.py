"""Runs a scope's own work off the training thread, on the queue that reporters use."""

from collections.abc import Callable, Mapping
from typing import Any

from oscilloscope._background import BackgroundReporter
from oscilloscope._reporter import Reporter
from oscilloscope._values import Snapshot


class _ScopeWork(Reporter):
    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        raise AssertionError("A worker is given calls, not reports.")


class Worker:
    """Makes calls in order on a thread that starts when first needed. With `capacity` waiting, the caller blocks."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: BackgroundReporter | None = None

    def submit(self, call: Callable[[], object], needs: Snapshot | None = None) -> None:
        """Queues a call, to be made once the device has computed `needs`."""
        if self._queue is None or self._queue._closed:
            self._queue = BackgroundReporter(_ScopeWork(), capacity=self._capacity)
        self._queue._put(call, needs)

    def drain(self) -> None:
        if self._queue is not None:
            self._queue.flush()

    def stop(self) -> None:
        """Drains, and ends the thread until there is more to do."""
        if self._queue is not None:
            self._queue.close()
