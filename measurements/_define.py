"""What the factories share: checks of their arguments, and the mark that a function may be traced."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import TypeVar

import numpy as np

import oscilloscope as osc
from oscilloscope import arrays
from oscilloscope.arrays import Tree

Measurement = Callable[[osc.State], Tree]
Prepare = Callable[[Tree], Tree] | None
_Function = TypeVar("_Function", bound=Callable[..., Tree])


def compiled(function: _Function) -> _Function:
    """Marks a function of state as pure array code."""
    function.compiled = True  # type: ignore[attr-defined]
    return function


def pure(function: _Function, unless: bool = False) -> _Function:
    """Marks a function that calls none of the user's code, so that even Keras may take it into a step."""
    # The function itself and not a flag, which `functools.wraps` would copy to a user's wrapper.
    function._pure = None if unless else function  # type: ignore[attr-defined]
    return function


def jit_formula(formula: Callable[..., Tree], prepare: Prepare = None) -> Callable[..., Tree]:
    """Makes `formula(ops, *trees)` a function of the trees that costs one dispatch."""

    def run(*trees: Tree) -> Tree:
        with np.errstate(all="ignore"):  # NaN and inf are results here, as they are in the other frameworks.
            return formula(arrays.ops_for(trees), *trees)

    return arrays.jit(run, prepare=prepare)


def check_key(key: object) -> None:
    if not isinstance(key, str):
        raise TypeError(
            f"Expected the name of a state entry, such as 'grads', not a {type(key).__name__}. "
            "This function makes a measurement: register what it returns."
        )


def check_choice(choice: object, known: Collection[str], what: str) -> None:
    if not isinstance(choice, str) or choice not in known:
        raise ValueError(f"`{what}` must be one of {list(known)}, not {choice!r}.")


def check_flag(flag: object, what: str) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"`{what}` must be True or False, not {flag!r}.")


def check_axis(axis: object) -> None:
    if isinstance(axis, bool) or not isinstance(axis, int):
        raise TypeError(f"`axis` must be an integer, not {axis!r}.")


def check_count(count: object, what: str, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"`{what}` must be an integer, not {count!r}.")
    if int(count) < least:
        raise ValueError(f"`{what}` must be {least} or more, not {count}.")


def check_positive(number: object, what: str) -> None:
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"`{what}` must be a number, not {number!r}.")
    if not 0 < float(number) < math.inf:
        raise ValueError(f"`{what}` must be finite and above 0, not {number}.")
