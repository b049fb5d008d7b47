"""Decides the step that a log continues from, alike on every process of a job."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import oscilloscope as osc
from reporters._log.scan import Scan

ResumeFrom = int | Literal["last"] | None

_MAX_TURN_SECONDS = 3600


class LastStep(int):
    """The step that resume_from="last" came to. Going on from it keeps the events at later steps."""


def as_resume_from(resume_from: Any) -> ResumeFrom:
    if isinstance(resume_from, str):
        if resume_from != "last":
            raise ValueError(f'resume_from must be a step or "last", not {resume_from!r}.')
        return "last"
    if resume_from is None or isinstance(resume_from, LastStep):
        return resume_from
    return osc.as_step(resume_from, "step in resume_from")


def in_turn(directory: Path) -> contextlib.AbstractContextManager[Any]:
    """Lets the processes of a job open their logs one by one, so that none sees a log half opened."""
    if osc.current_process().world_size == 1:
        return contextlib.nullcontext()
    import filelock

    directory.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(directory / ".opening.lock", timeout=_MAX_TURN_SECONDS)


def last_step_of_job(logs: Iterable[Path]) -> int | None:
    """The highest step in these logs before this job. A process that has opened one may have added to it since."""
    scans = [Scan(log, quiet=True).advance() for log in logs if log.exists()]
    steps = [scan.opened_at if scan.status() == "running" else scan.last_step for scan in scans]
    return max((LastStep(step) for step in steps if step is not None), default=None)


def step_of_bystander(log: Path, resume_from: ResumeFrom) -> int | None:
    """The step that the chief resumes `log` from."""
    if resume_from != "last":
        return resume_from
    if not log.exists():
        return None
    with in_turn(log.parent):
        return last_step_of_job([log])
