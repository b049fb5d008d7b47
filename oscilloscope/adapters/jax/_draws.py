"""Keeps a further trace of a step from drawing other random numbers, since what is drawn becomes a constant."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from oscilloscope.arrays.backends._jax_collect import collect
from oscilloscope.arrays.backends._jax_tap import Marking
from oscilloscope.arrays.backends._jaxprs import equations_in

# The states of Python's and NumPy's global generators.
_States = tuple[Any, Any]


def _states() -> _States:
    return random.getstate(), np.random.get_state()


def _restore(states: _States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


def constants_of(call: Callable[[], object]) -> list[bytes]:
    """Traces anew the jitted functions that `call` calls, and returns their constants. Use it in a throwaway trace."""
    with collect(Marking()) as collected:
        call()
    programs = collected.programs
    equations = [x for program in programs for x in equations_in(program.jaxpr)]
    inner = [x for equation in equations for x in equation.params.values() if isinstance(x, ClosedJaxpr)]
    constants = [x for program in (*programs, *inner) for x in program.consts]
    constants += [x.val for equation in equations for x in equation.invars if isinstance(x, Literal)]
    plain = (x for x in constants if not isinstance(x, jax.core.Tracer))
    return [np.asarray(jax.random.key_data(x) if "key<" in str(jax.typeof(x)) else x).tobytes() for x in plain]


class Draws:
    """What a step's Python drew from the global generators when it was traced.

    Attributes:
        has_moved: Whether they moved during the trace that was last noted.
    """

    def __init__(self) -> None:
        self._start: _States | None = None
        self._are_its_own = self.has_moved = False

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        start = _states()
        yield
        self.has_moved = pickle.dumps(start) != pickle.dumps(_states())
        if self.has_moved:
            self._start = start

    def rewind(self, constants: Callable[[], list[bytes]]) -> bool:
        """Sets the generators to where the noted trace began, if the step draws from them, and returns whether it does.

        Another thread, such as a data loader's, may have moved them, and must not be given the same numbers twice.
        """
        if self._start is not None and not self._are_its_own:
            self._are_its_own = constants() != constants()
            self._start = self._start if self._are_its_own else None
        if self._start is not None:
            _restore(self._start)
        return self._are_its_own

    @contextlib.contextmanager
    def repeated(self, constants: Callable[[], list[bytes]]) -> Iterator[None]:
        """A trace inside draws what the noted one did, and leaves the generators as they were."""
        now = _states()
        is_rewound = self.rewind(constants)
        try:
            yield
        finally:
            if is_rewound:
                _restore(now)
