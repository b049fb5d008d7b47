"""Closes the background reporters that are still open when the process ends."""

import atexit
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from oscilloscope._logging import logging
from oscilloscope._reporter import Reporter

_open: dict[int, Reporter] = {}


class _OnTerminate:
    """The SIGTERM handler. It saves what is queued, then does what the handler before it would have done."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # Handlers of this kind chain when a user's own is set between two of them; only a default one ends.
        for reporter in _newest_first():
            reporter.flush()
        if callable(self.previous):
            self.previous(number, frame)
        elif signal.getsignal(number) is self:
            signal.signal(number, signal.SIG_DFL)
            _close_all(KeyboardInterrupt("SIGTERM"))
            signal.raise_signal(number)


def _newest_first() -> list[Reporter]:
    """A reporter is newer than those it feeds."""
    return list(_open.values())[::-1]


def _close_all(error: BaseException | None) -> None:
    # Every record reaches its store before any close can spend time on the network.
    for reporter in _newest_first():
        reporter.flush()
    for reporter in _newest_first():
        try:
            reporter.__exit__(type(error) if error else None, error, None)
        except Exception:
            logging.exception("Closing %s at exit failed.", type(reporter).__name__)


def _at_exit() -> None:
    # In an interactive session the last exception is not what ended the process.
    _close_all(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def register(reporter: Reporter) -> None:
    _open[id(reporter)] = reporter
    # Exit hooks run newest first, and this one needs the frameworks still alive.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing import util

        util.Finalize(None, _at_exit, exitpriority=0)  # Its children end without running exit hooks.
    if threading.current_thread() is threading.main_thread():
        previous = signal.getsignal(signal.SIGTERM)
        if previous not in (None, signal.SIG_IGN) and not isinstance(previous, _OnTerminate):
            signal.signal(signal.SIGTERM, _OnTerminate(previous))


def unregister(reporter: Reporter) -> None:
    _open.pop(id(reporter), None)


def _in_forked_child() -> None:
    _open.clear()
    # A Python handler cannot run while the child is stuck in C code, and `terminate` must still end it.
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _OnTerminate):
        signal.signal(signal.SIGTERM, handler.previous)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
