"""Runs the measurements of a plan, and turns their results into points."""

import operator
import time
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from oscilloscope import arrays
from oscilloscope._scope.measurement import Stateful
from oscilloscope._scope.schedule import Entry, Plan
from oscilloscope._scope.state import State
from oscilloscope._util.failures import Failures
from oscilloscope._values.row import ON_HOST, Row, row_of
from oscilloscope._values.snapshot import copied
from oscilloscope._values.storable import Point, names_of, points_of
from oscilloscope.arrays._inspect import is_stackable
from oscilloscope.arrays._scalars import Scalars
from oscilloscope.arrays._transfer import wait

# An adapter's way to evaluate an entry, in place of calling it on the state. What it returns is not copied, so
# it must be safe from donation. It may raise what the measurement raised.
Computed = Mapping[Entry, Callable[[], Any]]


class Members(dict[str, Any]):
    """One state, or one result, for each member of a population."""


class Outcome:
    """What a plan's entries returned, each as a scalar or a list of points, and the first error for the caller."""

    __slots__ = ("error", "values")

    def __init__(self) -> None:
        self.values: dict[Entry, Any] = {}
        self.error: Exception | None = None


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
        self._lacks: dict[str, str] = {}
        self._last_failures: dict[str, tuple[int, str]] = {}
        self._owners: dict[str, str] = {}
        self._last_names: dict[str, tuple[Any, ...]] = {}
        self._last_row: tuple[str, ...] = ()

    def state(self, step: Any, dynamic_state: Mapping[str, Any], reader: str = "") -> State:
        state = State(step, dynamic_state, self.static_state, self.defaults, costs=self._costs_view)
        state._reader, state._lacks = reader, self._lacks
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
        self._last_failures[entry.name] = (step, repr(error))
        self.failures.add(f"Measurement {entry.name!r}", error)

    def failure(self, name: str, step: int) -> str | None:
        """The error with which a measurement, or its trigger, failed on this step under on_error="warn"."""
        failed_at, error = self._last_failures.get(name, (None, None))
        return error if failed_at == step else None

    def lack(self, name: str) -> str | None:
        """The entry that a measurement last looked for and did not find, with the reason."""
        return self._lacks.get(name)

    def forget(self, name: str) -> None:
        for flat, owner in self._owners.copy().items():  # The loop may be adding to it on another thread.
            if owner == name:
                self._owners.pop(flat, None)
        for known in (self._costs, self._last_names, self._lacks, self._last_failures):
            known.pop(name, None)
        self._last_row = ()

    def run(self, plan: Plan, dynamic_state: Mapping[str, Any], computed: Computed) -> Outcome:
        """Evaluates every entry, even after one fails, so that an error costs no other value."""
        step = plan.step
        if type(dynamic_state) is Members:
            state: Any = Members({name: self.state(step, one) for name, one in dynamic_state.items()})
        else:
            state = self.state(step, dynamic_state)
        direct = plan.simple and not computed and type(state) is State
        outcome = Outcome()
        values, costs, clock = outcome.values, self._costs, time.perf_counter
        mark = clock()
        for entry in plan.entries:
            try:
                if direct:
                    state._reader = entry.name
                    value = entry.sample(state)
                elif entry.trigger._timed:
                    value = self._timed_value(entry, plan, state, computed, dynamic_state)
                elif entry.stateful is None:
                    value = _sample(entry, state, computed)
                else:
                    value = _remembered(entry, entry.stateful, plan, state, computed)
                if type(value) in ON_HOST or is_stackable(value):
                    values[entry] = value
                elif value is not _NOTHING:
                    values[entry] = self._flattened(entry, value)  # Now, before another measurement changes it.
            except Exception as error:
                self._fail_later(outcome, entry, step, error)
            now = clock()
            costs[entry.name] = costs.get(entry.name, 0.0) + now - mark
            mark = now
        return outcome

    def row(self, outcome: Outcome, computed: Computed) -> tuple[Row, dict[str, Any]] | None:
        """The values as a row and by name, if they can be a row. An adapter's need no copy, and so are not stacked."""
        names = tuple(map(_name_of, outcome.values))
        if names != self._last_row and any(self._owners.get(name, name) != name for name in names):
            return None
        made = row_of(names, list(outcome.values.values()), stack=not computed)
        if made is None:
            return None
        if names != self._last_row:
            self._owners.update(zip(names, names, strict=True))
            self._last_row = names
        return made[0], dict(zip(names, made[1], strict=True))

    def points(self, outcome: Outcome, step: int, computed: Computed) -> dict[Entry, list[Point]]:
        """The values of each entry, checked, flattened and snapshotted."""
        points: dict[Entry, list[Point]] = {}
        to_copy = []
        for entry, value in outcome.values.items():
            try:
                points[entry] = value if type(value) is list else self._flattened(entry, value)
            except Exception as error:
                self._fail_later(outcome, entry, step, error)
                continue
            if entry not in computed or entry.stateful is not None:
                to_copy.append(entry)
        if to_copy:
            copies, start = copied([point for entry in to_copy for point in points[entry]]), 0
            for entry in to_copy:
                end = start + len(points[entry])
                points[entry], start = copies[start:end], end
        return points

    def _flattened(self, entry: Entry, value: Any) -> list[Point]:
        points = points_of(entry.name, value)
        self._check_names(entry, points)
        return points

    def _fail_later(self, outcome: Outcome, entry: Entry, step: int, error: Exception) -> None:
        try:
            self.fail(entry, step, error)
        except Exception:
            outcome.error = outcome.error or error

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
_name_of = operator.attrgetter("name")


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
