"""Tracks the open runs, so that other reporters can find the one that encloses them."""

import contextlib
import os
import threading

from reporters._log.reporter import LogReporter

_started: list[tuple[threading.Thread, LogReporter]] = []


def add(run: LogReporter) -> None:
    _started.append((threading.current_thread(), run))


def remove(run: LogReporter) -> None:
    for entry in list(_started):
        if entry[1] is run:
            with contextlib.suppress(ValueError):  # Another thread is closing it too.
                _started.remove(entry)


def around() -> list[LogReporter]:
    """Returns the open runs that this thread started, or else those of the one thread that has any, newest first."""
    entries = _started[::-1]
    own = [run for thread, run in entries if thread is threading.current_thread()]
    return own or ([run for _, run in entries] if len({thread for thread, _ in entries}) == 1 else [])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)
