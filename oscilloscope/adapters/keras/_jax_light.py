"""A third compilation of a JAX model's step, for when step after step is measured.

Each result of a compiled call costs time. This one takes the measurements that run on every step by itself, and joins
its small gradients and updates into one array, or leaves them all out if nothing could read them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import keras
from absl import logging

from oscilloscope._scope.state import Entries, State, available
from oscilloscope.adapters._tracing_driver import Entry, pack_scalars
from oscilloscope.adapters.jax._results import Layout, Results
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import EXTRAS, EveryStep
from oscilloscope.adapters.keras._trace import scalars_of
from oscilloscope.arrays import Array, Tree

# How many steps must have wanted it before it is compiled. Each further compilation waits so many times longer.
_FIRST_WAIT, _WAIT_GROWTH = 16, 8
# The most entries of an array for which a copy costs less than a result of its own.
_MAX_JOINED = 2**13


class NotInStep(BaseException):
    """Ends a trace whose measurements need the host. It is no Exception, so that no measurement catches it."""


class _StepState(State):
    """The entries that a traced step has. To ask for any other, even with `in`, ends the trace."""

    def __init__(self, entries: Entries) -> None:
        super().__init__(0, entries)

    def __getitem__(self, key: str) -> Tree:
        try:
            return available(key, self._layers[0][key])
        except Exception as error:
            raise NotInStep(f"{key!r}: {error!r}") from None

    def __contains__(self, key: object) -> bool:
        return self[str(key)] is not None

    def __iter__(self) -> Iterator[str]:
        raise NotInStep("all of the state is read")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["vector", "whole"], meta_fields=["shapes"])
@dataclasses.dataclass
class Joined:
    """Named arrays, of which the small ones are in one vector."""

    vector: Array | None
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    whole: dict[str, Array]

    @staticmethod
    def of(named: dict[str, Array]) -> "Joined":
        may_join = keras.distribution.distribution() is None  # To join shards would move them.
        small = {key: x for key, x in named.items() if may_join and x.dtype == "float32" and x.size <= _MAX_JOINED}
        vector = jnp.concatenate([x.ravel() for x in small.values()]) if small else None
        shapes = tuple((key, x.shape) for key, x in small.items())
        return Joined(vector, shapes, {key: x for key, x in named.items() if key not in small})

    def split(self) -> dict[str, Array]:
        return self.whole | (_split(self.vector, self.shapes) if self.shapes else {})


@functools.partial(jax.jit, static_argnums=1)
def _split(vector: Array, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Array]:
    parts = jnp.split(vector, list(itertools.accumulate(math.prod(shape) for _, shape in shapes[:-1])))
    return {key: x.reshape(shape) for (key, shape), x in zip(shapes, parts, strict=True)}


class LightStep:
    """A train step that also computes the every-step measurements, compiled once enough steps have wanted it.

    Its extras are the observed scalars, the measurements' results, and the gradients and updates if it keeps them.

    Args:
        step: The observed step.
        read: Gives the state entries from the batch, the step's extras and its new state.
    """

    def __init__(
        self,
        model: keras.Model,
        step: Callable[[Tree, Tree], tuple[Tree, Tree]],
        read: Callable[[Tree, Tree, Tree], Entries],
    ) -> None:
        self._model, self._step, self._read = model, step, read
        self._is_compiled = bool(model.jit_compile) and not model.run_eagerly
        self._function: Callable[..., Tree] | None = None
        self._entries: tuple[Entry, ...] = ()
        self._keeps = False
        self._refused: tuple[Entry, ...] = ()
        self._layouts: list[Layout] = []  # Compiled code refers to them weakly.
        self._waited, self._wait = 0, _FIRST_WAIT

    def function_for(self, wanted: EveryStep) -> Callable[..., Tree] | None:
        """Returns the train function for such a step, once there have been enough of them."""
        if self._function is not None and wanted.entries == self._entries and self._keeps >= wanted.keeps:
            return self._function
        self._waited += self._is_compiled and wanted.entries != self._refused
        if self._waited <= self._wait:
            return None
        (self._entries, self._keeps), self._layouts = wanted, []
        self._waited, self._wait = 0, self._wait * _WAIT_GROWTH
        # JAX would take the bound method for the one that it has traced before.
        step = functools.partial(self._trace)
        function: Callable[..., Tree] = _internals.train_function(self._model, train_step=step, steps_per_execution=1)
        self._function = function
        return function

    def leave_to_host(self, why: NotInStep) -> None:
        """Gives up the measurements whose trace has ended."""
        logging.debug("%s are taken outside the step, after %s.", [entry.name for entry in self._entries], why)
        self._refused, self._entries, self._function = self._entries, (), None

    def _trace(self, state: Tree, data: Tree) -> tuple[Tree, Tree]:
        output, state = self._step(state, data)
        observed, updates = output[EXTRAS]
        results = self._measure(self._read(data, output[EXTRAS], state))
        scalars = scalars_of(observed)
        grads = {key: x for key, x in observed.items() if key not in scalars}
        kept = (Joined.of(grads), Joined.of(updates)) if self._keeps else None
        return {"logs": output["logs"], EXTRAS: (scalars, results, kept)}, state

    def _measure(self, entries: Entries) -> Results:
        try:
            values = {entry: entry.sample(_StepState(entries)) for entry in self._entries}
        except Exception as error:  # If it is the measurement's own, it is raised when that runs.
            raise NotInStep(repr(error)) from None
        places, vectors = pack_scalars(values)
        if len(places) < len(values) or not all(places.values()):
            raise NotInStep("a value that is no scalar")
        self._layouts.append(Layout(places, [], lambda packed: packed))
        return Results(self._layouts[-1], (vectors, []))
