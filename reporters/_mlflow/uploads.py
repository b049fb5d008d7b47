"""Uploads a run's artifacts to MLflow, on a thread, so that a slow upload holds up no point."""

import functools
import importlib
import importlib.util
import io
import math
import os
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from reporters._common.text import indented_json
from reporters._log.format import ARTIFACTS
from reporters._log.reader import LogReader
from reporters._mlflow.errors import Refusal, is_outage
from reporters._mlflow.remote_run import RemoteRun
from reporters._mlflow.report import report_of, wants_report
from reporters._mlflow.senders import TRIES, Sender
from reporters._mlflow.settings import served_artifacts
from reporters._views.plot import NothingToPlot, plot_runs

_SUMMARY = ("config.json", "overview.png")
# Where the system does not count what a process reads, an upload is taken to advance at this rate.
_ASSUMED_BYTES_PER_SECOND = 2**20
_LEAST_BYTES = 2**14


def _bytes_read() -> int | None:
    counters: object = getattr(psutil.Process(), "io_counters", tuple)()
    return getattr(counters, "read_chars", getattr(counters, "read_bytes", None))


def _upload_monitor(size: int) -> Callable[[], bool]:
    """Returns a function that tells whether an upload has advanced since its last call. Rereading is no advance."""
    began = time.monotonic()
    first = last = _bytes_read()

    def advances() -> bool:
        nonlocal last
        before, last = last, _bytes_read()
        if first is None or before is None or last is None:
            return time.monotonic() - began < size / _ASSUMED_BYTES_PER_SECOND
        return last - before > _LEAST_BYTES and before - first < TRIES * size

    return advances


class FileSender(Sender):
    """Uploads files on a thread of its own."""

    noun = "artifact"

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote)
        self._receipt, self._location = remote.receipt, str(remote.run.info.artifact_uri)
        self._thread = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        self._started: dict[str, float] = {}
        self._tried: set[str] = set()
        self._arrived: set[str] = set()
        self._cause = ""

    def _start(self, jobs: Mapping[str, Callable[[], None]], wake: bool = True) -> None:
        """Starts uploads, by name. With `wake`, the feeder's rest ends when they do."""
        self._job = self._thread.submit(self._run, jobs)
        if wake:
            self._job.add_done_callback(lambda _: self._link.wake())

    def _is_uploading(self) -> bool:
        """Returns whether the thread is at work, or raises the outage that it met."""
        if (job := self._job) is not None and job.done():
            self._job = None
            job.result()
        return self._job is not None

    def _forget(self, name: str) -> None:
        self._started.pop(name, None)
        self._tried.discard(name)
        self._arrived.discard(name)

    def _run(self, jobs: Mapping[str, Callable[[], None]]) -> None:
        """Runs uploads until an outage. The file that met it goes last the next time, in case it is the cause."""
        for name in sorted(jobs, key=lambda name: self._started.get(name, 0.0)):
            self._started[name] = time.monotonic()
            jobs[name]()

    def _upload(self, file: Path, name: str) -> bool:
        """Uploads a file, and returns False if it is refused."""
        self._link.send(uploading=name)
        for attempt in range(1, TRIES + 1):
            # Only the first try at a file counts as progress.
            advances = _upload_monitor(0 if name in self._tried else file.stat().st_size)
            self._tried.add(name)
            try:
                with self._link.slow_work(math.inf, advances):
                    self._repository.log_artifact(str(file), name.rpartition("/")[0] or None)
            except Exception as error:
                if is_outage(error):
                    raise
                if attempt == TRIES or type(error).__name__ == self._cause:
                    self._cause = type(error).__name__
                    self._refuse(name, error, topic=self._cause)
                    break
                time.sleep(0.1)
            else:
                self._link.send(progress=name not in self._arrived)
                self._arrived.add(name)
                break
        self._link.send(uploading=None)
        return name not in self.refused

    @functools.cached_property
    def _repository(self) -> Any:
        registry = importlib.import_module("mlflow.store.artifact.artifact_repository_registry")
        return registry.get_artifact_repository(self._artifact_uri())

    def _artifact_uri(self) -> str:
        """Returns where the artifacts go. A location that only a dashboard can resolve is resolved as it would."""
        uri, location = self._remote.store.uri, urllib.parse.urlsplit(self._location)
        if uri.startswith("databricks"):
            helpers = importlib.import_module("mlflow.utils.uri")
            return str(helpers.add_databricks_profile_info_to_artifact_uri(self._location, uri))
        if location.scheme != "mlflow-artifacts" or uri.startswith(("http:", "https:")):
            return self._location
        if (root := served_artifacts(uri)) is None or ".." in location.path.split("/"):
            raise Refusal(
                "its experiment keeps artifacts behind a tracking server. Use that server as the tracking_uri, or set "
                "MLFLOW_ARTIFACTS_DESTINATION to where it keeps them"
            )
        return root.rstrip("/") + location.path if "://" in root else os.path.abspath(root + location.path)


