"""The reporters that run behind a log's queue: one that writes, and one for the processes that must not."""

import collections
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.params import storable
from reporters._log.appender import Appender
from reporters._log.format import VERSION, line_of, values_line
from reporters._log.resume import LastStep
from reporters._log.scan import Scan

# What a shell reports for SIGHUP, SIGINT and SIGTERM, and so what a handler of these conventionally exits with.
_KILLED_CODES = (129, 130, 143)


def _status_after(error: BaseException | None) -> str:
    code = error.code if isinstance(error, SystemExit) else 1
    if error is None or code in (None, 0):
        return "finished"
    signalled = isinstance(error, KeyboardInterrupt) or code in _KILLED_CODES
    return "killed" if signalled else "failed"


class Silent(osc.Reporter):
    """Stores nothing, and knows only the step that the job resumes from."""

    dropped = 0
    is_behind = False

    def __init__(self, step: int | None) -> None:
        self._step = None if step is None else int(step)

    @property
    def last_step(self) -> int | None:
        return self._step

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        pass


class Writer(osc.Reporter):
    """Takes a log's lock and reads what it holds. `begin` then starts a session, or `abandon` leaves it untouched.

    Attributes:
        before: What the log held when it was opened.
        from_last: Whether the session goes on from "last", and not from a step that the user named.
        on_complete: Called once the log is complete. It must not wait.
        final_step: Gives the step at which training ended, which need not have a value.
    """

    def __init__(self, path: Path) -> None:
        self._file = Appender(path)
        try:
            self.before = Scan(path).advance()
        except BaseException:
            self.abandon()
            raise
        self.on_complete: Callable[[], None] = lambda: None
        self.final_step: Callable[[], int | None] = lambda: None
        self.from_last = False
        self._step: int | None = None
        self._status = "finished"
        self._notes: collections.deque[bytes] = collections.deque()

    def abandon(self) -> None:
        self._file.release()

    def begin(self, step: int | None, about: Mapping[str, Any]) -> None:
        before, self._step = self.before, None if step is None else int(step)
        self.from_last = isinstance(step, LastStep)
        if before.torn:
            logging.warning("The last line of %s was cut short, and is removed.", before.path)
        self._file.continue_at(before.offset)
        identity = before.about.get("id") or os.urandom(16).hex()
        self._file.header = line_of("start", time.time(), format=VERSION, id=identity, step=self._step, **about)
        self._file.add(self._file.header, essential=True)
        if step is not None:
            hides_only_events = (before.last_step or 0) <= step < max((e["step"] for e in before.events), default=0)
            if not (self.from_last and hides_only_events):
                self.rewind(int(step))
        self._file.write()

    def let_file_go(self) -> None:
        """Leaves the file as it is if the user has removed it."""
        self._file.restores = False

    @property
    def is_behind(self) -> bool:
        """Whether records are waiting in memory because the file cannot be written."""
        return self._file.is_behind

    @property
    def last_step(self) -> int | None:
        return self._step

    @property
    def dropped(self) -> int:
        return self._file.dropped

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        host = osc.Values.of(values)
        self._file.add(values_line(step, host.time, host.flat()))

    def report_params(self, params: Mapping[str, Any]) -> None:
        self._add("params", params=storable(params))

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        self._file.add(line_of("event", time.time(), step=step, name=name, details=details or {}))

    def rewind(self, step: int) -> None:
        self._add("rewind", step=step)

    def note_artifact(self, name: str) -> None:
        """Unlike the other methods, this may be called from any thread."""
        self._notes.append(line_of("artifact", time.time(), name=name))

    def idle(self) -> None:
        self._add_notes()
        self._file.write()

    def flush(self) -> None:
        self._add_notes()
        self._file.sync()

    def close(self) -> None:
        self._add_notes()
        self._add("end", status=self._status, step=self.final_step())
        try:
            self._file.close()
        finally:
            self.on_complete()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._status = _status_after(error)
        self.close()

    def _add(self, kind: str, **fields: Any) -> None:
        self._file.add(line_of(kind, time.time(), **fields), essential=True)

    def _add_notes(self) -> None:
        while self._notes:
            self._file.add(self._notes.popleft(), essential=True)
