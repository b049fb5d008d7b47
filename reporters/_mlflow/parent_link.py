"""The feeder's side of its pipes to the training process."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Unpack

import orjson
import psutil

from reporters._common.credentials import scrubbed
from reporters._mlflow.messages import Job, Message, Order

_MAX_WORK_SECONDS = 600.0
# The training process decides when to give up. The feeder ends itself this much later, in case it has not.
_MARGIN = 2.0
# A database connection that is cut silently blocks for ever. A new feeder makes a new one.
_MAX_CALL_SECONDS = 900.0


class ParentLink:
    """Receives orders, sends messages, and ends the process if it stalls.

    Attributes:
        finishing: Whether to deliver what is left and end.
        orphaned: Whether the training process is gone.
        timeout: The seconds without progress after which the training process stops waiting.
        id_request: The number of the latest request for the run's id.
    """

    def __init__(self, job: Job, output: int) -> None:
        self.finishing = job["finish"]
        self.id_request = job["id_request"]
        self.orphaned = False
        self.timeout = job["timeout"]
        self._job = job
        self._output = output
        self._wake = threading.Event()
        self._write_lock = threading.Lock()
        self._input_closed = False
        self._progress_at = self._slept_at = time.monotonic()
        self._slow_work: list[Callable[[], bool]] = []
        for target in (self._listen, self._watchdog):
            threading.Thread(target=target, daemon=True).start()

    def send(self, **message: Unpack[Message]) -> None:
        if message.get("progress"):
            self._progress_at = time.monotonic()
        # A child of the dead parent may hold the pipe open, unread, and a write would block once it is full.
        if self._has_parent():
            with self._write_lock, contextlib.suppress(OSError):
                os.write(self._output, b"\n" + orjson.dumps(message) + b"\n")

    def warn(self, text: str) -> None:
        self.send(warning=text)

    def describe(self, error: Exception) -> str:
        """Returns the cause of an error in one short line, without credentials."""
        text = str(error).partition("\n[SQL:")[0].partition("\n(Background on")[0] or repr(error)
        text = " ".join(scrubbed(text, self._job["uri"]).encode(errors="replace").decode().split())
        return text if len(text) <= 300 else f"{text[:120]} ... {text[-170:]}"

    @contextlib.contextmanager
    def slow_work(
        self, seconds: float = _MAX_WORK_SECONDS, advances: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        """Reports progress for up to `seconds` while a slow block runs and `advances()`. Never use it for a retry."""
        deadline = time.monotonic() + seconds

        def is_progress() -> bool:
            return time.monotonic() < deadline and advances()

        self._slow_work.append(is_progress)
        try:
            yield
        finally:
            self._slow_work.remove(is_progress)

    def sleep(self, seconds: float) -> None:
        """Sleeps for `seconds`, or until an order comes or `wake` is called."""
        self._wake.wait(seconds)
        self._wake.clear()
        self._slept_at = time.monotonic()

    def wake(self) -> None:
        self._wake.set()

    def _finish(self) -> None:
        self._progress_at, self.finishing = time.monotonic(), True

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            order: Order = orjson.loads(line)
            self.id_request = max(self.id_request, order["id_request"])
            if order["finish"] and not self.finishing:
                self._finish()
            self.wake()
        self._input_closed = True

    def _has_parent(self) -> bool:
        """Returns whether the parent lives. Its pipe cannot tell: a child that it forked keeps that open."""
        parent = self._job["parent"]
        return not self._input_closed and (os.getppid() == parent if os.name == "posix" else psutil.pid_exists(parent))

    def _watchdog(self) -> None:
        """Reports slow work, notices that the parent is gone, and ends a process that has stalled."""
        while True:
            self.send(progress=any(is_progress() for is_progress in list(self._slow_work)))
            if not self.orphaned and not self._has_parent():
                self.orphaned = True
                self._finish()
                self.wake()
            now = time.monotonic()
            if self.finishing and now - self._progress_at > self.timeout + _MARGIN:
                self.send(stalled=True)
                os._exit(1)
            if not self.finishing and now - max(self._progress_at, self._slept_at) > _MAX_CALL_SECONDS:
                os._exit(1)
            time.sleep(min(0.5, max(self.timeout / 4, 0.02)))
