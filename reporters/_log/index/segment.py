"""One Parquet file of the index: the points of a stretch of the log, sorted by name."""

import bisect
import contextlib
import inspect
import itertools
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._log.points import Points, joined, objects

# A row group is read whole. It needs many names for their common times to compress, and many rows to be worth opening.
MIN_GROUP_ROWS, MIN_GROUP_NAMES, _MAX_GROUP_BYTES = 2**14, 16, 2**24
# In the order of the fields of `Points`.
_NUMBERS: dict[str, type] = {"step": np.int64, "value": np.float64, "time": np.float64, "line": np.int64}
_ENCODINGS = {"step": "DELTA_BINARY_PACKED", "value": "BYTE_STREAM_SPLIT"}


class DamagedSegment(Exception):
    """A file of the index is missing, or is not as it was written."""


class Segment(TypedDict):
    """What the manifest says of a file.

    Attributes:
        start: Where its stretch of the log starts, and `end` where that ends.
        largest: The bytes that its largest series takes in memory.
        groups: For each row group, the number of rows of each name.
        with_json: The row groups that have values other than floats.
        bounds: Where each row group and then the footer start in the file, and its size.
        checksums: The CRC-32 between each two bounds. Parquet's own leave out the headers and the footer.
    """

    file: str
    start: int
    end: int
    largest: int
    groups: list[dict[str, int]]
    with_json: list[int]
    bounds: list[int]
    checksums: list[int]


def _checksum(file: BinaryIO, start: int, end: int) -> int:
    file.seek(start)
    return zlib.crc32(file.read(end - start))


def _numbers(array: NDArray[Any]) -> Any:
    """Converts by hand, as `_texts` does, because `pyarrow.array` would import pandas."""
    import pyarrow as pa

    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, pa.py_buffer(array)])


def _texts(texts: Collection[bytes | None]) -> Any:
    import pyarrow as pa

    whole = [text or b"" for text in texts]
    offsets = np.cumsum([0, *map(len, whole)], dtype=np.int64)
    is_there = np.packbits([text is not None for text in texts], bitorder="little")
    return pa.Array.from_buffers(
        pa.large_string(), len(whole), [*map(pa.py_buffer, (is_there, offsets, b"".join(whole)))]
    )


def _schema() -> Any:
    import pyarrow as pa

    numbers = [pa.field(name, pa.from_numpy_dtype(dtype), nullable=False) for name, dtype in _NUMBERS.items()]
    return pa.schema([("name", pa.dictionary(pa.int32(), pa.large_string())), *numbers, ("json", pa.large_string())])


def _table(group: dict[str, Points]) -> Any:
    import pyarrow as pa

    points = joined(list(group.values()))
    ids = np.repeat(np.arange(len(group), dtype=np.int32), [len(x.steps) for x in group.values()])
    names = pa.DictionaryArray.from_buffers(
        _schema().field("name").type, len(ids), _numbers(ids).buffers(), _texts([name.encode() for name in group])
    )
    others = pa.nulls(len(ids), pa.large_string()) if points.others is None else _texts(points.others)
    return pa.Table.from_arrays([names, *map(_numbers, points[:4]), others], schema=_schema())


def _in_groups(series: Iterable[tuple[str, Points]]) -> Iterator[dict[str, Points]]:
    group: dict[str, Points] = {}
    rows = size = 0
    for name, points in series:
        group[name] = points
        rows, size = rows + len(points.steps), size + points.bytes_held()
        if (rows >= MIN_GROUP_ROWS and len(group) >= MIN_GROUP_NAMES) or size >= _MAX_GROUP_BYTES:
            yield group
            group, rows, size = {}, 0, 0
    if group:
        yield group


