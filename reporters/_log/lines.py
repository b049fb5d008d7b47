"""Splits a log into lines, and keeps little of a damaged one in memory."""

import codecs
import math
from collections.abc import Iterator
from typing import BinaryIO

MAX_LINE_BYTES = 2**30

_CHUNK = 2**20
_PADDING = b"\0 \t\r\n"


def read_lines(file: BinaryIO, start: int, stop: float = math.inf) -> Iterator[tuple[int, bytes, bool]]:
    """Yields each line's end offset, its content without padding, and whether a newline ends it.

    Of a long line that cannot be a record, the content is only its beginning.
    """
    file.seek(start)
    while start < stop and (line := file.readline(_CHUNK)):
        if len(line) == _CHUNK and not line.endswith(b"\n"):
            size, line, whole = _read_long_line(file, line)
        else:
            whole = line.endswith(b"\n")
            size, line = len(line if whole else line.rstrip(b"\0")), line.removeprefix(codecs.BOM_UTF8).strip(_PADDING)
        start += size
        yield start, line, whole
        if not whole:
            return  # A writer is in the middle of it, and what follows is no new line.


def _read_long_line(file: BinaryIO, chunk: bytes) -> tuple[int, bytes, bool]:
    """Reads on from a line's first chunk. Returns the line's size, its content, and whether a newline ends it."""
    parts: list[bytes] = []
    held = position = size = 0
    damaged = ended = whole = False
    nuls = bytes(_CHUNK)
    while chunk:
        if chunk == nuls:  # What a power cut leaves, and far quicker to compare than to strip.
            ended, position, chunk = bool(parts), position + _CHUNK, file.readline(_CHUNK)
            continue
        whole = chunk.endswith(b"\n")
        if unpadded := len(chunk.rstrip(b"\0")):
            size = position + unpadded
        content = chunk if parts else chunk.removeprefix(codecs.BOM_UTF8).lstrip(_PADDING)
        # No record holds a NUL, so the first one ends it.
        text, nul, rest = content.partition(b"\0")
        if text and not ended and not damaged:
            parts.append(text)
            held += len(text)
        stray = bool((content if ended else rest).strip(_PADDING))
        damaged = damaged or stray or held > MAX_LINE_BYTES or bool(parts and not parts[0].startswith(b"{"))
        ended = ended or bool(nul)
        if damaged:
            del parts[1:]
        position += len(chunk)
        chunk = b"" if whole else file.readline(_CHUNK)
    content = b"".join(parts).rstrip(_PADDING)
    return size, content + b"\0?" if damaged else content, whole
