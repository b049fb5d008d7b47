"""Traces measurements into a step, each to run only when a mask says so."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.state import Entries, Lazy, Members, raising
from oscilloscope.adapters._tracing_driver import Entry, Plan, Selection, TracingDriver
from oscilloscope.adapters.jax._inside import NO_POPULATION, NO_READERS, TAP_KEYS
from oscilloscope.adapters.jax._population import Population, member
from oscilloscope.adapters.jax._results import Layout, Results, is_jax_array, pack_results
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._jax_trees import Packed, pack

_Result = TypeVar("_Result")


class Choice(NamedTuple):
    """How to run a plan: which groups to turn on, the same on the device, and whether they are all that it needs.

    Attributes:
        readers: Its measurements that read activations. A step is compiled for each such set.
        lean: A better choice for a step that does not return its state, if there is one.
    """

    mask: Array
    sent_mask: Array
    is_complete: bool
    readers: frozenset[Entry]
    lean: "Choice | None" = None


class _ReadsTaps(BaseException):
    """Ends the trace of a measurement that reads activations, in a step that captures none."""


class _NewReaders(BaseException):
    """Ends the trace of a step before it is compiled, since it may be the wrong variant for the plan."""


def until_readers_are_known(call: Callable[..., _Result], *args: object) -> _Result:
    """Makes a call that chooses a variant of a step and runs it. Only a trace shows who reads activations."""
    while True:
        try:
            return call(*args)
        except _NewReaders:
            continue


class Variant:
    """A compiled step. It is made anew if its trace is given up, since JAX would dispatch it in Python ever after."""

    def __init__(self, make: Callable[[], Callable[..., Tree]]) -> None:
        self._make, self.function = make, make()

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        try:
            return self.function(*args, **kwargs)
        except _NewReaders:
            self.function = self._make()
            raise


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
    """The measurements that can run inside the step, in groups that always run together."""

    def __init__(self, driver: TracingDriver, population: Population) -> None:
        self._driver = driver
        self._population = population
        groups: dict[Hashable, list[Entry]] = {}
        for entry in driver.entries:
            if entry.can_run_in_step:
                groups.setdefault(entry.run_key, []).append(entry)
        self._groups = sorted(groups.values(), key=lambda x: (not x[0].runs_on_every_step, not _reads_only_scalars(x)))
        self._readers: set[Entry] = set()
        self._served = NO_READERS
        self._choose = functools.lru_cache(256)(functools.partial(_choice, self._groups, self._readers))
        self._layouts: list[Layout] = []
        self.group_count = len(self._groups)

    def serving(self, readers: frozenset[Entry]) -> "Inline":
        """Returns the same measurements, for a step that captures what these read. Other readers give no result."""
        inline = copy.copy(self)
        inline._served = readers
        return inline

    def rehearse(self, state: Entries) -> None:
        """Traces the readers, so that the state's recordings note what they ask. Their errors are raised later."""
        readers = [entry for entry in self._driver.entries if entry in self._served]
        jax.eval_shape(functools.partial(self._measure_group, readers), pack(dict(state), is_jax_array), 0)

    def choose(self, plan: Plan | None) -> Choice:
        choice = self._choose(Selection() if plan is None else plan.selection)
        return choice._replace(is_complete=False) if plan is not None and plan.serves_calls else choice

    def trace(self, state: Packed, step: Array, mask: Array, some_due: bool) -> Results:
        """Returns the results of as many groups as the mask has entries. Those that it turns off may be zeros."""
        results: list[Packed] = []
        known, groups = len(self._readers), self._groups[: len(mask)]
        for index, group in enumerate(groups):
            measure = jax.jit(functools.partial(self._measure_group, group), inline=True)
            # A condition keeps XLA from fusing the measurement into the step, so go without where one can.
            if some_due and (len(groups) == 1 or all(map(_reads_only_scalars, groups))):
                results += measure(state, step)
                continue
            shapes = jax.eval_shape(measure, state, step)
            zeros = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            results += jax.lax.cond(mask[index], functools.partial(measure, state, step), zeros)
        if len(self._readers) > known:
            self._choose.cache_clear()
            raise _NewReaders
        entries = [entry for group in groups for entry in group]
        packed = pack_results(dict(zip(entries, results, strict=True)), functools.partial(_value, self._population))
        self._layouts.append(packed.layout)
        return packed

    def keys_read(self, entry: Entry, state: Packed) -> set[str] | None:
        """Returns the entries of the state that a compiled measurement reads, or None if it cannot be traced."""
        read: set[str] = set()

        def note(dynamic: Entries, key: str) -> Tree:
            read.add(key)
            return dynamic[key] if self._population is None else member(dynamic[key], 0)

        def measure(state: Packed, step: Array) -> None:
            dynamic = state.unpack()
            noting = {key: Lazy(functools.partial(note, dynamic, key)) for key in dynamic}
            entry.sample(self._driver.state_for(entry, step, noting))

        try:
            jax.eval_shape(measure, state, 0)
        except Exception:  # The same error reaches the user when the measurement is run.
            return None
        return read

    def _measure_group(self, group: list[Entry], state: Packed, step: Array) -> list[Packed]:
        results = []
        for entry in group:
            try:
                if entry in self._readers and entry not in self._served:
                    raise _ReadsTaps
                results.append(self._measure(entry, state, step))
            except _ReadsTaps:
                self._readers.add(entry)
                results.append(pack({}))
            except Exception as error:
                results.append(_failed(error))
        return results

    def _measure(self, entry: Entry, state: Packed, step: Array) -> Packed:
        def measure(state: Packed) -> Packed:
            uncaptured = NO_POPULATION if self._population else raising(_ReadsTaps(), is_listed=False)
            taps = {key: uncaptured for key in TAP_KEYS if not self._driver.is_static(key)}
            value = entry.sample(self._driver.state_for(entry, step, taps | state.unpack()))
            # The copy keeps jit from handing back an input, which could later be donated.
            return pack(arrays.snapshot(value), is_jax_array)

        if self._population is None:
            return measure(state)
        stacked = jax.vmap(measure, axis_size=len(self._population))(state)
        each = [Packed(stacked.skeleton, member(stacked.arrays, i)).unpack() for i in range(len(self._population))]
        return pack(each, is_jax_array)


