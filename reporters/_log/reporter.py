"""The reporters that write a log in the background."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.files import PathLike, local_path
from reporters._log.format import LOG_NAME
from reporters._log.index.summary import scan_log
from reporters._log.job import opening_lock, resume_step_of_chief
from reporters._log.resume import ResumableReporter, ResumeFrom, as_resume_from, resume_step
from reporters._log.scan import Scan
from reporters._log.undo import Undo
from reporters._log.writer import NullWriter, Writer

_open: dict[Path, "LogReporter"] = {}


def flush_logs() -> list[Path]:
    """Flushes every log that this process has open, and returns those that could not be written."""
    logs = list(_open.values())
    for log in logs:
        log.flush()
    return [log._path for log in logs if log._writer.is_behind]


def _check_unused(scan: Scan) -> None:
    if scan.started is not None:
        raise FileExistsError(
            f'{scan.path} already holds a run. To continue it pass resume_from="last", or the step of your '
            "checkpoint; to add values to it, use reporters.amend_run; otherwise choose another place."
        )


def close_for_reopening(path: Path) -> bool:
    """Closes a log that this process has left open, and returns whether there was one."""
    if (earlier := _open.get(path.resolve())) is not None:
        earlier._close_for_reopening()
    return earlier is not None


def open_log(path: Path, resume_from: ResumeFrom, metadata: Callable[[Scan], Mapping[str, object]]) -> Writer:
    """Starts a session in a log. `metadata` returns the fields of its start record, given what the log held."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Name a file in it, or use start_run.")
    if path.resolve() in _open and resume_from is None and path.exists():
        _check_unused(scan_log(path, quiet=True))
    close_for_reopening(path)
    writer = Writer(path)
    try:
        before = writer.before
        if resume_from is None:
            _check_unused(before)
        elif resume_from not in (0, "last") and before.started is None:
            logging.warning("%s holds no earlier run, so its history begins at step %s.", path, resume_from)
        writer.start_session(resume_step(resume_from, before.last_step), metadata(before))
        if before.started is not None:
            osc.AtomicFile.remove_leftovers(path.parent, recursive=path.name == LOG_NAME)
    except BaseException:
        writer.release()
        raise
    return writer


def open_for_amending(path: Path, undo_rewind: tuple[int, int | None] | None) -> Writer:
    """Starts a session that leaves the log's status as it is, after undoing the rewind to a step if one is given."""
    close_for_reopening(path)
    writer = Writer(path)
    try:
        if writer.before.started is None:
            raise ValueError(f"{path} is empty, so there is no run to amend.")
        writer.start_amending(None if undo_rewind is None else Undo(writer.before, *undo_rewind))
    except BaseException:
        writer.release()
        raise
    return writer


class LogReporter(ResumableReporter):
    """The base of `JSONReporter` and `Run`. It keeps the list of this process's open logs."""

    def __init__(self, path: Path, writer: Writer | NullWriter) -> None:
        self._writer = writer
        self._in_block = False
        self._key = path.resolve()
        super().__init__(writer, path, writer.resumed_from)
        if isinstance(writer, Writer):
            writer.final_step = lambda: self.last_step
            _open[self._key] = self

    @property
    def dropped(self) -> int:
        """How many records could not be stored, as on a disk that stayed full."""
        return super().dropped + self._writer.dropped

    def report_params(self, params: Mapping[str, object]) -> None:
        """Stores settings, merged over the earlier ones. The password of a URI among them is stored as `***`."""
        super().report_params(params)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._ended = True
            if _open.get(self._key) is self:
                del _open[self._key]

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._in_block = False
        super().__exit__(kind, error, traceback)

    def _close_for_reopening(self) -> None:
        """Closes a log that a notebook cell left open, when the cell is run again."""
        if self._in_block:
            raise BlockingIOError(f"An open with block of this process is writing to {self._path}. Use its reporter.")
        logging.warning("%s was still open in this process. The earlier reporter is now closed.", self._path)
        if isinstance(self._writer, Writer) and not self._path.exists():
            self._writer.stop_restoring()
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
            with opening_lock(file.parent):
                super().__init__(file, open_log(file, resume_from, lambda before: {}))
        else:
            super().__init__(file, NullWriter(resume_step_of_chief(file, resume_from)))

    @property
    def path(self) -> Path:
        """The log file."""
        return self._path


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
