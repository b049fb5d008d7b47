"""Helpers for scripts that one config mapping drives."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

import oscilloscope as osc
from oscilloscope import logging
from oscilloscope.arrays import Tree
from reporters._bucket.urls import as_url, below, public_url, working_directory
from reporters._common.files import local_path, path_inside
from reporters._common.params import storable_params
from reporters._common.text import indented_json
from reporters._console.reporter import ConsoleReporter
from reporters._log.format import LOG_NAME
from reporters._log.reporter import JSONReporter, flush_logs
from reporters._log.resume import ResumeFrom, as_resume_from, resume_step_inside
from reporters._memory import MemoryReporter
from reporters._run import enclosing_run, open_runs

# A mapping, or an object with attributes, such as a dataclass or an ml_collections config.
Config = Any

_R = TypeVar("_R", bound=osc.Reporter)
_active: contextvars.ContextVar[osc.Reporter | None] = contextvars.ContextVar("active_reporter", default=None)


@contextlib.contextmanager
def active_reporter(reporter: _R) -> Iterator[_R]:
    """Makes `report_params` and `build_reporters` use this reporter inside the block. It is flushed, not closed."""
    if not isinstance(reporter, osc.Reporter):
        raise TypeError(f"active_reporter takes an instance of oscilloscope.Reporter, not {reporter!r}.")
    token = _active.set(reporter)
    try:
        yield reporter
    finally:
        _active.reset(token)
        reporter.flush()


def _current_reporters() -> list[osc.Reporter]:
    return [reporter for reporter in (_active.get(), enclosing_run()) if reporter is not None]


def report_params(params: Config) -> None:
    """Reports params to the active reporter and the enclosing run."""
    if not (current := _current_reporters()):
        raise RuntimeError("report_params has nowhere to report. Call it inside start_run or active_reporter.")
    osc.ForwardingReporter(*current).report_params(params)


def _setting(config: Config, key: str) -> Config:
    return config.get(key) if hasattr(config, "get") else getattr(config, key, None)


def _job_place(config: Config) -> tuple[Path, str | None] | None:
    """Returns `save_location/job_name` on this machine, and its URL if it is in a bucket."""
    if isinstance(config, str | Path):
        raise TypeError(f"Expected a config with 'save_location' and 'job_name', not {config!r}.")
    section = _setting(config, "save") or config
    location, job = _setting(section, "save_location"), _setting(section, "job_name")
    if location is None or job is None:
        if location is not None:
            logging.log_first_n(logging.WARNING, "save_location is ignored, since job_name is not given.", 1)
        return None
    job = str(job) if type(job) is int else job
    if (url := as_url(location)) is None:
        return path_inside(local_path(location, "save_location"), job, "job_name"), None
    path_inside(working_directory(url), job, "job_name")
    return working_directory(below(url, job)), below(url, job)


def _job_folder(config: Config) -> Path | None:
    folder, url = _job_place(config) or (None, None)
    if url is not None and not any(run.directory == folder for run in open_runs()):
        raise ValueError(f"Only a run writes to a bucket. Call this inside start_run({public_url(url)!r}).")
    return folder


def _saved_file(config: Config, name: str, suffix: str) -> tuple[Path, bool]:
    """Returns where a file goes, and whether this process is the one to write it."""
    folder, writes = _job_folder(config), osc.current_process().is_chief
    if folder is None:
        if (run := enclosing_run()) is None:
            raise ValueError("There is no folder for saved files: give save_location and job_name, or use start_run.")
        folder, writes = run.directory, writes or run.per_worker
    return _file_in(folder, name, suffix), writes


def _file_in(folder: Path, name: str, suffix: str) -> Path:
    path_inside(folder, name, "name")
    return path_inside(folder, name.removesuffix(suffix) + suffix, "name")


@contextlib.contextmanager
def _file_to_load(config: Config, name: str) -> Iterator[Path]:
    """Fetches it from its bucket for the block, unless this process writes that run and so has all of it."""
    place, run = _job_place(config), enclosing_run()
    folder, url = place or ((run.directory, run._url) if run else (None, None))
    if url is None or any(run.directory == folder and run._uploader for run in open_runs()):
        yield _saved_file(config, name, ".npz")[0]
        return
    from reporters._bucket.download import has_all
    from reporters._bucket.mirror import Mirror

    mirror, own = Mirror(url), _file_in(working_directory(url), name, ".npz")
    # The last writer may have saved one that it never uploaded, and resuming here keeps that. A job must agree on one.
    if osc.current_process().world_size == 1 and own.exists() and has_all(working_directory(url), mirror.head):
        yield own
        return
    path = _file_in(mirror.directory, name, ".npz")
    mirror.need_files(inside := path.relative_to(mirror.directory).as_posix())
    if not path.exists():
        raise FileNotFoundError(f"The run at {mirror.url} has no {inside}.")
    try:
        yield path
    finally:
        path.unlink()


class _NonClosing(osc.ForwardingReporter):
    """Forwards to reporters that it does not close, since someone else opened them."""

    def close(self) -> None:
        self.flush()


def _job_log(folder: Path, resume_from: ResumeFrom) -> list[osc.Reporter]:
    """Opens the log in the job's folder, unless that is the enclosing run's own."""
    run = enclosing_run()
    if run is not None and run.directory.resolve() == folder.resolve():
        if isinstance(resume_from, int) and resume_from != run.last_step:
            run.rewind(resume_from)
        return []
    if resume_from is None and run is not None and run._resumed_from is not None:
        resume_from = resume_step_inside(run)
    log = JSONReporter(folder / LOG_NAME, resume_from="last" if resume_from is None else resume_from)
    log._advice = (
        'This job has been run before. To keep both, give the config another "job_name". To supersede the steps '
        'after {step}, set "resume_from": {step} beside "job_name". To add values at earlier steps, use '
        "reporters.amend_run."
    )
    return [log]


def build_reporters(save_config: Config, store: MutableMapping[str, list[Any]] | None = None) -> osc.Reporter:
    """Returns one reporter for stepped memory, the console, the active reporter, the enclosing run and a JSON log.

    Closing it leaves the active reporter and the run open.

    Args:
        save_config: With "save_location" and "job_name", the log is `save_location/job_name/log.jsonl`. One that is
            there already continues from the step under "resume_from", else from that of an enclosing run that was
            resumed, else from its own last step.
        store: Receives `{"step": step, "value": value}` entries by name.
    """
    chosen: list[osc.Reporter] = [_NonClosing(*_current_reporters())]
    if (folder := _job_folder(save_config)) is not None:
        resume_from = _setting(_setting(save_config, "save") or save_config, "resume_from")
        chosen += _job_log(folder, as_resume_from(resume_from))
    return MemoryReporter(store).stepped().plus(ConsoleReporter(), *chosen)


def _back_up_config(path: Path, text: bytes) -> None:
    """Copies a different config aside, since it still describes the checkpoints and the log that are there."""
    if path.is_file() and (earlier := path.read_bytes()) != text:
        copy = next(name for n in itertools.count(1) if not (name := path.with_suffix(f".{n}.json")).exists())
        with osc.AtomicFile(copy) as file:
            file.write(earlier)
        logging.warning("%s held a different config, which is kept as %s.", path, copy.name)


def save_config(config: Config) -> Path:
    """Writes the config as `config.json`, in `save_location/job_name` or else in the enclosing run's directory.

    A different one that is there already is kept as `config.1.json`, the next as `config.2.json`, and so on.
    """
    path, writes = _saved_file(config, "config", ".json")
    text = indented_json(storable_params(config)) + b"\n"
    if writes:
        _back_up_config(path, text)
        with osc.AtomicFile(path) as file:
            file.write(text)
    return path


def save_dict(config: Config, tree: Tree, name: str) -> Path:
    """Writes a tree of arrays as `<name>.npz` beside the config: whole or not at all, and without pickle.

    Every open log is flushed first, so that a checkpoint is not ahead of its log. If a log cannot be written, the
    checkpoint is still saved, and an error is logged.

    Examples:
        >>> config = {"save_location": "jobs", "job_name": "first"}
        >>> reporters.save_dict(config, {"w": np.ones(2), "step": 7}, "checkpoint").name
        'checkpoint.npz'
        >>> reporters.load_dict(config, "checkpoint")
        {'w': array([1., 1.]), 'step': 7}
    """
    from reporters._archive.trees import write_tree

    path, writes = _saved_file(config, name, ".npz")
    if writes:
        behind = flush_logs()
        osc.AtomicFile.remove_leftovers(path.parent)
        write_tree(path, tree)
        for run in open_runs():
            if run.url and path.is_relative_to(run.directory):
                run.flush()
        for log in behind:
            logging.error(
                "%s is saved, but is AHEAD OF THE LOG %s, which cannot be written. If the process ends now, a run "
                "resumed from this checkpoint will have a gap.",
                path,
                log,
            )
    return path


def load_dict(config: Config, name: str, *, like: Tree = None) -> Tree:
    """Reads what `save_dict` wrote, with NumPy arrays in it.

    Dicts, lists, tuples and object arrays come back as they were. For other classes, such as an optimizer's state or
    an Equinox module, pass a tree of that structure as `like`: its arrays, numbers and strings are replaced.
    """
    from reporters._archive.trees import read_tree

    with _file_to_load(config, name) as path:
        return read_tree(path, like)
