"""Runs the measurements of a plan, and turns their results into points."""

import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from oscilloscope import arrays
from oscilloscope._failures import Failures
from oscilloscope._measurement import Stateful
from oscilloscope._schedule import Entry, Plan
from oscilloscope._state import State
from oscilloscope._storable import Point, names_of, points_of
from oscilloscope._values import copied
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._transfer import wait

# An adapter's way to evaluate an entry, in place of calling it on the state. What it returns is not copied, so
# it must be safe from donation. It may raise what the measurement raised.
Computed = Mapping[Entry, Callable[[], Any]]


class Members(dict[str, Any]):
    """One state, or one result, for each member of a population."""


class Outcome(NamedTuple):
    points: dict[Entry, list[Point]]
    error: Exception | None


class Evaluator:
    """Evaluates entries, and keeps what a scope knows about how they went."""

    def __init__(self, static_state: Mapping[str, Any], warn: bool, clock: Callable[[], float]) -> None:
        self.static_state = static_state
        self.defaults: Mapping[str, Any] = {}
        self.warn = warn
        self.failures = Failures()
        self.failure_counts: dict[str, int] = {}
        self._clock = clock
        self._costs: dict[str, float] = {}
        self._costs_view = MappingProxyType(self._costs)
        self._owners: dict[str, str] = {}
        self._last_names: dict[str, tuple[Any, ...]] = {}

    def state(self, step: Any, dynamic_state: Mapping[str, Any], reader: str = "") -> State:
        state = State(step, dynamic_state, self.static_state, self.defaults, costs=self._costs_view)
        state._reader = reader
        return state

    def fail(self, entry: Entry, step: int, error: Exception) -> None:
        """Raises the error, or under on_error="warn" logs and counts it."""
        note = f"In measurement {entry.name!r} at step {step}."
        error.__notes__ = [
            *(old for old in getattr(error, "__notes__", ()) if "In measurement " not in old),
            note,
        ]
        if not self.warn:
            raise error
        self.failure_counts[entry.name] = self.failure_counts.get(entry.name, 0) + 1
        self.failures.add(f"Measurement {entry.name!r}", error)

    def forget(self, name: str) -> None:
        self._owners = {flat: owner for flat, owner in self._owners.items() if owner != name}
        self._costs.pop(name, None)
        self._last_names.pop(name, None)

    def run(self, plan: Plan, dynamic_state: Mapping[str, Any], computed: Computed) -> Outcome:
        """Evaluates every entry, even after one fails, so that an error costs no other value."""
        step = plan.step
        if type(dynamic_state) is Members:
            state: Any = Members({name: self.state(step, one) for name, one in dynamic_state.items()})
        else:
            state = self.state(step, dynamic_state)
        points: dict[Entry, list[Point]] = {}
        to_copy = []
        first_error = None
        costs, mark = self._costs, time.perf_counter()
        for entry in plan.entries:
            if entry in plan.due:
                entry.has_fired = True
            try:
                if entry.trigger._timed:
                    value = self._timed_value(entry, plan, state, computed, dynamic_state)
                elif entry.stateful is None:
                    value = _sample(entry, state, computed)
                else:
                    value = _remembered(entry, entry.stateful, plan, state, computed)
                if value is not _NOTHING:
                    own = points_of(entry.name, value)
                    if len(own) != 1 or own[0][2] is not value or self._last_names.get(entry.name) != (own[0][0],):
                        self._check_names(entry, own)
                    points[entry] = own
                    if entry not in computed or entry.stateful is not None:
                        to_copy.append(entry)
            except Exception as error:
                try:
                    self.fail(entry, step, error)
                except Exception:
                    first_error = first_error or error
            began, mark = mark, time.perf_counter()
            costs[entry.name] = costs.get(entry.name, 0.0) + mark - began
        if to_copy:
            copies, start = copied([point for entry in to_copy for point in points[entry]]), 0
            for entry in to_copy:
                end = start + len(points[entry])
                points[entry], start = copies[start:end], end
        return Outcome(points, first_error)

    def _timed_value(self, entry: Entry, plan: Plan, state: Any, computed: Computed, inputs: Any) -> Any:
        wait(inputs)
        start, compiling = self._clock(), arrays.compile_seconds()
        try:
            stateful = entry.stateful
            value = _remembered(entry, stateful, plan, state, computed) if stateful else _sample(entry, state, computed)
            wait(value)
            return value
        finally:
            now = self._clock()
            if entry in plan.due and not plan.peek:
                entry.trigger._spent(max(0.0, now - start - (arrays.compile_seconds() - compiling)), now)

    def _check_names(self, entry: Entry, points: list[Point]) -> None:
        """Refuses a name that another measurement has used. Names hardly ever change, so the last are remembered."""
        names = tuple([value.names if type(value) is Scalars else name for name, _, value in points])
        if self._last_names.get(entry.name) != names:
            for name, keys in names_of(points):
                if (owner := self._owners.setdefault(name, keys[0])) != entry.name:
                    raise ValueError(f"Measurements {owner!r} and {entry.name!r} both flatten to {name!r}. Rename one.")
            self._last_names[entry.name] = names


_NOTHING = object()


def _remembered(entry: Entry, stateful: Stateful, plan: Plan, state: Any, computed: Computed) -> Any:
    """Updates the entry's memory, and reads it if a value is wanted."""
    memories = dict(entry.memory) if plan.peek else entry.memory
    # A step is sampled once, even if it is then forced or finished.
    if entry.sampled_step != plan.step or (stateful.resamples and entry in plan.due):
        sample = _sample(entry, state, computed)
        sample = sample if entry in computed else _snapshot(sample)
        for member, one in sample.items() if type(sample) is Members else [(None, sample)]:
            memory = memories[member] if member in memories else stateful.initial()
            memories[member] = stateful.update(memory, plan.step, one)
        if not plan.peek:
            entry.sampled_step = plan.step
    if entry not in plan.due and entry not in plan.watched:
        return _NOTHING
    values = {}
    for member, memory in list(memories.items()):
        value, memory = stateful.read(memory)
        if entry in plan.due:
            memories[member] = memory
        if value is not None:
            values[member] = value
    return values.get(None, values or _NOTHING)


def _snapshot(sample: Any) -> Any:
    return Members(arrays.snapshot(dict(sample))) if type(sample) is Members else arrays.snapshot(sample)


def _sample(entry: Entry, state: Any, computed: Computed) -> Any:
    if entry in computed:
        return computed[entry]()
    if type(state) is Members:
        return Members({name: _sample(entry, one, computed) for name, one in state.items()})
    state._reader = entry.name
    return entry.sample(state)
