"""Finds the files of a run's directory that are to be uploaded, other than its log and its index."""

import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from oscilloscope import logging
from reporters._bucket.head import MEDIA
from reporters._bucket.store import PART_BYTES
from reporters._common.files import path_inside
from reporters._log.format import LOG_NAME
from reporters._log.index.version import index_folder

# The user may keep other files in the folder, and those can change.
_MEDIA_NAME = re.compile(r"[0-9a-f]{32}\.\w+")


class Found(NamedTuple):
    name: str
    size: int
    changed: int


def begins_with(file: BinaryIO, size: int, checksum: int) -> bool:
    found = file.seek(0)
    while size and (block := file.read(min(size, PART_BYTES))):
        size, found = size - len(block), zlib.crc32(block, found)
    return (size, found) == (0, checksum)


class Files:
    def __init__(self, directory: Path) -> None:
        self._directory, self._left_out = directory, set[str]()

    def media(self) -> set[str]:
        """Returns the names of the files of the log's images, audio and tables."""
        folder = self._directory / MEDIA
        return set(filter(_MEDIA_NAME.fullmatch, os.listdir(folder))) if folder.is_dir() else set()

    def others(self) -> Iterator[Found]:
        own = {LOG_NAME, index_folder(self._directory / LOG_NAME).name}
        for folder, children, files in os.walk(self._directory):
            place = Path(folder).relative_to(self._directory)
            children[:] = [child for child in children if (place / child).as_posix() not in own]
            for file in files:
                name, path = (place / file).as_posix(), Path(folder, file)
                is_own = name in own or (str(place) == MEDIA and _MEDIA_NAME.fullmatch(file))
                if not is_own and not (file.startswith(".") and file.endswith((".partial", ".lock"))):
                    try:
                        if path.is_file():
                            yield Found(name, (status := path.stat()).st_size, status.st_mtime_ns)
                    except OSError as error:
                        self._leave_out(name, error)

    def open(self, name: str) -> BinaryIO | None:
        """Returns None for a file that is gone, or that could not be uploaded or restored. It holds up no other."""
        try:
            name.encode()
            return open(path_inside(self._directory, name, "name of a run's file"), "rb")
        except (OSError, ValueError) as error:
            self._leave_out(name, error)
            return None

    def _leave_out(self, name: str, error: Exception) -> None:
        # One that was renamed meanwhile is found under its new name.
        if not isinstance(error, FileNotFoundError) and name not in self._left_out:
            self._left_out.add(name)
            logging.error("%r IS NOT UPLOADED: %s", str(self._directory / name), error)