def write_segment(folder: Path, start: int, end: int, series: Iterable[tuple[str, Points]]) -> Segment:
    """Writes series that come in order of name."""
    import pyarrow.parquet as pq

    path = folder / f"{start:013d}-{end:013d}.parquet"
    options: dict[str, object] = {"compression": "zstd", "use_dictionary": ["name"], "column_encoding": _ENCODINGS}
    # One page for each column, since compression finds only the repeats within a page.
    options |= {"write_statistics": ["name", "step"], "data_page_size": _MAX_GROUP_BYTES, "store_schema": False}
    if "max_rows_per_page" in inspect.signature(pq.ParquetWriter).parameters:
        options["max_rows_per_page"] = _MAX_GROUP_BYTES
    segment = Segment(file=path.name, start=start, end=end, largest=0, groups=[], with_json=[], bounds=[], checksums=[])
    with osc.AtomicFile(path, durable=False) as file, pq.ParquetWriter(file, _schema(), **options) as writer:
        for index, group in enumerate(_in_groups(series)):
            table = _table(group)
            writer.write_table(table, row_group_size=len(table))
            segment["groups"].append({name: len(points.steps) for name, points in group.items()})
            segment["with_json"] += [index] * (table["json"].null_count < len(table))
            segment["largest"] = max(segment["largest"], *(points.bytes_held() for points in group.values()))
    with open(path, "rb") as file:
        metadata, size = pq.ParquetFile(file).metadata, file.seek(0, os.SEEK_END)
        firsts = [metadata.row_group(index).column(0) for index in range(len(segment["groups"]))]
        footer = size - metadata.serialized_size - 8  # Its length and the magic word follow it.
        segment["bounds"] = [*(x.dictionary_page_offset or x.data_page_offset for x in firsts), footer, size]
        segment["checksums"] = [_checksum(file, *span) for span in itertools.pairwise(segment["bounds"])]
    return segment


class _Group(NamedTuple):
    """A row group, with the first row of each name, and its JSON if it has any."""

    number: int
    starts: dict[str, int]
    points: Points
    texts: Any


class SegmentReader:
    """An open segment. Names that are asked for in order cost one reading of each row group."""

    def __init__(self, segment: Segment, open_file: Callable[[Segment], BinaryIO]) -> None:
        import pyarrow.parquet as pq

        self._segment = segment
        self._first_names = [next(iter(group)) for group in segment["groups"]]
        self._group: _Group | None = None
        with self._reading(), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open_file(segment))
            self._check(len(segment["groups"]))
            self._parquet = pq.ParquetFile(self._file, pre_buffer=False)
            stack.pop_all()

    def close(self) -> None:
        self._file.close()

    @property
    def names(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self._segment["groups"])

    def points(self, name: str) -> Points | None:
        index = bisect.bisect(self._first_names, name) - 1
        if index < 0 or (rows := self._segment["groups"][index].get(name)) is None:
            return None
        with self._reading():
            if self._group is None or self._group.number != index:
                self._group = self._read_group(index)
            _, starts, points, texts = self._group
            others = None
            if texts is not None and (texts := texts.slice(starts[name], rows)).null_count < rows:
                others = objects(text and text.encode() for text in texts.to_pylist())
        return points.at(slice(starts[name], starts[name] + rows))._replace(others=others)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow as pa

        try:
            yield
        except (OSError, ValueError, pa.ArrowException) as error:
            raise DamagedSegment(f"The index file {self._segment['file']} cannot be read: {error}") from error

    def _check(self, part: int) -> None:
        if _checksum(self._file, *self._segment["bounds"][part : part + 2]) != self._segment["checksums"][part]:
            raise ValueError("its checksum is wrong")

    def _read_group(self, index: int) -> _Group:
        self._check(index)
        counts, has_json = self._segment["groups"][index], index in self._segment["with_json"]
        table = self._parquet.read_row_group(index, [*_NUMBERS, *["json"] * has_json], use_threads=False)
        columns: list[Any] = []
        for name, dtype in _NUMBERS.items():
            [chunk] = table[name].chunks
            columns.append(np.frombuffer(chunk.buffers()[1], dtype, len(chunk)))
        starts = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
        return _Group(index, starts, Points(*columns), table["json"] if has_json else None)


@contextlib.contextmanager
def open_segments(
    segments: Iterable[Segment], open_file: Callable[[Segment], BinaryIO]
) -> Iterator[list[SegmentReader]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(SegmentReader(segment, open_file))) for segment in segments]
