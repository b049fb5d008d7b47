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

    def _try_lock(descriptor: int, shared: bool = False) -> None:
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, 2**31 - 2, os.SEEK_SET)  # A locked byte cannot be read, so it is a distant one.
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        finally:
            os.lseek(descriptor, position, os.SEEK_SET)

else:
    import fcntl

    def _try_lock(descriptor: int, shared: bool = False) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


_HELD = (BlockingIOError, PermissionError)
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)


def acquire(descriptor: int, path: Path) -> None:
    """Locks the open log until it is closed."""
    for _ in range(50):  # A reader's test holds it for an instant.
        try:
            return _try_lock(descriptor)
        except _HELD:
            time.sleep(0.02)
        except OSError as error:
            logging.warning("%s cannot be locked (%s), so a second writer would not be noticed.", path, error)
            return None
    # The other writer may be a process of the same job, if each takes itself for the chief.
    rank, size = next(((f"${a}", f"${b}") for a, b in _LAUNCHERS if a in os.environ), ("<rank>", "<count>"))
    raise BlockingIOError(
        f"Another process is writing to {path}. End it, or write somewhere else. If these are processes of one job, "
        f"start each with OSCILLOSCOPE_RANK={rank} and OSCILLOSCOPE_WORLD_SIZE={size}, and only the chief will write."
    )


def is_held(path: Path) -> bool:
    with open(path, "rb") as file:
        try:
            _try_lock(file.fileno(), shared=True)
        except OSError as error:
            return isinstance(error, _HELD)
    return False
