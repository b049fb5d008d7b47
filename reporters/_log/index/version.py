"""Tells, without reading a log, that it has only been appended to."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from oscilloscope import logging
from reporters._common import lock
from reporters._common.files import open_descriptor

# A shorter log is read sooner than an index would be.
MIN_LOG_BYTES = 2**16

# A file's size, and when its content and its entry last changed.
Stamp = tuple[int, int, int]

_NOTE_NAME = "_appended"
_NOTE = struct.Struct("<6q")
# Takes the place of the second stamp during an append.
_APPENDING: Stamp = (-1, 0, 0)


def index_folder(log: Path) -> Path:
    log = log.resolve()
    return log.with_name(f"{log.name}.index")


def _stamp(file: Path | int) -> Stamp:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_note(folder: Path) -> tuple[Stamp, Stamp] | None:
    try:
        numbers = _NOTE.unpack((folder / _NOTE_NAME).read_bytes())
    except (OSError, struct.error):  # The log's own stamp then stands for it.
        return None
    return numbers[:3], numbers[3:]


def log_version(log: Path, folder: Path) -> Stamp:
    """Returns a value that stays the same for as long as the log changes only by a writer's appending."""
    for _ in range(2):  # An append may come between the two looks.
        note, now = _read_note(folder), _stamp(log)
        if note is not None and (note[1] == now or (note[1] == _APPENDING and lock.is_held(log))):
            return note[0]
    return now


class AppendNote:
    """A writer's note of two stamps of its log, between which it did nothing but append."""

    def __init__(self, log: Path, descriptor: int) -> None:
        self._folder = index_folder(log)
        now, note = _stamp(descriptor), _read_note(self._folder)
        self._first, self._last = note if note and note[1] == now else (now, now)
        self._is_kept = note is not None
        self._write(now)

    @contextlib.contextmanager
    def appending(self, descriptor: int) -> Iterator[None]:
        """Surrounds a change that leaves every whole line as it is."""
        if (now := _stamp(descriptor)) != self._last:
            self._first = now
        self._write(_APPENDING)
        try:
            yield
        finally:
            self._last = _stamp(descriptor)
            self._write(self._last)

    def _write(self, last: Stamp) -> None:
        self._is_kept |= self._last[0] >= MIN_LOG_BYTES
        if not self._is_kept:
            return
        try:
            try:
                descriptor = open_descriptor(self._folder / _NOTE_NAME, os.O_WRONLY)
            except FileNotFoundError:
                self._folder.mkdir(exist_ok=True)
                descriptor = open_descriptor(self._folder / _NOTE_NAME, os.O_WRONLY | os.O_CREAT)
            try:
                os.write(descriptor, _NOTE.pack(*self._first, *last))
            finally:
                os.close(descriptor)
        except OSError as error:
            logging.log_first_n(logging.INFO, "Cannot write in %s: %s. Reading may be slower.", 1, self._folder, error)
