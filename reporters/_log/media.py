"""Keeps images, audio and tables as files beside a log. A file is on the disk before any line names it."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.files import sync_directory
from reporters._log.format import LOG_NAME, values_line

_MAX_WAITING_BYTES = 64 * 2**20


class _Waiting(NamedTuple):
    step: int
    line: bytes
    file: str
    content: bytes


class MediaFolder:
    """Encodes the values of a log. One whose file cannot be written waits in memory, and holds up no other.

    Args:
        drop: Is called for each value that is given up.
    """

    def __init__(self, log: Path, drop: Callable[[], None]) -> None:
        log = log.resolve()
        self.path = log.with_name("media" if log.name == LOG_NAME else f"{log.name}.media")
        self._drop = drop
        self._waiting: collections.deque[_Waiting] = collections.deque()
        self._has_failed = False

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def line(self, step: int, time: float, flat: dict[str, object]) -> bytes:
        """Writes the files of these values, and returns the line for those that can be logged now, if any can."""
        files: list[tuple[str, bytes]] = []

        def save(file: str, content: bytes) -> str:
            files.append((file, content))
            return f"{self.path.name}/{file}"

        encoded, names_files = {}, False
        for name, value in flat.items():
            try:
                data = osc.encode_value(value, save=save)
            except Exception:  # One value must not cost the others of its step.
                logging.exception("The value of %r at step %d could not be encoded, and is not recorded.", name, step)
                self._drop()
                continue
            if not files:
                encoded[name] = data
                continue
            file, content = files.pop()
            if not self._waiting and self._write(file, content):
                encoded[name], names_files = data, True
            elif sum(len(x.content) for x in self._waiting) + len(content) > _MAX_WAITING_BYTES:
                self._drop()
            else:
                self._waiting.append(_Waiting(step, values_line(step, time, {name: data}, True), file, content))
        return values_line(step, time, encoded, names_files) if encoded else b""

    def retry(self) -> list[bytes]:
        """Writes the files that wait, as far as it can, and returns their lines."""
        lines = []
        while self._waiting and self._write(self._waiting[0].file, self._waiting[0].content):
            lines.append(self._waiting.popleft().line)
        return lines

    def rewind(self, step: int) -> None:
        """Forgets what is superseded, since its line would come after the rewind's."""
        self._waiting = collections.deque(x for x in self._waiting if x.step <= step)

    def give_up(self) -> None:
        while self._waiting:
            self._waiting.pop()
            self._drop()

    def _write(self, file: str, content: bytes) -> bool:
        try:
            if not self.path.is_dir():
                self.path.mkdir(parents=True, exist_ok=True)
                sync_directory(self.path.parent)
            with osc.AtomicFile(self.path / file) as new:
                new.write(content)
        except OSError as error:
            if not self._has_failed:
                logging.error(
                    "CANNOT WRITE in %s: %s. Training goes on. Up to %d MiB of images, audio and tables wait in "
                    "memory; later ones are dropped and counted.",
                    self.path,
                    error.strerror or error,
                    _MAX_WAITING_BYTES >> 20,
                )
            self._has_failed = True
        else:
            self._has_failed = False
        return not self._has_failed
