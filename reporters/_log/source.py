"""Where a reader gets the bytes of a log from."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from reporters._log.format import Record
from reporters._log.index.columns import each_series
from reporters._log.index.summary import scan_log
from reporters._log.points import Points
from reporters._log.scan import Scan


class Source:
    """A log on this machine. A subclass fetches a log that is elsewhere to `path`, part by part.

    Attributes:
        url: Where the run is, if not here.
    """

    url: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def scan(self) -> Scan:
        return scan_log(self.path)

    def is_stale(self, scan: Scan) -> bool:
        return scan.is_stale()

    def advance(self, scan: Scan, on_record: Callable[[Record], object]) -> Scan:
        """Returns a scan that has read what was added, or all over again if the log has been edited."""
        return (Scan(self.path) if scan.is_stale() else scan).advance(on_record)

    def status(self, scan: Scan) -> str:
        return scan.status()

    def series(self, names: Collection[str], stop: int) -> Iterator[tuple[str, Points]]:
        return each_series(self.path, names, stop)

    def record_at(self, scan: Scan, offset: int) -> Record | None:
        return scan.record_at(offset)

    def need_media(self, values: Iterable[object]) -> None:
        """Makes sure that the files of these values are beside the log."""

    def need_files(self, *names: str) -> None:
        """Makes sure that those of these files that the run has are beside the log."""
