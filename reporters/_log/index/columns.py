"""Keeps a log's points in Parquet files, and reads series from those and from the lines that follow them."""

import collections
import contextlib
import importlib
from collections.abc import Collection, Iterator
from pathlib import Path

import orjson

import oscilloscope as osc
from oscilloscope import logging
from reporters._common import lock
from reporters._log.index.manifest import Manifest
from reporters._log.index.segment import DamagedSegment, Segment, SegmentReader, open_segments, write_segment
from reporters._log.points import Points, Stretch, joined

MANIFEST = "_segments.jsonl"
# A shorter log is read sooner than pyarrow is imported.
MIN_LOG_BYTES = 2**20
# How far behind the files must be for a reader to extend them. A live run's writer has that done for it.
MIN_GAIN_BYTES, _MIN_LIVE_GAIN_BYTES = 2**16, 2**24
CHUNK_BYTES = 2**25
# A merge holds one series at a time, and must not take minutes.
_MAX_SERIES_BYTES, _MAX_MERGED_LOG_BYTES = 2**26, 2**31


def has_pyarrow() -> bool:
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError as error:
        logging.log_first_n(logging.INFO, "Series are read from the log itself, since pyarrow is not: %s.", 1, error)
        return False
    return True


def _to_merge(segments: list[Segment]) -> list[Segment]:
    """Returns the files from the first that is at most twice those after it. That leaves few, and copies little."""
    for index, first in enumerate(segments):
        size, after = first["end"] - first["start"], segments[-1]["end"] - first["end"]
        largest = sum(segment["largest"] for segment in segments[index:])
        if size <= 2 * after and size + after <= _MAX_MERGED_LOG_BYTES and largest <= _MAX_SERIES_BYTES:
            return segments[index:]
    return []


class Columns:
    """The Parquet files that hold the points of a log's first `end` bytes."""

    def __init__(self, log: Path) -> None:
        self._log, self._manifest = log, Manifest(log, MANIFEST)
        self._load()

    def _load(self) -> None:
        self._prefix, lines = self._manifest.load()
        self._segments: list[Segment] = [orjson.loads(line) for line in lines]

    @property
    def end(self) -> int:
        return self._prefix.size

    def extend(self, stop: int) -> None:
        """Adds the lines up to `stop`, unless another process is at it or the folder cannot be written."""
        import filelock

        folder = self._manifest.folder
        try:
            folder.mkdir(exist_ok=True)
            with filelock.FileLock(folder / ".lock", timeout=0):
                self._load()
                self._add_segments(stop)
                self._merge()
                osc.AtomicFile.remove_leftovers(folder)
                for path in set(folder.glob("*.parquet")) - {folder / x["file"] for x in self._segments}:
                    path.unlink()
        except (OSError, NotImplementedError) as error:  # A file system may lack locks, and a pyarrow zstd.
            logging.info("The index of %s is not extended: %s.", self._log, error)

    def discard(self) -> None:
        """Gives up these files, unless others have taken their place meanwhile."""
        before = self._segments
        self._load()
        if self._segments == before:
            try:
                self._manifest.path.unlink(missing_ok=True)
            except OSError as error:
                logging.info("Cannot remove %s: %s.", self._manifest.path, error)

    def opened(self, first: int = 0) -> contextlib.AbstractContextManager[list[SegmentReader]]:
        return open_segments(self._segments[first:], lambda x: open(self._manifest.folder / x["file"], "rb"))

    def _add_segments(self, stop: int) -> None:
        while (prefix := self._prefix.extended(self._log, min(stop, self.end + CHUNK_BYTES))).size > self.end:
            stretch = Stretch(self._log, self.end, prefix.size, as_json=True)
            series = ((name, stretch.points(name)) for name in sorted(stretch.names))
            self._segments.append(write_segment(self._manifest.folder, self.end, prefix.size, series))
            self._prefix = prefix
            self._save()

    def _merge(self) -> None:
        if parts := _to_merge(self._segments):
            with self.opened(-len(parts)) as readers:
                names = sorted({name for reader in readers for name in reader.names})
                series = ((name, joined([x for reader in readers if (x := reader.points(name))])) for name in names)
                self._segments[-len(parts) :] = [
                    write_segment(self._manifest.folder, parts[0]["start"], self.end, series)
                ]
            self._save()

    def _save(self) -> None:
        if not self._manifest.save(self._prefix, [orjson.dumps(segment) for segment in self._segments]):
            raise OSError("its manifest cannot be written")


def read_series(
    log: Path, left: collections.deque[str], readers: list[SegmentReader], end: int, stop: int
) -> Iterator[tuple[str, Points]]:
    """Takes names from `left`, and yields their points in the files, which reach to `end`, and in the lines after."""
    tail = Stretch(log, end, stop, left)
    while left:
        points = joined([*(x for reader in readers if (x := reader.points(left[0]))), tail.points(left[0])])
        yield left.popleft(), points if end <= stop else points.at(points.lines < stop)


def each_series(log: Path, names: Collection[str], stop: int) -> Iterator[tuple[str, Points]]:
    """Yields the points that each name has in the lines up to `stop`, in order of name."""
    left = collections.deque(sorted(set(names)))
    for _ in range(2 if left and stop >= MIN_LOG_BYTES and has_pyarrow() else 0):
        columns = Columns(log)
        try:
            behind = stop - columns.end
            if behind >= MIN_GAIN_BYTES and (behind >= _MIN_LIVE_GAIN_BYTES or not lock.is_held(log)):
                columns.extend(stop)
            with columns.opened() as readers:
                yield from read_series(log, left, readers, columns.end, stop)
            return
        except DamagedSegment as error:
            logging.info("%s. It is built again from the log.", error)
            columns.discard()
    if left:
        yield from read_series(log, left, [], 0, stop)


def extend_columns(log: Path, stop: int) -> None:
    """Brings the files up to `stop`, where pyarrow is installed."""
    if stop >= MIN_LOG_BYTES and has_pyarrow():
        columns = Columns(log)
        try:
            columns.extend(stop)
        except DamagedSegment as error:
            logging.info("%s. It is built again from the log.", error)
            columns.discard()
            Columns(log).extend(stop)
