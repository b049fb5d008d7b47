"""Adds to a run that has ended."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._bucket.urls import as_url
from reporters._common.files import PathLike
from reporters._log import enclosing
from reporters._log.index.columns import each_series
from reporters._log.index.summary import scan_log
from reporters._log.job import opening_lock
from reporters._log.reader import find_log
from reporters._log.reporter import open_for_amending
from reporters._log.writer import NullWriter, Writer
from reporters._mlflow.receipt import latest_receipt
from reporters._mlflow.replica import Replica
from reporters._mlflow.settings import require_mlflow, store_for_sync, workspace_for
from reporters._run import DEFAULT_TIMEOUT, MLflowOptions, Run


class _Amendment(Run):
    """A run that takes values at any step, other than those that would replace a point of training's."""

    _takes_snapshots = False  # So that every report comes through `report_all`.

    def __init__(self, log: Path, writer: Writer | NullWriter, replica: Replica | None = None) -> None:
        super().__init__(log, writer, replica)
        self._resumed_from = None
        self._scan = scan_log(log, quiet=True)
        self._taken: dict[str, NDArray[np.int64]] = {}
        self._has_warned = False

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        step, host = osc.as_step(step), osc.Values.of(values)
        flat, last = host.flat(), self._scan.last_step
        if last is not None and step > last and not self._has_warned:
            self._has_warned = True
            told = "Step %d is beyond the run's last, %d. It becomes the last step, which resume_from='last' goes by."
            osc.logging.warning(told, step, last)
        refused = self._taken_at(step, [name for name in flat if name in self._scan.first_steps])
        if refused:
            rest = osc.Values({name: value for name, value in flat.items() if name not in refused})
            rest.time, host = host.time, rest
        super().report_all(step, host)
        if refused:
            raise osc.ReportRefused(
                f"Training recorded {refused[:5]} at step {step}, and an amendment replaces none of its points. Leave "
                "that step out, or use other names, as through run.with_prefix('checkpoint'). Other values were stored."
            )

    def rewind(self, step: int) -> None:
        raise osc.ReportRefused("An amendment supersedes nothing. To rewind, use start_run with resume_from.")

    def _taken_at(self, step: int, names: list[str]) -> list[str]:
        for name, points in each_series(self._path, set(names) - self._taken.keys(), self._scan.offset):
            is_of_training = np.searchsorted(self._scan.amendments, points.lines, side="right") % 2 == 0
            self._taken[name] = points.steps[is_of_training & self._scan.stands(points.steps, points.lines)]
        return [name for name in names if step in self._taken[name]]


def _step_and_number(given: int | tuple[int, int]) -> tuple[int, int | None]:
    step, number = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    step = osc.as_step(step, "step in undo_rewind")
    return step, None if number is None else osc.as_step(number, "number in undo_rewind")


def amend_run(
    directory: PathLike,
    *,
    undo_rewind: int | tuple[int, int] | None = None,
    tracking_uri: PathLike | None = None,
    mlflow: bool | None = None,
    mlflow_timeout: float = DEFAULT_TIMEOUT,
) -> Run:
    """Opens a run that has ended, to add values at any step. Its status and the points of its training stay.

    Args:
        directory: A run directory, a log file or a run's URL.
        undo_rewind: The step of a mistaken `rewind` or `resume_from`. What that superseded comes back.
            Of several to one step, `(step, 1)` is the first.
        tracking_uri: The MLflow store. By default it is the run's own.
        mlflow: Whether to feed the run's MLflow run. By default it is fed if the run has a store.
        mlflow_timeout: As in `start_run`.
    """
    options, url, session = MLflowOptions(tracking_uri, mlflow_timeout), as_url(directory), None
    rewind = None if undo_rewind is None else _step_and_number(undo_rewind)
    if url is None:
        log = find_log(directory)
    elif osc.current_process().is_chief:
        from reporters._bucket.writing import take_over

        folder, session = take_over(url, resumes=True, must_have_ended=True)
        log = find_log(folder)
    else:
        raise ValueError("Only the chief of a job can amend a run in a bucket.")
    metadata, receipt = scan_log(log, quiet=True).metadata, latest_receipt(log)
    earlier = receipt.store if receipt else metadata.get("tracking_uri")
    if mlflow is None:
        mlflow = tracking_uri is not None or bool(earlier and importlib.util.find_spec("mlflow"))
    if mlflow:
        require_mlflow("amend_run, unless mlflow=False,")
    uri = store_for_sync(tracking_uri, earlier) if mlflow else ""
    if osc.current_process().is_chief:
        with opening_lock(log.parent):
            writer = open_for_amending(log, rewind)
        try:
            replica = Replica(log, uri, options.timeout, workspace_for(uri, metadata)) if mlflow else None
        except BaseException:
            writer.release()
            raise
        run = _Amendment(log, writer, replica)
        if url and session:
            run._upload_through(url, session)
    else:
        run = _Amendment(log, NullWriter(scan_log(log, quiet=True).last_step))
    enclosing.add(run)
    return run
