"""How measurements leave a compiled step. Each output costs JAX time, so all scalars of one dtype share a vector."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax

from oscilloscope.adapters._tracing_driver import Computed, Entry, Places, pack_scalars
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._jax_devices import gathered
from oscilloscope.arrays.backends._jax_trees import Packed


def is_jax_array(x: object) -> bool:
    return isinstance(x, jax.Array)


@dataclasses.dataclass(eq=False)
class Layout:
    """What one trace fixed: the places of the scalars, the entries with other results, and how to read those."""

    points: Places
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
    values = {}
    for entry, result in results.items():
        with contextlib.suppress(Exception):  # It is raised again on a step on which the measurement is due.
            values[entry] = read(result)
    places, vectors = pack_scalars(values)
    others = [entry for entry in results if entry not in places]
    return Results(Layout(places, others, read), (vectors, [results[entry] for entry in others]))
