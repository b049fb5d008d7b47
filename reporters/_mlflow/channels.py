"""Sends a log's metrics, params and tags to MLflow, each apart from the others."""

import abc
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

import oscilloscope as osc
from reporters._common.params import flatten
from reporters._mlflow.delivery import DIRECTORY_TAG, REWOUND_TAG, Delivery
from reporters._mlflow.errors import is_outage
from reporters._mlflow.keys import Keys
from reporters._mlflow.points import MetricPoint, MetricPoints

_PARENT_TAG = "mlflow.parentRunId"
_PREDECESSOR_TAG = "oscilloscope.continues"
_MAX_TEXT = 6000
# A race with another client can look like a refusal, so only a repeated one is believed.
TRIES = 3
_MAX_NAMED = 10

# A key, and what goes with it.
_Item = tuple[Any, ...]


class Channel(abc.ABC):
    """One kind of thing that goes to an MLflow run. Its failures hold up no other channel.

    Attributes:
        refused: For each key that the store has refused, a sentence that says why.
    """

    noun: str

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._link = delivery.link
        self.refused: dict[str, str] = {}

    @abc.abstractmethod
    def send(self, finishing: bool) -> bool:
        """Sends some of what MLflow lacks. True if more is waiting."""

    def _refuse(self, key: str, error: Exception, topic: str | None = None) -> None:
        """Gives a key up. Of the refusals that share a `topic`, the user hears the first."""
        text = f"MLflow refuses the {self.noun} {key!r} ({self._link.explain(error)})."
        self.refused[key] = text
        if topic is None:
            topic = key if len(self.refused) < _MAX_NAMED else ""
            text += "" if topic else f" Further {self.noun}s that it refuses are not named."
        self._link.say(progress=True, missing=text, topic=f"{self.noun} {topic}")


