"""Remembers which step a `BackupAndRestore` backup holds.

The optimizer's own count cannot tell: it starts again with a new optimizer, and stalls when loss scaling skips.
"""

import pathlib
from collections.abc import Sequence
from typing import NamedTuple

import keras
import orjson

from oscilloscope._reporting.processes import current_process
from oscilloscope._util.files import AtomicFile
from oscilloscope.adapters.keras import _internals

# A backup is at most two epochs old, when Keras falls back on the one before the last.
_MAX_POSITIONS = 4


class Position(NamedTuple):
    """Where training stood: the optimizer's count of updates, the step, and the batches into the next update."""

    iterations: int
    step: int
    phase: int


class BackupPositions:
    """Keeps the last few positions in a file in the backup directory, which Keras deletes along with the backup."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], number: int) -> None:
        backup = next((c for c in callbacks if isinstance(c, _internals.callback_types("BackupAndRestore"))), None)
        self._path = None
        if backup is not None and "://" not in str(backup.backup_dir):
            # Keras 2 deletes only this subdirectory. Two callbacks may count their steps differently.
            within = "chief" if _internals.is_keras2(backup.model) else ""
            self._path = pathlib.Path(backup.backup_dir, within, f"oscilloscope_steps_{number}.json")
        self._positions: list[Position] = []

    def restored(self, iterations: int) -> Position:
        """Returns where training stands, now that a backup has put the optimizer back to this count."""
        saved = []
        if self._path is not None and self._path.exists():
            saved = [Position(*position) for position in orjson.loads(self._path.read_bytes())]
        base = next((one for one in reversed(saved) if one.iterations <= iterations), Position(0, 0, 0))
        ahead = iterations - base.iterations
        return Position(iterations, base.step + ahead, 0 if ahead else base.phase)

    @property
    def is_written(self) -> bool:
        return self._path is not None and current_process().is_chief

    def add(self, position: Position) -> None:
        assert self._path is not None
        self._positions = [*self._positions, position][-_MAX_POSITIONS:]
        with AtomicFile(self._path, durable=False) as file:
            file.write(orjson.dumps([list(position) for position in self._positions]))
