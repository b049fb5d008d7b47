"""Carries values from the training thread to a store: first a snapshot on the device, then plain host values."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from oscilloscope._util.checks import as_name
from oscilloscope._util.futures import result_of
from oscilloscope._util.logging import logging
from oscilloscope._values.histogram import Histogram
from oscilloscope._values.storable import Point, check_distinct, points_of, scalar_names
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._transfer import copy_each, snapshot, to_numpy
from oscilloscope.arrays.backends._registry import backend_of, is_array

POINT_BYTES = 256
_NUMBERS = frozenset([float, int])
_COPY_FIRST = " A later step has donated what it read: give the Future oscilloscope.arrays.snapshot(...) of that."
# The host values that a reporter is being called with, by id, and the snapshots that they came from.
_in_flight: dict[int, "Snapshot"] = {}


class Values(dict[str, Any]):
    """What a reporter receives: a dict of Python numbers, strings, NumPy arrays, histograms and dicts of these.

    Attributes:
        time: When the values were recorded, in seconds since the Unix epoch.
    """

    time: float

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Values":
        """Checks any mapping of values and brings it to the host, waiting for the device."""
        return values if isinstance(values, Values) else Snapshot.of(values).to_host()

    def flat(self) -> dict[str, Any]:
        """The same values with nested dicts flattened to `name/key`."""
        if _NUMBERS.issuperset(map(type, self.values())):
            return dict(self)
        flat: dict[str, Any] = {}
        _flatten_into(flat, "", self)
        return flat


def _flatten_into(flat: dict[str, Any], prefix: str, nested: dict[str, Any]) -> None:
    for key, value in nested.items():
        if isinstance(value, dict):
            _flatten_into(flat, f"{prefix}{key}/", value)
        else:
            flat[prefix + key] = value


def nest(points: list[Point], into: dict[str, Any]) -> dict[str, Any]:
    for name, keys, value in points:
        if len(keys) == 1:
            into[name] = value
            continue
        level = into
        for key in keys[:-1]:
            level = level.setdefault(key, {})
        level[keys[-1]] = value
    return into


def _may_be_donated(value: Any) -> bool:
    return (backend := backend_of(value)) is not None and backend.donates


def copied(points: list[Point]) -> list[Point]:
    """Points that later donation cannot delete. No step is ever given the vector of a `Scalars` to donate."""
    copies = iter(copy_each([value for _, _, value in points if _may_be_donated(value)]))
    return [
        (name, keys, next(copies) if _may_be_donated(x) else snapshot(x) if type(x) is Histogram else x)
        for name, keys, x in points
    ]


def _is_ready(value: Any) -> bool:
    if backend := backend_of(value):
        return backend.is_ready(value) is not False
    if type(value) is Histogram:
        return _is_ready(value.counts)
    if type(value) is Scalars:
        return _is_ready(value.vector)
    return not isinstance(value, Future) or value.done()


def _fetch(value: Any) -> Any:
    if is_array(value):
        array = to_numpy(value)
        if array.dtype.itemsize > 8:
            array = array.astype(float)
        # A copy, so that a reporter that keeps or changes the array affects no one else.
        return array.copy() if array.ndim else array.item()
    if type(value) is Histogram:
        return Histogram(*map(_fetch, vars(value).values()))
    return value


def on_host(points: list[Point]) -> list[Point]:
    fetched = []
    for name, keys, value in points:
        try:
            if type(value) is Scalars:
                numbers = zip(scalar_names(name, value.names), to_numpy(value.vector).tolist(), strict=True)
                fetched += [(full, own, number) for (full, own), number in numbers]
            elif not isinstance(value, Future):
                fetched.append((name, keys, _fetch(value)))
            elif (result := result_of(value)) is not None:
                inner = on_host(points_of(name, result))
                fetched += [(full, keys + rest[1:], x) for full, rest, x in inner]
        except Exception as error:
            # One failed computation must not cost the other values of its step.
            advice = _COPY_FIRST if isinstance(value, Future) and "deleted" in str(error) else ""
            logging.exception("The value of %r could not be computed, and is not recorded.%s", name, advice)
    return fetched


class Snapshot(Mapping[str, Any]):
    """One report on its way to the stores. Reading it as a mapping waits for the device."""

    __slots__ = ("_holder", "_lock", "_on_host", "_parts", "_points", "_receivers", "_source", "time")

    def __init__(self, points: list[Point], at: float | None = None) -> None:
        self.time = time.time() if at is None else at
        self._points = points
        self._source: tuple[Snapshot, Callable[[list[Point]], list[Point]]] | None = None
        self._on_host: list[Point] | None = None
        self._receivers: list[object] = []
        self._parts: list[Snapshot] | None = None
        self._lock = threading.RLock()
        self._holder: threading.Thread | None = None

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Snapshot":
        if Snapshot in type(values).__mro__:  # isinstance runs Python code for a Mapping.
            return values  # type: ignore[return-value]
        if not isinstance(values, Mapping):
            raise TypeError(f"Values must be a mapping from name to value, not a {type(values).__name__}.")
        if (origin := _in_flight.get(id(values))) is not None and origin._is_still(values):
            return origin  # So a store that it also reaches by another route still gets it once.
        points = [point for name, value in values.items() for point in points_of(as_name(name), value)]
        check_distinct(points)
        return Snapshot(copied(points), values.time if isinstance(values, Values) else None)

    def then(self, change: Callable[[list[Point]], list[Point]]) -> "Snapshot":
        """A report whose host values are changed, once, by whichever thread first needs them."""
        changed = Snapshot([], self.time)
        changed._source = (self, change)
        return changed

    def pending(self) -> dict[str, Future[Any]]:
        """The values that are unresolved Futures, by name."""
        if self._source is not None:
            return self._source[0].pending()
        return {name: x for name, _, x in self._points if isinstance(x, Future) and not x.done()}

    def split(self) -> list["Snapshot"]:
        """A report without the unresolved Futures, and then one for each of them. Every store gets the same parts."""
        if self._parts is None:
            if self._source is not None:
                self._parts = [part.then(self._source[1]) for part in self._source[0].split()]
            else:
                pending = self.pending()
                groups = [[point for point in self._points if point[0] not in pending]]
                groups += [[point] for point in self._points if point[0] in pending]
                self._parts = [Snapshot(group, self.time) for group in groups]
        return self._parts

    def send_to(self, report: Callable[[Values], object]) -> None:
        """Calls `report` with the host values, if there are any."""
        if values := self.to_host():
            _in_flight[id(values)] = self
            try:
                report(values)
            finally:
                del _in_flight[id(values)]

    def _is_still(self, values: Mapping[str, Any]) -> bool:
        """Whether a reporter has left these, its host values, unchanged."""
        ours, theirs = self.to_host().flat(), Values(values).flat()
        return ours.keys() == theirs.keys() and all(x is theirs[name] for name, x in ours.items())

    def claim(self, receiver: object) -> bool:
        """False if this report has reached `receiver` already, by another route."""
        if receiver in self._receivers:
            return False
        self._receivers.append(receiver)
        return True

    def is_ready(self) -> bool:
        if self._source is not None:
            return self._source[0].is_ready()
        return all(_is_ready(point[2]) for point in self._points)

    def size(self) -> int:
        """Roughly how many bytes it holds."""
        total = 0 if self._source is None else self._source[0].size()
        for _, _, value in self._points:
            total += POINT_BYTES
            if type(value) is float:
                continue
            value = value.edges if type(value) is Histogram else value.vector if type(value) is Scalars else value
            if type(value) is str:
                total += len(value)
            elif shape := tuple(getattr(value, "shape", ())):
                total += 8 * math.prod(shape)
        return total

    def host_points(self) -> list[Point]:
        if self._on_host is not None:
            return self._on_host
        # The main thread may be in a signal handler that waits for this one. The values are then fetched twice.
        while not (locked := self._lock.acquire(timeout=1)) and self._holder not in (None, threading.main_thread()):
            pass
        try:
            self._holder = threading.current_thread()
            if self._on_host is None:
                self._on_host = self._fetch_points()
            return self._on_host
        finally:
            if locked:
                self._lock.release()

    def _fetch_points(self) -> list[Point]:
        if self._parts is not None:
            return [point for part in self._parts for point in part.host_points()]
        return on_host(self._points) if self._source is None else self._source[1](self._source[0].host_points())

    def to_host(self) -> Values:
        values = Values()
        values.time = self.time
        nest(self.host_points(), values)
        return values

    def __getitem__(self, name: str) -> Any:
        return self.to_host()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_host())

    def __len__(self) -> int:
        return len(self.to_host())
