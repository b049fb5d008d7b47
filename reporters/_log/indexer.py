"""Keeps the index of a log up with its writer, in a process that shares neither training's GIL nor its priority."""

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from oscilloscope import logging
from reporters._common.processes import start_python
from reporters._log.index.columns import extend_columns
from reporters._log.index.summary import SavedScan, scan_log
from reporters._log.reader import LogReader

if TYPE_CHECKING:
    import subprocess

# A process takes a third of a second to start, so it is given this much to do, and no more often than this.
MIN_GAIN_BYTES, MIN_SECONDS = 2**22, 20.0
# The most that closing reads to complete the summary. The first reader does the rest.
_MAX_CLOSING_BYTES = 2**24
_NICENESS = 19


class Indexer:
    """Starts a process whenever the log has grown enough, one at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._not_before = size, time.monotonic() + MIN_SECONDS
        self._process: subprocess.Popen[bytes] | None = None
        self._has_failed = False

    def follow(self, log: Path, size: int) -> None:
        if self._process is not None and (code := self._process.poll()) is not None:
            self._process = None
            if code:
                self._fail(log, f"its process ended with {code}")
        is_due = size - self._size >= MIN_GAIN_BYTES and time.monotonic() >= self._not_before
        if is_due and self._process is None and not self._has_failed:
            self._size, self._not_before = size, time.monotonic() + MIN_SECONDS
            try:
                self._process = start_python(__name__, variables={"OSCILLOSCOPE_INDEX": str(log)})
                if hasattr(os, "setpriority"):
                    os.setpriority(os.PRIO_PROCESS, self._process.pid, _NICENESS)
            except OSError as error:
                self._fail(log, error)

    def stop(self) -> None:
        """Ends the process, so that nothing writes in the run's directory once the run is closed."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _fail(self, log: Path, cause: object) -> None:
        self._has_failed = True
        logging.warning("%s is no longer indexed as it grows: %s. Its next reader will do that.", log, cause)


def complete_summary(log: Path) -> None:
    """Summarises a log that has just been closed, so that listing many runs reads none of them."""
    try:
        if (scan := SavedScan(log, quiet=True)).is_kept and scan.bytes_left <= _MAX_CLOSING_BYTES:
            scan.catch_up()
    except (OSError, ValueError) as error:
        logging.info("%s is not summarised: %s", log, error)


def update_index(log: Path) -> None:
    extend_columns(log, scan_log(log, quiet=True).offset)
    LogReader(log)._totals()


def main() -> None:
    with contextlib.suppress(FileNotFoundError):  # The writer puts back a log that was removed, and says so.
        update_index(Path(os.environ["OSCILLOSCOPE_INDEX"]))
