"""A run: a directory with a log in it, and a replica of that log in MLflow."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

import oscilloscope as osc
from reporters._bucket.urls import as_url, below, public_url, working_directory
from reporters._common.credentials import public_uri
from reporters._common.files import PathLike, local_path, path_inside
from reporters._common.params import flatten, storable_params
from reporters._log import enclosing
from reporters._log.format import ARTIFACTS, LOG_NAME, Record
from reporters._log.job import last_step_of_job, opening_lock, resume_step_of_chief
from reporters._log.reporter import LogReporter, open_log
from reporters._log.resume import ResumeFrom, as_resume_from
from reporters._log.scan import Scan
from reporters._log.writer import NullWriter, Writer
from reporters._mlflow.replica import Replica, interrupt_all
from reporters._mlflow.settings import (
    as_uri,
    assigned_run_id,
    chosen_experiment,
    mark_taken,
    require_mlflow,
    store_for_run,
    workspace_for,
)

if TYPE_CHECKING:
    from reporters._bucket.session import Session
    from reporters._bucket.uploader import Uploader

DEFAULT_TIMEOUT = 10.0
_SIGNAL_FLUSH_SECONDS = 1.5
_MAX_NAME_LENGTH = 250
_RANK_TAG = "oscilloscope.rank"


@dataclasses.dataclass
class MLflowOptions:
    """The store of a run's replica, how long `close` waits for it without progress, and whether it is fed."""

    tracking_uri: PathLike | None
    timeout: float
    enabled: bool = True

    def __post_init__(self) -> None:
        if self.tracking_uri is not None:
            as_uri(self.tracking_uri)
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, int | float):
            raise TypeError(f"The timeout must be a number of seconds, not {self.timeout!r}.")
        if not 0 <= self.timeout < math.inf:
            raise ValueError(f"The timeout must be finite and not negative, not {self.timeout}.")


class Run(LogReporter):
    """A reporter that owns a run directory and its MLflow replica. `start_run` makes one.

    As a context manager it ends "finished", "failed" or "killed", as its block did.
    """

    def __init__(self, log: Path, writer: Writer | NullWriter, replica: Replica | None = None) -> None:
        self._replica = replica
        self._uploader: Uploader | None = None
        self._url: str | None = None
        if replica is not None and isinstance(writer, Writer):
            writer.on_complete = replica.begin_finishing
        super().__init__(log, writer)

    @property
    def directory(self) -> Path:
        """The folder that holds the run's log and files."""
        return self._path.parent

    @property
    def url(self) -> str | None:
        """The URL of a run in a bucket, without credentials. `directory` is then its copy on this machine."""
        return self._url and public_url(self._url)

    @property
    def tracking_uri(self) -> str | None:
        """The MLflow store, without credentials, or None if the run has no replica."""
        return self._replica.store if self._replica else None

    @property
    def mlflow_run_id(self) -> str | None:
        """The id of the MLflow run, waiting until that exists. None without a replica, or if MLflow is down."""
        return self._replica.wait_for_id() if self._replica else None

    def flush(self) -> None:
        """Returns once the log is on the disk and, unless that is unreachable, the whole run is in its bucket."""
        super().flush()
        if self._uploader is not None:
            self._uploader.wait()

    def _upload_through(self, url: str, session: "Session") -> None:
        from reporters._bucket.uploader import Uploader

        assert isinstance(self._writer, Writer)
        self._url, self._uploader = url, Uploader(session, public_url(url))
        # For the flush before a signal handler of the user's, which reaches only the writer.
        self._writer.on_flush = functools.partial(self._uploader.wait, at_most=_SIGNAL_FLUSH_SECONDS)
        if self._replica is not None:
            self._uploader.on_superseded = self._replica.abandon
        self._uploader.start()

    def rewind(self, step: int) -> None:
        super().rewind(step)
        if self._replica:
            super().flush()
            self._replica.forget_id()

    def _save_incident(self, step: int, about: Mapping[str, object], arguments: Mapping[str, object]) -> str | None:
        from reporters._incident import save_incident

        return save_incident(self.directory, step, about, arguments) if isinstance(self._writer, Writer) else None

    def log_artifact(self, path: PathLike, name: str | None = None) -> None:
        """Copies a file or folder into the run's `artifacts`, as `name` or under its own. MLflow gets it later."""
        if self._ended:
            raise osc.ReportRefused("Cannot log an artifact: the run is closed.")
        source, folder = local_path(path, "artifact's path"), self.directory / ARTIFACTS
        target = path_inside(folder, source.name if name is None else name, "artifact's name")
        if not isinstance(self._writer, Writer):
            return
        if source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"The artifact {source} holds the run's own artifacts. Log the files in it instead.")
        for file in sorted(filter(Path.is_file, source.rglob("*"))) if source.is_dir() else [source]:
            copy = target / file.relative_to(source)
            with open(file, "rb") as original, osc.AtomicFile(copy) as new:
                shutil.copyfileobj(original, new)
            self._writer.add_artifact(copy.relative_to(folder).as_posix())

    def close(self) -> None:
        """Completes the log, then delivers the rest to MLflow for as long as that makes progress."""
        with self._closing_replica():
            super().close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._closing_replica():
            super().__exit__(kind, error, traceback)

    @contextlib.contextmanager
    def _closing_replica(self) -> Iterator[None]:
        """Waits for the bucket and MLflow after the block, on the caller's thread, where Ctrl-C can end the wait."""
        try:
            yield
            if self._uploader and self._replica:
                self._uploader.wait()  # The machine may not last until MLflow has it all.
        except KeyboardInterrupt:
            interrupt_all()
            raise
        finally:
            enclosing.remove(self)
            try:
                if self._replica:
                    self._replica.close()
            finally:
                if self._uploader:
                    self._uploader.close()


