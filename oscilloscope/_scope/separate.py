"""Compiles measurements as functions of their own, over the state that a step has returned."""

import functools
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import Computed, Evaluator, Outcome
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.state import Entries, Lazy, Members, MissingState, State, Unavailable, raising
from oscilloscope._scope.vectors import Places, pack_scalars
from oscilloscope._util.logging import logging
from oscilloscope._values.points import Cell
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._trees import split

_Keys = tuple[str, ...]
# The entries that are unavailable, each with its reason.
_Reasons = tuple[tuple[str, str], ...]


class _EntryNeeded(BaseException):
    """Ends a trace that read an entry it was not given. It is no Exception, so that no measurement catches it."""


class _Function:
    """A compiled function of the state, which is passed only the entries that it has been seen to read.

    `sample` gets a function that makes the state, each time with containers of its own, which a measurement may change.
    """

    def __init__(
        self,
        sample: Callable[[Callable[[], State]], object],
        make_state: Callable[[int | Array, Entries], State],
        step_array: Callable[[int], Array],
    ) -> None:
        errors: dict[str, Exception] = {}
        unlisted: set[str] = set()

        def measure(step: Array, given: dict[str, Tree], withheld: _Keys, failed: _Keys, reasons: _Reasons) -> Tree:
            absent = {key: errors[key] if key in failed else _EntryNeeded(key) for key in withheld}
            dynamic: dict[str, Tree] = {key: raising(error, key not in unlisted) for key, error in absent.items()}
            dynamic |= {key: Unavailable(reason) for key, reason in reasons}
            tensors, skeleton = split(given)
            return sample(lambda: make_state(step, skeleton.fill(tensors) | dynamic))

        self._function = arrays.jit(measure)
        self._make_state, self._step_array = make_state, step_array
        self._reads: list[str] = []
        self._errors, self._unlisted = errors, unlisted

    def __call__(self, step: int, dynamic_state: Entries) -> Tree:
        if type(dynamic_state) is Members:
            return Members({name: self(step, one) for name, one in dynamic_state.items()})
        state = self._make_state(step, dynamic_state)
        keys = [key for key, entry in dynamic_state.items() if type(entry) is not Unavailable]
        self._unlisted.update(key for key, x in dynamic_state.items() if type(x) is Lazy and not x.is_listed)
        reasons = tuple((key, x.reason) for key, x in dynamic_state.items() if type(x) is Unavailable)
        while True:
            given = {}
            self._errors.clear()
            for key in filter(keys.__contains__, self._reads):
                try:
                    # A Python number that changes would compile again on every step.
                    given[key] = np.asarray(x) if type(x := state[key]) in (int, float) else x
                except (ValueError, MissingState) as error:  # It is raised where it is read, which may do without.
                    self._errors[key] = error
            start = time.perf_counter()
            try:
                withheld = tuple(key for key in keys if key not in given)
                return self._function(self._step_array(step), given, withheld, tuple(self._errors), reasons)
            except _EntryNeeded as needed:
                note_compilation(time.perf_counter() - start)  # No framework counts a trace that was given up.
                self._reads.append(needed.args[0])


class _Group:
    """Measurements that always run together, as one call that returns their scalars packed."""

    def __init__(self, entries: Sequence[Entry], evaluator: Evaluator, step_array: Callable[[int], Array]) -> None:
        self.places: list[Places] = []
        # Compiled code must not keep the measurements alive, so a call names its trace's places by their index.
        self.run = _Function(functools.partial(_packed, entries, self.places), evaluator.state, step_array)


def _packed(
    entries: Sequence[Entry], known: list[Places], new_state: Callable[[], State]
) -> tuple[int, list[Array], list[Tree]]:
    values = {}
    for entry in entries:
        state = new_state()
        state._reader = entry.name
        values[entry] = arrays.snapshot(entry.sample(state))
    places, vectors = pack_scalars(values)
    if places not in known:  # Where functions run eagerly, this runs on every call.
        known.append(places)
    return known.index(places), vectors, [value for entry, value in values.items() if entry not in places]


