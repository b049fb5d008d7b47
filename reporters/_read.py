"""Reads a run back: its log, where its replica is, and plots of it."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from reporters._bucket.urls import as_url
from reporters._common.files import PathLike, path_inside
from reporters._log.reader import LogReader
from reporters._log.source import Source
from reporters._mlflow.receipt import Receipt, latest_receipt, receipts_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from reporters._diagnosis.diagnosis import Diagnosis
    from reporters._diagnosis.finding import Rule
    from reporters._incident import Incident


class RunLog(LogReader):
    """A run as it was when read, without what a rewind has superseded. Values stay on disk until asked for.

    Attributes:
        path: The log file.
    """

    def _source_of(self, path: PathLike) -> Source:
        if (url := as_url(path)) is None:
            return super()._source_of(path)
        from reporters._bucket.mirror import Mirror

        return Mirror(url)

    def _receipt(self) -> Receipt | None:
        self._source.need_files(receipts_path(self.path).name)
        return latest_receipt(self.path)

    @property
    def mlflow_run_id(self) -> str | None:
        """The MLflow run most recently fed from this log."""
        receipt = self._receipt()
        return receipt.run_id if receipt else None

    @property
    def tracking_uri(self) -> str | None:
        """The MLflow store most recently fed, or else the one that the run was meant for. It has no credentials."""
        receipt = self._receipt()
        return receipt.store if receipt else self._scan.metadata.get("tracking_uri")

    def diagnose(self, rules: "Rule | Iterable[Rule]" = ()) -> "Diagnosis":
        """Returns what is wrong with the run, the most likely first: a list that is empty for a healthy one.

        A finding is a dict of "symptom", "step", "evidence", "causes" and "advice". The list's attribute `unchecked`
        says which rules lacked their evidence, and `failed` which raised. Print it to read it.

        Args:
            rules: Your own, whose findings come first. Each takes the evidence, and returns a finding, a list of
                them or None.
        """
        from reporters._diagnosis.diagnosis import diagnose

        return diagnose(self, rules)

    def incident(self, step: int | None = None) -> "Incident":
        """Loads what a replay saved: the state before a bad step, and its batch.

        Args:
            step: The step of its `replay/...` event. By default, the first that has an incident.
        """
        from reporters._incident import Incident

        events = (x for x in self.events if "replay" in x["name"].split("/"))
        folders = {x["step"]: x["details"]["incident"] for x in events if x["details"].get("incident")}
        if not folders:
            raise ValueError(f"{self.path.parent} has no incident. An alarm with replay=True saves one when it fires.")
        if step is not None and step not in folders:
            raise ValueError(f"There is no incident at step {step!r}, only at {sorted(folders)}.")
        name = folders[min(folders) if step is None else step]
        folder = path_inside(self.path.parent, name, "incident's folder")
        return Incident(folder, lambda file: self._source.need_files(f"{name}/{file}"))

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
    """Reads a run directory, a log file or a run's URL, live or ended."""
    return RunLog(path)
