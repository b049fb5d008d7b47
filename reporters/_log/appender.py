"""Appends lines to a locked file, buffers them while the disk is full, and follows a file that is replaced."""

import contextlib
import os
import time
from pathlib import Path

from oscilloscope import logging
from reporters._common import lock
from reporters._common.files import open_descriptor, sync_directory
from reporters._log.format import line_of
from reporters._log.index.version import AppendNote
from reporters._log.recover import is_same_log, restore

_WRITE_AT_BYTES = 2**16
_MAX_BUFFER_BYTES = 16 * 2**20
_CHECK_SECONDS = 1.0

_descriptors: set[int] = set()


def _open_locked(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = open_descriptor(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
    _descriptors.add(descriptor)
    try:
        lock.acquire(descriptor, path)
    except BaseException:
        _close(descriptor)
        raise
    sync_directory(path.parent)
    return descriptor


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


class Appender:
    """A log file that is open for appending. One thread at a time may use it.

    Attributes:
        path: The file being written.
        dropped: How many records never reached the file.
        is_behind: Whether lines are waiting because the file cannot be written.
        header: The lines to begin again with, if someone empties the file.
        restores: Whether a file that someone has removed or replaced is restored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dropped = 0
        self.header = b""
        self.restores = True
        self._dropped_in_log = 0
        self._buffer = bytearray()
        self.is_behind = False
        self._partial = 0  # How much of the first buffered line is in the file.
        self._size = 0
        self._next_check = 0.0
        self._descriptor = _open_locked(path)
        self._note = AppendNote(path, self._descriptor)

    @property
    def size(self) -> int:
        return self._size

    def continue_at(self, offset: int) -> None:
        """Cuts off what a crash left after the last whole record."""
        with self._note.appending(self._descriptor):
            os.ftruncate(self._descriptor, offset)
        self._continue_at_end()

    def _continue_at_end(self) -> None:
        self._size, self._partial = os.fstat(self._descriptor).st_size, 0
        if not self._size:
            self._buffer[:0] = self.header
            return
        os.lseek(self._descriptor, -1, os.SEEK_END)
        if os.read(self._descriptor, 1) != b"\n":
            self._buffer[:0] = b"\n"

    def add(self, line: bytes, *, essential: bool = False) -> None:
        """Buffers a line. An essential one changes what others mean, and so is never dropped to save memory."""
        if self.is_behind and line and not essential and len(self._buffer) + len(line) > _MAX_BUFFER_BYTES:
            self.drop()
            return
        self._buffer += line
        if len(self._buffer) >= _WRITE_AT_BYTES and not self.is_behind:
            self.write()

    def drop(self) -> None:
        """Counts a record that is given up. The log notes it when it is next written."""
        self.dropped += 1

    def write(self, *, must_exist: bool = False) -> None:
        buffer = self._buffer
        try:
            # On a network file system each check costs a request.
            if self.restores and (buffer or must_exist or time.monotonic() > self._next_check):
                self._next_check = time.monotonic() + _CHECK_SECONDS
                self._follow_file(must_exist or bool(buffer))
            while buffer:
                with self._note.appending(self._descriptor):
                    count = os.write(self._descriptor, buffer)
                newline = buffer.rfind(b"\n", 0, count)
                self._partial = self._partial + count if newline < 0 else count - newline - 1
                self._size += count
                del buffer[:count]
        except OSError as error:
            self._fail(error)
            return
        if self.is_behind:
            self.is_behind = False
            logging.warning("Writing to %s works again.", self.path)
        if self.dropped > self._dropped_in_log:
            buffer += line_of("dropped", time.time(), count=self.dropped - self._dropped_in_log)
            self._dropped_in_log = self.dropped
            self.write()

    def _follow_file(self, must_exist: bool) -> None:
        """Switches to the file that is at `path` now, if someone has removed, replaced or shortened ours.

        An idle run's file is not put back, since a notebook's user may have removed it to start again.
        """
        ours = os.fstat(self._descriptor)
        try:
            is_ours = os.path.samestat(ours, os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            if must_exist:
                self._reopen("REMOVED OR MOVED")
            return
        if not is_ours:
            self._reopen("REPLACED")
        elif must_exist and ours.st_size < self._size:
            logging.error("%s WAS CUT SHORT while in use. What was cut is gone; later records are kept.", self.path)
            self._continue_at_end()

    def _reopen(self, what_happened: str) -> None:
        """Opens the path again, and copies what it lacks from the old file, which its descriptor can still read."""
        path = self.path
        if not is_same_log(self._descriptor, path):
            path = path.with_name(f"{path.stem}-{os.urandom(3).hex()}{path.suffix}")
        descriptor = _open_locked(path)
        try:
            outcome = "Its records are restored" if restore(self._descriptor, descriptor) else "Its records are gone"
        except BaseException:
            _close(descriptor)
            raise
        logging.error("%s WAS %s while in use. %s, and the run goes on in %s.", self.path, what_happened, outcome, path)
        old, self._descriptor, self.path = self._descriptor, descriptor, path
        self._note = AppendNote(path, descriptor)
        with contextlib.suppress(OSError):  # It may be stale, on a network file system.
            _close(old)
        if not self._partial:
            self._continue_at_end()

    def sync(self) -> None:
        self.write(must_exist=True)
        try:
            os.fsync(self._descriptor)
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        self.sync()
        self.dropped += sum(
            line.startswith((b'{"kind":"values"', b'{"kind":"event"')) for line in self._buffer.split(b"\n")
        )
        if self._partial:
            self.dropped += 1
            with contextlib.suppress(OSError):  # Readers cope with a torn line; jq does not.
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - self._partial)
        if self.dropped or self._buffer:
            logging.error("%d records were dropped because %s could not be written.", self.dropped, self.path)
        self._buffer.clear()
        self.release()

    def release(self) -> None:
        _close(self._descriptor)

    def _fail(self, error: OSError) -> None:
        if not self.is_behind:
            self.is_behind = True
            logging.error(
                "CANNOT WRITE %s: %s. Training goes on. Up to %d MiB of records wait in memory until there is room; "
                "later ones are dropped and counted.",
                self.path,
                error.strerror or error,
                _MAX_BUFFER_BYTES >> 20,
            )


def _in_forked_child() -> None:
    # A data-loader worker that outlives its parent would otherwise keep the lock.
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
