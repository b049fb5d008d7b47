"""One writer's time with a run in a bucket.

It writes only under keys of its own, and readers follow the latest session. So one that was taken for dead, and then
goes on, changes nothing that its successor or a reader sees.
"""

import gzip
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import orjson

from oscilloscope import logging
from reporters._bucket.files import Files, begins_with
from reporters._bucket.head import HEARTBEAT_SECONDS, MEDIA, Derived, File, Head, Piece, head_key, list_heads, part_name
from reporters._bucket.store import PART_BYTES, Store
from reporters._log.format import LOG_NAME
from reporters._log.index import columns, summary
from reporters._log.index.manifest import Manifest, Prefix
from reporters._log.index.version import index_folder, log_version

# So many small pieces at the end of the log are uploaded again as one, which keeps a reader's requests few.
MAX_SMALL_PIECES, _SMALL_BYTES = 16, 2**20
_MEDIA_BATCH = 16


class Superseded(Exception):
    """Another writer has taken the run over."""


def claim(store: Store) -> str:
    """Returns the name of a new session. Read the head only afterwards: its writer then removes nothing more."""
    latest = max((int(session[:6]) for session, _ in list_heads(store)), default=0)
    session = f"{latest + 1:06d}-{os.urandom(6).hex()}"
    store.put({head_key(session, 0): b""})
    return session


def _zipped(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=1, mtime=0)


