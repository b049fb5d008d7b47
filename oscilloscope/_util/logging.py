"""`absl.logging`, loaded on first use: importing it takes a third as long as importing NumPy.

The library's own threads hand their messages to one more thread. The training thread may hold a logging lock while a
signal handler waits for them, and the terminal may be blocked; neither must stop records from being written.
"""

import collections
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

THREAD_PREFIX = "oscilloscope-"
_STUCK_SECONDS = 2.0


class _Messenger:
    """Logs messages in order, on a thread that lasts only while there are some.

    Attributes:
        defers_all: Whether the messages of every thread go through it, as they must in a signal handler.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.defers_all = False
        self._messages: collections.deque[Callable[[], object]] = collections.deque()
        self._running = threading.Lock()
        self._progress_at = 0.0

    def add(self, log: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._messages.append(functools.partial(log, *args, **kwargs))
        self._start()

    def wait(self) -> None:
        """Returns once all messages are logged, or logging is stuck."""
        while self._messages and time.monotonic() - self._progress_at < _STUCK_SECONDS:
            time.sleep(0.001)

    def _start(self) -> None:
        if self._messages and self._running.acquire(blocking=False):
            self._progress_at = time.monotonic()
            try:
                threading.Thread(target=self._log_all, name=f"{THREAD_PREFIX}messages", daemon=True).start()
            except RuntimeError:  # Early releases of Python 3.12 start no thread during exit.
                self._log_all()

    def _log_all(self) -> None:
        try:
            while self._messages:
                try:
                    self._messages[0]()
                finally:
                    self._progress_at = time.monotonic()
                    self._messages.popleft()
        finally:
            self._running.release()
            self._start()


class _Logging:
    """`absl.logging`, made safe to call from a reporter's thread and while a signal is handled."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        absl = importlib.import_module("absl.logging")
        if messenger.defers_all or threading.current_thread().name.startswith(THREAD_PREFIX):
            if name == "exception":
                return functools.partial(messenger.add, absl.error, exc_info=sys.exc_info())
            if name in ("warning", "error"):
                return functools.partial(messenger.add, getattr(absl, name))
        return getattr(absl, name)


messenger = _Messenger()
logging = _Logging()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=messenger.reset)
