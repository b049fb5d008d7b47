"""How measurements leave a compiled step. Each output costs JAX time, so all scalars of one dtype share a vector."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from oscilloscope._values.points import Cell, Point, expanded, points_of
from oscilloscope.adapters._tracing_driver import Computed, Entry
from oscilloscope.arrays import Array, DType, Scalars, Tree
from oscilloscope.arrays.backends._jax_devices import gathered
from oscilloscope.arrays.backends._jax_trees import Packed


def is_jax_array(x: object) -> bool:
    return isinstance(x, jax.Array)


@dataclasses.dataclass(eq=False)
class Layout:
    """What one trace fixed: the places of the scalars, the entries with other results, and how to read those."""

    points: dict[Entry, list[Point]]
    others: list[Entry]
    read: Callable[[Packed], Tree]
    outcomes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    spans_processes: bool = dataclasses.field(default_factory=lambda: jax.process_count() > 1)


class Results:
    """The measurements of one step, as a JAX tree. Whoever traced them keeps their `layout` alive."""

    __slots__ = ("_others", "_vectors", "layout")

    def __init__(self, layout: Layout, children: tuple[list[Array], list[Packed]]) -> None:
        self.layout = layout
        self._vectors, self._others = children

    def computed(self) -> Computed:
        layout = self.layout
        functions = {}
        for entry, result in zip(layout.others, self._others, strict=True):
            functions[entry] = functools.partial(layout.read, result)
        vectors = self._vectors
        if layout.spans_processes:
            vectors = [gathered(x) if is_jax_array(x) else x for x in vectors]
        return Computed(functions, layout.points, vectors, layout.outcomes)

    def computed_for(self, entries: Collection[Entry]) -> Computed:
        """Returns the results of the entries that were turned on. The others are zeros."""
        functions, points, vectors, _ = self.computed()
        functions = {entry: function for entry, function in functions.items() if entry in entries}
        return Computed(functions, {entry: own for entry, own in points.items() if entry in entries}, vectors)


# JAX's caches keep a tree's structure for long, and must not keep the measurements alive with it.
jax.tree_util.register_pytree_node(
    Results,
    lambda results: ((results._vectors, results._others), weakref.ref(results.layout)),
    lambda layout, children: Results(layout(), children),
)


def pack_results(results: dict[Entry, Packed], read: Callable[[Packed], Tree]) -> Results:
    """Packs the traced results that hold only scalars. `read` turns a result into its value, or raises its error."""
    layout, others = Layout({}, [], read), []
    pieces: dict[DType, list[Array]] = {}
    sizes: dict[DType, int] = {}
    for entry, result in results.items():
        if (points := _scalars_of(entry, result, read)) is None:
            layout.others.append(entry)
            others.append(result)
            continue
        placed = layout.points[entry] = []
        for name, keys, x in points:
            piece = x.vector if type(x) is Scalars else x[None]
            pieces.setdefault(piece.dtype, []).append(piece)
            first = Cell(list(pieces).index(piece.dtype), sizes.get(piece.dtype, 0))
            sizes[piece.dtype] = first.position + len(piece)
            placed += expanded(keys, x.names, first) if type(x) is Scalars else [(name, keys, first)]
    return Results(layout, ([jnp.concatenate(alike) for alike in pieces.values()], others))


def _scalars_of(entry: Entry, result: Packed, read: Callable[[Packed], Tree]) -> list[Point] | None:
    if entry.stateful is not None:  # Its sample goes on to `update`, as arrays.
        return None
    try:
        points = points_of(entry.name, read(result), check=lambda name, x: x)
    except Exception:  # The same error is raised on a step on which the measurement is due.
        return None
    fits = [_fits(x.vector, (len(x),)) if type(x) is Scalars else _fits(x, ()) for _, _, x in points]
    return points if all(fits) else None


def _fits(x: Array, shape: tuple[int, ...]) -> bool:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    return is_jax_array(x) and x.shape == shape and any(jnp.issubdtype(x.dtype, kind) for kind in kinds)
