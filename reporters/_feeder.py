"""The main loop of the process that follows a log and feeds MLflow.

It reads its job, and later orders, as JSON lines on standard input, and answers on standard output.
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import orjson
import psutil

import oscilloscope as osc
from reporters import _sqlite
from reporters._credentials import public_uri, scrubbed
from reporters._delivery import Delivery, Refusal
from reporters._points import BATCH
from reporters._receipt import receipts_path
from reporters._scan import Scan
from reporters._stores import sqlite_file

_INTERVAL = 1.0
_REST_PER_SECOND_OF_WORK = 4
_MAX_PAUSE = 5.0
_MAX_LOCAL_SECONDS = 600
_REQUEST_SECONDS = 8
_MAX_REFUSALS = 3
_REFUSALS = {
    "BAD_REQUEST",
    "CUSTOMER_UNAUTHORIZED",
    "INVALID_PARAMETER_VALUE",
    "INVALID_STATE",
    "PERMISSION_DENIED",
    "RESOURCE_DOES_NOT_EXIST",
    "UNAUTHENTICATED",
}


def _is_refusal(error: Exception) -> bool:
    """Whether waiting cannot help."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    code = getattr(error, "error_code", None)
    return code in _REFUSALS or status in (400, 401, 403, 413) or isinstance(error, Refusal | ImportError)