def open_runs() -> list[Run]:
    """Returns the runs that `start_run` has opened around the caller and that are not closed, the innermost first."""
    return [run for run in enclosing.around() if isinstance(run, Run)]


def enclosing_run() -> Run | None:
    return next(iter(open_runs()), None)


def check_run_id(run_id: object, argument: str) -> None:
    if run_id is not None and not (isinstance(run_id, str) and re.fullmatch(r"[\w-]+", run_id)):
        raise ValueError(f"{argument} must be the id of an MLflow run. A store is given as tracking_uri.")


def new_directory(name: str | None) -> Path:
    """Returns a new path under `runs/`, named for the time and the run."""
    slug = re.sub(r"[^\w-]+", "-", name or "").strip("-")[:40]
    parts = [time.strftime("%Y%m%d-%H%M%S"), slug, os.urandom(3).hex()]
    return Path("runs", "-".join(filter(None, parts))).absolute()


def open_run(directory: Path, resume_from: ResumeFrom, metadata: Record, options: MLflowOptions) -> Run:
    """Opens a run for this process to write. `metadata` holds the fields for its start record that the user gave."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"The run directory {directory} is a file.")
    log, uri, fields = directory / LOG_NAME, "", dict(metadata)

    def start_fields(before: Scan) -> Record:
        nonlocal uri
        fields["name"] = metadata.get("name") or before.metadata.get("name") or directory.name
        fields["tags"] = before.metadata.get("tags", {}) | metadata.get("tags", {})
        if not fields.get("experiment") and not before.metadata.get("experiment"):
            fields.update(chosen_experiment(options.tracking_uri))
        if options.enabled or options.tracking_uri is not None:
            uri = store_for_run(options.tracking_uri, before.metadata.get("tracking_uri"))
            fields.update(tracking_uri=public_uri(uri), workspace=workspace_for(uri, before.metadata))
        if options.enabled and before.started is None:
            fields.update(_adopt_assigned_run(metadata, fields, options))
        return {key: value for key, value in fields.items() if value}

    writer = open_log(log, resume_from, start_fields)
    try:
        replica = Replica(log, uri, options.timeout, fields.get("workspace")) if options.enabled else None
    except BaseException:
        writer.release()
        raise
    return Run(log, writer, replica)


def _open_at_url(url: str, resume_from: ResumeFrom, metadata: Record, options: MLflowOptions) -> Run:
    from reporters._bucket.writing import take_over

    directory, session = take_over(url, resumes=resume_from is not None)
    run = open_run(directory, resume_from, metadata, options)
    run._upload_through(url, session)
    return run


def _adopt_assigned_run(given: Record, fields: Record, options: MLflowOptions) -> Record:
    """Returns the fields that make MLFLOW_RUN_ID a process's first run, as MLflow does, unless the user placed it."""
    assigned = assigned_run_id(options.tracking_uri)
    if not assigned or any(given.get(key) for key in ("experiment", "mlflow_run_id", "parent_run_id", "parent_log")):
        return {}
    if _RANK_TAG in fields["tags"]:
        return {"parent_run_id": assigned}
    mark_taken(assigned)
    renamed = {"mlflow.runName": given["name"]} if given.get("name") else {}
    return {"adopted_run_id": assigned, "adopted_in": fields["tracking_uri"], "tags": fields["tags"] | renamed}


def _as_label(text: str | None, what: str) -> str | None:
    if text is not None:
        if not isinstance(text, str):
            raise TypeError(f"{what} must be a string, not {text!r}.")
        text = osc.plain_data({what: text})[what]
        if not 0 < len(text) <= _MAX_NAME_LENGTH:
            raise ValueError(f"{what} must have 1 to {_MAX_NAME_LENGTH} characters, not {len(text)}.")
    return text


def _parent_fields(parent: object) -> Record:
    if isinstance(parent, Run):
        return {"parent_log": str(parent._path)}
    if parent is not None and not isinstance(parent, str):
        raise TypeError(f"parent must be a Run or the id of an MLflow run, not a {type(parent).__name__}.")
    return {"parent_run_id": parent}


