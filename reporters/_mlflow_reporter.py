"""Reports to MLflow from outside `start_run`, and delivers a run afterwards."""

from collections.abc import Mapping
from pathlib import Path
from types import TracebackType

import oscilloscope as osc
from reporters._bucket.urls import as_url
from reporters._common.credentials import public_uri
from reporters._common.files import PathLike
from reporters._log.format import LOG_NAME
from reporters._log.index.summary import scan_log
from reporters._log.reader import find_log
from reporters._log.writer import NullWriter
from reporters._mlflow.receipt import latest_receipt
from reporters._mlflow.replica import Replica
from reporters._mlflow.settings import (
    active_run_id,
    as_uri,
    assigned_run_id,
    require_mlflow,
    store_for_sync,
    workspace_for,
)
from reporters._run import DEFAULT_TIMEOUT, MLflowOptions, Run, check_run_id, enclosing_run, new_directory, open_run


def _is_same_run(run: Run, run_id: str | None, tracking_uri: PathLike | None) -> bool:
    """Returns whether a reporter's arguments name `run`, or leave the choice open."""
    same_store = tracking_uri is None or public_uri(as_uri(tracking_uri)) == run.tracking_uri
    # An id that the user holds is one that the replica has learned, so there is nothing to wait for.
    return same_store and (run_id is None or (run._replica is not None and run._replica.run_id == run_id))


class MLflowReporter(osc.ForwardingReporter):
    """Writes to the enclosing `Run`, else to the MLflow run active on this thread, else to a new MLflow run.

    Outside a `Run` it keeps a log of its own under `runs/`, so that an outage loses nothing. It ends an MLflow run
    only if it created it.

    Args:
        run_id: An existing MLflow run to write to instead.
        tracking_uri: The MLflow store. By default it is the one that MLflow itself would use.
        mlflow_timeout: The seconds without progress after which `close` stops waiting for MLflow.
    """

    _takes_snapshots = True

    def __init__(
        self,
        run_id: str | None = None,
        tracking_uri: PathLike | None = None,
        *,
        mlflow_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        check_run_id(run_id, "run_id")
        options, run = MLflowOptions(tracking_uri, mlflow_timeout), enclosing_run()
        self._owns_run = run is None or not _is_same_run(run, run_id, tracking_uri)
        if run is None or self._owns_run:
            require_mlflow("MLflowReporter")
            directory = new_directory("mlflow")
            if osc.current_process().is_chief:
                users_run = run_id or active_run_id(tracking_uri) or assigned_run_id(tracking_uri)
                run = open_run(directory, None, {"mlflow_run_id": users_run}, options)
            else:
                run = Run(directory / LOG_NAME, NullWriter(None))
        self._run, self._ended = run, False
        super().__init__(run)

    @property
    def run(self) -> Run:
        """The run that it writes to, with its `directory` and `mlflow_run_id`."""
        return self._run

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        if self._ended:
            raise osc.ReportRefused("Cannot report: the MLflowReporter is closed.")
        super().report_all(step, values)

    def close(self) -> None:
        """Closes its own log and delivers the rest. An enclosing run is only flushed."""
        osc.Reporter.close(self)
        self._ended = True
        if self._owns_run:
            self._run.close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._owns_run:
            self._run.__exit__(kind, error, traceback)
        self.close()


MLFlowReporter = MLflowReporter


def sync(directory: PathLike, tracking_uri: PathLike | None = None, *, mlflow_timeout: float = DEFAULT_TIMEOUT) -> str:
    """Delivers to MLflow whatever it lacks of a run, and returns the id there. It is safe to repeat or interrupt.

    Args:
        directory: A run directory, a log file or a run's URL.
        tracking_uri: The store. By default it is the run's own, or else the one that MLflow itself would use.
        mlflow_timeout: The seconds without progress after which it gives up.

    Raises:
        ConnectionError: Some of the run could not be delivered. The message says how much, and why.
    """
    return deliver(directory, tracking_uri, mlflow_timeout)[0]


def _whole_copy(url: str) -> Path:
    from reporters._bucket.mirror import Mirror

    mirror = Mirror(url)
    if mirror.head.is_live:
        raise ConnectionError("The run is still training, and delivers itself.")
    mirror.need_all(other_than=".npz")
    return mirror.path


def deliver(directory: PathLike, tracking_uri: PathLike | None, timeout: float) -> tuple[str, str]:
    """Does what `sync` does, and returns the store too."""
    options = MLflowOptions(tracking_uri, timeout)
    log = find_log(directory) if (url := as_url(directory)) is None else _whole_copy(url)
    metadata, receipt = scan_log(log).metadata, latest_receipt(log)
    require_mlflow("sync")
    uri = store_for_sync(tracking_uri, metadata.get("tracking_uri") or (receipt.store if receipt else None))
    replica = Replica(log, uri, options.timeout, workspace_for(uri, metadata), sync=True)
    if left := replica.finish():
        raise ConnectionError(left)
    return str(replica.run_id), replica.store
