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

# One is kept for each epoch, and a backup may be several epochs old.
_MAX_POSITIONS = 32


class Position(NamedTuple):
    """Where training stood.

    Attributes:
        iterations: The optimizer's count of updates.
        phase: The batches into the next update.
        epoch: The one that was about to begin.
        restored_from: When the backup was written that training had just gone back to, if it had.
    """

    iterations: int
    step: int
    phase: int
    epoch: int = 0
    restored_from: int = 0


class BackupPositions:
    """Keeps the last few positions in a file in the backup directory, which Keras deletes along with the backup."""

    def __init__(self, callbacks: Sequence[keras.callbacks.Callback], number: int) -> None:
        backup = next((c for c in callbacks if isinstance(c, _internals.callback_types("BackupAndRestore"))), None)
        self._backup, self._path = backup, None
        if backup is not None and "://" not in str(backup.backup_dir):
            # Keras 2 deletes only this subdirectory. Two callbacks may count their steps differently.
            within = "chief" if _internals.is_keras2(backup.model) else ""
            self._path = pathlib.Path(backup.backup_dir, within, f"oscilloscope_steps_{number}.json")
        self._positions: list[Position] = []

    def _saved(self) -> list[Position]:
        exists = self._path is not None and self._path.exists()
        return [Position(*one) for one in orjson.loads(self._path.read_bytes())] if self._path and exists else []

    def restored(self, iterations: int) -> Position:
        """Returns where training stands, now that a backup has put the optimizer back to this count."""
        base = next((one for one in reversed(self._saved()) if one.iterations <= iterations), Position(0, 0, 0))
        ahead = iterations - base.iterations
        return Position(iterations, base.step + ahead, 0 if ahead else base.phase)

    def restored_by_epoch(self, per_epoch: int, per_update: int) -> Position | None:
        """Returns where a backup has put a model that never applies `model.optimizer`, or None if there is none."""
        if self._path is None or (progress := _internals.backup_progress(self._backup)) is None:
            return None
        (epoch, batches, written), saved = progress, self._saved() or [Position(0, 0, 0)]
        if saved[0].restored_from == written:
            return saved[0]
        # Until it sees the end of an epoch, Keras's callback takes every epoch for the first.
        base = next((one for one in reversed(saved) if one.epoch <= epoch), saved[0])
        steps, phase = divmod(base.phase + max(0, epoch - base.epoch) * per_epoch + batches, per_update)
        return Position(0, base.step + steps, phase, epoch, written)

    @property
    def is_written(self) -> bool:
        return self._path is not None and current_process().is_chief

    def add(self, position: Position) -> None:
        assert self._path is not None
        self._positions = [*self._positions, position][-_MAX_POSITIONS:]
        with AtomicFile(self._path, durable=False) as file:
            file.write(orjson.dumps([list(position) for position in self._positions]))
