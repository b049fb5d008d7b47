"""Fetches the parts of a run into a local directory."""

import gzip
import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import oscilloscope as osc
from oscilloscope import logging
from reporters._bucket.head import MEDIA, File, Head, Piece
from reporters._bucket.store import Store
from reporters._common.files import path_inside
from reporters._log.format import LOG_NAME
from reporters._log.index.manifest import Prefix


def unzipped(store: Store, keys: Sequence[str]) -> Iterator[bytes]:
    for key, content in zip(keys, store.get_each(keys), strict=True):
        try:
            yield gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"{store.url}/{key} is damaged: {error}.") from None


def fetch_pieces(store: Store, pieces: Sequence[Piece], log: Path) -> None:
    """Writes each at its place in a file that exists."""
    with open(log, "r+b") as file:
        for piece, content in zip(pieces, unzipped(store, [piece.key for piece in pieces]), strict=True):
            file.seek(piece.start)
            file.write(content)


def fetch_media(store: Store, names: Iterable[str], directory: Path) -> None:
    """Fetches those that the directory lacks."""
    keys = sorted({f"{MEDIA}/{name}" for name in names if not (directory / MEDIA / name).exists()})
    for key, content in zip(keys, store.get_each(keys), strict=True):
        with osc.AtomicFile(path_inside(directory, key, "name of a media file"), durable=False) as file:
            file.write(content)


def is_same(path: Path, file: File) -> bool:
    return path.is_file() and ((status := path.stat()).st_size, status.st_mtime_ns) == (file.size, file.changed)


def fetch_file(store: Store, name: str, file: File, directory: Path) -> None:
    if not is_same(path := path_inside(directory, name, "name of a run's file"), file):
        store.get_file(file.key, path, file.checksum)
        os.utime(path, ns=(file.changed, file.changed))


def set_aside(directory: Path, why: str) -> None:
    aside = directory.with_name(f"{directory.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
    directory.rename(aside)
    logging.warning("This machine's copy of the run %s, and is kept as %s.", why, aside)


def has_all(directory: Path, head: Head) -> bool:
    """Returns whether a directory's log begins with the bucket's, which no writer elsewhere has then added to."""
    if not (log := directory / LOG_NAME).exists():
        return False
    prefix = Prefix((0, 0, 0)).extended(log, head.size)
    return (prefix.size, prefix.checksum) == (head.size, head.checksum)


def _continues(store: Store, head: Head, log: Path) -> bool:
    """Returns whether a local log and the bucket's agree for as far as both go."""
    if (size := log.stat().st_size) >= head.size:
        return has_all(log.parent, head)
    prefix = Prefix((0, 0, 0)).extended(log, size)
    checksum, rest = prefix.checksum, [piece for piece in head.log if piece.end > prefix.size]
    for piece, content in zip(rest, unzipped(store, [piece.key for piece in rest]), strict=True):
        checksum = zlib.crc32(content[max(0, prefix.size - piece.start) :], checksum)
    return checksum == head.checksum


def restore_directory(store: Store, head: Head, directory: Path) -> None:
    """Gives a directory all that the bucket has. If it was the last to be written, it keeps what it has beyond that."""
    log = directory / LOG_NAME
    if log.exists() and not _continues(store, head, log):
        set_aside(directory, f"has records that {store.url} went on without")
    directory.mkdir(parents=True, exist_ok=True)
    log.touch()
    is_behind = (size := log.stat().st_size) < head.size
    for name, file in head.files.items():
        if is_behind or not (directory / name).exists():
            fetch_file(store, name, file, directory)
    fetch_media(store, store.names(MEDIA), directory)
    # Last, so that a directory whose restoring was cut short is still seen to be behind.
    last_line_start = Prefix((0, 0, 0)).extended(log, size).size if is_behind else head.size
    fetch_pieces(store, [piece for piece in head.log if piece.end > last_line_start], log)
