"""Writes TensorBoard's event files, without TensorFlow."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.files import PathLike, local_path
from reporters._common.params import Params, merged, storable_params
from reporters._common.text import indented_json
from reporters._log import enclosing
from reporters._log.resume import (
    ResumableReporter,
    ResumeFrom,
    as_resume_from,
    needs_rewind,
    resume_step,
    resume_step_inside,
)
from reporters._tensorboard.files import EventFiles, EventsByTagAndStep
from reporters._tensorboard.summaries import (
    Fields,
    audio_summary,
    caption_summary,
    histogram_summary,
    image_summary,
    table_summary,
    text_summary,
)

_KINDS = {"simple_value": "scalar", "histo": "histogram", "tensor": "text", "image": "image", "audio": "audio"}


class _EventWriter(osc.Reporter):
    """Gathers points until it is idle, so that the late steps of an alarm change the past once."""

    def __init__(self, files: EventFiles | None, step: int | None) -> None:
        self._files = files
        self._step = step
        self._pending: EventsByTagAndStep = {}
        self._params: Params = {}
        # The params that were reported on the latest step to have any, and that step.
        self._new_params: Params = {}
        self._params_step: int | None = None
        self._params_unwritten = False
        self._arrays: set[str] = set()
        self._sources: dict[str, str] = {}

    @property
    def last_step(self) -> int | None:
        return self._step

    def _add(self, tag: str, step: int, at: float, fields: Fields) -> None:
        if self._files is not None:
            kind = next(iter(fields))
            while self._files.kinds.setdefault(tag, kind) != kind:  # TensorBoard shows one kind of value for a tag.
                tag = f"{tag} ({_KINDS[kind]})"
            event = self._files.event(wall_time=at, step=step, summary={"value": [{"tag": tag, **fields}]})
            self._pending[tag, step] = event.SerializeToString()

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        values = osc.Values.of(values)
        self._step = max(step, self._step or 0)
        flat = values.flat()
        for name, value in flat.items():
            if isinstance(value, int | float):
                self._add(self._tag(name, "scalar"), step, values.time, {"simple_value": float(value)})
            elif isinstance(value, str):
                self._add(name, step, values.time, text_summary(value))
            elif isinstance(value, osc.Histogram):
                self._add(name, step, values.time, histogram_summary(value))
            elif isinstance(value, osc.Table):
                self._add(name, step, values.time, table_summary(value))
            elif isinstance(value, osc.Audio):
                self._add(name, step, values.time, audio_summary(value))
            elif isinstance(value, osc.Image):
                self._add(name, step, values.time, image_summary(value))
                if (caption := caption_summary(value)) is not None:
                    self._add(f"{name} (caption)", step, values.time, caption)
        # Last, so that a value keeps its own name if an entry of a vector wants it too.
        for name, value in flat.items():
            if isinstance(value, np.ndarray):
                self._add_array(name, step, values.time, value)

    def _tag(self, name: str, source: str) -> str:
        """Keeps apart a scalar named "a/0" and the first entry of a vector named "a"."""
        return name if self._sources.setdefault(name, source) == source else f"{name} ({source})"

    def _add_array(self, name: str, step: int, at: float, array: NDArray[np.generic]) -> None:
        numbers = osc.summarize_value(array)
        for index, number in numbers.items():
            tag = self._tag(f"{name}/{index}", "entry") if index else self._tag(name, "scalar")
            self._add(tag, step, at, {"simple_value": number})
        if not numbers and name not in self._arrays and self._files is not None:
            self._arrays.add(name)
            logging.warning(
                "TensorBoard is not given %r, which is an array of shape %s. Record a histogram of it, or a vector of "
                "up to 128 entries.",
                name,
                array.shape,
            )

    def report_params(self, params: Mapping[str, object]) -> None:
        """Stores what is new on this step as text. All of it would make the files grow with the square of the steps."""
        new, step = storable_params(params), self._step or 0
        if step != self._params_step:
            self._add_params()
            self._new_params, self._params_step = {}, step
        self._params, self._new_params = merged(self._params, new), merged(self._new_params, new)
        self._params_unwritten = True

    def _add_params(self) -> None:
        if self._params_unwritten:
            self._params_unwritten = False
            self._add(
                "params", self._params_step or 0, time.time(), text_summary(indented_json(self._new_params).decode())
            )

    def _repeat_params(self, step: int) -> None:
        self._new_params, self._params_step, self._params_unwritten = self._params, step, True

    def report_event(self, step: int, name: str, details: Mapping[str, object] | None = None) -> None:
        self._add(f"events/{name}", step, time.time(), text_summary(indented_json(details or {}).decode()))

    def rewind(self, step: int) -> None:
        self.idle()
        self._step = step
        if self._files is not None:
            self._files.rewind(step)
        if self._params_step is not None and self._params_step > step:
            self._repeat_params(step)

    def idle(self) -> None:
        self._add_params()
        pending, self._pending = self._pending, {}
        if pending and self._files is not None:
            self._files.write(pending)

    def flush(self) -> None:
        self.idle()

    def close(self) -> None:
        # TensorBoard shows a sample of a tag's texts, but always the last.
        if self._params_step is not None:
            self._repeat_params(self._params_step)
        super().close()


def _step_to_resume(folder: Path, last_step: int | None, resume_from: ResumeFrom) -> int | None:
    """Returns the step to continue from, given the last that the folder holds."""
    if resume_from is not None or (run := next(iter(enclosing.around()), None)) is None:
        return resume_step("last" if resume_from is None else resume_from, last_step)
    if run.last_step is None and last_step is not None and osc.current_process().is_chief:
        raise FileExistsError(
            f"{folder} holds steps up to {last_step}, and the enclosing run is a new one. Choose another logdir, or "
            "pass resume_from=0 to supersede them."
        )
    return resume_step_inside(run)


class TensorBoardReporter(ResumableReporter):
    """Writes scalars, histograms, images, audio and text for TensorBoard, in the background, on the chief process.

    Tables, params and events become text. It needs the `tensorboard` extra, and does not import TensorFlow.

    Args:
        logdir: The folder of one run's event files. It is made if need be.
        resume_from: Where the events that are already there continue: "last", or a step, which supersedes later
            ones. By default it is the last step of the enclosing run, or "last" outside a run.
    """

    def __init__(self, logdir: PathLike, *, resume_from: ResumeFrom = None) -> None:
        folder, resume_from = local_path(logdir, "logdir"), as_resume_from(resume_from)
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"The logdir {folder} is a file.")
        # Every process reads the files, since all must continue from one step.
        files, writes = EventFiles(folder), osc.current_process().is_chief
        last_step = max(files.last_steps.values(), default=None)
        last_value_step = max(
            (last for tag, last in files.last_steps.items() if not tag.startswith("events/")), default=0
        )
        step = _step_to_resume(folder, last_step, resume_from)
        if writes:
            folder.mkdir(parents=True, exist_ok=True)
            if step is not None and needs_rewind(step, last_value_step, last_step or 0):
                files.rewind(step)
        super().__init__(_EventWriter(files if writes else None, None if step is None else int(step)), folder, step)

    @property
    def logdir(self) -> Path:
        """The folder of the event files."""
        return self._path
