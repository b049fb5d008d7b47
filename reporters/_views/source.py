"""The one place where a view gets the points of runs."""

import math
from collections.abc import Iterable, Iterator, Sequence

from reporters._log.reader import History, LogReader, SeriesSummary

# Without an index, a pass costs the same for one name as for all. It holds about as many bytes as it covers of the log.
_BYTES_PER_PASS = 2**28


def names_of(runs: Iterable[LogReader]) -> list[str]:
    """Returns the names in any of the runs, in order of first appearance."""
    return list(dict.fromkeys(name for run in runs for name in run.names))


def summaries_of(runs: Sequence[LogReader], names: Sequence[str]) -> dict[str, dict[int, SeriesSummary]]:
    """Returns each name's last point and extremes, by the index of the runs that have it. It reads few points."""
    found: dict[str, dict[int, SeriesSummary]] = {name: {} for name in names}
    for index, run in enumerate(runs):
        for name, summary in run._summaries([name for name in run.names if name in found]).items():
            found[name][index] = summary
    return found


def each_series(runs: Sequence[LogReader], names: Sequence[str]) -> Iterator[tuple[str, dict[int, History]]]:
    """Yields each name with its points, by the index of the runs that have it. Reduce one before taking the next."""
    known = [set(run.names) for run in runs]
    passes = max(1, math.ceil(sum(run.path.stat().st_size for run in runs) / _BYTES_PER_PASS))
    size = max(1, math.ceil(len(set().union(*known)) / passes))
    for start in range(0, len(names), size):
        batch = names[start : start + size]
        wanted = [[name for name in batch if name in own] for own in known]
        read = [run.histories(own) if own else {} for run, own in zip(runs, wanted, strict=True)]
        for name in batch:
            yield name, {index: found[name] for index, found in enumerate(read) if name in found}
        del read
