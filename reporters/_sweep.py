"""Reads many runs, and compares them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import oscilloscope as osc
from oscilloscope import logging
from reporters._bucket.urls import as_url, public_url
from reporters._common.files import PathLike, local_path
from reporters._common.patterns import as_patterns, chosen
from reporters._log.format import ARTIFACTS, LOG_NAME
from reporters._read import RunLog
from reporters._views import tables
from reporters._views.curves import Comparison
from reporters._views.groups import GroupBy, groups_of
from reporters._views.params import differing, matching, param_or_series, params_of, satisfying
from reporters._views.plot import plot_comparison
from reporters._views.scores import Scoring, ranked
from reporters._views.source import names_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_FOLDER = "runs"

Names = str | Iterable[str] | None
Value = Literal["final", "best"]
Mode = Literal["min", "max"] | None


def runs_under(folder: Path) -> Iterator[RunLog]:
    """Yields the runs at any depth. One that cannot be read is skipped with a warning."""
    for parent, children, files in os.walk(folder):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if LOG_NAME in files:
            children[:] = [child for child in children if child != ARTIFACTS]
            try:
                yield RunLog(parent)
            except (OSError, ValueError) as error:
                logging.warning("%s", error)


def _runs_at(url: str) -> list[RunLog]:
    from concurrent.futures import ThreadPoolExecutor

    from reporters._bucket.mirror import find_runs

    def read(place: str) -> RunLog | None:
        try:
            return RunLog(place)
        except (FileNotFoundError, ValueError) as error:
            logging.warning("%s", error)
            return None

    if not (places := list(find_runs(url))):
        raise FileNotFoundError(f"There is no run at or below {public_url(url)}.")
    with ThreadPoolExecutor(8) as pool:
        return [run for run in pool.map(read, places) if run is not None]


class Runs(Sequence[RunLog]):
    """A sequence of runs, such as a sweep's. `read_runs` makes one.

    A param is named as "optim/lr", or as "lr" if that leaves no doubt. Where a method takes `value` and `mode`, a
    series counts by its "final" or its "best" value, and `mode` says whether "min" or "max" is best.
    """

    def __init__(self, runs: Iterable[RunLog]) -> None:
        self._runs = list(runs)

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> RunLog: ...

    @overload
    def __getitem__(self, index: slice) -> "Runs": ...

    def __getitem__(self, index: int | slice) -> "RunLog | Runs":
        return Runs(self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def __repr__(self) -> str:
        return f"<Runs: {len(self)}, which differ in {differing(params_of(self))}>"

    def filter(self, /, *conditions: str | Mapping[str, Any] | Callable[[RunLog], object], **params: Any) -> "Runs":
        """Returns the runs that meet every condition.

        Args:
            *conditions: Texts such as "lr<0.1" or "status=finished", mappings like `params`, or functions of a run.
            **params: For a param, its value, a list of values to choose from, or a function of the value.
        """
        tests: list[list[bool]] = []
        for condition in (*conditions, params) if self else ():
            if isinstance(condition, str):
                tests.append(satisfying(condition, self))
            elif isinstance(condition, Mapping):
                own = params_of(self)
                tests += [matching(name, wanted, own) for name, wanted in _by_path(condition)]
            elif callable(condition):
                tests.append([bool(condition(run)) for run in self])
            else:
                raise TypeError(f"A condition is a text, a mapping or a function, not {condition!r}.")
        return Runs(run for run, *holds in zip(self, *tests, strict=True) if all(holds))

    def sort(self, by: str, *, value: Value = "final", mode: Mode = None) -> "Runs":
        """Returns the runs best first by a series, or in order of a param. Those without a finite value come last."""
        order = ranked(self, groups_of(self, None), by, Scoring.of(value, mode))[0] if self else []
        return Runs(self[group.members[0]] for group in order)

    def best(self, name: str, *, value: Value = "final", mode: Mode = None) -> RunLog:
        """Returns the run that is best by a series. One whose value is not finite is never the best."""
        if not self:
            raise ValueError("There are no runs.")
        name = f"values/{name}" if name in names_of(self) and f"values/{name}" not in names_of(self) else name
        if param_or_series(name, self)[1]:
            raise ValueError(f"{name!r} is a param, and the best run is chosen by a series.")
        order, count = ranked(self, groups_of(self, None), name, Scoring.of(value, mode))
        if not count:
            raise ValueError(f"No run has a finite {value} value of {name.removeprefix('values/')!r}.")
        return self[order[0].members[0]]

    def summary(
        self, names: Names = None, *, group_by: GroupBy = None, value: Value = "final", mode: Mode = None
    ) -> Any:
        """Returns a pandas frame with a row for each run: its name, status, params, and a value of each series.

        With `group_by` it has a row for each group, and for each series the "mean", "std", "min" and "max" over the
        runs whose value is finite, which "runs" counts.
        """
        return _frame(tables.summary(Comparison(self, group_by), self._names(names), Scoring.of(value, mode)))

    def to_dataframe(
        self, names: Names = None, *, long: bool = False, group_by: GroupBy = None, x: str | None = None
    ) -> Any:
        """Returns a pandas frame with a row for each step of each run, and a column for each series and param.

        Args:
            names: Names, prefixes or globs.
            long: Whether it has a row for each point, with its "name", "time" and "value".
            group_by: Params. There is then a row for each group, name and step, with statistics as in `summary`.
            x: "time" or a series, to add as a column, and to take the statistics along.
        """
        comparison = Comparison(self, group_by, x)
        if comparison.is_grouped:
            return _frame(tables.means(comparison, self._names(names)))
        frame = _frame(tables.points(comparison, self._names(names), long=long, with_run=True, with_params=True))
        if long:
            frame["time"] = osc.require("pandas", "tables", "A frame").to_datetime(frame["time"], unit="s", utc=True)
        return frame

    def plot(
        self,
        names: Names = None,
        *,
        group_by: GroupBy = None,
        x: str | None = None,
        band: Literal["range", "std"] = "range",
        value: Value = "final",
        mode: Mode = None,
        smoothing: float = 0.0,
        log_x: bool = False,
        log_y: bool = False,
    ) -> "Figure":
        """Returns a matplotlib figure with a panel for each measurement. The other arguments are `RunLog.plot`'s.

        Args:
            group_by: Params. The runs that agree in them, such as the seeds of one setting, are drawn as their mean.
            x: "time" or a series, to draw against in place of the step; or a param, to draw each run's `value` against.
            band: Around a mean, the least to the greatest of the runs, or one standard deviation to each side.
        """
        comparison = Comparison(self, group_by, x, band)
        return plot_comparison(comparison, Scoring.of(value, mode), names, smoothing, log_x, log_y)

    def _names(self, names: Names) -> list[str]:
        return chosen(None if names is None else as_patterns(names), names_of(self))


def _by_path(condition: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, wanted in condition.items():
        if isinstance(wanted, Mapping) and wanted:
            yield from _by_path(wanted, f"{above}{name}/")
        else:
            yield f"{above}{name}", wanted


def _frame(table: tables.Rows) -> Any:
    return osc.require("pandas", "tables", "A frame").DataFrame(list(table.rows), columns=table.header)


def read_runs(*folders: PathLike) -> Runs:
    """Reads the runs at any depth of these folders, or of `runs/`, oldest first. A log file may stand for a folder.

    Examples:
        >>> for rate, loss in [(0.1, 0.5), (1.0, 3.0)]:
        ...     with reporters.start_run(f"runs/{rate}", params={"rate": rate}, mlflow=False) as run:
        ...         run.report(1, "loss", loss)
        >>> reporters.read_runs("runs").best("loss").params
        {'rate': 0.1}
    """
    found: dict[Path | str, RunLog] = {}
    for folder in folders or [DEFAULT_FOLDER]:
        if (url := as_url(folder)) is not None:
            found |= {str(log.url): log for log in _runs_at(url)}
            continue
        place = local_path(folder, "folder")
        if not place.exists():
            raise FileNotFoundError(f"There is no folder {place}.")
        found |= {log.path.resolve(): log for log in ([RunLog(place)] if place.is_file() else runs_under(place))}
    return Runs(sorted(found.values(), key=lambda log: log.started or 0))
