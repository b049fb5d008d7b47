"""Makes the processes of a job agree on the step that they resume from."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import oscilloscope as osc
from reporters._log.index.summary import scan_log
from reporters._log.resume import ResumeFrom, resume_step

_LOCK_TIMEOUT = 3600


def opening_lock(directory: Path) -> contextlib.AbstractContextManager[object]:
    """Lets the processes of a job open their logs one by one, so that none sees a log half opened."""
    if osc.current_process().world_size == 1:
        return contextlib.nullcontext()
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(directory / ".opening.lock", timeout=_LOCK_TIMEOUT)


def last_step_of_job(logs: Iterable[Path]) -> int | None:
    """Returns the highest step in these logs before this job. A process may have added to an open one since."""
    scans = [scan_log(log, quiet=True) for log in logs if log.exists()]
    steps = [scan.opened_at if scan.status() == "running" else scan.last_step for scan in scans]
    return resume_step("last", max((step for step in steps if step is not None), default=None))


def resume_step_of_chief(log: Path, resume_from: ResumeFrom) -> int | None:
    """Returns the step that the chief resumes `log` from, for a process that does not write it."""
    if resume_from != "last" or not log.exists():
        return resume_step(resume_from, None)
    with opening_lock(log.parent):
        return last_step_of_job([log])
