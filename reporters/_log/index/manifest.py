"""The files that say what has been derived from how much of a log, and the check that this much is unchanged."""

import zlib
from pathlib import Path
from typing import NamedTuple

import orjson

import oscilloscope as osc
from oscilloscope import logging
from reporters._log.format import VERSION
from reporters._log.index.version import Stamp, index_folder, log_version

# The index's own format, and the highest format of a log that its writer knew.
_FORMAT = [1, VERSION]
_BLOCK = 2**20
_TAIL_BYTES = 128


class Prefix(NamedTuple):
    """The whole lines in a log's first `size` bytes.

    Take one before reading those lines. An edit in between then fails the checksum, and cannot pass for read.

    Attributes:
        version: The log's version when the checksum was last found right.
        checksum: The CRC-32 of all these bytes.
        tail: That of the last few.
    """

    version: Stamp
    size: int = 0
    checksum: int = 0
    tail: int = 0

    def extended(self, log: Path, stop: int) -> "Prefix":
        """Returns the prefix up to the first line end at or after `stop`, or else the last before it."""
        size, checksum = position, running = self.size, self.checksum
        with open(log, "rb") as file:
            file.seek(size)
            while size < stop and (block := file.read(_BLOCK)):
                end = block.find(b"\n", max(0, stop - 1 - position)) + 1 or block.rfind(b"\n") + 1
                view = memoryview(block)
                if end:
                    size, checksum = position + end, zlib.crc32(view[:end], running)
                position, running = position + len(block), zlib.crc32(view[end:], checksum if end else running)
        return Prefix(self.version, size, checksum, _tail_checksum(log, size))

    def checked(self, log: Path, version: Stamp) -> "Prefix | None":
        """Returns this prefix at the log's present version, or None if the log no longer begins with it."""
        if _tail_checksum(log, self.size) != self.tail:
            return None
        if version == self.version:
            return self
        now = Prefix(version).extended(log, self.size)
        return now if now[1:] == self[1:] else None


def _tail_checksum(log: Path, size: int) -> int:
    with open(log, "rb", buffering=0) as file:
        return zlib.crc32(file.read(size - file.seek(max(0, size - _TAIL_BYTES))))


class Manifest:
    """A file of JSON lines in the index. The first names a prefix, and the others hold what was derived from it."""

    def __init__(self, log: Path, name: str) -> None:
        self.log, self.folder = log, index_folder(log)
        self.path = self.folder / name

    def load(self) -> tuple[Prefix, list[bytes]]:
        """Returns what holds for the log as it is now. That may be an empty prefix, and no lines."""
        version = log_version(self.log, self.folder)
        if (saved := self._read()) is None or (prefix := saved[0].checked(self.log, version)) is None:
            return Prefix(version), []
        if prefix != saved[0]:
            self.save(prefix, saved[1])
        return prefix, saved[1]

    def _read(self) -> tuple[Prefix, list[bytes]] | None:
        try:
            head, _, body = self.path.read_bytes().partition(b"\n")
            fields = orjson.loads(head)
            if fields["format"] != _FORMAT:
                return None
            if fields["checksum"] != zlib.crc32(body, zlib.crc32(orjson.dumps(fields["prefix"]))):
                raise ValueError("its checksum is wrong")
            version, *rest = fields["prefix"]
            return Prefix(tuple(version), *rest), body.split(b"\n")[:-1]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError) as error:
            logging.info("%s cannot be read (%s), so the log is read instead.", self.path, error)
            return None

    def save(self, prefix: Prefix, lines: list[bytes]) -> bool:
        """Returns whether it could be written. Reading goes on without it, as it must in a read-only folder."""
        body = b"".join(line + b"\n" for line in lines)
        checksum = zlib.crc32(body, zlib.crc32(orjson.dumps(list(prefix))))
        head = orjson.dumps({"format": _FORMAT, "prefix": list(prefix), "checksum": checksum})
        try:
            self.folder.mkdir(exist_ok=True)  # Not its parents, which the user may have removed.
            with osc.AtomicFile(self.path, durable=False) as file:
                file.write(head + b"\n" + body)
        except OSError as error:
            logging.info("Cannot write %s: %s.", self.path, error)
            return False
        return True
