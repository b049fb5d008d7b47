"""Turns reports into the lines of a log, on the log's background thread."""

import collections
import itertools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.params import Params, flatten, storable_params
from reporters._log.appender import Appender
from reporters._log.format import BASE_VERSION, is_json, line_of, values_line
from reporters._log.index.summary import scan_log
from reporters._log.indexer import Indexer, complete_summary
from reporters._log.media import MediaFolder
from reporters._log.resume import needs_rewind
from reporters._log.undo import Undo

# What a shell reports for SIGHUP, SIGINT and SIGTERM, and so what a handler of these conventionally exits with.
_KILLED_CODES = (129, 130, 143)


def _end_status(error: BaseException | None) -> str:
    code = error.code if isinstance(error, SystemExit) else 1
    if error is None or code in (None, 0):
        return "finished"
    signalled = isinstance(error, KeyboardInterrupt) or code in _KILLED_CODES
    return "killed" if signalled else "failed"


class _Session(osc.Reporter):
    """One opening of a log, which continues from the step `resumed_from`."""

    resumed_from: int | None = None

    @property
    def last_step(self) -> int | None:
        return None if self.resumed_from is None else int(self.resumed_from)


class NullWriter(_Session):
    """Stores nothing. It takes the writer's place on a process that is not the chief."""

    dropped = 0
    is_behind = False

    def __init__(self, resumed_from: int | None) -> None:
        self.resumed_from = resumed_from

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        pass


class Writer(_Session):
    """Locks and reads a log. `start_session` then starts a session, or `release` leaves the log untouched.

    Attributes:
        before: What the log held when it was opened.
        on_flush: Called once all is on the disk. It may wait a second or so.
        on_complete: Called once the log is complete. It must not wait.
        final_step: Returns the step at which training ended, which need not have a value.
    """

    def __init__(self, path: Path) -> None:
        self._file = Appender(path)
        try:
            self.before = scan_log(path)
        except BaseException:
            self.release()
            raise
        self._indexer = Indexer(self.before.offset)
        self._media = MediaFolder(path, self._file.drop)
        self.on_complete: Callable[[], None] = lambda: None
        self.on_flush: Callable[[], object] = lambda: None
        self.final_step: Callable[[], int | None] = lambda: None
        self._status = "finished"
        self._fixed_status: str | None = None
        self._has_values = False
        self._artifact_lines: collections.deque[bytes] = collections.deque()

    def release(self) -> None:
        self._file.release()

    def start_session(self, step: int | None, metadata: Mapping[str, object]) -> None:
        """Writes the start record with the fields `metadata`, and continues from `step`."""
        before, self.resumed_from = self.before, step
        self._cut_torn_line()
        self._add_start(metadata)
        last_event_step = max((event["step"] for event in before.events), default=0)
        if step is not None and needs_rewind(step, before.last_step or 0, last_event_step):
            self.rewind(int(step))
        self._file.write()

    def start_amending(self, undo: Undo | None) -> None:
        """Writes the start record of a session that ends with the status that the log has now."""
        self._fixed_status = self.before.end["status"] if self.before.end else "crashed"
        self.resumed_from = self.before.last_step
        self._cut_torn_line()
        if undo is not None:
            self._add_start({"amends": "undo"})
            for is_amendment, lines in itertools.groupby(undo.lines(time.time()), key=lambda pair: pair[1]):
                self._add_start({"amends": "values" if is_amendment else "undo"})
                for line, _ in lines:
                    self._file.add(line, essential=True)
            if (earlier := undo.run_before()) is not None:
                self._restore_params(earlier.params)
                self._fixed_status = earlier.end["status"] if earlier.end else self._fixed_status
            self._file.sync()
            self.resumed_from = scan_log(self._file.path, quiet=True).last_step
        self._add_start({"amends": "values"})
        self._file.write()

    def _restore_params(self, params: Params) -> None:
        then, now = flatten(params), flatten(self.before.params)
        if any(repr(now.get(name)) != repr(value) for name, value in then.items()):
            self._add("params", params=params)
        if added := sorted(now.keys() - then.keys()):
            logging.warning("These params were added after the rewind that is undone, and stay: %s.", added)

    def _cut_torn_line(self) -> None:
        if self.before.torn:
            logging.warning("The last line of %s was cut short, and is removed.", self.before.path)
        self._file.continue_at(self.before.offset)
        osc.AtomicFile.remove_leftovers(self._media.path)

    def _add_start(self, fields: Mapping[str, object]) -> None:
        identity = self.before.metadata.get("id") or os.urandom(16).hex()
        header = line_of("start", time.time(), format=BASE_VERSION, id=identity, step=self.last_step, **fields)
        self._file.header = header
        self._file.add(header, essential=True)

    def stop_restoring(self) -> None:
        """Stops putting back a log that the user has removed."""
        self._file.restores = False

    @property
    def is_behind(self) -> bool:
        """Whether records are waiting in memory because the file cannot be written."""
        return self._file.is_behind or self._media.is_behind

    @property
    def dropped(self) -> int:
        return self._file.dropped

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        host = osc.Values.of(values)
        self._add_values(step, host.time, host.flat())

    def _report_rows(self, rows: list[tuple[int, float, dict[str, Any]]]) -> None:
        """Takes many steps from a `BackgroundReporter` at once, each with its time and its flat values."""
        for step, at, flat in rows:
            if flat:
                self._add_values(step, at, flat)

    def _add_values(self, step: int, at: float, flat: dict[str, Any]) -> None:
        self._has_values = True
        self._file.add(values_line(step, at, flat) if is_json(flat) else self._media.line(step, at, flat))

    def report_params(self, params: Mapping[str, object]) -> None:
        self._add("params", params=storable_params(params))

    def report_event(self, step: int, name: str, details: Mapping[str, object] | None = None) -> None:
        self._file.add(line_of("event", time.time(), step=step, name=name, details=details or {}))

    def rewind(self, step: int) -> None:
        self._media.rewind(step)
        self._add("rewind", step=step)

    def add_artifact(self, name: str) -> None:
        """Queues an artifact record. Unlike the other methods, it may be called from any thread."""
        self._artifact_lines.append(line_of("artifact", time.time(), name=name))

    def idle(self) -> None:
        self._add_waiting_lines()
        self._file.write()
        self._indexer.follow(self._file.path, self._file.size)

    def flush(self) -> None:
        self._add_waiting_lines()
        self._file.sync()
        self.on_flush()

    def close(self) -> None:
        self._add_waiting_lines()
        self._media.give_up()
        self._add("end", status=self._fixed_status or self._status, step=self.final_step())
        try:
            self._file.close()
        finally:
            self._indexer.stop()
            self.on_complete()
        complete_summary(self._file.path)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        before = self.before
        # The user wanted `amend_run`. Nothing was trained, so nothing has failed.
        is_untouched = not self._has_values and (self.resumed_from or 0) >= (before.last_step or 0)
        if isinstance(error, osc.ReportRefused) and is_untouched and before.end is not None:
            self._fixed_status = self._fixed_status or before.end["status"]
        self._status = _end_status(error)
        self.close()

    def _add(self, kind: str, **fields: object) -> None:
        self._file.add(line_of(kind, time.time(), **fields), essential=True)

    def _add_waiting_lines(self) -> None:
        for line in self._media.retry():
            self._file.add(line)
        while self._artifact_lines:
            self._file.add(self._artifact_lines.popleft(), essential=True)
