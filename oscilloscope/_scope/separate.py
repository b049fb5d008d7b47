"""Compiles measurements as functions of their own, over the state that a step has returned."""

import functools
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import NOTHING_COMPUTED, Computed, Evaluator, Outcome
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.state import Entries, Lazy, Members, MissingState, State, Unavailable, raising
from oscilloscope._scope.vectors import Places, pack_scalars
from oscilloscope._util.logging import logging
from oscilloscope._values.points import Cell
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._trees import split

# Up to this many scalars are quicker to take from the state than to pack in a compiled call.
_MAX_PICKED = 4
_Keys = tuple[str, ...]
# The entries that are unavailable, each with the arguments of its `Unavailable`.
_Reasons = frozenset[tuple[str, str, bool]]


class _EntryNeeded(BaseException):
    """Ends a trace that read entries it was not given. It is no Exception, so that no measurement catches it."""


class _Function:
    """A compiled function of the state, which is passed only the entries that it has been seen to read.

    `sample` gets a function that makes the state, each time with containers of its own, which a measurement may change;
    and the arrays in it.
    """

    def __init__(
        self,
        sample: Callable[[Callable[[], State], list[Array]], object],
        make_state: Callable[[int | Array, Entries], State],
        step_array: Callable[[int], Array],
    ) -> None:
        errors: dict[str, Exception] = {}
        unlisted: set[str] = set()

        def measure(step: Array, given: dict[str, Tree], withheld: _Keys, failed: _Keys, reasons: _Reasons) -> Tree:
            absent = {key: errors[key] if key in failed else _EntryNeeded(key) for key in withheld}
            dynamic: dict[str, Tree] = {key: raising(error, key not in unlisted) for key, error in absent.items()}
            dynamic |= {key: Unavailable(reason, is_required) for key, reason, is_required in reasons}
            tensors, skeleton = split(given)
            return sample(lambda: make_state(step, skeleton.fill(tensors) | dynamic), tensors)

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
        reasons = frozenset(
            (key, x.reason, x.is_required) for key, x in dynamic_state.items() if type(x) is Unavailable
        )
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
                self._reads += needed.args


class _Group:
    """Measurements that run together, as one call that returns their scalars packed.

    Attributes:
        picks: For each trace, whether all that they do is to return a few scalars of the state.
    """

    def __init__(self, entries: Sequence[Entry], evaluator: Evaluator, step_array: Callable[[int], Array]) -> None:
        self.places: list[Places] = []
        self.picks: list[bool] = []
        # Compiled code must not keep the measurements alive, so a call names its trace's places by their index.
        self.run = _Function(functools.partial(_packed, entries, self.places, self.picks), evaluator.state, step_array)


def _packed(
    entries: Sequence[Entry], known: list[Places], picks: list[bool], new_state: Callable[[], State], given: list[Array]
) -> tuple[int, list[Array], list[Tree]]:
    values, picked, inputs = {}, [], set(map(id, given))
    needed: list[str] = []
    for entry in entries:
        state = new_state()
        state._reader = entry.name
        try:
            value = entry.sample(state)
        except _EntryNeeded as error:  # The others say what they need too, or each would start the trace again.
            needed += error.args
            continue
        if type(value) is not dict or value:
            picked.append(id(value) in inputs)
        values[entry] = arrays.snapshot(value)
    if needed:
        raise _EntryNeeded(*dict.fromkeys(needed))
    places, vectors = pack_scalars(values)
    if places not in known:  # Where functions run eagerly, this runs on every call.
        known.append(places)
        picks.append(all(picked) and 0 < len(picked) <= _MAX_PICKED and len(places) == len(entries))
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
        self._picking: set[Entry] = set()
        self._merged = functools.lru_cache(256)(_merged)

    def keep_only(self, entries: Collection[Entry]) -> None:
        """Forgets the measurements that have been removed."""
        self._groups = {key: x for key, x in self._groups.items() if all(entry in entries for entry in key)}
        self._alone = {entry: x for entry, x in self._alone.items() if entry in entries}
        self._picking.clear()
        self._merged.cache_clear()

    def run(self, plan: Plan, state: Entries, computed: Computed) -> tuple[Entries, Computed]:
        """Returns the state for the other measurements, and `computed` with the results of these."""
        left = [
            entry
            for entry in plan.selection.entries
            if (entry.compiled and (entry.is_own or not self._only_own))
            and not (entry in computed.points or entry in computed.functions or entry in self._picking)
        ]
        if not left:
            return state, computed
        if type(state) is not Members:
            state = _shared(state)
            if not computed.points:
                computed = self._run_groups(_in_groups(left), plan.step, state, computed)
        functions = dict(computed.functions)
        for entry in left:
            if entry not in functions and entry not in computed.points:
                functions[entry] = functools.partial(self._function_of(entry), plan.step, state)
        return state, computed._replace(functions=functions)

    def run_known(self, plan: Plan, state: Entries) -> tuple[Entries, Computed]:
        """Runs the smallest compiled groups that hold the plan's measurements, which would otherwise compile anew."""
        compiled = sorted((key for key, group in self._groups.items() if group), key=len)
        holding = (next(filter(set(key).issubset, compiled), None) for key in _in_groups(plan.selection.entries))
        known = list(dict.fromkeys(filter(None, holding)))
        if not known or type(state) is Members:
            return state, NOTHING_COMPUTED
        state = _shared(state)
        return state, self._run_groups(known, plan.step, state, NOTHING_COMPUTED)

    def _function_of(self, entry: Entry) -> _Function:
        if entry not in self._alone:
            make_state = functools.partial(self._evaluator.state, reader=entry.name)
            self._alone[entry] = _Function(
                lambda new, _: arrays.snapshot(entry.sample(new())), make_state, self._step_array
            )
        return self._alone[entry]

    def _run_groups(self, keys: list[tuple[Entry, ...]], step: int, state: Entries, computed: Computed) -> Computed:
        functions, parts = dict(computed.functions), []
        vectors: list[Array] = []
        for key in keys:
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
            if group.picks[trace]:
                self._picking.update(key)
            parts.append((group, trace, len(vectors)))
            vectors += own
            unplaced = (entry for entry in key if entry not in group.places[trace])
            functions |= {entry: functools.partial(_same, x) for entry, x in zip(unplaced, others, strict=True)}
        places, outcomes = self._merged(*parts)
        return Computed(functions, places, vectors, outcomes)


def _in_groups(entries: Sequence[Entry]) -> list[tuple[Entry, ...]]:
    together: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        # A `Stateful` may have sampled this step already, and what is timed runs alone.
        if entry.stateful is None and not entry.trigger._timed:
            # The panel's passes over the model fall due in few combinations, and have most of their work in common.
            together.setdefault("seldom" if entry.promise == "seldom" else entry.run_key, []).append(entry)
    return list(map(tuple, together.values()))


def _shared(state: Entries) -> Entries:
    """Returns a state whose lazy entries are computed once, though each measurement has a `State` of its own."""
    return {key: Lazy(functools.cache(x.compute), x.is_listed) if type(x) is Lazy else x for key, x in state.items()}


def _same(value: Tree) -> Tree:
    return value
