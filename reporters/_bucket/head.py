"""The object that says what a run in a bucket consists of. A writer adds a new one for each change."""

import dataclasses
import re
import time
import zlib
from typing import NamedTuple

import orjson

from oscilloscope import logging
from reporters._bucket.store import Store
from reporters._log.index.segment import Segment

HEADS, MEDIA = "heads", "media"
# A live writer adds a head at least this often, and one that has not for `SILENT_SECONDS` is taken for dead.
HEARTBEAT_SECONDS, SILENT_SECONDS = 30.0, 120.0
_FORMAT = 1
_NAME = re.compile(r"(\d{6}-[0-9a-f]+)-(\d{9})\.json")
_TRIES = 5


class Piece(NamedTuple):
    """The bytes of the log from `start` to `end`, in gzip."""

    key: str
    start: int
    end: int


class File(NamedTuple):
    """`changed` is the local file's time of modification, in nanoseconds."""

    key: str
    size: int
    changed: int
    checksum: int


class Derived(NamedTuple):
    """A manifest of the index, in gzip, for the log's first `size` bytes. `parts` has the keys of its files."""

    key: str
    size: int
    parts: dict[str, str]


@dataclasses.dataclass
class Head:
    """`checksum` is the CRC-32 of the whole log."""

    is_open: bool = False
    time: float = 0.0
    log: list[Piece] = dataclasses.field(default_factory=list)
    checksum: int = 0
    files: dict[str, File] = dataclasses.field(default_factory=dict)
    index: dict[str, Derived] = dataclasses.field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.log[-1].end if self.log else 0

    @property
    def is_live(self) -> bool:
        return self.is_open and time.time() - self.time < SILENT_SECONDS

    def to_json(self) -> bytes:
        return orjson.dumps({"format": _FORMAT, **vars(self)}, default=list)


def part_name(segment: Segment) -> str:
    """Two machines may write different bytes for one stretch of a log, so the name alone will not do."""
    return f"{segment['file']}:{zlib.crc32(orjson.dumps(segment['checksums'])):08x}"


def head_key(session: str, number: int) -> str:
    """Number 0 is empty: it is the session's claim on the run."""
    return f"{HEADS}/{session}-{number:09d}.json"


def list_heads(store: Store) -> list[tuple[str, int]]:
    """Returns the session and number of each head and claim, the one that counts first."""
    return sorted(((x[1], int(x[2])) for x in map(_NAME.fullmatch, store.names(HEADS)) if x), reverse=True)


def latest_head(store: Store) -> Head | None:
    for _ in range(_TRIES):
        keys = [head_key(*head) for head in list_heads(store) if head[1]]
        try:
            for key in keys:
                if (head := _parse(store, key)) is not None:
                    return head
        except FileNotFoundError:  # Its writer has added another since, and removed this one.
            continue
        if keys:
            raise ValueError(f"Every object in {store.url}/{HEADS} is damaged.")
        return None
    raise ConnectionError(f"{store.url} changes faster than it can be read.")


def _parse(store: Store, key: str) -> Head | None:
    try:
        fields = orjson.loads(store.get(key))
        if (version := fields["format"]) <= _FORMAT:
            log = [Piece(*piece) for piece in fields["log"]]
            files = {name: File(*file) for name, file in fields["files"].items()}
            index = {name: Derived(*part) for name, part in fields["index"].items()}
            return Head(fields["is_open"], fields["time"], log, fields["checksum"], files, index)
    except (ValueError, TypeError, KeyError, AttributeError):
        logging.warning("%s/%s is damaged or half written, so the one before it is read.", store.url, key)
        return None
    raise ValueError(
        f"{store.url} is in format {version}, and this release reads up to {_FORMAT}. Upgrade oscilloscope-metrics."
    )