def _reads_only_scalars(group: list[Entry]) -> bool:
    return all(entry.promise == "scalars" for entry in group)


def _choice(groups: list[list[Entry]], readers: set[Entry], selection: Selection) -> Choice:
    needed = set(selection.entries)
    mask = np.array([not needed.isdisjoint(group) for group in groups], bool)
    with arrays.transfers_allowed(), jax.ensure_compile_time_eval():
        sent = jax.device_put(mask) if jax.device_count() == 1 else mask  # Among several, the step decides where.
    choice = Choice(mask, sent, not needed.difference(*groups), frozenset(needed & readers))
    # Gradients that a group might read have to be stored even while it is off, so frequent groups get a step alone.
    if len(groups) > 1 and groups[0][0].runs_on_every_step and mask[0] and not mask[1:].any():
        return choice._replace(lean=_choice(groups[:1], readers, selection))
    light = list(itertools.takewhile(_reads_only_scalars, groups))
    rest = groups[len(light) :]
    if not (light and rest and all(entry.promise == "seldom" for group in rest for entry in group)):
        return choice
    if not mask[len(light) :].any():
        return choice._replace(lean=_choice(light, readers, selection))
    # The rest share the step that captures activations, so that no more steps are compiled in all.
    return choice._replace(lean=choice._replace(readers=frozenset(readers)))


def _value(population: Population, result: Packed) -> Tree:
    value = result.unpack()
    if type(value) is _Failed:
        value.raise_it()
    return value if population is None else Members(zip(population, value, strict=True))
