"""Decides what can be stored as a value, at the call that offers it."""

import functools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from oscilloscope._util.checks import as_name, as_text
from oscilloscope._values.histogram import Histogram
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays.backends._foreign import converted, is_foreign, unmasked
from oscilloscope.arrays.backends._objects import is_per_replica
from oscilloscope.arrays.backends._registry import backend_of, is_array
from oscilloscope.arrays.backends._wrappers import unwrap

MAX_DEPTH = 32
MAX_SIZE = 2**20

# The "/"-joined name, the keys that it joins, and the value. Until it is fetched, one may stand for many `Scalars`.
Point = tuple[str, tuple[str, ...], Any]


def points_of(name: str, value: Any) -> list[Point]:
    """Flattens a named value, refusing whatever a store could not hold. Only donation can now change it."""
    if type(value) is float or ((backend := backend_of(value)) and backend.is_plain_scalar(value)):
        return [(name, (name,), value)]
    if type(value) is Scalars:
        scalar_names(name, value.names)
        return [(name, (name,), Scalars(value.names, _array(name, value.vector)))]
    if is_array(value) or not isinstance(value, Mapping):
        return [(name, (name,), _leaf(name, value))]
    points: list[Point] = []
    _flatten(name, (name,), value, points)
    check_distinct(points)
    return points


def _flatten(name: str, keys: tuple[str, ...], value: Mapping[Any, Any], points: list[Point]) -> None:
    if len(keys) > MAX_DEPTH:
        raise ValueError(f"The value of {keys[0]!r} is nested more than {MAX_DEPTH} deep, or contains itself.")
    for key, child in value.items():
        text = as_name(str(key) if isinstance(key, int | np.integer) else key, f"key in {name!r}")
        joined = as_name(f"{name}/{text}")
        if not is_array(child) and isinstance(child, Mapping):
            _flatten(joined, (*keys, text), child, points)
        else:
            points.append((joined, (*keys, text), _leaf(joined, child)))
        if len(points) > MAX_SIZE:
            raise ValueError(f"The value of {keys[0]!r} has more than {MAX_SIZE:,} entries.")


@functools.lru_cache(1024)
def scalar_names(name: str, names: tuple[str, ...]) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((as_name(f"{name}/{key}"), (name, as_name(key, f"key in {name!r}"))) for key in names)


def names_of(points: list[Point]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The name and the keys under which each value will be stored."""
    for name, keys, value in points:
        if type(value) is Scalars:
            yield from scalar_names(name, value.names)
        else:
            yield name, keys


def check_distinct(points: list[Point]) -> None:
    seen: dict[str, tuple[str, ...]] = {}
    for name, keys in names_of(points):
        if name in seen:
            raise ValueError(f"{list(seen[name])} and {list(keys)} both flatten to {name!r}. Rename one.")
        seen[name] = keys


def _leaf(name: str, value: Any) -> Any:
    if type(value) is float:
        return value
    if isinstance(value, str):
        _check_size(name, len(value))
        return as_text(value, f"The value of {name!r}")
    if is_array(value):
        return _array(name, unwrap(value))
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"The value of {name!r} does not fit in 64 bits. Report it as a float.")
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Histogram):
        return _histogram(name, value)
    if isinstance(value, Future):
        return value
    if isinstance(value, list | tuple):
        return _array(name, _from_list(name, value))
    if is_foreign(value) and hasattr(value, "dtype"):  # A table or an image is more than its numbers.
        return _array(name, converted(value, name))
    if value is None:
        advice = "Does the function lack a return?"
    elif is_per_replica(value):
        advice = "Combine the replicas with strategy.reduce, or use instrument(..., strategy=)."
    else:
        advice = "Use a number, string, array, Histogram or a mapping of these."
    raise TypeError(f"The value of {name!r} is a {type(value).__name__}, which cannot be stored. {advice}")


def _from_list(name: str, items: Any) -> Any:
    size = 0

    def plain(item: Any, depth: int) -> Any:
        nonlocal size
        if isinstance(item, list | tuple):
            if depth > MAX_DEPTH:
                raise ValueError(f"The value of {name!r} is nested more than {MAX_DEPTH} deep, or contains itself.")
            return [plain(child, depth + 1) for child in item]
        if not isinstance(item, int | float | np.ndarray | np.generic):
            raise TypeError(
                f"The value of {name!r} is a list holding a {type(item).__name__}. A list may hold only "
                "numbers on the host; use a mapping or one array."
            )
        size += int(np.size(item))
        _check_size(name, size)
        return unmasked(item)

    items = plain(items, 1)
    try:
        return np.asarray(items)
    except ValueError as error:
        raise ValueError(f"The value of {name!r} is a ragged list. Use a mapping.") from error


def _check_size(name: str, size: int) -> None:
    if size > MAX_SIZE:
        raise ValueError(
            f"The value of {name!r} has {size:,} elements, and the limit is {MAX_SIZE:,}. Record a norm or a "
            "histogram of it, or save it as a file."
        )


def _array(name: str, array: Any) -> Any:
    if (backend := backend_of(array)) is None:
        raise TypeError(f"The value of {name!r} is a {type(array).__name__}, which cannot be stored.")
    array = backend.check_value(array, name)
    if isinstance(array, str):
        return _leaf(name, array)
    _check_size(name, math.prod(array.shape))
    return backend.hold(array)


def _histogram(name: str, histogram: Histogram) -> Histogram:
    fields = {key: x if x is None else _leaf(name, x) for key, x in vars(histogram).items()}
    shapes = [tuple(getattr(x, "shape", ())) for x in fields.values()]
    counts, edges, *scalars = shapes
    numeric = all(x is None or isinstance(x, int | float) or is_array(x) for x in fields.values())
    if len(counts) != 1 or edges != (counts[0] + 1,) or any(scalars) or not numeric:
        raise ValueError(f"The histogram {name!r} needs n counts, n + 1 edges and scalars; its shapes are {shapes}.")
    return Histogram(**fields)
