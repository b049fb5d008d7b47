"""The rule by which every store resumes: which step it continues from, and what it then refuses."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import oscilloscope as osc

ResumeFrom = int | Literal["last"] | None


class LastStep(int):
    """A step that was found through resume_from="last", as opposed to one that the user named."""


def as_resume_from(resume_from: object) -> ResumeFrom:
    if isinstance(resume_from, str):
        if resume_from != "last":
            raise ValueError(f'resume_from must be a step or "last", not {resume_from!r}.')
        return "last"
    if resume_from is None or isinstance(resume_from, LastStep):
        return resume_from
    return osc.as_step(resume_from, "step in resume_from")


def resume_step(resume_from: ResumeFrom, last_step: int | None) -> int | None:
    """Returns the step that a store continues from, given the last that it holds. None is a fresh start."""
    if resume_from != "last":
        return resume_from
    return None if last_step is None else LastStep(last_step)


def needs_rewind(step: int, last_value_step: int, last_event_step: int) -> bool:
    """Returns whether resuming from `step` rewinds a store. "last" keeps the events that follow the last value."""
    return not (isinstance(step, LastStep) and last_value_step <= step < last_event_step)


class ResumableReporter(osc.BackgroundReporter):
    """Refuses to record below the step that it resumed from or was rewound to, which would replace history."""

    _takes_snapshots = True
    _ended = False
    # What to do about a refused step, in the terms of whoever opened the store.
    _advice = (
        "To add values at earlier steps, as from checkpoints, open it with reporters.amend_run. To train again from "
        "there, which supersedes every later step, call rewind({step}) or open it with resume_from={step}."
    )

    def __init__(self, reporter: osc.Reporter, path: Path, resumed_from: int | None) -> None:
        self._path, self._resumed_from = path, resumed_from
        super().__init__(reporter)

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        step = osc.as_step(step)
        if self._resumed_from and step < self._resumed_from and not self._ended:
            raise osc.ReportRefused(
                f"Cannot record step {step}: {self._path} continues from step {self._resumed_from}, and this would "
                f"replace its history. {self._advice.format(step=step)}"
            )
        super().report_all(step, values)

    def rewind(self, step: int) -> None:
        """Supersedes the steps after `step`. Their records stay in the files, and readers leave them out."""
        super().rewind(step)
        self._resumed_from = osc.as_step(step)


def resume_step_inside(run: ResumableReporter) -> int | None:
    """Returns the step that a store continues from when it is opened inside a run."""
    return resume_step("last", run.last_step) if isinstance(run._resumed_from, LastStep) else run.last_step
