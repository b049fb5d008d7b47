"""A quick way for the usual report, in which each name has one scalar.

Holding and fetching a JAX array costs the same whatever its size, so JAX scalars are queued as one vector.
"""

import functools
import operator
import sys
from typing import Any

import numpy as np

from oscilloscope._util.logging import logging
from oscilloscope._values.snapshot import POINT_BYTES, Snapshot, Values
from oscilloscope._values.storable import Point, is_real
from oscilloscope.arrays._kinds import is_concrete_jax
from oscilloscope.arrays._transfer import to_numpy

ON_HOST = frozenset([float, int, np.float32, np.float64])
_shape_of = operator.attrgetter("aval.shape")

# A vector for each dtype, under the places in the row that its entries came from.
_Stacks = dict[tuple[int, ...], Any]


class Row(Snapshot):
    """A snapshot of scalars. `on_host` has None in the places that `stacks` fill."""

    __slots__ = ("_names", "_numbers", "_scalars", "_stacks")

    def __init__(self, names: tuple[str, ...], on_host: list[Any], stacks: _Stacks) -> None:
        super().__init__([])
        self._names, self._scalars, self._stacks = names, on_host, stacks
        self._numbers: dict[str, Any] | None = None

    def is_ready(self) -> bool:
        return all(vector.is_ready() for vector in self._stacks.values())

    def size(self) -> int:
        return POINT_BYTES * len(self._names)

    def host_points(self) -> list[Point]:
        return [(name, (name,), number) for name, number in self.to_host().items()]

    def to_host(self) -> Values:
        if self._numbers is None:  # Two threads may both fetch, which is harmless. A lock would not be, in a signal.
            self._numbers = self._fetch()
        values = Values(self._numbers)
        values.time = self.time
        return values

    def _fetch(self) -> dict[str, Any]:
        numbers = [x.item() if isinstance(x, np.generic) else x for x in self._scalars]
        for places, vector in self._stacks.items():
            try:
                fetched = to_numpy(vector).tolist()
            except Exception:
                names = [self._names[place] for place in places]
                logging.exception("The values of %r could not be computed, and are not recorded.", names)
                continue
            if len(places) == len(numbers):
                return dict(zip(self._names, fetched, strict=True))
            for place, number in zip(places, fetched, strict=True):
                numbers[place] = number
        return {name: x for name, x in zip(self._names, numbers, strict=True) if x is not None}


def row_of(names: tuple[str, ...], values: list[Any], stack: bool) -> tuple[Row, list[Any]] | None:
    """The values as a row, and as snapshots for the caller; or None if they need the checks that suit any value.

    Without `stack`, only values on the host make a row.
    """
    types = set(map(type, values))
    if int in types and any(type(x) is int and x.bit_length() > 63 for x in values):
        return None
    others = types - ON_HOST
    if not others:
        return Row(names, values, {}), values
    if not stack or len(others) > 1 or not is_concrete_jax(cls := others.pop()):
        return None
    mixed = len(types) > 1
    on_device = [x if type(x) is cls else None for x in values] if mixed else values
    if any(map(_shape_of, [x for x in values if type(x) is cls] if mixed else values)):
        return None
    try:
        stacks, copies = _stacker()(*on_device)
    except (ValueError, RuntimeError):  # They are on different devices, a transfer is barred, or one is deleted.
        return None
    if not stacks:
        return None
    if not mixed:
        return Row(names, [None] * len(values), stacks), copies
    row = Row(names, [None if type(x) is cls else x for x in values], stacks)
    return row, [x if copy is None else copy for x, copy in zip(values, copies, strict=True)]


@functools.cache
def _stacker() -> Any:
    jax = sys.modules["jax"]

    def snapshot(*scalars: Any) -> tuple[_Stacks, list[Any]]:
        places: dict[Any, list[int]] = {}
        for place, scalar in enumerate(scalars):
            if scalar is not None:
                places.setdefault(scalar.dtype, []).append(place)
        if not all(map(is_real, places)):
            return {}, []
        stacks = {tuple(alike): jax.numpy.stack([scalars[place] for place in alike]) for alike in places.values()}
        return stacks, jax.tree.map(jax.numpy.copy, list(scalars))

    return jax.jit(snapshot)