class Feeder:
    def __init__(self, job: dict[str, Any], answers: int) -> None:
        self._job = job
        self._answers = answers
        self._scan = Scan(Path(job["log"]), quiet=True)
        self._store = public_uri(job["uri"])
        self._wake = threading.Event()
        self._finishing: bool = job["finish"]
        self._orphaned = self._hung_up = False
        self._progressed = time.monotonic()
        self._local_until = 0.0
        self._uploading = self._opened_before = False
        self._saying = threading.Lock()
        self._user_timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT")

    def _say(self, **message: Any) -> None:
        if message.get("progress"):
            self._progressed = time.monotonic()
        with self._saying, contextlib.suppress(BrokenPipeError):
            os.write(self._answers, b"\n" + orjson.dumps(message) + b"\n")

    def _warn(self, text: str) -> None:
        self._say(warning=text)

    def _explain(self, error: Exception) -> str:
        text = " ".join(scrubbed(str(error) or repr(error), self._job["uri"]).split())
        return text if len(text) <= 300 else f"{text[:120]} ... {text[-170:]}"

    @contextlib.contextmanager
    def _local(self) -> Iterator[None]:
        self._local_until = time.monotonic() + _MAX_LOCAL_SECONDS
        try:
            yield
        finally:
            self._local_until = 0.0
            self._say(progress=True)

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            self._finishing |= "finish" in orjson.loads(line)
            self._wake.set()
        self._hung_up = True

    def _watch(self) -> None:
        """Vouches for slow work, and sees to it that a feeder whose parent was killed does not live on."""
        parent, process, read = self._job["parent"] if os.name == "posix" else os.getppid(), psutil.Process(), 0
        while True:
            before, read = read, getattr(getattr(process, "io_counters", tuple)(), "read_chars", 0)
            if time.monotonic() < self._local_until or (self._uploading and read - before > 2**14):
                self._say(progress=True)
            # A child that the parent forked keeps the pipe open.
            if not self._orphaned and (self._hung_up or os.getppid() != parent):
                self._orphaned = self._finishing = True
                self._progressed = time.monotonic()
                self._wake.set()
            if self._orphaned and time.monotonic() - self._progressed > max(self._job["timeout"], _INTERVAL):
                os._exit(1)
            time.sleep(min(0.5, max(self._job["timeout"] / 4, 0.02)))

    def _pause(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _take_turn(self, lock: filelock.BaseFileLock) -> None:
        """Waits while another process feeds from this log, whose progress is as good as ours."""
        receipts, changed = receipts_path(self._scan.path), None
        while True:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
                return
            if self._job["sync"] and self._scan.advance().status() == "running":
                raise Refusal("the run is still training, and delivers itself")
            before, changed = changed, receipts.exists() and receipts.stat().st_mtime_ns
            problem = {"trouble": "another process is delivering this run"} if self._finishing else {}
            self._say(progress=before != changed, **problem)

    def run(self) -> None:
        try:
            with self._local():
                for target in (self._listen, self._watch):
                    threading.Thread(target=target, daemon=True).start()
                self._scan.advance()
                mlflow = osc.require("mlflow", "mlflow", "An MLflow replica")
            lock = filelock.FileLock(self._scan.path.with_name(".mlflow.lock"))
            self._take_turn(lock)
            self._feed(mlflow)
        except Exception as error:
            self._say(refused=self._explain(error))

    def _connect(self, mlflow: Any) -> Any:
        if (file := sqlite_file(self._job["uri"])) is None:
            return mlflow.MlflowClient(self._job["uri"])
        # Only once, or a store that always fails would pass for one that is always making progress.
        with contextlib.nullcontext() if self._opened_before else self._local():
            self._opened_before = True
            _sqlite.prepare(file)
            return mlflow.MlflowClient(self._job["uri"])

    def _limit_requests(self, failures: int) -> None:
        # Short limits notice soon that a server is back; the long ones between them let a slow server through.
        seconds = _REQUEST_SECONDS * 2 ** min(failures // 2, 4) if failures % 4 == 3 else _REQUEST_SECONDS
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = self._user_timeout or str(seconds)

    def _feed(self, mlflow: Any) -> None:
        scan = self._scan
        delivery = Delivery(scan, self._store, lambda: self._connect(mlflow), self._warn, self._local)
        sessions, failures, refusals, attached = scan.sessions, 0, 0, False
        while True:
            began, finishing = time.monotonic(), self._finishing
            scan.advance()
            if self._orphaned and scan.sessions != sessions:
                return  # The run was resumed, and has a feeder of its own.
            try:
                self._say(waiting=delivery.points.waiting())
                if not attached or delivery.was_rewound:
                    self._limit_requests(failures)
                    known = delivery.receipt.run_id
                    delivery.attach()
                    self._say(progress=delivery.receipt.run_id != known)
                    attached = True
                self._say(run_id=delivery.receipt.run_id, seen=scan.offset)
                more = self._deliver_some(delivery, finishing)
                if finishing and not more:
                    self._conclude(delivery)
                    return
            except Exception as error:
                # A race with another client can look like a refusal, so only a repeated one is believed.
                failures, refusals, attached = failures + 1, refusals + 1 if _is_refusal(error) else 0, False
                if refusals == _MAX_REFUSALS:
                    raise
                if not refusals:
                    self._say(trouble=self._explain(error))
                longest = 0.5 if self._finishing else _MAX_PAUSE
                self._pause(min(0.2 * 2 ** min(failures, 8), longest) * random.uniform(0.5, 1))
                continue
            failures = refusals = 0
            self._say(progress=more, trouble=None)
            if not self._finishing:
                rest = min(_REST_PER_SECOND_OF_WORK * (time.monotonic() - began), _MAX_PAUSE)
                self._pause(rest if more else max(rest, _INTERVAL))

    def _deliver_some(self, delivery: Delivery, finishing: bool) -> bool:
        """True if more may be waiting."""
        if not finishing and self._scan.end is None:
            delivery.set_status("running")
        sent = delivery.send_points()
        if sent:
            self._say(progress=True, waiting=delivery.points.waiting())
        delivery.describe()
        if sent == BATCH and finishing:
            return True
        self._uploading = True
        try:
            return delivery.send_artifact() or sent == BATCH
        finally:
            self._uploading = False

    def _conclude(self, delivery: Delivery) -> None:
        delivery.set_status(self._scan.status())
        self._say(progress=True)
        delivery.summarize()
        with self._local():
            deadline = time.monotonic() + 60
            while delivery.parent_is_pending() and time.monotonic() < deadline:
                time.sleep(0.5)
        delivery.describe()
        self._say(done=True)


def main() -> None:
    # A scheduler signals every process of a job, and this one must outlast the training process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # MLflow prints links.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.pop("MLFLOW_ENABLE_ASYNC_LOGGING", None)
    job = orjson.loads(sys.stdin.buffer.readline())
    os.environ["MLFLOW_TRACKING_URI"] = job["uri"]  # Some artifact stores look here, whatever their client was told.
    Feeder(job, answers).run()
    os._exit(0)  # The listening thread holds standard input, which an orderly exit would wait for.