def start_run(
    directory: PathLike | None = None,
    *,
    experiment_name: str | None = None,
    run_name: str | None = None,
    params: object = None,
    tags: Mapping[str, object] | None = None,
    parent: Run | str | None = None,
    tracking_uri: PathLike | None = None,
    mlflow: bool = True,
    resume_from: ResumeFrom = None,
    per_worker: bool = False,
    mlflow_timeout: float = DEFAULT_TIMEOUT,
    mlflow_run_id: str | None = None,
    mlflow_thinning: bool | None = None,
) -> Run:
    """Opens a run, without waiting for MLflow. On a process that is not the chief, the run writes nothing.

    Args:
        directory: Where the log and the artifacts go: a path, or a URL such as "s3://bucket/run". By default it is a
            new directory under `runs/`.
        experiment_name: The MLflow experiment, which is created if need be.
        run_name: The run's name. By default it is the directory's.
        params: The run's settings: anything that `oscilloscope.plain_data` takes.
        tags: Labels for the MLflow run.
        parent: The run that this one is nested under in MLflow, or its MLflow id.
        tracking_uri: The MLflow store. By default it is the one that MLflow itself would use.
        mlflow: Whether to feed MLflow now. `sync` can do so later.
        resume_from: Continues the run in `directory`, from "last" or from a step, which supersedes later ones.
        per_worker: Whether every process of a job keeps a run of its own, in `directory/worker-<rank>`.
        mlflow_timeout: The seconds without progress after which `close` stops waiting for MLflow.
        mlflow_run_id: An MLflow run of your own to feed, whose name and status stay yours.
        mlflow_thinning: Whether MLflow gets only the extremes of long, crowded series, such as the layers'. The log
            keeps all, and `sync` delivers the rest. By default it is off, or as it was in a run that is resumed.

    Examples:
        >>> with reporters.start_run("runs/first", params={"rate": 0.1}, mlflow=False) as run:
        ...     run.report(1, "loss", 2.5)
        >>> stored = reporters.read_run("runs/first")
        >>> stored.status, stored.params, stored.series("loss")[1].tolist()
        ('finished', {'rate': 0.1}, [2.5])
    """
    check_run_id(mlflow_run_id, "mlflow_run_id")
    if mlflow_thinning is not None and not isinstance(mlflow_thinning, bool):
        raise TypeError(f"mlflow_thinning must be True or False, not {mlflow_thinning!r}.")
    if mlflow_run_id is not None and per_worker:
        raise ValueError("With per_worker, each process has an MLflow run of its own. Give yours as `parent`.")
    resume_from, options = as_resume_from(resume_from), MLflowOptions(tracking_uri, mlflow_timeout, mlflow)
    if directory is None and resume_from not in (None, 0):
        raise ValueError("resume_from needs the directory of the run to resume.")
    metadata: Record = {
        "name": _as_label(run_name, "run_name"),
        "experiment": _as_label(experiment_name, "experiment_name"),
        "tags": {key: str(value) for key, value in flatten(storable_params({} if tags is None else tags)).items()},
        "mlflow_run_id": mlflow_run_id,
        "thinning": None if mlflow_thinning is None else "on" if mlflow_thinning else "off",
        **_parent_fields(parent),
    }
    settings = None if params is None else storable_params(params)
    if (url := as_url(directory)) is not None:
        root = working_directory(url)
    else:
        root = new_directory(run_name) if directory is None else local_path(directory, "run directory")
    if mlflow:
        require_mlflow("start_run, unless mlflow=False,")
    process = osc.current_process()
    if url and resume_from == "last" and process.world_size > 1:
        raise ValueError(
            'The processes of a job may each see another "last" in a bucket. Pass the step of your checkpoint as '
            "resume_from, or 0 if there is none."
        )
    if per_worker:
        worker = f"worker-{process.rank}"
        metadata["name"] = f"{run_name or root.name}-{worker}"
        metadata["tags"] |= {_RANK_TAG: str(process.rank), "oscilloscope.world_size": str(process.world_size)}
        if url:
            run = _open_at_url(below(url, worker), resume_from, metadata, options)
        else:
            with opening_lock(root):
                last = last_step_of_job(root.glob(f"worker-*/{LOG_NAME}")) if resume_from == "last" else None
                run = open_run(root / worker, resume_from if last is None else last, metadata, options)
        run.per_worker = True
    elif not process.is_chief:
        run = Run(root / LOG_NAME, NullWriter(resume_step_of_chief(root / LOG_NAME, resume_from)))
        run._url = url
    elif url:
        run = _open_at_url(url, resume_from, metadata, options)
    else:
        with opening_lock(root):
            run = open_run(root, resume_from, metadata, options)
    if settings:
        run.report_params(settings)
    enclosing.add(run)
    return run
