"""Traces measurements into a step, each to run only when a mask says so."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.engine import Engine
from oscilloscope._scope.evaluate import Computed, Members
from oscilloscope._scope.schedule import Entry, Plan
from oscilloscope._scope.state import Lazy
from oscilloscope.adapters.jax._population import Population, member
from oscilloscope.arrays.backends._jax import BACKEND
from oscilloscope.arrays.backends._jax_trees import Packed, pack
from oscilloscope.arrays.backends._registry import backend_of


def on_device(x: Any) -> bool:
    return backend_of(x) is BACKEND


@dataclasses.dataclass(eq=False)
class _Failed:
    """An error met while tracing, kept for the step on which its measurement is due."""

    raise_it: Callable[[], None]


def _failed(error: Exception) -> Packed:
    traceback = error.__traceback__

    def raise_it() -> None:
        raise error.with_traceback(traceback)

    return pack(_Failed(raise_it))


class Inline:
    """The `compiled` measurements of a scope that run on steps, in groups that are always due together."""

    def __init__(self, engine: Engine, population: Population) -> None:
        self._engine = engine
        self._population = population
        groups: dict[Any, list[Entry]] = {}
        for entry in engine.schedule.entries.values():
            if entry.inline and ("step" in entry.trigger.events or entry.stateful or entry.watch is not None):
                groups.setdefault(_schedule_key(entry), []).append(entry)
        self._groups = list(groups.values())
        self._group_of = {entry: index for index, group in enumerate(self._groups) for entry in group}
        self.width = len(self._groups)

    def covers(self, plan: Plan) -> bool:
        return all(map(self._group_of.__contains__, plan.entries))

    def mask(self, plan: Plan | None) -> np.ndarray[Any, Any]:
        mask = np.zeros(self.width, bool)
        for entry in plan.entries if plan else ():
            if entry in self._group_of:
                mask[self._group_of[entry]] = True
        return mask

    def trace(self, state: Packed, step: Any, mask: Any, some_due: bool) -> list[Packed]:
        """The results of all entries in order; those not due are zeros."""
        results = []
        for index, group in enumerate(self._groups):
            measure = jax.jit(functools.partial(self._measure_group, group), inline=True)
            # A condition keeps XLA from fusing the measurement into the step, so go without where one can.
            if some_due and self.width == 1:
                results += measure(state, step)
                continue
            shapes = jax.eval_shape(measure, state, step)
            zeros = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            results += jax.lax.cond(mask[index], functools.partial(measure, state, step), zeros)
        return results

    def _measure_group(self, group: list[Entry], state: Packed, step: Any) -> list[Packed]:
        results = []
        for entry in group:
            try:
                results.append(self._measure(entry, state, step))
            except Exception as error:
                results.append(_failed(error))
        return results

    def _measure(self, entry: Entry, state: Packed, step: Any) -> Packed:
        def measure(state: Packed) -> Packed:
            value = entry.sample(self._engine.evaluator.state(step, state.unpack(), entry.name))
            # The copy keeps jit from handing back an input, which could later be donated.
            return pack(arrays.snapshot(value), on_device)

        if self._population is None:
            return measure(state)
        stacked = jax.vmap(measure, axis_size=len(self._population))(state)
        each = [Packed(stacked.skeleton, member(stacked.arrays, i)).unpack() for i in range(len(self._population))]
        return pack(each, on_device)

    def computed(self, results: list[Packed]) -> Computed:
        pairs = zip(self._group_of, results, strict=True)
        return {entry: functools.partial(self._value, result) for entry, result in pairs}

    def _value(self, result: Packed) -> Any:
        value = result.unpack()
        if type(value) is _Failed:
            value.raise_it()
        return value if self._population is None else Members(zip(self._population, value, strict=True))

    def keys_read(self, entry: Entry, state: Packed) -> set[str] | None:
        """The entries of the state that a compiled measurement reads, or None if it cannot be traced."""
        read: set[str] = set()

        def note(dynamic: Mapping[str, Any], key: str) -> Any:
            read.add(key)
            return dynamic[key] if self._population is None else member(dynamic[key], 0)

        def measure(state: Packed, step: Any) -> None:
            dynamic = state.unpack()
            spied = {key: Lazy(functools.partial(note, dynamic, key)) for key in dynamic}
            entry.sample(self._engine.evaluator.state(step, spied, entry.name))

        try:
            jax.eval_shape(measure, state, 0)
        except Exception:  # The same error reaches the user when the measurement is run.
            return None
        return read


def _schedule_key(entry: Entry) -> Any:
    """Equal for entries that certainly run on the same steps."""
    if entry.stateful is not None:
        return entry
    if entry.watch is not None and entry.watch._exact and repr(entry.watch) == "every(1)":
        return repr(entry.watch)
    if entry.watch is not None or entry.trigger.uses_clock:
        return entry
    return repr(entry.trigger) if entry.trigger._exact else id(entry.spec["trigger"])
