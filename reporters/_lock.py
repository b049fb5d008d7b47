"""The writer's lock on a log, which the system releases when the writer dies.

It is on the log itself, where filelock would use a second file: a reader can then test it without writing anything.
"""

import os
import sys
import time
from pathlib import Path

from oscilloscope import logging

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, shared: bool) -> None:
        os.lseek(descriptor, 2**31 - 2, os.SEEK_SET)  # A locked byte cannot be read, so it is a distant one.
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


_HELD = (BlockingIOError, PermissionError)


def take(descriptor: int, path: Path) -> None:
    """Locks the open log until it is closed."""
    for _ in range(50):  # A reader's test holds it for an instant.
        try:
            return _lock(descriptor, shared=False)
        except _HELD:
            time.sleep(0.02)
        except OSError as error:
            logging.warning("%s cannot be locked (%s), so a second writer would not be noticed.", path, error)
            return None
    raise BlockingIOError(f"Another process is writing to {path}. End it, or write somewhere else.")


def is_held(path: Path) -> bool:
    with open(path, "rb") as file:
        try:
            _lock(file.fileno(), shared=True)
        except OSError as error:
            return isinstance(error, _HELD)
    return False
