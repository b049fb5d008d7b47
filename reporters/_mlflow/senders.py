"""Sends a log's metrics, params, tags and status to MLflow."""

import abc
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import orjson

import oscilloscope as osc
from reporters._common.params import flatten
from reporters._log.format import Record
from reporters._mlflow.description import DESCRIPTION_TAG, with_alarms
from reporters._mlflow.errors import is_outage
from reporters._mlflow.keys import KeyMapper
from reporters._mlflow.lanes import Lane, MetricPoints
from reporters._mlflow.points import MetricPoint
from reporters._mlflow.remote_run import DIRECTORY_TAG, REWOUND_TAG, RemoteRun

_PARENT_TAG = "mlflow.parentRunId"
_PREDECESSOR_TAG = "oscilloscope.continues"
_MAX_TEXT = 6000
# A race with another client can look like a refusal, so only a repeated one is believed.
TRIES = 3
_MAX_NAMED = 10
# How long the headline series may keep the other senders waiting.
_HEADLINE_SECONDS = 1.0

# Each begins with its key.
_Item = TypeVar("_Item", MetricPoint, tuple[str, str])


class Sender(abc.ABC):
    """Delivers one kind of data to an MLflow run. Its failures hold up no other sender.

    Attributes:
        refused: For each key that the store has refused, a sentence that says why.
    """

    noun: str

    def __init__(self, remote: RemoteRun) -> None:
        self._remote = remote
        self._link = remote.link
        self.refused: dict[str, str] = {}

    @abc.abstractmethod
    def send(self, finishing: bool) -> bool:
        """Sends some of what MLflow lacks, and returns whether more is waiting."""

    def _refuse(self, key: str, error: Exception, topic: str | None = None) -> None:
        """Gives up on a key. Of the refusals that share a `topic`, the user hears the first."""
        text = f"MLflow refuses the {self.noun} {key!r} ({self._link.describe(error)})."
        self.refused[key] = text
        if topic is None:
            topic = key if len(self.refused) < _MAX_NAMED else ""
            text += "" if topic else f" Further {self.noun}s that it refuses are not named."
        self._link.send(progress=True, item_refused=(f"{self.noun} {topic}", text))


