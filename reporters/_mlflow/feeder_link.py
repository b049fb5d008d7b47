"""The feeding process's side of its pipes to the training process. Both carry JSON lines."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson
import psutil

from reporters._common.credentials import scrubbed

_MAX_WORK_SECONDS = 600.0
# The training process decides when to give up. The feeder ends itself this much later, in case it has not.
_MARGIN = 2.0
# A database connection that is cut without a word blocks for ever. A new feeder makes a new one.
_MAX_CALL_SECONDS = 900.0


class Link:
    """Takes orders, reports progress, and ends the process once it should finish and makes none.

    Attributes:
        finishing: Whether to deliver what is left and end.
        orphaned: Whether the training process is gone.
        timeout: The seconds without progress after which the training process stops waiting.
        question: The number of the latest request for the run's id.
    """

    def __init__(self, job: dict[str, Any], answers: int) -> None:
        self.finishing: bool = job["finish"]
        self.question: int = job["question"]
        self.orphaned = False
        self.timeout: float = job["timeout"]
        self._job = job
        self._answers = answers
        self._wake = threading.Event()
        self._saying = threading.Lock()
        self._hung_up = False
        self._progressed = self._paused = time.monotonic()
        self._work: list[Callable[[], bool]] = []
        for target in (self._listen, self._watch):
            threading.Thread(target=target, daemon=True).start()

    def say(self, **message: Any) -> None:
        """`progress` must mean that less is left to do. Trying again, or redoing what was done, is none."""
        if message.get("progress"):
            self._progressed = time.monotonic()
        # A child of the dead parent may hold the pipe open, unread, and a write would block once it is full.
        if self._has_parent():
            with self._saying, contextlib.suppress(OSError):
                os.write(self._answers, b"\n" + orjson.dumps(message) + b"\n")

    def warn(self, text: str) -> None:
        self.say(warning=text)

    def explain(self, error: Exception) -> str:
        """The cause of an error in one short line, without credentials."""
        text = str(error).partition("\n[SQL:")[0].partition("\n(Background on")[0] or repr(error)
        text = " ".join(scrubbed(text, self._job["uri"]).encode(errors="replace").decode().split())
        return text if len(text) <= 300 else f"{text[:120]} ... {text[-170:]}"

    @contextlib.contextmanager
    def working(
        self, seconds: float = _MAX_WORK_SECONDS, advances: Callable[[], bool] = lambda: True
    ) -> Iterator[None]:
        """Counts slow work as progress for `seconds`, while `advances` says so. Never use it for a retry."""
        deadline = time.monotonic() + seconds

        def is_progress() -> bool:
            return time.monotonic() < deadline and advances()

        self._work.append(is_progress)
        try:
            yield
        finally:
            self._work.remove(is_progress)

    def pause(self, seconds: float) -> None:
        """Sleeps until an order comes, or `wake` is called."""
        self._wake.wait(seconds)
        self._wake.clear()
        self._paused = time.monotonic()

    def wake(self) -> None:
        self._wake.set()

    def _finish(self) -> None:
        self._progressed, self.finishing = time.monotonic(), True

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            order = orjson.loads(line)
            self.question = max(self.question, order["question"])
            if order["finish"] and not self.finishing:
                self._finish()
            self.wake()
        self._hung_up = True

    def _has_parent(self) -> bool:
        """A child that the parent forked keeps the pipe open."""
        parent: int = self._job["parent"]
        return not self._hung_up and (os.getppid() == parent if os.name == "posix" else psutil.pid_exists(parent))

    def _watch(self) -> None:
        timeout = self.timeout
        while True:
            self.say(progress=any(is_progress() for is_progress in list(self._work)))
            if not self.orphaned and not self._has_parent():
                self.orphaned = True
                self._finish()
                self.wake()
            now = time.monotonic()
            if self.finishing and now - self._progressed > timeout + _MARGIN:
                self.say(stalled=True)
                os._exit(1)
            if not self.finishing and now - max(self._progressed, self._paused) > _MAX_CALL_SECONDS:
                os._exit(1)
            time.sleep(min(0.5, max(timeout / 4, 0.02)))