class ArtifactSender(FileSender):
    """Uploads the user's files and, at the end, the config and a plot. A refused file is tried again at the end."""

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote)
        self._uploaded: dict[str, float] = {}
        self._retried = self._summarized = False

    def send(self, finishing: bool) -> bool:
        try:
            if self._is_uploading():
                return True
        finally:
            if self._uploaded:
                self._receipt.artifacts |= dict(self._uploaded.popitem() for _ in range(len(self._uploaded)))
                self._remote.save_receipt()
        if finishing and not self._retried:
            self._retried = True
            self.refused.clear()
        logged = self._remote.scan.artifacts.items()
        new = {name: at for name, at in logged if self._receipt.artifacts.get(name) != at and name not in self.refused}
        jobs = {name: functools.partial(self._upload_logged, name, at) for name, at in new.items()}
        if finishing and self._needs_summary():
            jobs[""] = functools.partial(self._upload_summary)
        if jobs:
            self._start(jobs)
        return bool(jobs)

    def _needs_summary(self) -> bool:
        scan = self._remote.scan
        if scan.end is None or self._summarized or self._receipt.summarized == scan.end["time"]:
            return False
        return not self._remote.is_users_own or wants_report(scan.params)

    def refusals(self) -> list[str]:
        """Returns why files of the user's are missing. The summary is left out, since the log has it all."""
        return [text for name, text in self.refused.items() if name in self._remote.scan.artifacts]

    def _upload_logged(self, name: str, logged: float) -> None:
        folder = self._remote.scan.path.parent / ARTIFACTS
        file = folder / name
        # A log from elsewhere must not get other files of this machine uploaded.
        if not (file.is_file() and file.resolve().is_relative_to(folder.resolve())):
            self._link.warn(f"The artifact {name!r} is not in {folder}, and is not uploaded.")
        elif not self._upload(file, name):
            return
        self._uploaded[name] = logged

    def _upload_summary(self) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            outcomes = [self._upload(file, file.name) for file in self._summary_files(Path(scratch))]
        self._summarized = True
        if all(outcomes) and (end := self._remote.scan.end):
            self._receipt.summarized = end["time"]

    def _summary_files(self, folder: Path) -> Iterator[Path]:
        scan, (config, plot) = self._remote.scan, (folder / name for name in _SUMMARY)
        is_ours = not self._remote.is_users_own
        if is_ours and scan.params and config.name not in scan.artifacts:
            config.write_bytes(indented_json(scan.params) + b"\n")
            yield config
        has_points = self._receipt.mark or self._receipt.headline_mark
        if is_ours and has_points and plot.name not in scan.artifacts and self._overview is not None:
            plot.write_bytes(self._overview)
            yield plot
        # The user may have a report of their own there.
        is_free = is_ours and "report.html" not in scan.artifacts
        report = folder / ("report.html" if is_free else "oscilloscope-report.html")
        if wants_report(scan.params) and report.name not in scan.artifacts and self._report is not None:
            report.write_bytes(self._report)
            yield report

    @functools.cached_property
    def _report(self) -> bytes | None:
        log = self._remote.scan.path
        try:
            with self._link.slow_work():
                return report_of(log)
        except (RuntimeError, OSError) as error:
            self._link.warn(
                f"The report for MLflow could not be made: {error}. Try `oscilloscope report {log.parent}`."
            )
            return None

    @functools.cached_property
    def _overview(self) -> bytes | None:
        """The overview plot as a PNG, drawn once however often its upload is tried."""
        if not self._remote.scan.first_steps or importlib.util.find_spec("matplotlib") is None:
            return None
        try:
            with self._link.slow_work():
                image = io.BytesIO()
                plot_runs([LogReader(self._remote.scan.path)]).savefig(image, format="png")
                return image.getvalue()
        except NothingToPlot:
            return None
        except Exception as error:
            self._link.warn(f"The overview plot for MLflow could not be drawn: {error!r}")
            return None
