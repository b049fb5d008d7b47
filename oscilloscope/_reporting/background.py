"""Runs a reporter on a background thread."""

import functools
import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

from oscilloscope._reporting import shutdown
from oscilloscope._reporting.reporter import Reporter, ReportRefused, as_reporter, send_snapshot
from oscilloscope._util.checks import as_name
from oscilloscope._util.logging import logging
from oscilloscope._util.worker import Worker
from oscilloscope._values.block import Block
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.plain import as_plain
from oscilloscope._values.snapshot import Snapshot
from oscilloscope._values.steps import as_count, as_step

# How long a close that Ctrl-C has interrupted goes on storing what is queued.
_SECONDS_AFTER_INTERRUPT = 5.0


class BackgroundReporter(Reporter):
    """Runs a reporter on a thread of its own, so that the caller only snapshots and enqueues.

    Calls reach the reporter one at a time, in order, with host values; only a `Future` that is slow to resolve comes
    later, by itself. When `capacity` reports or 64 MiB are waiting, the caller blocks. A call that the reporter fails
    is logged, counted in `dropped` and not repeated. The reporter is closed when the process exits or is terminated,
    if not before.
    """

    _takes_snapshots = True

    def __init__(self, reporter: Reporter, *, capacity: int = 10_000) -> None:
        self._reporter = as_reporter(reporter)
        self.per_worker = reporter.per_worker
        self._pid = os.getpid()
        self._last_calls: list[Callable[[], None]] = []
        self._last_step = reporter.last_step
        self._block: Block | None = None
        self._worker = Worker(as_count(capacity, "capacity"), shutdown.register_worker, reporter)
        reporter._add_upstream(self)
        shutdown.register(self)

    @property
    def dropped(self) -> int:
        """How many calls the reporter has failed."""
        return self._worker.failures.counts.total()

    @property
    def last_step(self) -> int | None:
        return self._last_step if (block := self._block) is None else max(block.step, self._last_step or 0)

    def report_all(self, step: int, values: Mapping[str, Value]) -> None:
        step, snapshot = as_step(step), Snapshot.of(values)
        if snapshot.claim(self):
            self._check_open()
            self._worker.submit(functools.partial(send_snapshot, self._reporter, step), snapshot, step)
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
        self._drain_upstreams()
        self._check_open()
        self._worker.drop_after(step)
        self._put(lambda: self._reporter.rewind(step))
        self._block, self._last_step = None, step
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

    def _open_block(self, like: Snapshot, step: int) -> Block | None:
        if (store := getattr(self._reporter, "_report_rows", None)) is None or not self._takes_snapshots:
            return None
        self._last_step = self.last_step
        self._block = Block(like, step, self._worker, store)
        return self._block

    def _before_closing(self, call: Callable[[], None]) -> None:
        """Has `call` made when it is closed, while it still takes reports. A signal does not wait for that."""
        self._last_calls.append(call)

    def _reached(self, step: int) -> None:
        self._last_step = max(step, self._last_step or 0)
        self._reporter._reached(step)

    def _save_incident(self, step: int, about: Mapping[str, Any], arguments: Mapping[str, Any]) -> str | None:
        return self._reporter._save_incident(step, about, arguments)

    def _drain(self) -> None:
        self._drain_then(self._reporter.idle)

    def _rewound(self, step: int) -> None:
        if not self._worker.is_current:
            self._block, self._last_step = None, step
            super().rewind(step)

    def _put(self, call: Callable[[], object]) -> None:
        self._check_open()
        self._worker.submit(call)

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise ReportRefused(
                f"This {type(self).__name__} belongs to process {self._pid}. A forked child must open its own."
            )
        if self._closed:
            shutdown.halt_if_terminating()
            raise ReportRefused(f"Cannot report: the {type(self).__name__} is closed.")

    def _drain_then(self, call: Callable[[], object]) -> None:
        if self._worker.can_wait:
            self._drain_upstreams()
            self._worker.drain(call)

    def _end(self, call: Callable[[], object]) -> None:
        worker = self._worker
        if not worker.can_wait:
            return
        try:
            while self._last_calls and not shutdown.is_terminating():
                try:
                    self._last_calls.pop()()
                except Exception:
                    logging.exception("The final measurements failed.")
            self._drain_upstreams()
            self._closed = True
            worker.drain()
            worker.stop(call)
        except KeyboardInterrupt:
            self._closed = True
            worker.hurry(_SECONDS_AFTER_INTERRUPT)
            worker.stop(call)
            raise
        finally:
            if self._closed:
                shutdown.unregister(self)
                worker.failures.summarize()
