"""Writes files that appear whole or not at all."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\.[0-9a-f]+\.partial")


def reserve_standard_streams() -> None:
    """Opens the null device in place of a closed standard stream, or what native code prints would go to our file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _lock(file: BinaryIO, *, shared: bool = False) -> None:
    """Raises OSError if a writer has the lock. Windows needs none, since it removes no open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


class AtomicFile:
    """Opens a binary file that appears at `path` only when its `with` block ends without an error.

    Until then it is a hidden `.*.partial` file in the same folder, which is made if need be.

    Args:
        path: Where the file goes.
        durable: Whether to wait until it is on the disk, so that it survives a power cut.
        overwrite: Whether it replaces a file that is at `path` when the block ends. If not, that one stays.
    """

    def __init__(self, path: str | os.PathLike[str], *, durable: bool = True, overwrite: bool = True) -> None:
        self._path, self._durable, self._overwrite = Path(path).absolute(), durable, overwrite

    def __enter__(self) -> BinaryIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = self._path.with_name(f".{os.urandom(6).hex()}.partial")
        reserve_standard_streams()
        self._file = open(self._partial, "wb")
        with contextlib.suppress(OSError):  # Without locks, `remove_leftovers` removes nothing.
            _lock(self._file)
        return self._file

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            with self._file:
                if kind is None:
                    self._commit()
        finally:
            self._partial.unlink(missing_ok=True)

    def _commit(self) -> None:
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())
        if os.name != "posix":
            self._file.close()  # Windows renames no open file.
        if self._overwrite or not self._path.exists():
            os.replace(self._partial, self._path)
        if self._durable:
            with contextlib.suppress(OSError):  # Not every system can sync a folder.
                folder = os.open(self._path.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)

    @staticmethod
    def remove_leftovers(folder: str | os.PathLike[str], *, recursive: bool = False) -> None:
        """Removes the partial files that killed processes left in a folder. Those still being written stay."""
        for path in Path(folder).glob("**/.*.partial" if recursive else ".*.partial"):
            if _PARTIAL.fullmatch(path.name):
                # It may be in use or gone, or another user's. An empty one may be about to be locked.
                with contextlib.suppress(OSError), open(path, "rb") as leftover:
                    status = os.fstat(leftover.fileno())
                    if status.st_size or time.time() - status.st_mtime > 1:
                        _lock(leftover, shared=True)
                        leftover.close()
                        path.unlink()
