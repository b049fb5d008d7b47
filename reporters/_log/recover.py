"""Restores a log that was removed or replaced during its run, from the old file that the writer still holds."""

import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from reporters._common import lock
from reporters._log.format import Record, parse
from reporters._log.lines import read_lines


def _records(file: BinaryIO) -> Iterator[tuple[int, Record]]:
    """Yields each whole record, with the offset of its end."""
    for end, line, whole in read_lines(file, 0):
        if whole and (record := parse(line)) is not None:
            yield end, record


def _log_id(file: BinaryIO) -> object:
    return next((record.get("id") for _, record in _records(file) if record["kind"] == "start"), None)


def _record_key(record: Record) -> tuple[object, ...]:
    """Returns what identifies a record, even once an editor has changed its values."""
    return record["kind"], record["time"], record.get("step")


def is_same_log(old: int, path: Path) -> bool:
    """Returns whether the log in the descriptor `old` may continue at `path`: not if another run has taken it."""
    if not path.exists():
        return True
    with open(old, "rb", closefd=False) as ours, open(path, "rb") as theirs:
        return not lock.is_held(path) and _log_id(theirs) in (None, _log_id(ours))


def restore(old: int, new: int) -> bool:
    """Appends to `new` what `old` holds after the last record that they share. False if `old` cannot be read."""
    size = os.fstat(new).st_size
    with open(old, "rb", closefd=False) as source, open(new, "r+b", closefd=False) as target:
        last, keep = None, 0
        for keep, record in _records(target):  # noqa: B007
            last = _record_key(record)
        try:
            start = (
                max((end for end, record in _records(source) if _record_key(record) == last), default=0) if last else 0
            )
            source.seek(start)
            if keep < size:
                target.write(b"\n")
            shutil.copyfileobj(source, target)
        except OSError as error:
            if error.errno != errno.ESTALE:  # Removed by another host of a network file system.
                raise
            return False
    return True
