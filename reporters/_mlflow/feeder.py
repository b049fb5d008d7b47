"""The main loop of the process that follows a log and feeds MLflow."""

import contextlib
import dataclasses
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

import filelock
import orjson

from reporters._log.scan import Scan
from reporters._mlflow.channels import TRIES, Channel, Metrics, Params, Tags
from reporters._mlflow.delivery import Delivery
from reporters._mlflow.errors import Refusal, is_refusal
from reporters._mlflow.feeder_link import Link
from reporters._mlflow.points import MetricPoints
from reporters._mlflow.receipt import receipts_path
from reporters._mlflow.store import Store
from reporters._mlflow.uploads import Artifacts

_INTERVAL = 1.0
_REST_PER_SECOND_OF_WORK = 4
_MAX_PAUSE = 5.0
_MAX_PAUSE_WHEN_FINISHING = 0.5
_REQUEST_SECONDS = 8
# A scheduler signals every process of a job, and this one must outlast the training process.
_IGNORED_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")


@dataclasses.dataclass
class _Retry:
    """The failures in a row of one thing, and when to try it again."""

    failures: int = 0
    refusals: int = 0
    not_before: float = 0.0
    cause: str = ""

    def failed(self, error: Exception, link: Link) -> None:
        self.failures, self.refusals = self.failures + 1, self.refusals + 1 if is_refusal(error) else 0
        longest = _MAX_PAUSE_WHEN_FINISHING if link.finishing else _MAX_PAUSE
        self.not_before = time.monotonic() + min(0.2 * 2 ** min(self.failures, 8), longest) * random.uniform(0.5, 1)
        self.cause = link.explain(error)

    def succeeded(self) -> None:
        self.failures = self.refusals = 0

    @property
    def is_refused(self) -> bool:
        return self.refusals >= TRIES


class _Status(Channel):
    noun = "status"

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._ended = False

    def send(self, finishing: bool) -> bool:
        delivery = self._delivery
        if not finishing and delivery.scan.end is None:
            delivery.set_status("running")
        elif finishing and not self._ended:
            self._link.say(progress=delivery.set_status(delivery.scan.status()))
            self._ended = True
        return False


class _Channels:
    """All that goes to one MLflow run. A channel that fails waits for its own next try, and the others go on."""

    def __init__(self, delivery: Delivery, points: MetricPoints) -> None:
        self._delivery, self._link = delivery, delivery.link
        params = Params(delivery)
        self._metrics, self._status, self._artifacts = Metrics(delivery, points), _Status(delivery), Artifacts(delivery)
        self._tags = Tags(delivery, params)
        self._batched: list[Channel] = [self._metrics, params, self._tags]
        self._retries = {channel: _Retry() for channel in (*self._batched, self._status, self._artifacts)}
        self._busy: set[Channel] = set()

    @property
    def has_points(self) -> bool:
        """Whether points are waiting that the store would take now."""
        return self._metrics in self._busy and not self._retries[self._metrics].failures

    @property
    def failures(self) -> int:
        """The most times in a row that a channel has failed."""
        return max(retry.failures for retry in self._retries.values())

    @property
    def is_done(self) -> bool:
        return not self._busy and all(retry.is_refused or not retry.failures for retry in self._retries.values())

    def send(self, finishing: bool) -> None:
        """Gives each channel a turn. Raises if the store itself is away, or refuses the run."""
        for channel in self._batched:
            self._try(channel, finishing)
        # The final status and the summary come after the points, unless those are held up.
        for channel in (self._status, self._artifacts):
            self._try(channel, finishing and not self.has_points)
        failing = [retry for retry in self._retries.values() if retry.failures and not retry.is_refused]
        self._link.say(trouble=next((retry.cause for retry in failing if not retry.refusals), None))

    def _try(self, channel: Channel, finishing: bool) -> None:
        retry = self._retries[channel]
        if retry.failures and (time.monotonic() < retry.not_before or (finishing and retry.refusals > TRIES)):
            return
        try:
            (self._busy.add if channel.send(finishing) else self._busy.discard)(channel)
        except Exception as error:
            self._busy.discard(channel)
            retry.failed(error, self._link)
        else:
            if channel not in self._busy or channel is not self._artifacts:
                retry.succeeded()
            return
        if not retry.refusals:
            self._link.say(trouble=retry.cause)
        if finishing and channel is not self._status:
            self._try(self._status, finishing)  # The next channel may hang too, and the wait for them all is limited.
        self._delivery.fetch()
        if retry.is_refused:
            self._link.say(missing=self._refusal_of(channel), topic=retry.cause)

    def _refusal_of(self, channel: Channel) -> str:
        what = channel.noun if channel is self._status else f"{channel.noun}s"
        return f"MLflow refuses the run's {what} ({self._retries[channel].cause})."

    def conclude(self) -> None:
        with self._link.working(self._link.timeout):
            deadline = time.monotonic() + self._link.timeout
            while self._delivery.parent_is_pending() and time.monotonic() < deadline:
                time.sleep(0.5)
        self._try(self._tags, True)
        left = [self._refusal_of(channel) for channel, retry in self._retries.items() if retry.is_refused]
        left += [text for channel in self._batched for text in channel.refused.values()] + self._artifacts.left()
        self._delivery.save()
        self._link.say(done=True, left=left[:3])


