"""Keeps a scan of a log beside it, so that the next one reads only what has been added."""

from pathlib import Path

from oscilloscope import logging
from reporters._log.index import version
from reporters._log.index.manifest import Manifest, Prefix
from reporters._log.scan import Scan

MANIFEST = "_summary.jsonl"
# How much is read between two saves, at least and at most.
MIN_GAIN_BYTES, _CHUNK_BYTES = 2**15, 2**26


class SavedScan(Scan):
    """A scan that starts where the saved one ended. `catch_up` reads the rest."""

    def __init__(self, path: Path, *, quiet: bool = False) -> None:
        super().__init__(path, quiet=quiet)
        self._size = path.stat().st_size
        self._manifest = Manifest(path, MANIFEST) if self._size >= version.MIN_LOG_BYTES else None
        self._prefix: Prefix | None = None
        if self._manifest is not None:
            self._prefix, lines = self._manifest.load()
            if lines:
                self._restore(self._prefix, lines)

    def _restore(self, prefix: Prefix, lines: list[bytes]) -> None:
        try:
            self.restore(prefix.size, lines)
        except ValueError as error:  # Details may be nested to the very limit in the log, and are deeper here.
            logging.info("The summary of %s is passed over: %s", self.path, error)
            self._prefix = Prefix(prefix.version)

    @property
    def is_kept(self) -> bool:
        """Whether the log is long enough to have a summary."""
        return self._manifest is not None

    @property
    def bytes_left(self) -> int:
        return self._size - self.offset

    def catch_up(self) -> "SavedScan":
        while self._prefix is not None and (start := self.offset) < self._size:
            self._prefix = self._prefix.extended(self.path, min(self._size, start + _CHUNK_BYTES))
            self.read(stop=self._prefix.size)
            if self.offset - start >= MIN_GAIN_BYTES:
                self._save()
            if not start < self.offset == self._prefix.size:
                break
        self.advance(stop=self._size)
        return self

    def save_totals(self) -> None:
        """Saves them with a new scan, since a user may have changed the params and events that this one gave out."""
        if self.is_kept and (fresh := SavedScan(self.path, quiet=True)).offset <= self.offset:
            fresh.read(stop=self.offset)
            fresh._prefix, fresh._totals = self._prefix, self.totals
            fresh._save()

    def _save(self) -> None:
        """Saves it, unless it has read beyond the lines whose checksum it took."""
        if self._manifest is not None and self._prefix is not None and self.offset == self._prefix.size:
            self._manifest.save(self._prefix, self.state())


def scan_log(path: Path, *, quiet: bool = False) -> SavedScan:
    """Returns a scan of all that a log holds now."""
    return SavedScan(path, quiet=quiet).catch_up()
