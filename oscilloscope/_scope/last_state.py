"""Keeps the state of the latest step, for measurements that are asked for after it."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oscilloscope._scope.evaluate import NOTHING_COMPUTED, Computed
from oscilloscope._scope.plan import Plan
from oscilloscope._scope.state import Entries

_NUMBERS = frozenset([float, int, np.float32, np.float64])
ReadResults = Callable[[Plan | None], Computed]


def no_results(plan: Plan | None) -> Computed:
    return NOTHING_COMPUTED


class LastState:
    """Holds a function that gives an adapter's whole state, or the scalars of a state that was given to `record`.

    To keep the trees of the latter would add to the peak of memory.

    Attributes:
        read: Gives the adapter's state, or is None.
        results: While there is `read`, gives what the step itself has measured, which the state may no longer allow.
            Given the plan for the last step, it may measure that too.
    """

    __slots__ = ("_first_few", "_key_count", "_pick", "_scalar_keys", "_scalars", "_step", "read", "results")

    def __init__(self) -> None:
        self._learn_keys({})
        self.read: Callable[[], Entries] | None = None
        self.results: ReadResults = no_results
        self.forget_scalars()

    def forget_scalars(self) -> None:
        self._step: int | None = None
        self._scalars: tuple[object, ...] = ()

    def keep_scalars(self, step: int, state: dict[str, Any]) -> None:
        """This runs on every step, so it looks at the entries only when the keys have changed."""
        if len(state) != self._key_count:
            self._learn_keys(state)
        try:
            self._scalars = self._pick(state)[self._first_few]
        except KeyError:
            self._learn_keys(state)
            self._scalars = self._pick(state)[self._first_few]
        self._step = step

    def _learn_keys(self, state: Entries) -> None:
        scalars = [key for key, x in state.items() if type(x) in _NUMBERS or getattr(x, "shape", None) == ()]
        keys = [*dict.fromkeys([*scalars, *state])]
        self._scalar_keys, self._first_few, self._key_count = scalars, slice(len(scalars)), len(keys)
        # To pick every key shows that none has changed. For one key alone, itemgetter would give no tuple.
        self._pick = operator.itemgetter(*keys) if len(keys) > 1 else lambda state: tuple(state[key] for key in keys)

    def scalars(self, step: int) -> Entries:
        return dict(zip(self._scalar_keys, self._scalars, strict=False)) if step == self._step else {}
