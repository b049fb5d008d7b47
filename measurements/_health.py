"""Measurements of the arrays in the state."""

from collections.abc import Callable
from typing import Any

import oscilloscope as osc


def value(key: str) -> Callable[[osc.State], Any]:
    """The state entry `key`, as it is."""

    def measure(state: osc.State) -> Any:
        return state[key]

    measure.compiled = True  # type: ignore[attr-defined]
    return measure
