"""Runs a session's uploads in the background, and lets a caller wait for them.

A caller takes no lock, so a signal handler can wait whatever it has interrupted.
"""

import contextlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable

from oscilloscope import logging
from reporters._bucket.session import Session, Superseded

# How often new records and files are uploaded.
INTERVAL = 10.0
# How long a wait goes on without progress; and during an outage, how long one wait in each interval does.
PATIENCE, _OUTAGE_PATIENCE = 10.0, 1.0
_RETRY_SECONDS, _POLL = 2.0, 0.005
# After so many rounds that got somewhere and then failed, getting somewhere no longer counts as progress.
_MAX_FALSE_STARTS = 3


def _sleep(calls: "queue.SimpleQueue[None]", seconds: float) -> None:
    """Ends early at a call. It answers all that have been made."""
    with contextlib.suppress(queue.Empty):
        calls.get(timeout=seconds)
        while True:
            calls.get_nowait()


class Uploader:
    """One thread uploads everything, in rounds. Another keeps the log going while a round is at a large file.

    Attributes:
        on_superseded: Called if another writer takes the run over.
    """

    def __init__(self, session: Session, url: str) -> None:
        self._session, self.url = session, url
        self.on_superseded: Callable[[], None] = lambda: None
        self._pid = os.getpid()
        self._round_calls, self._log_calls = queue.SimpleQueue[None](), queue.SimpleQueue[None]()
        self._false_starts = 0
        # All that was on the disk at `_done_at` is in the bucket.
        self._done_at = self._progress_at = self._gave_up_at = -math.inf
        self._problem: str | None = None
        self._is_closing = self._has_ended = self._is_superseded = self._in_round = False
        self._round_calls.put(None)
        session.on_progress = self._note_progress

    def start(self) -> None:
        for target in (self._rounds, self._keep_log_going):
            threading.Thread(target=target, name="oscilloscope-bucket", daemon=True).start()

    def wait(self, at_most: float = math.inf) -> bool:
        """Returns whether all that is on the disk now is in the bucket, after waiting while that makes progress."""
        began = time.monotonic()
        if self._pid != os.getpid():
            return False
        self._wake()
        is_away = self._gave_up_at > self._progress_at and not self._is_closing
        patience = PATIENCE if not is_away else _OUTAGE_PATIENCE * (began - self._gave_up_at > INTERVAL)
        while self._done_at < began and not self._has_ended and (now := time.monotonic()) - began < at_most:
            if self._progress_at > began:
                patience = PATIENCE
            if now - max(began, self._progress_at) >= patience:
                if patience:
                    self._gave_up_at = now
                    self._complain(self._problem or f"{self.url} has not answered for {patience:g} s")
                break
            time.sleep(_POLL)
        return self._done_at >= began

    def close(self) -> None:
        """Uploads the rest, and marks the run as closed."""
        if self._is_closing or self._pid != os.getpid():
            return
        self._is_closing = True
        try:
            if not self.wait() and not self._is_superseded:
                logging.error(
                    "%s LACKS THE END OF THE RUN. This machine has it all. To upload it, run here: "
                    "reporters.amend_run(%r).close()",
                    *[self.url] * 2,
                )
        finally:
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        self._log_calls.put(None)
        self._round_calls.put(None)

    def _rounds(self) -> None:
        while not self._has_ended:
            _sleep(self._round_calls, _RETRY_SECONDS if self._problem else INTERVAL)
            began, self._in_round = time.monotonic(), True
            if not self._has_ended and not self._attempt(self._round):
                self._false_starts += self._progress_at > began
            self._in_round = False

    def _round(self) -> None:
        began, is_last = time.monotonic(), self._is_closing
        self._session.commit()
        self._session.upload_files()
        self._session.commit()
        if not is_last:
            self._done_at = began
        self._session.upload_index()
        self._session.commit(is_open=not is_last)
        self._false_starts = 0
        self._note_progress()  # It ends an outage, even if there was nothing to upload.
        if is_last:
            self._done_at, self._has_ended = math.inf, True
        if self._problem is not None:
            self._problem = None
            logging.warning("%s is reached again, and is up to date.", self.url)

    def _keep_log_going(self) -> None:
        while not self._has_ended:
            _sleep(self._log_calls, INTERVAL)
            if self._in_round and not self._has_ended:
                self._attempt(self._session.commit)

    def _attempt(self, call: Callable[[], None]) -> bool:
        try:
            call()
            return True
        except Superseded:
            if not self._is_superseded:
                self._is_superseded = True
                logging.error(
                    "ANOTHER WRITER HAS TAKEN OVER %s. What this process records from now on stays on this machine.",
                    self.url,
                )
                self.on_superseded()
                self._end()  # Only now, since the process may exit as soon as a wait is over.
        except Exception as error:
            self._complain(str(error) if isinstance(error, OSError) else repr(error))
        return False

    def _complain(self, problem: str) -> None:
        if self._problem is None:
            logging.error(
                "CANNOT UPLOAD: %s. Training goes on, and the records are safe only on this machine until it is back.",
                problem,
            )
        self._problem = problem

    def _note_progress(self) -> None:
        if self._false_starts < _MAX_FALSE_STARTS:
            self._progress_at = time.monotonic()
