"""Makes failures visible without letting a lasting one flood the terminal."""

import collections

from oscilloscope._util.logging import logging


class Failures:
    """Logs the first failure of each source with its traceback, and counts them all."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._logged_counts: collections.Counter[str] = collections.Counter()

    def add(self, source: str, error: BaseException) -> None:
        if self._is_first(source):
            logging.warning(
                "%s failed with %r. Training goes on; further failures of it are only counted.",
                source,
                error,
                exc_info=error,
            )

    def add_message(self, source: str, message: str) -> None:
        """Counts a failure that has no exception, and logs `message` if it is the source's first."""
        if self._is_first(source):
            logging.warning("%s", message)

    def _is_first(self, source: str) -> bool:
        self.counts[source] += 1
        self._logged_counts[source] = self._logged_counts[source] or 1
        return self.counts[source] == 1

    def summarize(self) -> None:
        """Logs the counts that have grown since they were last logged."""
        for source, count in list(self.counts.items()):
            if count > self._logged_counts[source]:
                self._logged_counts[source] = count
                logging.warning("%s failed %d times in all; what those calls held was dropped.", source, count)