class _BatchSender(Sender, Generic[_Item]):
    """Sends batches. MLflow refuses a whole one for one bad item, so it is halved until that item is found."""

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote)
        self._sent: set[_Item] = set()  # Of a batch that an outage has interrupted.

    @abc.abstractmethod
    def _log(self, batch: Sequence[_Item]) -> None:
        """Makes one request."""

    def _send_batch(self, items: Sequence[_Item]) -> None:
        self._send_part(items)
        self._sent.clear()

    def _send_part(self, items: Sequence[_Item], tries: int = 1) -> None:
        if not (items := [item for item in items if item[0] not in self.refused and item not in self._sent]):
            return
        try:
            self._log(items)
        except Exception as error:
            if is_outage(error):
                raise
            failure = error
        else:
            self._sent.update(items)
            self._link.send(progress=True)
            return
        self._remote.check_writable()
        if len(items) > 1:
            self._send_part(items[: len(items) // 2])
            self._send_part(items[len(items) // 2 :])
        elif tries < TRIES:
            time.sleep(0.1)
            self._send_part(items, tries + 1)
        else:
            self._refuse(items[0][0], failure)


class MetricSender(_BatchSender[MetricPoint]):
    """Sends points, the headline series first.

    A refused key is tried again, from the start of the log, at the end and by each `sync`.

    Attributes:
        has_headline_points: Whether points of the headline series are waiting.
    """

    noun = "metric"

    def __init__(self, remote: RemoteRun, points: MetricPoints) -> None:
        super().__init__(remote)
        self._points = points
        self._retry_points: Lane | None = None
        self._retried = self.has_headline_points = False
        # Whether the store may hold points of a later batch, and for a file store, those that it does hold.
        self._may_repeat = points.thins or bool(remote.run.data.metrics)
        self._stored: dict[str, set[tuple[int, int]]] = {}

    def send(self, finishing: bool) -> bool:
        receipt, points = self._remote.receipt, self._points
        if self._retry_points is not None:
            if self._send_next(self._retry_points) or self._retry_points.queued:
                return True
            receipt.refused, self._retry_points = sorted(self.refused), None
            self._remote.save_receipt()
        if finishing and not self._retried:
            self._retried = True
            if receipt.refused:
                self.refused.clear()
                self._retry_points, self._may_repeat = points.replay(receipt.refused), True
                self.has_headline_points = True
                return True
        deadline = time.monotonic() + _HEADLINE_SECONDS
        while self._send_and_note(points.headline) and time.monotonic() < deadline:
            pass
        self.has_headline_points = points.headline.queued + points.headline.unread() > 0
        if not self.has_headline_points:
            self._send_and_note(points.crowded)
            if finishing:
                points.crowded.finish()
        return self.has_headline_points or points.crowded.is_behind

    def _send_and_note(self, lane: Lane) -> bool:
        receipt, has_sent = self._remote.receipt, self._send_next(lane)
        before = dataclasses.replace(receipt)
        self._points.note_in(receipt)
        receipt.refused = sorted({*receipt.refused, *self.refused})
        if receipt != before:
            self._remote.save_receipt()
        return has_sent

    def _send_next(self, lane: Lane) -> bool:
        with self._link.slow_work(advances=lane.has_advanced):
            offset, batch = lane.offset, lane.peek()
        if batch and not self._remote.scan.is_stale():
            self._send_batch(batch)
            lane.confirm(len(batch))
        elif batch:
            return False
        self._link.send(progress=bool(batch) or lane.offset > offset)
        return bool(batch)

    def _log(self, batch: Sequence[MetricPoint]) -> None:
        store = self._remote.store
        try:
            if self._may_repeat and store.uses_files():
                batch = [point for point in batch if self._is_new(point)]
            store.log_batch(metrics=batch)
        except Exception:
            self._may_repeat, self._stored = True, {}
            raise

    def _is_new(self, point: MetricPoint) -> bool:
        stored = self._stored_points(point[0])
        if is_new := point[2:] not in stored:
            stored.add(point[2:])
        return is_new

    def _stored_points(self, key: str) -> set[tuple[int, int]]:
        """Returns the time and step of each point that a file store has. Unlike others, it keeps duplicates."""
        if key not in self._stored:
            store = self._remote.store
            self._stored[key] = {(m.timestamp, m.step) for m in store.client.get_metric_history(store.run_id, key)}
        return self._stored[key]


class _TextSender(_BatchSender[tuple[str, str]]):
    """Sends params or tags, which are text by key.

    Attributes:
        stored: The texts that the store has.
    """

    def __init__(self, remote: RemoteRun, stored: Mapping[str, str]) -> None:
        super().__init__(remote)
        self.stored = dict(stored)
        self._keys = KeyMapper(remote.store)
        self._version: object = None  # Of what was last sent, so that nothing is compared until it changes.

    def _text(self, name: str, value: object) -> str:
        text = str(value).replace("\0", "\\0").encode(errors="backslashreplace").decode()  # PostgreSQL holds no NUL.
        if len(text) > _MAX_TEXT:
            self._link.warn(f"MLflow holds only the first {_MAX_TEXT:,} characters of {name!r}. The log has them all.")
        return text[:_MAX_TEXT]

    def _log(self, batch: Sequence[tuple[str, str]]) -> None:
        self._remote.store.log_batch(**{f"{self.noun}s": batch})
        self.stored.update(batch)


class ParamSender(_TextSender):
    noun = "param"

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote, remote.run.data.params)

    def send(self, finishing: bool) -> bool:
        if (version := self._remote.scan.params_version) != self._version:
            self._send_batch([(key, text) for _, key, text in self.texts() if key not in self.stored])
            self._version = version
        return False

    def texts(self) -> Iterator[tuple[str, str, str]]:
        """Yields the name, the key and the present text of each param."""
        for name, value in flatten(self._remote.scan.params).items():
            yield name, self._keys.key_for(name), self._text(name, value)


class TagSender(_TextSender):
    noun = "tag"

    def __init__(self, remote: RemoteRun, params: ParamSender) -> None:
        super().__init__(remote, remote.run.data.tags)
        self._params = params

    def send(self, finishing: bool) -> bool:
        remote, scan = self._remote, self._remote.scan
        if remote.receipt.previous and _PREDECESSOR_TAG not in self.stored and self._version is None:
            remote.retire_previous()
        version = (scan.sessions, len(scan.events), scan.params_version, len(self._params.stored), remote.parent_id())
        if version != self._version:
            texts = {self._keys.key_for(name): self._text(name, value) for name, value in self._tags()}
            texts |= self._description(texts.get(DESCRIPTION_TAG, ""))
            self._send_batch([(key, text) for key, text in texts.items() if self.stored.get(key) != text])
            self._version = version
        return False

    def _description(self, given: str) -> dict[str, str]:
        """Returns the description, if it is to list alarms or no longer does. The user may have edited it meanwhile."""
        stored = self.stored.get(DESCRIPTION_TAG, "")
        if (listed := with_alarms(stored, self._remote.scan.events)) == with_alarms(stored, []) == stored:
            return {}
        if listed != stored:
            listed = with_alarms(self._remote.fetch().data.tags.get(DESCRIPTION_TAG, given), self._remote.scan.events)
        return {DESCRIPTION_TAG: listed}

    def _tags(self) -> Iterator[tuple[str, object]]:
        remote, scan = self._remote, self._remote.scan
        yield from scan.metadata.get("tags", {}).items()
        yield DIRECTORY_TAG, scan.path.parent
        if scan.rewinds:  # In MLflow too, since a receipt can be lost.
            yield REWOUND_TAG, repr(scan.rewinds[-1][2])
        if remote.receipt.previous:
            yield _PREDECESSOR_TAG, remote.receipt.previous
        if parent := remote.parent_id():
            yield _PARENT_TAG, parent
        by_name: dict[str, list[Record]] = {}
        for event in scan.events:
            by_name.setdefault(event["name"], []).append(event)
        for name, events in by_name.items():
            summary = {"step": events[-1]["step"], "count": len(events), "details": events[-1]["details"]}
            yield f"events/{name}", orjson.dumps(osc.encode_value(summary)).decode()
        for name, key, text in self._params.texts():
            if changed := self._params.stored.get(key, text) != text:
                self._link.warn(f"MLflow cannot change the param {name!r}. Its new value is the tag 'changed/{name}'.")
            if changed or f"changed/{key}" in self.stored:
                yield f"changed/{name}", text


class StatusSender(Sender):
    noun = "status"

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(remote)
        self._ended = False

    def send(self, finishing: bool) -> bool:
        remote = self._remote
        if not finishing and remote.scan.end is None:
            remote.set_status("running")
        elif finishing and not self._ended:
            self._link.send(progress=remote.set_status(remote.scan.status()))
            self._ended = True
        return False
