"""Appends lines to a locked file, and holds them while the disk is full."""

import contextlib
import os
import time
from pathlib import Path

from oscilloscope import logging
from reporters import _lock
from reporters._files import sync_directory
from reporters._format import line_of

_WRITE_AT = 2**16
_MAX_HELD = 16 * 2**20

_descriptors: set[int] = set()


class Appender:
    """One thread at a time may use it.

    Attributes:
        dropped: How many records never reached the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dropped = 0
        self._noted = 0
        self._held = bytearray()
        self._failing = False
        self._partial = 0  # How much of the first held line is in the file.
        path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        _descriptors.add(self._descriptor)
        try:
            _lock.take(self._descriptor, path)
        except BaseException:
            self.release()
            raise
        sync_directory(path.parent)

    def continue_at(self, offset: int) -> None:
        """Cuts off what a crash left after the last whole record."""
        os.ftruncate(self._descriptor, offset)
        if offset:
            os.lseek(self._descriptor, offset - 1, os.SEEK_SET)
            if os.read(self._descriptor, 1) != b"\n":
                self._held += b"\n"

    def add(self, line: bytes, *, essential: bool = False) -> None:
        """An essential line changes what others mean, and so is never dropped to save memory."""
        if self._failing and not essential and len(self._held) + len(line) > _MAX_HELD:
            self.dropped += 1
            return
        self._held += line
        if len(self._held) >= _WRITE_AT and not self._failing:
            self.write()

    def write(self) -> None:
        held = self._held
        try:
            while held:
                count = os.write(self._descriptor, held)
                newline = held.rfind(b"\n", 0, count)
                self._partial = self._partial + count if newline < 0 else count - newline - 1
                del held[:count]
        except OSError as error:
            self._fail(error)
            return
        if self._failing:
            self._failing = False
            logging.warning("Writing to %s works again.", self.path)
        if self.dropped > self._noted:
            held += line_of("dropped", time.time(), count=self.dropped - self._noted)
            self._noted = self.dropped
            self.write()

    def sync(self) -> None:
        self.write()
        try:
            os.fsync(self._descriptor)
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        self.sync()
        self.dropped += sum(
            line.startswith((b'{"kind":"values"', b'{"kind":"event"')) for line in self._held.split(b"\n")
        )
        if self._partial:
            self.dropped += 1
            with contextlib.suppress(OSError):  # Readers cope with a torn line; jq does not.
                os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - self._partial)
        if self.dropped or self._held:
            logging.error("%d records were dropped because %s could not be written.", self.dropped, self.path)
        self._held.clear()
        self.release()

    def release(self) -> None:
        _descriptors.discard(self._descriptor)
        os.close(self._descriptor)

    def _fail(self, error: OSError) -> None:
        if not self._failing:
            self._failing = True
            logging.error(
                "CANNOT WRITE %s: %s. Training goes on. Up to %d MiB of records wait in memory until there is room; "
                "later ones are dropped and counted.",
                self.path,
                error.strerror,
                _MAX_HELD >> 20,
            )


def _in_forked_child() -> None:
    # A data-loader worker that outlives its parent would otherwise keep the lock.
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