class _Batched(Channel):
    """MLflow refuses a whole batch for one bad entry, so a batch that fails is halved until the entry is found."""

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery)
        self._sent: set[_Item] = set()

    def _send_batch(self, items: Sequence[_Item], log: Callable[[Sequence[Any]], object]) -> None:
        self._send_part(items, log, 1)
        self._sent.clear()

    def _send_part(self, items: Sequence[_Item], log: Callable[[Sequence[Any]], object], tries: int) -> None:
        if not (items := [item for item in items if item[0] not in self.refused and item not in self._sent]):
            return
        try:
            log(items)
        except Exception as error:
            if is_outage(error):
                raise
            failure = error
        else:
            self._sent.update(items)
            self._link.say(progress=True)
            return
        self._delivery.check_writable()
        if len(items) > 1:
            self._send_part(items[: len(items) // 2], log, 1)
            self._send_part(items[len(items) // 2 :], log, 1)
        elif tries < TRIES:
            time.sleep(0.1)
            self._send_part(items, log, tries + 1)
        else:
            self._refuse(items[0][0], failure)


class Metrics(_Batched):
    """A key that was refused is tried again, from the start of the log, when the run ends and by each `sync`."""

    noun = "metric"

    def __init__(self, delivery: Delivery, points: MetricPoints) -> None:
        super().__init__(delivery)
        self._points = points
        self._second_try: MetricPoints | None = None
        self._retried = False
        # Whether the store may hold points of the next batch, and for a file store, those that it does hold.
        self._in_doubt = bool(delivery.run.data.metrics)
        self._held: dict[str, set[tuple[int, int]]] = {}

    def send(self, finishing: bool) -> bool:
        receipt = self._delivery.receipt
        if self._second_try is not None:
            if self._send_next(self._second_try):
                return True
            receipt.refused, self._second_try = sorted(self.refused), None
            self._delivery.save()
        if finishing and not self._retried:
            self._retried = True
            if receipt.refused:
                self.refused.clear()
                self._second_try = self._points.again(receipt.refused)
                return True
        if self._send_next(self._points):
            receipt.mark, receipt.refused = self._points.mark, sorted({*receipt.refused, *self.refused})
            self._delivery.save()
        waiting = self._points.waiting()
        self._link.say(waiting=waiting)
        return waiting > 0

    def _send_next(self, points: MetricPoints) -> bool:
        with self._link.working(advances=points.has_read_on):
            batch = points.peek()
        if batch and not self._delivery.scan.is_stale():
            self._in_doubt |= points is self._second_try
            self._send_batch(batch, self._log)
            points.confirm(len(batch))
            self._link.say(progress=True)
        return bool(batch)

    def _log(self, batch: Sequence[MetricPoint]) -> None:
        store = self._delivery.store
        try:
            if self._in_doubt and store.uses_files():
                new = [point for point in batch if point[2:] not in self._held_of(point[0])]
                self._in_doubt, batch = len(new) < len(batch) or bool(self._sent or self.refused), new
            metrics = [store.entities.Metric(*point) for point in batch]
            store.client.log_batch(store.run_id, metrics=metrics, synchronous=True)
        except Exception:
            self._in_doubt, self._held = True, {}
            raise

    def _held_of(self, key: str) -> set[tuple[int, int]]:
        """Other stores merge a point that is sent twice; a file store does not."""
        if key not in self._held:
            store = self._delivery.store
            self._held[key] = {(m.timestamp, m.step) for m in store.client.get_metric_history(store.run_id, key)}
        return self._held[key]


class _Labels(_Batched):
    """Params or tags: text by key."""

    def __init__(self, delivery: Delivery, held: dict[str, str]) -> None:
        super().__init__(delivery)
        self.held = held
        self.keys = Keys(delivery.store)
        self._version: object = None

    def _text(self, name: str, value: Any) -> str:
        text = str(value).replace("\0", "\\0").encode(errors="backslashreplace").decode()  # PostgreSQL holds no NUL.
        if len(text) > _MAX_TEXT:
            self._link.warn(f"MLflow holds only the first {_MAX_TEXT:,} characters of {name!r}. The log has them all.")
        return text[:_MAX_TEXT]

    def _update(self, version: object, new: Callable[[], dict[str, str]], argument: str, entity: Any) -> bool:
        """Sends what `new` gives, unless `version` says that nothing has changed."""
        if version != self._version:
            self._send_batch(list(new().items()), functools.partial(self._log, argument, entity))
            self._version = version
        return False

    def _log(self, argument: str, entity: Any, items: Sequence[tuple[str, str]]) -> None:
        store = self._delivery.store
        store.client.log_batch(store.run_id, **{argument: [entity(*item) for item in items]}, synchronous=True)
        self.held.update(items)


class Params(_Labels):
    noun = "param"

    def __init__(self, delivery: Delivery) -> None:
        super().__init__(delivery, dict(delivery.run.data.params))

    def send(self, finishing: bool) -> bool:
        def new() -> dict[str, str]:
            return {key: text for _, key, text in self.texts() if key not in self.held}

        return self._update(self._delivery.scan.params_version, new, "params", self._delivery.store.entities.Param)

    def texts(self) -> Iterator[tuple[str, str, str]]:
        """The name, the key and the present text of each."""
        for name, value in flatten(self._delivery.scan.params).items():
            yield name, self.keys.of(name), self._text(name, value)


class Tags(_Labels):
    noun = "tag"

    def __init__(self, delivery: Delivery, params: Params) -> None:
        super().__init__(delivery, dict(delivery.run.data.tags))
        self._params = params

    def send(self, finishing: bool) -> bool:
        def new() -> dict[str, str]:
            texts = {self.keys.of(name): self._text(name, value) for name, value in self._labels()}
            return {key: text for key, text in texts.items() if self.held.get(key) != text}

        delivery, scan = self._delivery, self._delivery.scan
        if delivery.receipt.previous and _PREDECESSOR_TAG not in self.held and self._version is None:
            delivery.retire_previous()
        version = (scan.sessions, len(scan.events), scan.params_version, len(self._params.held), delivery.parent_id())
        return self._update(version, new, "tags", delivery.store.entities.RunTag)

    def _labels(self) -> Iterator[tuple[str, Any]]:
        delivery, scan = self._delivery, self._delivery.scan
        yield from scan.about.get("tags", {}).items()
        yield DIRECTORY_TAG, scan.path.parent
        if scan.rewinds:  # In MLflow too, since a receipt can be lost.
            yield REWOUND_TAG, repr(scan.rewinds[-1][2])
        if delivery.receipt.previous:
            yield _PREDECESSOR_TAG, delivery.receipt.previous
        if parent := delivery.parent_id():
            yield _PARENT_TAG, parent
        by_name: dict[str, list[dict[str, Any]]] = {}
        for event in scan.events:
            by_name.setdefault(event["name"], []).append(event)
        for name, events in by_name.items():
            summary = {"step": events[-1]["step"], "count": len(events), "details": events[-1]["details"]}
            yield f"events/{name}", orjson.dumps(osc.encode_value(summary)).decode()
        for name, key, text in self._params.texts():
            if self._params.held.get(key, text) != text:
                self._link.warn(f"MLflow cannot change the param {name!r}. Its new value is the tag 'changed/{name}'.")
                yield f"changed/{name}", text
            elif f"changed/{key}" in self.held:
                yield f"changed/{name}", text
