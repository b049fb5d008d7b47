"""Chooses and stores the images, audio, tables and text that a slider steps through."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.text import short_text
from reporters._views.report.packing import Chunks, packed
from reporters._views.report.reduce import Data

_MOST_FRAMES = 1000
# What a frame takes in the page beside its content.
_OVERHEAD = 100


def _by_priority(count: int) -> Iterator[int]:
    """Yields the last index, the first, and then those that halve the gaps, so that any beginning is spread evenly."""
    yield count - 1
    yield from [0] * (count > 1)
    stride = 2 ** count.bit_length()
    while stride := stride // 2:
        yield from range(stride, count - 1, 2 * stride)


def _table(table: osc.Table) -> Data:
    def text(cell: object) -> str:
        return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)

    columns = copy.copy(table).columns  # The value itself would keep its cells in memory.
    return {
        "names": list(columns),
        "numeric": [not any(isinstance(cell, str) for cell in cells) for cells in columns.values()],
        "columns": [list(map(text, cells)) for cells in columns.values()],
        "chart": table.chart,
    }


def _frame(value: object) -> tuple[Data, bytes]:
    if isinstance(value, osc.Image):
        frame = {"kind": "image", "type": value.media_type, "shape": value.shape, "caption": value.caption}
        return frame, value.to_bytes()
    if isinstance(value, osc.Audio):
        return {"kind": "audio", "type": value.media_type}, value.to_bytes()
    if isinstance(value, osc.Table):
        return {"kind": "table"}, packed(_table(value))
    if isinstance(value, np.ndarray):
        return {"kind": "text"}, packed(f"{short_text(value)}\n{np.array2string(value, threshold=200)}")
    return {"kind": "text"}, packed(str(value))


def stored_frames(
    chunks: Chunks, steps: Sequence[int], values: Sequence[object], size: float, room: float
) -> tuple[Data, int]:
    """Stores as many as fit in `size` bytes, and the last if it fits in `room`. Returns them, and the bytes taken."""
    frames: dict[int, Data] = {}
    seen: set[int] = set()
    taken, errors = 0, []
    for index in _by_priority(len(steps)):
        try:
            frame, content = _frame(values[index])
        except OSError as error:
            errors.append(error)
            frame, content = {"kind": "note", "text": "The file of this value is missing or damaged."}, b""
        cost = _OVERHEAD + len(str(frame.get("caption"))) + len(content) * (hash(content) not in seen)
        if frames and (taken + cost > size or len(frames) == _MOST_FRAMES):
            break
        if content and cost > max(size, room):
            text = f"This {frame['kind']} of {cost / 1e6:.2g} MB is left out. See the option --media-mb."
            frame, content, cost = {"kind": "note", "text": text}, b"", _OVERHEAD
        seen.add(hash(content))
        taken += cost
        frames[index] = frame | {"step": steps[index], "chunk": chunks.add(content) if content else None}
    if errors:
        logging.warning("The report lacks values whose files cannot be read, %d in all: %s", len(errors), errors[0])
    return {"frames": [frames[index] for index in sorted(frames)], "count": len(steps)}, taken
