"""Calls a hand-written step so that it also gives its activations, if a measurement wants them."""

import functools
from collections.abc import Callable
from typing import TypeVar

from oscilloscope._scope.state import Entries
from oscilloscope.adapters._tap_readers import Readers, Wanted, refused
from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.adapters.keras._hooks import unconverted
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.adapters.keras._tensorflow_taps import Tapper, Traces
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays.backends._tensorflow_graphs import GraphFunction

_Result = TypeVar("_Result")
# From a step's result and arguments, the part that may hold its loss, a function that gives its other entries, and
# the gradients that it reports, if any.
Describe = Callable[[Tree, tuple[Tree, ...], dict[str, Tree]], tuple[Tree, Callable[[], Entries], Tree]]


class TappedGraph:
    """A compiled step, with further traces of the same function and options."""

    def __init__(self, plain: GraphFunction, describe: Describe, weights: Callable[[], Paths] = Paths) -> None:
        described: Describe = unconverted(functools.partial(describe))

        def build(tapper: Tapper) -> GraphFunction:
            def tapped(*args: Tree, **kwargs: Tree) -> Tree:
                forward = tapper.begin()
                with forward.collecting():
                    result = plain.python_function(*args, **kwargs)
                return result, tapper.entries(forward, *described(result, args, kwargs))

            return GraphFunction(tapped, plain.signature, **plain.options)

        self._plain, is_xla = plain, bool(plain.options.get("jit_compile"))
        self._traces = Traces(
            plain, build, lambda graph: _tensorflow_internals.is_seeded(graph.function), weights, is_xla
        )

    def usual(self, wanted: Wanted, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> GraphFunction:
        """Returns the form that runs when no activations are due. The first call settles which that is."""
        if wanted.registered and not self._plain.has_run and not self._traces.has_begun:
            self._traces.begin(wanted.registered, lambda graph: graph.traced_result(*args, **kwargs))
        return self._traces.usual

    def call_flat(
        self, wanted: Wanted, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[list[Array], Skeleton, list[Entries]]:
        """Returns what `GraphFunction.call_flat` does, perhaps with more tensors, and each replica's activations."""
        if not wanted.registered and self._traces.usual is self._plain:
            return *self._plain.call_flat(*args, **kwargs), []
        self.usual(wanted, args, kwargs)
        (graph, (tensors, skeleton)), refusal = self._traces.run(
            wanted.due, lambda graph: (graph, graph.call_flat(*args, **kwargs))
        )
        taps = [] if not wanted.due else refused(refusal) if refusal else skeleton.fill(tensors)[1]
        return tensors, skeleton if graph is self._plain else skeleton.first(), taps


class TappedCalls:
    """Captures in a step that runs eagerly."""

    def __init__(self, describe: Describe, weights: Callable[[], Paths] = Paths) -> None:
        self._describe, self._weights = describe, weights
        self._tappers: dict[Readers, Tapper] = {}

    def call(
        self, readers: Readers, call: Callable[[], _Result], args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[_Result, list[Entries]]:
        if not readers:
            return call(), []
        tapper = self._tappers.setdefault(readers, Tapper(readers, self._weights))
        forward = tapper.begin()
        with forward.collecting():
            result = call()
        return result, tapper.entries(forward, *self._describe(result, args, kwargs))
