"""Runs the senders of one MLflow run, and retries each with exponential backoff."""

import dataclasses
import random
import time

from reporters._mlflow.errors import is_refusal
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.media_sender import MediaSender
from reporters._mlflow.parent_link import ParentLink
from reporters._mlflow.remote_run import RemoteRun
from reporters._mlflow.senders import TRIES, MetricSender, ParamSender, Sender, StatusSender, TagSender
from reporters._mlflow.uploads import ArtifactSender, FileSender
from reporters._mlflow.view_sender import ViewSender

_MAX_PAUSE = 5.0
_MAX_PAUSE_WHEN_FINISHING = 0.5


@dataclasses.dataclass
class Backoff:
    """Counts the failures in a row of one request, and says when to try it again."""

    failures: int = 0
    refusals: int = 0
    not_before: float = 0.0
    cause: str = ""

    def failed(self, error: Exception, link: ParentLink) -> None:
        """Counts a failure, sets the time of the next try, and reports an outage."""
        self.failures, self.refusals = self.failures + 1, self.refusals + 1 if is_refusal(error) else 0
        longest = _MAX_PAUSE_WHEN_FINISHING if link.finishing else _MAX_PAUSE
        self.not_before = time.monotonic() + min(0.2 * 2 ** min(self.failures, 8), longest) * random.uniform(0.5, 1)
        self.cause = link.describe(error)
        if not self.refusals:
            link.send(outage=self.cause)

    def succeeded(self) -> None:
        self.failures = self.refusals = 0

    @property
    def is_refused(self) -> bool:
        return self.refusals >= TRIES


class SenderGroup:
    """The senders of one MLflow run. One that fails waits for its own next try, and the others go on."""

    def __init__(self, remote: RemoteRun, points: MetricPoints) -> None:
        self._remote, self._link = remote, remote.link
        params = ParamSender(remote)
        self._metrics, self._tags = MetricSender(remote, points), TagSender(remote, params)
        self._status, self._artifacts = StatusSender(remote), ArtifactSender(remote)
        self._batched: list[Sender] = [self._metrics, params, self._tags]
        self._media = MediaSender(remote)
        self._later = [self._media, ViewSender(remote, points, self._media.images), self._status, self._artifacts]
        self._backoffs = {sender: Backoff() for sender in (*self._batched, *self._later)}
        self._busy: set[Sender] = set()

    @property
    def has_points(self) -> bool:
        """Whether points are waiting that the store would take now."""
        return self._metrics in self._busy and not self._backoffs[self._metrics].failures

    @property
    def failures(self) -> int:
        """The most times in a row that a sender has failed."""
        return max(backoff.failures for backoff in self._backoffs.values())

    @property
    def is_done(self) -> bool:
        return not self._busy and all(backoff.is_refused or not backoff.failures for backoff in self._backoffs.values())

    def send(self, finishing: bool) -> None:
        """Runs each sender once. Raises if the store itself is down, or refuses the run."""
        for sender in self._batched:
            self._try(sender, finishing)
        # The summary comes after the points, and the final status after the headline's, unless those are held up.
        for sender in self._later:
            waits = self.has_points and (sender is not self._status or self._metrics.has_headline_points)
            self._try(sender, finishing and not waits)
        failing = [backoff for backoff in self._backoffs.values() if backoff.failures and not backoff.is_refused]
        self._link.send(outage=next((backoff.cause for backoff in failing if not backoff.refusals), None))

    def _try(self, sender: Sender, finishing: bool) -> None:
        backoff = self._backoffs[sender]
        if backoff.failures and (time.monotonic() < backoff.not_before or (finishing and backoff.refusals > TRIES)):
            return
        try:
            is_busy = sender.send(finishing)
        except Exception as error:
            self._busy.discard(sender)
            backoff.failed(error, self._link)
        else:
            (self._busy.add if is_busy else self._busy.discard)(sender)
            if not (is_busy and isinstance(sender, FileSender)):  # An upload that is under way may yet fail.
                backoff.succeeded()
            return
        if finishing and sender is not self._status:
            self._try(self._status, finishing)  # The next sender may hang too, and the wait for them all is limited.
        self._remote.fetch()
        if backoff.is_refused:
            self._link.send(item_refused=(backoff.cause, self._refusal_of(sender)))

    def _refusal_of(self, sender: Sender) -> str:
        what = sender.noun if sender is self._status else f"{sender.noun}s"
        return f"MLflow refuses the run's {what} ({self._backoffs[sender].cause})."

    def finish(self) -> None:
        """Tags the run with its parent, if that is still to come, and reports that the delivery is done."""
        with self._link.slow_work(self._link.timeout):
            deadline = time.monotonic() + self._link.timeout
            while self._remote.parent_is_pending() and time.monotonic() < deadline:
                time.sleep(0.5)
        self._try(self._tags, True)
        refusals = [self._refusal_of(sender) for sender, backoff in self._backoffs.items() if backoff.is_refused]
        refusals += [text for sender in (*self._batched, self._media) for text in sender.refused.values()]
        refusals += self._artifacts.refusals()
        self._remote.save_receipt()
        self._link.send(done=refusals[:3])