class Feeder:
    def __init__(self, job: dict[str, Any], link: Link) -> None:
        self._job, self._link = job, link
        self._scan = Scan(Path(job["log"]), quiet=True)
        self._user_timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT")

    def run(self) -> None:
        try:
            with self._link.working():
                store = Store(self._job["uri"], self._link)
                self._scan.advance()
            self._link.say(progress=True)
            with self._turn():
                self._feed(store)
        except Exception as error:
            self._link.say(refused=self._link.explain(error))

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        """Waits while another process feeds from this log, whose progress is as good as ours."""
        lock = filelock.FileLock(self._scan.path.with_name(".mlflow.lock"))
        receipts, written = receipts_path(self._scan.path), None
        while True:
            with contextlib.suppress(filelock.Timeout):
                return lock.acquire(timeout=0.2)
            if self._job["sync"] and self._scan.advance().status() == "running":
                raise Refusal("the run is still training, and delivers itself")
            with contextlib.suppress(FileNotFoundError):
                before, written = written, receipts.read_bytes()
                self._link.say(progress=before != written)
            self._link.say(trouble="another process is delivering this run" if self._link.finishing else None)
            self._link.pause(0)

    def _limit_requests(self, failures: int) -> None:
        # Short limits notice soon that a server is back; the long ones between them let a slow server through.
        seconds = _REQUEST_SECONDS * 2 ** min(failures // 2, 4) if failures % 4 == 3 else _REQUEST_SECONDS
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = self._user_timeout or str(seconds)

    def _feed(self, store: Store) -> None:
        link, retry = self._link, _Retry()
        delivery = Delivery(self._scan, store, link)
        points, channels = self._points_left(delivery), None
        sessions, finishing = self._scan.sessions, False
        while True:
            began, question = time.monotonic(), link.question
            # A run that is still being written, and faster than MLflow takes it, would never let `sync` end.
            follows, finishing = not finishing or link.orphaned, link.finishing
            try:
                if self._scan.is_stale():
                    delivery = Delivery(self._read_again(), store, link, delivery.receipt)
                    points, channels = self._points_left(delivery), None
                elif follows:
                    self._scan.advance()
            except FileNotFoundError:
                link.pause(_INTERVAL)  # The writer puts a log back that was removed.
                continue
            if link.orphaned and self._scan.sessions != sessions:
                return  # The run was resumed, and has a feeder of its own.
            try:
                self._limit_requests(max(retry.failures, channels.failures if channels else 0))
                link.say(waiting=points.waiting())
                if channels is None or delivery.was_rewound:
                    known = delivery.receipt.run_id
                    delivery.attach()
                    link.say(progress=delivery.receipt.run_id != known)
                    points = self._points_left(delivery)
                    channels = _Channels(delivery, points)
                elif retry.failures:
                    delivery.fetch()
                link.say(run_id=delivery.receipt.run_id, answer=question)
                channels.send(finishing)
                if finishing and channels.is_done:
                    channels.conclude()
                    return
            except Exception as error:
                retry.failed(error, link)
                if retry.is_refused:
                    raise
                if not retry.refusals:
                    link.say(trouble=retry.cause)
                link.pause(retry.not_before - time.monotonic())
                continue
            retry.succeeded()
            rest = min(_REST_PER_SECOND_OF_WORK * (time.monotonic() - began), _MAX_PAUSE)
            if link.finishing:
                link.pause(0 if channels.has_points or not finishing else 0.05)
            else:
                link.pause(rest if channels.has_points else max(rest, _INTERVAL))

    def _read_again(self) -> Scan:
        """Starts afresh on a log that was edited or put back."""
        with self._link.working():
            scan = Scan(self._scan.path, quiet=True).advance()
        if scan.about.get("id") not in (None, self._scan.about.get("id")):
            raise Refusal(f"{scan.path} now holds another run")
        self._scan = scan
        return scan

    def _points_left(self, delivery: Delivery) -> MetricPoints:
        with self._link.working():
            points = MetricPoints(self._scan, delivery.receipt.mark, self._link.warn, delivery.store)
            points.waiting()
        return points


def main() -> None:
    for name in _IGNORED_SIGNALS:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.dup(1)
    os.dup2(2, 1)  # MLflow prints links.
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    os.environ.pop("MLFLOW_ENABLE_ASYNC_LOGGING", None)
    job = orjson.loads(sys.stdin.buffer.readline())
    os.environ["MLFLOW_TRACKING_URI"] = job["uri"]  # Some artifact stores look here, whatever their client was told.
    Feeder(job, Link(job, answers)).run()
    os._exit(0)  # The listening thread holds standard input, which an orderly exit would wait for.
