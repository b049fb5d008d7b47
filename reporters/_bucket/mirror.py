"""A local copy of a run in a bucket, which holds only the parts that have been needed."""

import atexit
import collections
import contextlib
import functools
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import orjson

from oscilloscope import logging
from reporters._bucket import download
from reporters._bucket.head import HEADS, MEDIA, Head, latest_head, list_heads, part_name
from reporters._bucket.store import Store
from reporters._bucket.urls import below, local_name
from reporters._common.text import Media
from reporters._log.format import LOG_NAME, Record
from reporters._log.index import columns, summary
from reporters._log.index.segment import DamagedSegment, open_segments
from reporters._log.points import Points
from reporters._log.scan import Scan
from reporters._log.source import Source

_Result = TypeVar("_Result")
_TRIES = 4


@functools.cache
def _scratch() -> str:
    """Returns a folder that lasts as long as the process, since an image may outlive the reader that gave it."""
    folder, pid = tempfile.mkdtemp(prefix="oscilloscope-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None)
    return folder


def is_run(url: str) -> bool:
    return bool(list_heads(Store(url)))


def find_runs(url: str) -> Iterator[str]:
    """Yields the URLs of the runs at any depth."""
    children = Store(url).names(kind="directory")
    if HEADS in children:
        yield url
    for child in children:
        is_own = HEADS in children and (child in (HEADS, MEDIA) or child[:6].isdigit())
        if not is_own and not child.startswith("."):
            yield from find_runs(below(url, child))


class Mirror(Source):
    """Its log has holes where nothing has been fetched."""

    def __init__(self, url: str) -> None:
        self.store = Store(url)
        if (head := latest_head(self.store)) is None or not head.size:
            inside = next(find_runs(url), None) if head is None else None
            hint = f" It has runs in it, such as {Store(inside).url}." if inside and inside != url else ""
            raise FileNotFoundError(f"There is no run at {self.store.url}.{hint}")
        self.directory = Path(tempfile.mkdtemp(dir=_scratch()), local_name(url))
        self.directory.mkdir(parents=True)
        super().__init__(self.directory / LOG_NAME)
        self.url = self.store.url
        self._begin(head)

    def _begin(self, head: Head) -> None:
        self.head, self._fetched = head, list[tuple[int, int]]()
        self._scan: Scan | None = None
        with open(self.path, "wb") as file:
            file.truncate(head.size)

    def update(self) -> None:
        """Fetches what the writer has added. If the run is no continuation of what was fetched, that is forgotten."""
        old, head = self.head, latest_head(self.store)
        if head is None:
            raise FileNotFoundError(f"There is no longer a run at {self.store.url}.")
        self.head, checksum = head, old.checksum
        if head.size > old.size:
            try:
                self._fetch_log(old.size, head.size)
            except BaseException:
                self.head = old
                raise
            with open(self.path, "rb") as file:
                file.seek(old.size)
                while block := file.read(2**20):
                    checksum = zlib.crc32(block, checksum)
        if head.size < old.size or checksum != head.checksum:
            self._begin(head)

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """A live writer removes objects that its newer head no longer names."""
        for _ in range(_TRIES):
            with contextlib.suppress(FileNotFoundError):
                return call()
            with contextlib.suppress(FileNotFoundError):
                self.update()
        try:
            return call()
        except FileNotFoundError as error:  # A script would take this for a run that has yet to start.
            raise OSError(f"{self.url} is damaged: {error}") from None

    def need(self, start: int, stop: int) -> None:
        """Fetches these bytes of the log."""
        self.retrying(lambda: self._fetch_log(start, stop))

    def need_files(self, *names: str) -> None:
        for name in filter(self.head.files.__contains__, names):
            self.retrying(lambda: download.fetch_file(self.store, name, self.head.files[name], self.directory))  # noqa: B023

    def need_all(self, other_than: str) -> None:
        """Fetches the whole run, but for the files of its top folder whose names end in `other_than`."""
        self.need(0, self.head.size)
        self.need_files(*(name for name in self.head.files if "/" in name or not name.endswith(other_than)))
        download.fetch_media(self.store, self.store.names(MEDIA), self.directory)

    def scan(self) -> Scan:
        """Returns a scan of the whole log, from its summary and the lines after that."""
        scan = Scan(self.path)
        size, lines = self._derived(summary.MANIFEST)
        self.need(size, self.head.size)
        if lines:
            scan.restore(size, lines)
        self._scan = scan
        return scan.advance()

    def is_stale(self, scan: Scan) -> bool:
        return scan is not self._scan

    def advance(self, scan: Scan, on_record: Callable[[Record], object]) -> Scan:
        self.retrying(self.update)
        if self.is_stale(scan):
            self.need(0, self.head.size)
            scan = self._scan = Scan(self.path)
        return scan.advance(on_record)

    def status(self, scan: Scan) -> str:
        return str(scan.end["status"]) if scan.end else "running" if self.head.is_live else "crashed"

    def series(self, names: Collection[str], stop: int) -> Iterator[tuple[str, Points]]:
        left = collections.deque(sorted(set(names)))
        for _ in range(2 if left and columns.MANIFEST in self.head.index and columns.has_pyarrow() else 0):
            end, lines = self._derived(columns.MANIFEST)
            parts = self.head.index[columns.MANIFEST].parts if lines else {}
            self._need_as_scanned(end, stop)
            try:
                with open_segments(map(orjson.loads, lines), lambda x: self.store.open(parts[part_name(x)])) as readers:  # noqa: B023
                    yield from columns.read_series(self.path, left, readers, end, stop)
                return
            except DamagedSegment as error:  # Most likely it has been merged with others since.
                logging.info("%s.", error)
                self.retrying(self.update)
        if left:
            self._need_as_scanned(0, stop)
            yield from columns.read_series(self.path, left, [], 0, stop)

    def record_at(self, scan: Scan, offset: int) -> Record | None:
        self._need_as_scanned(offset, offset + 1)  # A piece ends where a line does.
        return scan.record_at(offset)

    def need_media(self, values: Iterable[object]) -> None:
        files = (x.path for x in values if isinstance(x, Media))
        download.fetch_media(self.store, (file.name for file in files if file), self.directory)

    def _need_as_scanned(self, start: int, stop: int) -> None:
        self.need(start, stop)
        if self._scan is None:
            raise ValueError(f"{self.url} has been rewritten since it was opened. Read it again.")

    def _derived(self, name: str) -> tuple[int, list[bytes]]:
        """Returns the lines of a manifest, and how much of the log they stand for. A damaged one stands for none."""

        def fetch() -> tuple[int, list[bytes]]:
            if (derived := self.head.index.get(name)) is None:
                return 0, []
            [content] = download.unzipped(self.store, [derived.key])
            return derived.size, content.split(b"\n")

        try:
            return self.retrying(fetch)
        except ConnectionError:
            raise
        except (OSError, ValueError) as error:
            logging.info("The log is read in place of its index: %s", error)
            return 0, []

    def _fetch_log(self, start: int, stop: int) -> None:
        def is_missing(first: int, last: int) -> bool:
            for begin, end in self._fetched:
                first = max(first, end) if begin <= first else first
            return first < last

        pieces = [x for x in self.head.log if is_missing(max(start, x.start), min(stop, x.end))]
        download.fetch_pieces(self.store, pieces, self.path)
        self._fetched = sorted([*self._fetched, *((piece.start, piece.end) for piece in pieces)])
