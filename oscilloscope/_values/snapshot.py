"""Carries values from the training thread to a store: first a snapshot on the device, then plain host values."""

import _thread
import functools
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from oscilloscope._util.futures import result_of
from oscilloscope._util.logging import logging
from oscilloscope._values.kinds import kind_of
from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.contract import Kind, Value
from oscilloscope._values.points import Cell, Keys, Point, expanded, flatten, nest, points_of
from oscilloscope.arrays import Array, Conditional, Scalars, to_numpy
from oscilloscope.arrays.backends._contract import Backend
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of

_POINT_BYTES = 256
_NUMBERS = frozenset([float, int])
# The types of value that need no copy, no wait and no fetching of their own.
_PLAIN = frozenset([float, int, bool, Cell])
_COPY_FIRST = " A later step has donated what it read: give the Future oscilloscope.arrays.snapshot(...) of that."
# The host values that a reporter is being called with, by id, and the snapshots that they came from.
_in_flight: dict[int, "Snapshot"] = {}


class Values(dict[str, Any]):
    """What a reporter receives: a dict of numbers, strings, NumPy arrays, histograms, media and dicts of these.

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


class Contents:
    """The points of a snapshot. Steps whose values are all in vectors share one, and what is worked out from it.

    Attributes:
        held: The values that are not `_PLAIN`.
    """

    __slots__ = ("held", "lock", "points", "size")

    def __init__(self, points: list[Point], held: list[Value] | None = None) -> None:
        self.points = points
        self.held = [x for _, _, x in points if type(x) not in _PLAIN] if held is None else held
        self.size = _POINT_BYTES * len(points) + sum(
            kind.size(x) for x in map(_unconditional, self.held) if (kind := kind_of(x))
        )
        self.lock = _thread.RLock()


class Snapshot(Mapping[str, Any]):
    """The values of one step on their way to the stores. Reading it as a mapping waits for the device.

    Holding and fetching an array costs the same whatever its size, so scalars on a device share a few vectors.

    Args:
        contents: Points whose values nothing can change any more.
        vectors: What the points' `Cell`s refer to.
        at: When the values were recorded; by default, now.
    """

    # One is made for every step, so what it seldom needs is not set on it.
    _source: "tuple[Snapshot, Callable[[list[Point]], list[Point]]] | None" = None
    _on_host: list[Point] | None = None
    _parts: "list[Snapshot] | None" = None
    _receivers: tuple[object, ...] = ()
    _holder: threading.Thread | None = None
    has_more = False

    def __init__(
        self, contents: "Contents | list[Point]", vectors: Sequence[Array] = (), at: float | None = None
    ) -> None:
        self.time = time.time() if at is None else at
        self.contents = contents if isinstance(contents, Contents) else Contents(contents)
        self.vectors = vectors

    @staticmethod
    def of(values: Mapping[str, Value]) -> "Snapshot":
        """Checks and copies any mapping of values. A snapshot comes back as it is."""
        if type(values) is Snapshot:
            return values
        if not isinstance(values, Mapping):
            raise TypeError(f"Values must be a mapping from name to value, not a {type(values).__name__}.")
        if (origin := _in_flight.get(id(values))) is not None and origin._equals(values):
            return origin  # So a store that it also reaches by another route still gets it once.
        snapshot = take_snapshot(flatten(values))[0]
        if isinstance(values, Values):
            snapshot.time = values.time
        return snapshot

    @property
    def is_empty(self) -> bool:
        return not self.contents.points

    def only(self, names: Container[str]) -> "Snapshot":
        """Returns the values of these measurements."""
        return Snapshot([point for point in self.contents.points if point[1][0] in names], self.vectors, self.time)

    def with_vectors(self, vectors: Sequence[Array]) -> "Snapshot":
        """Returns the snapshot of another step, if all of these values are in vectors."""
        return Snapshot(self.contents, vectors)

    def form(self) -> object:
        """Returns what is equal only for snapshots that share their contents, and whose vectors are of one type."""
        return self.contents, [vector.dtype for vector in self.vectors]

    def examples(self) -> list[Value]:
        """Returns a value of the same type and shape as each of these, without waiting for the device."""
        zeros = [np.zeros((), vector.dtype.name)[()] for vector in self.vectors]
        return [zeros[x.vector] if type(x) is Cell else _unconditional(x) for _, _, x in self.contents.points]

    def then(self, change: Callable[[list[Point]], list[Point]]) -> "Snapshot":
        """Returns a snapshot whose host values are changed, once, by whichever thread first needs them."""
        changed = Snapshot([], at=self.time)
        changed._source = (self, change)
        return changed

    def pending(self) -> dict[str, Future[Value]]:
        """Returns the values that are unresolved Futures, by name."""
        if self._source is not None:
            return self._source[0].pending()
        return {name: x for name, _, x in self.contents.points if isinstance(x, Future) and not x.done()}

    def split(self) -> list["Snapshot"]:
        """Returns a snapshot without the unresolved Futures, and then one for each. Every store gets the same parts."""
        if self._parts is None:
            if self._source is not None:
                self._parts = [part.then(self._source[1]) for part in self._source[0].split()]
            else:
                pending = self.pending()
                rest = Snapshot(
                    [point for point in self.contents.points if point[0] not in pending], self.vectors, self.time
                )
                self._parts = [rest, *(Snapshot([x], at=self.time) for x in self.contents.points if x[0] in pending)]
        return self._parts

    def send_to(self, report: Callable[[int, Values], object], step: int) -> None:
        """Calls `report` with the host values, if there are any."""
        if values := self.to_host():
            _in_flight[id(values)] = self
            try:
                report(step, values)
            finally:
                del _in_flight[id(values)]

    def _equals(self, values: Mapping[str, Value]) -> bool:
        """Whether a reporter has left these, its host values, unchanged."""
        ours, theirs = self.to_host().flat(), Values(values).flat()
        return ours.keys() == theirs.keys() and all(x is theirs[name] for name, x in ours.items())

    def claim(self, receiver: object) -> bool:
        """Returns False if this snapshot has reached `receiver` already, by another route."""
        if receiver in self._receivers:
            return False
        self._receivers += (receiver,)
        return True

    def is_ready(self) -> bool:
        if self._source is not None:
            return self._source[0].is_ready()
        held = self.contents.held
        return all(map(_is_computed, self.vectors)) and (not held or all(map(_is_ready, held)))

    def size(self) -> int:
        """Returns roughly how many bytes it holds."""
        return self.contents.size if self._source is None else self._source[0].size()

    def host_points(self) -> list[Point]:
        if self._on_host is not None:
            return self._on_host
        if not self.contents.held and self._source is None:  # To fetch these twice does no harm.
            self._on_host = self._fetch()
            return self._on_host
        lock = self.contents.lock
        # The main thread may be in a signal handler that waits for this one. The values are then fetched twice.
        while not (locked := lock.acquire(timeout=1)) and self._holder not in (None, threading.main_thread()):
            pass
        try:
            self._holder = threading.current_thread()
            if self._on_host is None:
                self._on_host = self._fetch()
            return self._on_host
        finally:
            if locked:
                lock.release()

    def _fetch(self) -> list[Point]:
        if self._parts is not None:
            return [point for part in self._parts for point in part.host_points()]
        if self._source is not None:
            return self._source[1](self._source[0].host_points())
        points = self.contents.points
        if self.vectors:
            try:
                cells = [to_numpy(vector).tolist() for vector in self.vectors]
                points = [(name, keys, cells[x[0]][x[1]] if type(x) is Cell else x) for name, keys, x in points]
            except Exception:  # One failed computation must not cost the other values, so each vector is tried alone.
                return fetch_points(points, self.vectors)
        return fetch_points(points) if self.contents.held else points

    def to_host(self) -> Values:
        values = Values(nest(self.host_points()))
        values.time = self.time
        return values

    def __getitem__(self, name: str) -> Value:
        return self.to_host()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_host())

    def __len__(self) -> int:
        return len(self.to_host())


def take_snapshot(
    points: list[Point], vectors: Sequence[Array] = (), safe: Container[str] = (), with_copies: bool = False
) -> tuple[Snapshot, list[Point]]:
    """Puts checked points beyond the reach of donation, without waiting for the device.

    Args:
        points: From `points_of` or `flatten`, or with `Cell`s.
        vectors: What those refer to. This process must hold each whole.
        safe: The measurements whose arrays no step will be given.
        with_copies: Whether the caller wants the points back, each with a value of its own.
    """
    vectors = list(vectors)
    names, keys, values = zip(*points, strict=True) if points else ((), (), ())
    types = set(map(type, values))
    if types <= _PLAIN:
        return Snapshot(Contents(points, held=[]), vectors), points if with_copies else []
    held, copies = list(values), list(values)
    for owner, places in _by_owner(keys, values, safe, len(types) == 1).items():
        group = list(map(values.__getitem__, places))
        if isinstance(owner, Backend):
            stacks, made = owner.stack_scalars(group, with_copies) or ({}, ARRAY.snapshot(group))
        else:
            stacks, made = {}, list(map(_copy_if_conditional, group)) if owner is None else owner.snapshot(group)
        if len(stacks) == 1 and len(next(iter(stacks))) == len(points):  # The usual step, of scalars alone.
            snapshot = Snapshot(_in_one_vector(keys, len(vectors)), [*vectors, *stacks.values()])
            return snapshot, list(zip(names, keys, made, strict=True)) if with_copies else []
        for place, copy in zip(places, made, strict=True):
            held[place] = copies[place] = copy
        for positions, vector in stacks.items():
            for index, position in enumerate(positions):
                held[places[position]] = Cell(len(vectors), index)
            vectors.append(vector)
    stored = list(zip(names, keys, held, strict=True))
    for place, (_, parents, x) in reversed(list(enumerate(points))) if Scalars in types else ():
        if type(x) is Scalars:  # No step is ever given its vector to donate.
            stored[place : place + 1] = expanded(parents, x.names, Cell(len(vectors), 0))
            vectors.append(x.vector)
    return Snapshot(stored, vectors), list(zip(names, keys, copies, strict=True)) if with_copies else []


def _by_owner(
    keys: Sequence[Keys], values: Sequence[Value], safe: Container[str], are_alike: bool
) -> Mapping[Backend | Kind | None, Sequence[int]]:
    """Returns the places of the values that need a copy, by the backend or else the kind that makes it."""
    if are_alike and not safe:
        return {backend_of(values[0]) or kind_of(values[0]): range(len(values))}
    owners: dict[Backend | Kind | None, list[int]] = {}
    for place, x in enumerate(values):
        if type(x) not in _PLAIN and keys[place][0] not in safe:
            owners.setdefault(backend_of(x) or kind_of(x), []).append(place)
    return owners


@functools.lru_cache(256)
def _in_one_vector(keys: tuple[Keys, ...], vector: int) -> Contents:
    return Contents([("/".join(own), own, Cell(vector, position)) for position, own in enumerate(keys)])


def settled(points: list[Point], vectors: Sequence[Array] = ()) -> list[Point]:
    """Returns the points with each `Cell` read, and each `Conditional` left out or replaced by its value.

    Both wait for the device.
    """
    hosts = list(map(to_numpy, vectors))
    return [
        (name, keys, hosts[x.vector][x.position] if type(x) is Cell else _unconditional(x))
        for name, keys, x in points
        if type(x) is not Conditional or _holds(x)
    ]


def fetch_points(points: list[Point], vectors: Sequence[Array] = ()) -> list[Point]:
    """Returns checked points with host values, waiting for the device. A value that fails is logged and left out."""
    fetched = []
    for name, keys, value in points:
        try:
            if type(value) is Cell:
                fetched.append((name, keys, to_numpy(vectors[value.vector]).tolist()[value.position]))
            elif type(value) is Scalars:
                fetched += fetch_points(list(expanded(keys, value.names, Cell(0, 0))), [value.vector])
            elif type(value) is Conditional:
                fetched += fetch_points([(name, keys, value.value)]) if _holds(value) else []
            elif type(value) in _PLAIN:
                fetched.append((name, keys, value))
            elif (kind := kind_of(value)) is not None:
                fetched.append((name, keys, kind.to_host(value)))
            elif (result := result_of(value)) is not None:
                fetched += [(full, keys + rest[1:], x) for full, rest, x in fetch_points(points_of(name, result))]
        except Exception as error:
            advice = _COPY_FIRST if isinstance(value, Future) and "deleted" in str(error) else ""
            logging.exception("The value of %r could not be computed, and is not recorded.%s", name, advice)
    return fetched


def _unconditional(x: Value) -> Value:
    return x.value if type(x) is Conditional else x


def _copy_if_conditional(x: Value) -> Value:
    return ARRAY.snapshot([x])[0] if type(x) is Conditional else x


def _holds(value: Conditional) -> bool:
    return bool(to_numpy(value.condition))


def _is_computed(x: Array) -> bool:
    return (backend_of(x) or NUMPY).is_ready(x) is not False


def _is_ready(value: Value) -> bool:
    if type(value) is Conditional:
        return _is_ready(value.condition) and _is_ready(value.value)
    return value.done() if (kind := kind_of(value)) is None else all(map(_is_computed, kind.arrays(value)))
