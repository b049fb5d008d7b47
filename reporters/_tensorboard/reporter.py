"""Writes TensorBoard's event files, without TensorFlow."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

import oscilloscope as osc
from oscilloscope import logging
from reporters._common.files import PathLike, local_path
from reporters._common.params import merged, storable
from reporters._log import enclosing
from reporters._log.resume import ResumeFrom, as_resume_from
from reporters._tensorboard.files import EventFiles, EventsByTagAndStep

_PLAIN_TEXT = re.compile(r"[^\W\d_]([^\W_]|[ ,.?!'%-])*")
_KINDS = {"simple_value": "scalar", "histo": "histogram", "tensor": "text"}


def _text(text: str) -> dict[str, Any]:
    """TensorBoard reads text as Markdown, so any that has markup in it goes in a code block."""
    if not _PLAIN_TEXT.fullmatch(text):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        text = f"{fence}\n{text}\n{fence}"
    tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [text.encode()]}
    return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}


def _json(data: Mapping[str, Any]) -> str:
    return orjson.dumps(osc.encode_value(dict(data)), option=orjson.OPT_INDENT_2).decode()


def _histogram(histogram: osc.Histogram) -> dict[str, Any]:
    summary = histogram.summary()
    fields: dict[str, Any] = {key: summary.get(key, 0.0) for key in ("min", "max")} | {"num": summary["count"]}
    if "mean" in summary and "std" in summary:
        mean, std, count = summary["mean"], summary["std"], summary["count"]
        fields |= {"sum": mean * count, "sum_squares": (mean * mean + std * std) * count}
    counts, edges = (np.asarray(array, dtype=float).tolist() for array in (histogram.counts, histogram.edges))
    return {"histo": fields | {"bucket": counts, "bucket_limit": edges[1:]}}


class _Events(osc.Reporter):
    """Gathers points until it is idle, so that the late steps of an alarm change the past once."""

    def __init__(self, files: EventFiles | None, step: int | None) -> None:
        self._files = files
        self._step = step
        self._pending: EventsByTagAndStep = {}
        self._params: dict[str, Any] = {}
        # The params that were reported on the latest step to have any, and that step.
        self._new_params: dict[str, Any] = {}
        self._params_step: int | None = None
        self._params_unwritten = False
        self._arrays: set[str] = set()

    @property
    def last_step(self) -> int | None:
        return self._step

    def _add(self, tag: str, step: int, at: float, fields: dict[str, Any]) -> None:
        if self._files is not None:
            kind = next(iter(fields))
            while self._files.kinds.setdefault(tag, kind) != kind:  # TensorBoard shows one kind of value for a tag.
                tag = f"{tag} ({_KINDS[kind]})"
            event = self._files.event(wall_time=at, step=step, summary={"value": [{"tag": tag, **fields}]})
            self._pending[tag, step] = event.SerializeToString()

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        values = osc.Values.of(values)
        self._step = max(step, self._step or 0)
        for name, value in values.flat().items():
            if isinstance(value, int | float):
                self._add(name, step, values.time, {"simple_value": float(value)})
            elif isinstance(value, str):
                self._add(name, step, values.time, _text(value))
            elif isinstance(value, osc.Histogram):
                self._add(name, step, values.time, _histogram(value))
            elif name not in self._arrays and self._files is not None:
                self._arrays.add(name)
                logging.warning("TensorBoard is not given %r, which is an array. Record a histogram of it.", name)

    def report_params(self, params: Mapping[str, Any]) -> None:
        """Each step's text has only what is new, or the files would grow with the square of the steps."""
        new, step = storable(params), self._step or 0
        if step != self._params_step:
            self._add_params()
            self._new_params, self._params_step = {}, step
        self._params, self._new_params = merged(self._params, new), merged(self._new_params, new)
        self._params_unwritten = True

    def _add_params(self) -> None:
        if self._params_unwritten:
            self._params_unwritten = False
            self._add("params", self._params_step or 0, time.time(), _text(_json(self._new_params)))

    def _repeat_params(self, step: int) -> None:
        self._new_params, self._params_step, self._params_unwritten = self._params, step, True

    def report_event(self, step: int, name: str, details: Mapping[str, Any] | None = None) -> None:
        self._add(f"events/{name}", step, time.time(), _text(_json(details or {})))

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


def _resumed(folder: Path, held: int | None, resume_from: ResumeFrom) -> int | None:
    """The step to continue from, given the highest that the folder holds."""
    if resume_from is None and (run := enclosing.current()) is not None:
        if run.last_step is None and held is not None and osc.current_process().is_chief:
            raise FileExistsError(
                f"{folder} holds steps up to {held}, and the enclosing run is a new one. Choose another logdir, or "
                "pass resume_from=0 to supersede them."
            )
        return run.last_step
    return resume_from if isinstance(resume_from, int) else held


def _would_hide_only_events(files: EventFiles, step: int) -> bool:
    """A run that goes on from "last" keeps the events after its last value."""
    run = enclosing.current()
    later = [tag for tag, last in files.last_steps.items() if last > step]
    return run is not None and run._resumed_from_last and all(tag.startswith("events/") for tag in later)


class TensorBoardReporter(osc.BackgroundReporter):
    """Writes scalars, histograms and text for TensorBoard, in the background. Only the chief process writes.

    Params and events become text. It needs the `tensorboard` extra, and does not import TensorFlow.

    Args:
        logdir: The folder of one run's event files. It is made if need be.
        resume_from: Where the events that are already there continue: "last", or a step, which supersedes later
            ones. By default it is the last step of the enclosing run, or "last" outside a run.
    """

    _takes_snapshots = True

    def __init__(self, logdir: PathLike, *, resume_from: ResumeFrom = None) -> None:
        self._logdir, resume_from = local_path(logdir, "logdir"), as_resume_from(resume_from)
        if self._logdir.exists() and not self._logdir.is_dir():
            raise NotADirectoryError(f"The logdir {self._logdir} is a file.")
        # Every process reads the files, since all must continue from one step.
        files, writes = EventFiles(self._logdir), osc.current_process().is_chief
        step = _resumed(self._logdir, max(files.last_steps.values(), default=None), resume_from)
        if writes:
            self._logdir.mkdir(parents=True, exist_ok=True)
            if step is not None and not (resume_from is None and _would_hide_only_events(files, step)):
                files.rewind(step)
        self._floor = step or 0
        super().__init__(_Events(files if writes else None, step))

    @property
    def logdir(self) -> Path:
        return self._logdir

    def report_all(self, step: int, values: Mapping[str, Any]) -> None:
        if (step := osc.as_step(step)) < self._floor:
            raise osc.ReportRefused(
                f"Cannot record step {step}: the events in {self._logdir} go on from step {self._floor}. To supersede "
                f"them, call rewind({step}) or pass resume_from={step}."
            )
        super().report_all(step, values)

    def rewind(self, step: int) -> None:
        """Supersedes the steps after `step`, so that TensorBoard shows one curve."""
        super().rewind(step)
        self._floor = osc.as_step(step)
