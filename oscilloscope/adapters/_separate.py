"""Runs `compiled` measurements as functions of their own, on state that a step has returned."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.engine import Engine
from oscilloscope._scope.evaluate import Computed, Members
from oscilloscope._scope.schedule import Entry, Plan
from oscilloscope._scope.state import Lazy, Unavailable


class _Wanted(BaseException):
    """Ends a trace that read an entry it was not given. It is no Exception, so that no measurement catches it."""


def _want(key: str) -> None:
    raise _Wanted(key)


class _Compiled:
    """One measurement, which is passed only the entries that it has been seen to read."""

    def __init__(self, engine: Engine, entry: Entry) -> None:
        def measure(step: Any, given: dict[str, Any], withheld: tuple[str, ...], refused: tuple[str, ...]) -> Any:
            dynamic = given | {key: Lazy(functools.partial(_want, key)) for key in withheld}
            dynamic |= {key: Lazy(functools.partial(self._refuse, key)) for key in refused}
            return arrays.snapshot(entry.sample(engine.evaluator.state(step, dynamic, entry.name)))

        self._function = arrays.jit(measure)
        self._reads: list[str] = []
        self._refusals: dict[str, ValueError] = {}

    def _refuse(self, key: str) -> None:
        raise self._refusals[key]

    def __call__(self, step: Any, keys: list[str], state: Mapping[str, Any]) -> Any:
        while True:
            given, self._refusals = {}, {}
            for key in filter(keys.__contains__, self._reads):
                try:
                    given[key] = _traceable(state[key])
                except ValueError as error:  # It is raised where the measurement reads it, which may do without.
                    self._refusals[key] = error
            try:
                withheld = tuple(key for key in keys if key not in given)
                return self._function(step, given, withheld, tuple(self._refusals))
            except _Wanted as wanted:
                self._reads.append(wanted.args[0])


def _traceable(entry: Any) -> Any:
    """A Python number that changes would otherwise compile again on every step."""
    return np.asarray(entry) if type(entry) in (int, float) else entry


class SeparateMeasurements:
    """Runs plans on an engine. `as_array` makes the step an array of the framework that is to compile them."""

    def __init__(self, engine: Engine, as_array: Callable[[int], Any]) -> None:
        self._engine = engine
        self._as_array = as_array
        self._compiled: dict[Entry, _Compiled] = {}

    def run(self, plan: Plan, state: Mapping[str, Any], computed: Computed | None = None) -> None:
        """Runs the plan; entries in `computed` have their values already."""
        computed = dict(computed or {})
        if type(state) is not Members:
            # Each compiled measurement reads through a `State` of its own, and lazy entries are to be shared.
            state = {key: Lazy(functools.cache(x.compute)) if type(x) is Lazy else x for key, x in state.items()}
        for entry in plan.entries:
            if entry.spec["compiled"] and entry not in computed:
                computed[entry] = functools.partial(self._measure, entry, plan.step, state)
        self._engine.run(plan, state, computed)

    def _measure(self, entry: Entry, step: int, state: Mapping[str, Any]) -> Any:
        if type(state) is Members:
            return Members({name: self._measure(entry, step, one) for name, one in state.items()})
        if entry not in self._compiled:
            self._compiled[entry] = _Compiled(self._engine, entry)
        keys = [key for key, value in state.items() if type(value) is not Unavailable]
        return self._compiled[entry](self._as_array(step), keys, self._engine.evaluator.state(step, state, entry.name))