class Session:
    """Uploads what a directory has gained. `upload_files` may run beside `commit`, so a large file holds up no record.

    Attributes:
        on_progress: Called whenever something has arrived.
    """

    def __init__(self, store: Store, name: str, head: Head, directory: Path) -> None:
        self._store, self._name, self._head, self._directory = store, name, head, directory
        self._log, self._files = directory / LOG_NAME, Files(directory)
        self.on_progress: Callable[[], None] = lambda: None
        self._prefix: Prefix | None = None
        self._media = set(store.names(MEDIA))
        self._keys, self._numbers = itertools.count(1), itertools.count(1)
        self._lock = threading.Lock()
        self._is_changed, self._is_closed = True, False
        self._unused: list[str] = []

    def commit(self, *, is_open: bool = True) -> None:
        """Uploads the log's new lines and the media that they name, and then a head."""
        with self._lock:
            if self._is_closed:
                return
            head = self._head
            self._upload_log(merges=not is_open)
            if not self._is_changed and is_open and time.time() - head.time < HEARTBEAT_SECONDS:
                return
            head.is_open, head.time, number, self._is_changed = is_open, time.time(), next(self._numbers), True
            self._store.put({head_key(self._name, number): head.to_json()})
            heads = list_heads(self._store)
            if any(session > self._name for session, _ in heads):
                raise Superseded
            self._is_changed, self._is_closed = False, not is_open
            self.on_progress()
            unused, self._unused = [*(head_key(*x) for x in heads if x < (self._name, number)), *self._unused], []
        self._remove(unused)

    def upload_files(self) -> None:
        """Uploads the files that are new or changed, other than the log and its media, for the next head to name."""
        for name, *stamp in sorted(self._files.others(), key=lambda found: found.size):
            known = self._head.files.get(name)
            is_new = known is None or [known.size, known.changed] != stamp
            if is_new and (file := self._upload(name, known)) is not None:
                with self._lock:
                    self._head.files[name], self._is_changed = file, True
                    self._unused += [known.key] if known else []

    def upload_index(self) -> None:
        """Uploads the index, by which a reader fetches one series and not the log."""
        for name in (summary.MANIFEST, columns.MANIFEST) if self._log.exists() else ():
            (prefix, lines), known = Manifest(self._log, name).load(), self._head.index.get(name)
            if not lines or (known and known.size >= prefix.size):
                continue
            parts, old = {}, known.parts if known else {}
            for segment in map(orjson.loads, lines if name == columns.MANIFEST else ()):
                if (part := part_name(segment)) in old:
                    parts[part] = old[part]
                elif (file := self._upload(f"{index_folder(self._log).name}/{segment['file']}")) is not None:
                    parts[part] = file.key
            key = self._new_key(f"{name}.gz")
            self._store.put({key: _zipped(b"\n".join(lines))})
            with self._lock:
                is_whole = name != columns.MANIFEST or len(parts) == len(lines)
                if is_whole and prefix.checked(self._log, log_version(self._log, index_folder(self._log))):
                    self._upload_log()
                    self._head.index[name], self._is_changed = Derived(key, prefix.size, parts), True
                    self._unused += [known.key, *(x for part, x in old.items() if part not in parts)] if known else []
                else:
                    self._unused += [key, *(x for part, x in parts.items() if part not in old)]

    def _new_key(self, name: str) -> str:
        """Each try gets a key of its own, since a request that failed here may yet arrive."""
        return f"{self._name}/{next(self._keys):09d}-{''.join(x if x.isalnum() or x in '.-' else '_' for x in name)}"

    def _upload(self, name: str, known: File | None = None) -> File | None:
        """Returns None if the file is left out, or was being rewritten. Of one that grows, the beginning will do."""
        if (file := self._files.open(name)) is None:
            return None
        with file:
            before, key = os.fstat(file.fileno()), self._new_key(name.rpartition("/")[2][-100:])
            try:
                checksum = self._store.put_file(key, file, self.on_progress)
            except ConnectionError:
                with self._lock:
                    self._unused.append(key)
                raise
            self.on_progress()
            new, after = File(key, file.tell(), before.st_mtime_ns, checksum), os.fstat(file.fileno())
            is_unchanged = (before.st_size, before.st_mtime_ns) == (after.st_size, after.st_mtime_ns)
            if is_unchanged or all(begins_with(file, x.size, x.checksum) for x in (known, new) if x):
                return new
        self._remove([key])
        return None

    def _upload_log(self, merges: bool = False) -> None:
        try:
            size = self._log.stat().st_size
            prefix = self._checked_prefix()
        except FileNotFoundError:  # The writer puts back a log that was removed.
            return
        head = self._head
        while (longer := prefix.extended(self._log, min(size, prefix.size + PART_BYTES))).size > prefix.size:
            self._upload_media()
            small = [*itertools.takewhile(lambda piece: piece.end - piece.start < _SMALL_BYTES, head.log[::-1])]
            replaced = small if merges or len(small) >= MAX_SMALL_PIECES else []
            start = replaced[-1].start if replaced else prefix.size
            with open(self._log, "rb") as file:
                content = file.read(longer.size - file.seek(start))
            key = self._new_key(f"{LOG_NAME}.gz")
            self._store.put({key: _zipped(content)})
            head.log[len(head.log) - len(replaced) :] = [Piece(key, start, longer.size)]
            self._unused += [piece.key for piece in replaced]
            self._prefix = prefix = longer
            head.checksum, self._is_changed = longer.checksum, True
            self.on_progress()

    def _checked_prefix(self) -> Prefix:
        """Returns how much of the local log the bucket has. That is none, if the log has been edited."""
        head, version = self._head, log_version(self._log, index_folder(self._log))
        known = self._prefix or Prefix(version).extended(self._log, head.size)
        prefix = (
            known.checked(self._log, version) if (known.size, known.checksum) == (head.size, head.checksum) else None
        )
        if prefix is None:
            key = self._new_key("head-before-an-edit.json")
            self._store.put({key: head.to_json()})
            logging.warning(
                "%s was edited, and is uploaded anew. The earlier pieces stay, listed in %s.", self._log, key
            )
            head.log, head.checksum, head.index, prefix = [], 0, {}, Prefix(version)
        self._prefix = prefix
        return prefix

    def _upload_media(self) -> None:
        folder, names = self._directory / MEDIA, sorted(self._files.media() - self._media)
        for start in range(0, len(names), _MEDIA_BATCH):
            batch = names[start : start + _MEDIA_BATCH]
            self._store.put({f"{MEDIA}/{name}": (folder / name).read_bytes() for name in batch})
            self._media.update(batch)
            self.on_progress()

    def _remove(self, keys: list[str]) -> None:
        for key in keys:
            try:
                self._store.remove(key)
            except ConnectionError as error:
                logging.log_first_n(
                    logging.WARNING, "Objects that are no longer used stay in the bucket: %s.", 1, error
                )
                return
