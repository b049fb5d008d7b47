"""Flattens a named value into points, and refuses what no store could hold."""

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from oscilloscope._util.checks import as_name
from oscilloscope._values.kinds import kind_of
from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.contract import MAX_SIZE, Value, check_depth
from oscilloscope.arrays._conditional import Conditional
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays.backends._objects import is_per_replica
from oscilloscope.arrays.backends._registry import backend_of, is_array

Keys = tuple[str, ...]
# The "/"-joined name, the keys that it joins, and the value: one of a `Kind`, `Scalars`, a `Cell`, a `Future`,
# or a `Conditional` of one of a `Kind`.
Point = tuple[str, Keys, Value]
Check = Callable[[str, Value], Value]
_MAX_CACHED = 2**14


class Cell(NamedTuple):
    """Stands for a scalar that is held in one of a snapshot's vectors."""

    vector: int
    position: int


def check_leaf(name: str, value: Value) -> Value:
    """Returns a value that is no mapping in a form that only donation can change, or raises if it cannot be stored."""
    if type(value) is float or ((backend := backend_of(value)) is not None and backend.is_plain_scalar(value)):
        return value
    if type(value) is Scalars:
        return Scalars(value.names, ARRAY.check(name, value.vector))
    if type(value) is Conditional:
        if getattr(value.condition, "shape", ()) != ():
            raise ValueError(f"The condition of {name!r} must be one boolean, not of shape {value.condition.shape}.")
        return Conditional(check_leaf(name, value.condition), check_leaf(name, value.value))
    if (kind := kind_of(value)) is not None:
        return kind.check(name, value)
    if isinstance(value, Future):
        return value
    if value is None:
        advice = "Does the function lack a return?"
    elif is_per_replica(value):
        advice = "Combine the replicas with strategy.reduce, or use instrument(..., strategy=)."
    elif isinstance(value, list | tuple):
        advice = f"A list holding a {type(value[0]).__name__} is no array or table; use a mapping."
    else:
        advice = "Use a number, string, array, Histogram, Image, Audio, Table or a mapping of these."
    raise TypeError(f"The value of {name!r} is a {type(value).__name__}, which cannot be stored. {advice}")


def points_of(name: str, value: Value, check: Check = check_leaf) -> list[Point]:
    """Returns the checked points of one named value."""
    if type(value) is float or ((backend := backend_of(value)) is not None and backend.is_plain_scalar(value)):
        return [(name, (name,), value)]
    value = value.by_item() if type(value) is Conditional else value
    if is_array(value) or type(value) is Scalars or not isinstance(value, Mapping):
        return [(name, (name,), check(name, value))]
    return flatten(value, (name,), check)


def flatten(values: Mapping[str, Value], parents: Keys = (), check: Check = check_leaf) -> list[Point]:
    """Returns the checked points of a mapping from names, or from keys under `parents`, to values."""
    if (
        len(values) <= _MAX_CACHED
        and {float}.issuperset(map(type, values.values()))
        and set(map(type, values)) == {str}
    ):
        return list(zip(*_children(parents, tuple(values)), values.values(), strict=True))
    points: list[Point] = []
    _flatten(parents, values, points, check)
    if len(set(names := names_of(points))) < len(names):
        _refuse_repeated_name(points)
    return points


def _flatten(parents: Keys, values: Mapping[str, Value], points: list[Point], check: Check) -> None:
    if parents:
        check_depth(parents[0], len(parents))
    start = len(points)
    for key, value in values.items():
        name, keys = _child(parents, key)
        value = value.by_item() if type(value) is Conditional else value
        if value is None and parents:
            continue
        if is_array(value) or type(value) is Scalars or not isinstance(value, Mapping):
            points.append((name, keys, check(name, value)))
        else:
            _flatten(keys, value, points, check)
        if parents and len(points) - start > MAX_SIZE:
            raise ValueError(f"The value of {parents[0]!r} has more than {MAX_SIZE:,} entries.")


@functools.lru_cache(_MAX_CACHED, typed=True)
def _child(parents: Keys, key: object) -> tuple[str, Keys]:
    """Returns the name and the keys of an item of a mapping."""
    if not parents:
        return as_name(key), (as_name(key),)
    text = as_name(str(key) if isinstance(key, int | np.integer) else key, f"key in {'/'.join(parents)!r}")
    return as_name("/".join((*parents, text))), (*parents, text)


@functools.lru_cache(16)
def _children(parents: Keys, keys: Keys) -> list[tuple[Value, ...]]:
    """Returns the names, and then the keys, of all items of a mapping."""
    return list(zip(*(_child(parents, key) for key in keys), strict=True))


@functools.lru_cache(1024)
def expanded(parents: Keys, names: Keys, first: Cell) -> tuple[Point, ...]:
    """Returns a point for each of some `Scalars`, whose vector is held from `first` on."""
    return tuple((*_child(parents, key), Cell(first.vector, first.position + i)) for i, key in enumerate(names))


def names_of(points: list[Point]) -> list[str]:
    """Returns the names under which the points will be stored."""
    return [name for name, _, _ in _each_scalar(points)]


def _each_scalar(points: list[Point]) -> Iterator[Point]:
    for point in points:
        if type(point[2]) is Scalars:
            yield from expanded(point[1], point[2].names, Cell(0, 0))
        else:
            yield point


def _refuse_repeated_name(points: list[Point]) -> None:
    seen: dict[str, Keys] = {}
    for name, keys, _ in _each_scalar(points):
        if name in seen:
            raise ValueError(f"{list(seen[name])} and {list(keys)} both flatten to {name!r}. Rename one.")
        seen[name] = keys


def nest(points: list[Point]) -> dict[str, Value]:
    """Returns a dict with each point under its keys."""
    nested = {name: value for name, keys, value in points if len(keys) == 1}
    if len(nested) == len(points):
        return nested
    nested = {}
    for name, keys, value in points:
        if len(keys) == 1:
            nested[name] = value
            continue
        level = nested
        for key in keys[:-1]:
            level = level.setdefault(key, {})
        level[keys[-1]] = value
    return nested
