"""Makes failures visible without letting a lasting one flood the terminal."""

import collections

from oscilloscope._util.logging import logging


class Failures:
    """Logs the first failure of each source with its traceback, and counts them all."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._said: collections.Counter[str] = collections.Counter()

    def add(self, source: str, error: BaseException) -> None:
        self.counts[source] += 1
        if self.counts[source] == 1:
            self._said[source] = 1
            logging.warning(
                "%s failed with %r. Training goes on; further failures of it are only counted.",
                source,
                error,
                exc_info=error,
            )

    def summarize(self) -> None:
        """Logs the counts that have grown since they were last logged."""
        for source, count in list(self.counts.items()):
            if count > self._said[source]:
                self._said[source] = count
                logging.warning("%s failed %d times in all; what those calls held was dropped.", source, count)