class _Merged(NamedTuple):
    """The places of several groups' scalars, once their vectors are in one list; and the scope's cache for them."""

    places: Places
    outcomes: dict[Hashable, Outcome]


def _merged(*parts: tuple[_Group, int, int]) -> _Merged:
    """Takes each group with the index of its trace, and that of its first vector."""
    places = {
        entry: [(name, keys, Cell(x.vector + first, x.position)) for name, keys, x in points]
        for group, trace, first in parts
        for entry, points in group.places[trace].items()
    }
    return _Merged(places, {})


class SeparateMeasurements:
    """Runs the `compiled` measurements that an adapter has not run inside its step, in as few calls as it can.

    Args:
        step_array: Makes the step an array of the framework.
        only_own: Whether users' measurements are left to run as plain Python.
    """

    def __init__(self, evaluator: Evaluator, step_array: Callable[[int], Array], only_own: bool) -> None:
        self._evaluator, self._step_array, self._only_own = evaluator, step_array, only_own
        self._groups: dict[tuple[Entry, ...], _Group | None] = {}
        self._alone: dict[Entry, _Function] = {}
        self._merged = functools.lru_cache(256)(_merged)

    def keep_only(self, entries: Collection[Entry]) -> None:
        """Forgets the measurements that have been removed."""
        self._groups = {key: x for key, x in self._groups.items() if all(entry in entries for entry in key)}
        self._alone = {entry: x for entry, x in self._alone.items() if entry in entries}
        self._merged.cache_clear()

    def run(self, plan: Plan, state: Entries, computed: Computed) -> tuple[Entries, Computed]:
        """Returns the state for the other measurements, and `computed` with the results of these."""
        left = [
            entry
            for entry in plan.selection.entries
            if (entry.compiled and (entry.is_own or not self._only_own))
            and not (entry in computed.points or entry in computed.functions)
        ]
        if not left:
            return state, computed
        if type(state) is not Members:
            # Each measurement reads through a `State` of its own, and lazy entries are to be shared.
            state = {
                key: Lazy(functools.cache(x.compute), x.is_listed) if type(x) is Lazy else x for key, x in state.items()
            }
        if not computed.points and type(state) is not Members:
            computed = self._run_groups(left, plan.step, state, computed)
        functions = dict(computed.functions)
        for entry in left:
            if entry not in functions and entry not in computed.points:
                functions[entry] = functools.partial(self._function_of(entry), plan.step, state)
        return state, computed._replace(functions=functions)

    def _function_of(self, entry: Entry) -> _Function:
        if entry not in self._alone:
            make_state = functools.partial(self._evaluator.state, reader=entry.name)
            self._alone[entry] = _Function(
                lambda new: arrays.snapshot(entry.sample(new())), make_state, self._step_array
            )
        return self._alone[entry]

    def _run_groups(self, entries: list[Entry], step: int, state: Entries, computed: Computed) -> Computed:
        together: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            # A `Stateful` may have sampled this step already, and what is timed runs alone.
            if entry.stateful is None and not entry.trigger._timed:
                together.setdefault(entry.run_key, []).append(entry)
        functions, parts = dict(computed.functions), []
        vectors: list[Array] = []
        for key in map(tuple, together.values()):
            if key not in self._groups:
                self._groups[key] = _Group(key, self._evaluator, self._step_array)
            if (group := self._groups[key]) is None:
                continue
            start = time.perf_counter()
            try:
                trace, own, others = group.run(step, state)
            except Exception as error:  # Each now runs alone, so the one that fails says so, and costs no other.
                logging.debug("%s are compiled one by one, after %r.", [entry.name for entry in key], error)
                self._groups[key] = None
                continue
            self._evaluator.share_cost(key, time.perf_counter() - start)
            parts.append((group, trace, len(vectors)))
            vectors += own
            unplaced = (entry for entry in key if entry not in group.places[trace])
            functions |= {entry: functools.partial(_same, x) for entry, x in zip(unplaced, others, strict=True)}
        places, outcomes = self._merged(*parts)
        return Computed(functions, places, vectors, outcomes)


def _same(value: Tree) -> Tree:
    return value
