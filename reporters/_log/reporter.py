"""A log in JSON Lines, written in the background."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.files import PathLike, local_path
from reporters._log.format import LOG_NAME
from reporters._log.resume import LastStep, ResumeFrom, as_resume_from, in_turn, step_of_bystander
from reporters._log.scan import Scan
from reporters._log.writer import Silent, Writer

_open: dict[Path, "LogReporter"] = {}


def flush_logs() -> list[Path]:
    """Flushes every log that this process has open, and returns those that could not be written."""
    logs = list(_open.values())
    for log in logs:
        log.flush()
    return [log._path for log in logs if log._writer.is_behind]


def _refuse_used(scan: Scan) -> None:
    if scan.started is not None:
        raise FileExistsError(
            f'{scan.path} already holds a run. To continue it pass resume_from="last", or the step of your '
            "checkpoint; otherwise choose another place."
        )


def open_log(path: Path, resume_from: ResumeFrom, about: Callable[[Scan], Mapping[str, Any]]) -> Writer:
    """Starts a session in a log. `about` gives the fields of its start record, from what the log held."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Name a file in it, or use start_run.")
    earlier = _open.get(path.resolve())
    if earlier is not None:
        if resume_from is None and path.exists():
            _refuse_used(Scan(path, quiet=True).advance())
        earlier._give_way()
    writer = Writer(path)
    try:
        before = writer.before
        if resume_from is None:
            _refuse_used(before)
        elif resume_from not in (0, "last") and before.started is None:
            logging.warning("%s holds no earlier run, so its history begins at step %s.", path, resume_from)
        if resume_from == "last":
            resume_from = None if before.last_step is None else LastStep(before.last_step)
        writer.begin(resume_from, about(before))
        if before.started is not None:
            osc.AtomicFile.remove_leftovers(path.parent, recursive=path.name == LOG_NAME)
    except BaseException:
        writer.abandon()
        raise
    return writer


class LogReporter(osc.BackgroundReporter):
    """What a `JSONReporter` and a `Run` share: the checks that must reach the caller, and the list of open logs."""

    _takes_snapshots = True
    # What to do about a step that is refused, in the terms of whoever opened the log.
    _remedy = "To go back, call rewind({step}) or open it with resume_from={step}."

    def __init__(self, path: Path, writer: Writer | Silent) -> None:
        self._path = path
        self._writer = writer
        self._floor = writer.last_step or 0
        self._resumed = writer.last_step is not None
        self._resumed_from_last = isinstance(writer, Writer) and writer.from_last
        self._blocks = 0
        self._ended = False
        self._key = path.resolve()
        super().__init__(writer)
        if isinstance(writer, Writer):
            writer.final_step = lambda: self.last_step
            _open[self._key] = self

    @property
    def dropped(self) -> int:
        """How many records could not be stored, as on a disk that stayed full."""
        return super().dropped + self._writer.dropped

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        step = osc.as_step(step)
        if step < self._floor and not self._ended:
            raise osc.ReportRefused(
                f"Cannot record step {step}: {self._path} continues from step {self._floor}, and this would replace "
                f"its history. {self._remedy.format(step=step)}"
            )
        super().report_all(step, values)

    def report_params(self, params: Mapping[str, Any]) -> None:
        """Stores settings, merged over the earlier ones. The password of a URI among them is stored as `***`."""
        super().report_params(params)

    def rewind(self, step: int) -> None:
        """Supersedes the steps after `step`. Their records stay in the file."""
        super().rewind(step)
        self._floor, self._resumed, self._resumed_from_last = osc.as_step(step), True, False

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._ended = True
            if _open.get(self._key) is self:
                del _open[self._key]

    def __enter__(self) -> Self:
        self._blocks += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._blocks = 0
        super().__exit__(kind, error, traceback)

    def _give_way(self) -> None:
        """Closes a log that a notebook cell left open, when the cell is run again."""
        if self._blocks:
            raise BlockingIOError(f"An open with block of this process is writing to {self._path}. Use its reporter.")
        logging.warning("%s was still open in this process. The earlier reporter is now closed.", self._path)
        if isinstance(self._writer, Writer) and not self._path.exists():
            self._writer.let_file_go()
        self.close()


class JSONReporter(LogReporter):
    """Appends strict JSON Lines to a file, in the background. On a process that is not the chief it writes nothing.

    Args:
        path: The file. Its folders are made.
        resume_from: Where a log that is already there continues: "last", or a step, which supersedes later ones.
            With None such a log is refused.
    """

    def __init__(self, path: PathLike, *, resume_from: ResumeFrom = "last") -> None:
        file, resume_from = local_path(path, "log's path"), as_resume_from(resume_from)
        if osc.current_process().is_chief:
            with in_turn(file.parent):
                super().__init__(file, open_log(file, resume_from, lambda before: {}))
        else:
            super().__init__(file, Silent(step_of_bystander(file, resume_from)))

    @property
    def path(self) -> Path:
        return self._path


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
