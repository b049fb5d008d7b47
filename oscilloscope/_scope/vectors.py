"""Packs the scalars that compiled measurements give. Each output of a compiled call costs time, whatever its size."""

import itertools
from collections.abc import Mapping

from oscilloscope._scope.entry import Entry
from oscilloscope._values.points import Cell, Point, expanded, points_of
from oscilloscope.arrays import Array, DType, Scalars, Tree, ops_for
from oscilloscope.arrays._arithmetic import concatenate
from oscilloscope.arrays.backends._numpy import NUMPY
from oscilloscope.arrays.backends._registry import backend_of

# For each entry, its points with a `Cell` in place of each value.
Places = dict[Entry, list[Point]]


def pack_scalars(values: Mapping[Entry, Tree]) -> tuple[Places, list[Array]]:
    """Puts the traced values that hold only scalars into one vector for each dtype. Others get no place."""
    places: Places = {}
    pieces: dict[DType, list[Array | Scalars]] = {}
    sizes: dict[DType, int] = {}
    for entry, value in values.items():
        if (points := _scalars_of(entry, value)) is None:
            continue
        placed = places[entry] = []
        for name, keys, x in points:
            dtype = (x.vector if type(x) is Scalars else x).dtype
            pieces.setdefault(dtype, []).append(x)
            first = Cell(list(pieces).index(dtype), sizes.get(dtype, 0))
            sizes[dtype] = first.position + (len(x) if type(x) is Scalars else 1)
            placed += expanded(keys, x.names, first) if type(x) is Scalars else [(name, keys, first)]
    return places, [_joined(alike) for alike in pieces.values()]


def _joined(pieces: list[Array | Scalars]) -> Array:
    vectors = []
    for are_vectors, run in itertools.groupby(pieces, lambda x: type(x) is Scalars):
        items = list(run)
        vectors += [x.vector for x in items] if are_vectors else [ops_for(items[0]).stack(items)]
    return concatenate(vectors)


def _scalars_of(entry: Entry, value: Tree) -> list[Point] | None:
    if entry.stateful is not None:  # Its sample goes on to `update`, as arrays.
        return None
    try:
        points = points_of(entry.name, value, check=lambda name, x: x)
    except Exception:  # The same error is raised on a step on which the measurement is due.
        return None
    fits = (_fits(x.vector, (len(x),)) if type(x) is Scalars else _fits(x, ()) for _, _, x in points)
    return points if all(fits) else None


def _fits(x: Array, shape: tuple[int, ...]) -> bool:
    backend = backend_of(x)
    return backend is not None and backend is not NUMPY and x.shape == shape and backend.is_real(x.dtype)
