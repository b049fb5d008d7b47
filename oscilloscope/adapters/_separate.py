"""Compiles a measurement as a function of its own, over the state that a step has returned."""

from collections.abc import Callable

import numpy as np

from oscilloscope import arrays
from oscilloscope._scope.state import Entries, Members, State, Unavailable, raising
from oscilloscope.arrays import Array, Tree

_Keys = tuple[str, ...]
# The entries that are unavailable, each with its reason.
_Reasons = tuple[tuple[str, str], ...]


class _EntryNeeded(BaseException):
    """Ends a trace that read an entry it was not given. It is no Exception, so that no measurement catches it."""


class SeparateFunction:
    """One compiled measurement, which is passed only the entries that it has been seen to read."""

    def __init__(
        self,
        sample: Callable[[State], object],
        make_state: Callable[[int | Array, Entries], State],
        step_array: Callable[[int], Array],
    ) -> None:
        errors: dict[str, ValueError] = {}

        def measure(step: Array, given: dict[str, Tree], withheld: _Keys, failed: _Keys, reasons: _Reasons) -> Tree:
            absent = {key: errors[key] if key in failed else _EntryNeeded(key) for key in withheld}
            dynamic = given | {key: raising(error) for key, error in absent.items()}
            dynamic |= {key: Unavailable(reason) for key, reason in reasons}
            return arrays.snapshot(sample(make_state(step, dynamic)))

        self._function = arrays.jit(measure)
        self._make_state, self._step_array = make_state, step_array
        self._reads: list[str] = []
        self._errors = errors

    def __call__(self, step: int, dynamic_state: Entries) -> Tree:
        if type(dynamic_state) is Members:
            return Members({name: self(step, one) for name, one in dynamic_state.items()})
        state = self._make_state(step, dynamic_state)
        keys = [key for key, entry in dynamic_state.items() if type(entry) is not Unavailable]
        reasons = tuple((key, x.reason) for key, x in dynamic_state.items() if type(x) is Unavailable)
        while True:
            given = {}
            self._errors.clear()
            for key in filter(keys.__contains__, self._reads):
                try:
                    # A Python number that changes would compile again on every step.
                    given[key] = np.asarray(x) if type(x := state[key]) in (int, float) else x
                except ValueError as error:  # It is raised where the measurement reads it, which may do without.
                    self._errors[key] = error
            try:
                withheld = tuple(key for key in keys if key not in given)
                return self._function(self._step_array(step), given, withheld, tuple(self._errors), reasons)
            except _EntryNeeded as needed:
                self._reads.append(needed.args[0])
