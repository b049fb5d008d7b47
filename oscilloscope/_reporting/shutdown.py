"""Stores what is queued and closes the background reporters when the process ends."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Protocol

from oscilloscope._reporting.signals import Signals
from oscilloscope._util.logging import THREAD_PREFIX, logging, messenger

# The longest that a signal handler of the user's is kept waiting for a flush.
_FLUSH_SECONDS = 2.0


class _Queue(Protocol):
    def flush_by(self, deadline: float) -> None: ...

    def hurry(self) -> None: ...


_reporters: dict[int, AbstractContextManager[object]] = {}
_workers: weakref.WeakValueDictionary[int, _Queue] = weakref.WeakValueDictionary()
# In a child of `multiprocessing`, the frame that runs its target.
_bootstrap: FrameType | None = None


def _newest_workers_first() -> list[_Queue]:
    """Returns the work queues so that each comes before those that it feeds, which are older."""
    return [worker for ref in _workers.valuerefs()[::-1] if (worker := ref()) is not None]


def _flush_all(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for worker in _newest_workers_first():
        worker.flush_by(deadline)


def _close_all(error: BaseException | None) -> None:
    # Every record reaches its store before any close can spend time on the network.
    _attempt(lambda: _flush_all(math.inf), "Flushing")
    for reporter in list(_reporters.values())[::-1]:
        kind = None if error is None else type(error)
        _attempt(lambda: reporter.__exit__(kind, error, None), f"Closing {type(reporter).__name__}")  # noqa: B023
    messenger.wait()


def _attempt(call: Callable[[], object], what: str) -> None:
    try:
        call()
    except KeyboardInterrupt:  # The process is ending already, so this can only ask it to end sooner.
        _hurry()
    except Exception:
        logging.exception("%s at exit failed.", what)


def _hurry() -> None:
    for worker in _newest_workers_first():
        worker.hurry()


def _terminate() -> None:
    messenger.defers_all = True
    _hurry()
    _close_all(KeyboardInterrupt("The process was terminated."))


_signals = Signals(lambda: _flush_all(_FLUSH_SECONDS), _terminate)


def is_terminating() -> bool:
    """Returns whether a signal is ending the process."""
    return messenger.defers_all


def halt_if_terminating() -> None:
    """Stops a user's thread that a signal would have ended by now, before it can fail on a closed reporter."""
    if not threading.current_thread().name.startswith(THREAD_PREFIX):
        _signals.halt_if_terminating()


def _fatal_error() -> BaseException | None:
    """Returns the exception that is ending the process, if there is one."""
    if _bootstrap is not None:
        # Depending on Python's version, the exception is still on its way or has become an exit code.
        code = _bootstrap.f_locals.get("exitcode")
        return sys.exception() if code is None else SystemExit(code)
    # In an interactive session the last exception is not what ended the process.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def close_at_exit() -> None:
    _close_all(error := _fatal_error())
    if isinstance(error, KeyboardInterrupt):
        # Python ends by SIGINT only if the last `exec` raised this, and closing may have run one, as an import does.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _hook_multiprocessing() -> None:
    """Closes reporters in a child of `multiprocessing`, which may end without running exit hooks."""
    global _bootstrap
    multiprocessing = sys.modules.get("multiprocessing")
    if _bootstrap is None and multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing import process, util

        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_code is not process.BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
            frame = frame.f_back
        _bootstrap = frame
        util.Finalize(None, close_at_exit, exitpriority=0)


def register_worker(worker: _Queue) -> None:
    """Registers a work queue to be drained at exit."""
    _workers[id(worker)] = worker
    # Exit hooks run newest first, and this one needs the frameworks still alive.
    atexit.unregister(close_at_exit)
    atexit.register(close_at_exit)
    _hook_multiprocessing()


def register(reporter: AbstractContextManager[object]) -> None:
    """Registers a reporter to be closed at exit, and before a signal ends the process."""
    _reporters[id(reporter)] = reporter
    _signals.install()


def unregister(reporter: AbstractContextManager[object]) -> None:
    _reporters.pop(id(reporter), None)
    if not _reporters:
        _signals.uninstall()


def _in_forked_child() -> None:
    global _bootstrap
    _bootstrap = None
    _reporters.clear()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
