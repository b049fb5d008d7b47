"""The main loop of the feeder: the process that follows a log and copies it to MLflow."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import filelock
import orjson

from reporters._log.index.summary import scan_log
from reporters._log.scan import Scan
from reporters._mlflow.errors import Refusal
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.messages import Job
from reporters._mlflow.parent_link import ParentLink
from reporters._mlflow.receipt import receipts_path
from reporters._mlflow.remote_run import RemoteRun
from reporters._mlflow.retries import Backoff, SenderGroup
from reporters._mlflow.store import Store

_INTERVAL = 1.0
_REST_PER_SECOND_OF_WORK = 4
_MAX_REST = 3.0
_REQUEST_SECONDS = 8
# A scheduler signals every process of a job, and this one must outlast the training process.
_IGNORED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")


class Feeder:
    """Reads what the log has gained, sends it and rests, until it is told to finish and nothing is left."""

    def __init__(self, job: Job, link: ParentLink) -> None:
        self._job, self._link = job, link
        self._scan = Scan(Path(job["log"]), quiet=True)
        self._user_timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT")

    def run(self) -> None:
        try:
            with self._link.slow_work():
                store = Store(self._job["uri"], self._link)
                self._scan = scan_log(self._scan.path, quiet=True)
            self._link.send(progress=True)
            with self._lock_log():
                self._feed(store)
        except Exception as error:
            self._link.send(run_refused=self._link.describe(error))

    def _lock_log(self) -> contextlib.AbstractContextManager[object]:
        """Waits until no other feeder has this log. Meanwhile, that one's progress counts as ours."""
        lock = filelock.FileLock(self._scan.path.with_name(".mlflow.lock"))
        receipts, written = receipts_path(self._scan.path), None
        while True:
            with contextlib.suppress(filelock.Timeout):
                return lock.acquire(timeout=0.2)
            if self._job["sync"] and self._scan.advance().status() == "running":
                raise Refusal("the run is still training, and delivers itself")
            with contextlib.suppress(FileNotFoundError):
                before, written = written, receipts.read_bytes()
                self._link.send(progress=before != written)
            self._link.send(outage="another process is delivering this run" if self._link.finishing else None)
            self._link.sleep(0)

    def _set_request_timeout(self, failures: int) -> None:
        # Short limits notice soon that a server is back; the long ones between them let a slow server through.
        seconds = _REQUEST_SECONDS * 2 ** min(failures // 2, 4) if failures % 4 == 3 else _REQUEST_SECONDS
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = self._user_timeout or str(seconds)

    def _feed(self, store: Store) -> None:
        link, backoff = self._link, Backoff()
        remote = RemoteRun(self._scan, store, link)
        points, senders = self._points_left(remote), None
        sessions, finishing = self._scan.sessions, False
        while True:
            began, id_request = time.monotonic(), link.id_request
            # A run that is still being written, and faster than MLflow takes it, would never let `sync` end.
            reads_on, finishing = not finishing or link.orphaned, link.finishing
            try:
                if self._scan.is_stale():
                    remote = RemoteRun(self._rescan(), store, link, remote.receipt)
                    points, senders = self._points_left(remote), None
                elif reads_on:
                    self._scan.advance()
            except FileNotFoundError:
                link.sleep(_INTERVAL)  # The writer puts a log back that was removed.
                continue
            if link.orphaned and self._scan.sessions != sessions:
                return  # The run was resumed, and has a feeder of its own.
            try:
                self._set_request_timeout(max(backoff.failures, senders.failures if senders else 0))
                if senders is None or backoff.failures:
                    with link.slow_work() if senders is None and not backoff.failures else contextlib.nullcontext():
                        link.send(waiting=points.waiting())
                if senders is None or remote.was_rewound:
                    known = remote.receipt.run_id
                    remote.attach()
                    link.send(progress=remote.receipt.run_id != known)
                    points = self._points_left(remote)
                    senders = SenderGroup(remote, points)
                elif backoff.failures:
                    remote.fetch()
                link.send(run_id=(remote.receipt.run_id, id_request))
                senders.send(finishing)
                link.send(waiting=points.waiting())
                if finishing and senders.is_done:
                    senders.finish()
                    return
            except Exception as error:
                backoff.failed(error, link)
                if backoff.is_refused:
                    raise
                link.sleep(backoff.not_before - time.monotonic())
                continue
            backoff.succeeded()
            rest = min(_REST_PER_SECOND_OF_WORK * (time.monotonic() - began), _MAX_REST)
            if link.finishing:
                link.sleep(0 if senders.has_points or not finishing else 0.05)
            else:
                link.sleep(rest if senders.has_points else max(rest, _INTERVAL))

    def _rescan(self) -> Scan:
        """Reads a log that was edited or restored again from its start."""
        with self._link.slow_work():
            scan = scan_log(self._scan.path, quiet=True)
        if scan.metadata.get("id") not in (None, self._scan.metadata.get("id")):
            raise Refusal(f"{scan.path} now holds another run")
        self._scan = scan
        return scan

    def _points_left(self, remote: RemoteRun) -> MetricPoints:
        thins = self._scan.metadata.get("thinning") == "on" and not self._job["sync"]
        with self._link.slow_work():
            return MetricPoints(self._scan, remote.receipt, self._link.warn, remote.store, thins=thins)


def main() -> None:
    for name in _IGNORED_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    output = os.dup(1)
    os.dup2(2, 1)  # MLflow prints links.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.pop("MLFLOW_ENABLE_ASYNC_LOGGING", None)
    job: Job = orjson.loads(sys.stdin.buffer.readline())
    os.environ["MLFLOW_TRACKING_URI"] = job["uri"]  # Some artifact stores look here, whatever their client was told.
    Feeder(job, ParentLink(job, output)).run()
    os._exit(0)  # The listening thread holds standard input, which an orderly exit would wait for.
