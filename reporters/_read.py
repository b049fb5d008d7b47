"""Reads a run back: its log, where its replica is, and plots of it."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from reporters._common.files import PathLike
from reporters._log.reader import LogReader
from reporters._mlflow.receipt import latest_receipt

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RunLog(LogReader):
    """A run as it was when read, without what a rewind has superseded. Values stay on disk until asked for.

    Attributes:
        path: The log file.
    """

    @property
    def mlflow_run_id(self) -> str | None:
        """The MLflow run most recently fed from this log."""
        receipt = latest_receipt(self.path)
        return receipt.run_id if receipt else None

    @property
    def tracking_uri(self) -> str | None:
        """The MLflow store most recently fed, or else the one that the run was meant for. It has no credentials."""
        receipt = latest_receipt(self.path)
        return receipt.store if receipt else self._scan.metadata.get("tracking_uri")

    def plot(
        self,
        names: str | Iterable[str] | None = None,
        *,
        others: "Iterable[RunLog | PathLike]" = (),
        smoothing: float = 0.0,
        log_x: bool = False,
        log_y: bool = False,
    ) -> "Figure":
        """Returns a matplotlib figure with a panel for each measurement, and the events marked.

        Args:
            names: Names, prefixes or globs. What one glob matches shares a panel. By default, the first 24 panels.
            others: More runs to lay over this one.
            smoothing: From 0 to below 1, the decay of a moving average that is drawn over the faint raw curve.
            log_x: Whether the steps are on a log axis.
            log_y: Whether the values are.
        """
        from reporters._views.plot import plot_runs

        more = [others] if isinstance(others, RunLog | str | Path) else others
        runs = [self, *(run if isinstance(run, RunLog) else RunLog(run) for run in more)]
        return plot_runs(runs, names, smoothing, log_x, log_y)


def read_run(path: PathLike) -> RunLog:
    """Reads a run directory or a log file, live or ended."""
    return RunLog(path)
