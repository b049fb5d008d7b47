"""The one queue and thread that keep stores off the training thread."""

import collections
import os
import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from oscilloscope import _shutdown
from oscilloscope._checks import as_count, as_name, as_step
from oscilloscope._combinators import send_values
from oscilloscope._failures import Failures
from oscilloscope._plain import as_plain
from oscilloscope._reporter import Reporter, ReportRefused, as_reporter
from oscilloscope._values import Snapshot

_PERIOD = 0.1
_POLL = 0.002
_MAX_BYTES = 64 * 2**20

# What to call, the values that it waits for, and the bytes that they hold.
_Item = tuple[Callable[[], object], Snapshot | None, int]


def _gate() -> threading.Lock:
    """A one-shot signal. An Event will not do: a signal handler may interrupt the holder of its inner lock."""
    gate = threading.Lock()
    gate.acquire()
    return gate


class BackgroundReporter(Reporter):
    """Runs a reporter on a thread of its own, so that the caller only snapshots and enqueues.

    Calls reach the reporter one at a time, in order, with host values. When `capacity` reports or 64 MiB are
    waiting, the caller blocks. A call that the reporter fails is logged, counted in `dropped` and not repeated.
    The reporter is closed when the process exits or is terminated, if not before.
    """

    _takes_snapshots = True

    def __init__(self, reporter: Reporter, *, capacity: int = 10_000) -> None:
        self._reporter = as_reporter(reporter)
        self._capacity = as_count(capacity, "capacity")
        self.per_worker = reporter.per_worker
        self._failures = Failures()
        self._queue: collections.deque[_Item] = collections.deque()
        self._bytes_in = self._bytes_out = 0
        self._entry = threading.RLock()
        self._wake = _gate()
        self._waiting: list[object] = []
        self._stopped = False
        self._pid = os.getpid()
        self._last_step = reporter.last_step
        self._thread = threading.Thread(target=self._work, name="oscilloscope-reporter", daemon=True)
        self._thread.start()
        reporter._add_feeder(self)
        _shutdown.register(self)

    @property
    def dropped(self) -> int:
        """How many calls the reporter has failed."""
        return self._failures.counts.total()

    @property
    def last_step(self) -> int | None:
        return self._last_step

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        step, snapshot = as_step(step), Snapshot.of(values)
        if snapshot.claim(self):
            self._put(lambda: send_values(self._reporter, step, snapshot), snapshot)
            if self._last_step is None or step > self._last_step:
                self._last_step = step

    def report_params(self, params: Mapping[str, Any]) -> None:
        plain = as_plain(params)
        if plain.claim(self):
            self._put(lambda: self._reporter.report_params(plain))

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        step, name, plain = as_step(step), as_name(name), as_plain(details)
        if plain.claim(self):
            self._put(lambda: self._reporter.report_event(step, name, plain))

    def rewind(self, step: int) -> None:
        step = as_step(step)
        self._drain_feeders()
        self._put(lambda: self._reporter.rewind(step))
        self._last_step = step
        super().rewind(step)

    def flush(self) -> None:
        self._drain_then(self._reporter.flush)

    def close(self) -> None:
        self._end(self._reporter.close)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._end(lambda: self._reporter.__exit__(kind, error, traceback))
        self.close()

    def _reached(self, step: int) -> None:
        self._last_step = max(step, self._last_step or 0)
        self._reporter._reached(step)

    def _drain(self) -> None:
        self._drain_then(self._reporter.idle)

    def _rewound(self, step: int) -> None:
        if threading.current_thread() is not self._thread:
            self._last_step = step
            super().rewind(step)

    def _put(self, call: Callable[[], object], snapshot: Snapshot | None = None) -> None:
        if self._pid != os.getpid():
            raise ReportRefused(
                f"This {type(self).__name__} belongs to process {self._pid}. A forked child must open its own."
            )
        size = 0 if snapshot is None else snapshot.size()
        queue = self._queue
        if len(queue) * 4 >= self._capacity * 3 or self._bytes_in - self._bytes_out > _MAX_BYTES:
            self._make_room()
        with self._entry:
            if self._closed:
                raise ReportRefused(f"Cannot report: the {type(self).__name__} is closed.")
            self._bytes_in += size
            queue.append((call, snapshot, size))

    def _make_room(self) -> None:
        self._nudge()
        if threading.current_thread() is self._thread:
            return
        pause = _gate()
        while self._queue and (len(self._queue) >= self._capacity or self._bytes_in - self._bytes_out > _MAX_BYTES):
            pause.acquire(timeout=_POLL)
            self._nudge()

    def _nudge(self) -> None:
        # Under the entry lock, since releasing twice is an error.
        with self._entry:
            if self._wake.locked():
                self._wake.release()

    def _can_wait(self) -> bool:
        return not self._stopped and self._pid == os.getpid() and threading.current_thread() is not self._thread

    def _drain_then(self, call: Callable[[], object]) -> None:
        if self._can_wait():
            self._drain_feeders()
            self._run_and_wait(call)

    def _run_and_wait(self, call: Callable[[], object]) -> None:
        done = _gate()
        self._waiting.append(done)
        try:
            self._queue.extend([(call, None, 0), (done.release, None, 0)])
            self._nudge()
            while not done.acquire(timeout=_PERIOD) and self._thread.is_alive():
                pass
        finally:
            self._waiting.remove(done)

    def _end(self, call: Callable[[], object]) -> None:
        if not self._can_wait():
            return
        self._drain_feeders()
        with self._entry:
            first, self._closed = not self._closed, True

        def stop() -> None:
            try:
                call()
            finally:
                self._stopped = True
                _shutdown.unregister(self)

        # A close that was interrupted is still queued, and a second one only waits for it.
        self._run_and_wait(stop if first else lambda: None)
        self._failures.summarize()

    def _work(self) -> None:
        queue = self._queue
        while not self._stopped:
            self._wake.acquire(timeout=_PERIOD)
            for _ in range(len(queue)):
                call, snapshot, size = queue[0]
                if snapshot is not None and not snapshot.is_ready():
                    if not self._waiting:
                        break
                    # Store what is done before waiting for more, in case the process is killed meanwhile.
                    self._attempt(self._reporter.idle)
                self._attempt(call)
                queue.popleft()
                self._bytes_out += size
            call = snapshot = None  # type: ignore[assignment]
            if not self._stopped:
                self._attempt(self._reporter.idle)

    def _attempt(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException as error:  # Even SystemExit: with this thread gone, a full queue would block for ever.
            self._failures.add(f"The reporter {type(self._reporter).__name__}", error)
