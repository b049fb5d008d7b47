"""A quick way for the usual report, in which each name has one scalar.

Holding and fetching an array on a device costs the same whatever its size, so such scalars are queued as one vector.
"""

from typing import Any

import numpy as np

from oscilloscope._util.logging import logging
from oscilloscope._values.snapshot import POINT_BYTES, Snapshot, Values
from oscilloscope._values.storable import Point
from oscilloscope.arrays._transfer import to_numpy
from oscilloscope.arrays.backends._contract import Stacks
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of

ON_HOST = frozenset([float, int, np.float32, np.float64])


class Row(Snapshot):
    """A snapshot of scalars. `on_host` has None in the places that `stacks` fill."""

    __slots__ = ("_names", "_numbers", "_scalars", "_stacks")

    def __init__(self, names: tuple[str, ...], on_host: list[Any], stacks: Stacks) -> None:
        super().__init__([])
        self._names, self._scalars, self._stacks = names, on_host, stacks
        self._numbers: dict[str, Any] | None = None

    def is_ready(self) -> bool:
        return all((backend_of(x) or NUMPY).is_ready(x) for x in self._stacks.values())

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
    if not stack or len(others) > 1:
        return None
    cls, mixed = others.pop(), len(types) > 1
    backend = backend_of(next(x for x in values if type(x) is cls) if mixed else values[0])
    if backend is None or not backend.is_stackable(cls):
        return None
    stacked = backend.stack_scalars([x if type(x) is cls else None for x in values] if mixed else values)
    if stacked is None:
        return None
    stacks, copies = stacked
    if not mixed:
        return Row(names, [None] * len(values), stacks), copies
    row = Row(names, [None if type(x) is cls else x for x in values], stacks)
    return row, [x if copy is None else copy for x, copy in zip(values, copies, strict=True)]
