"""Keeps the state of the latest step, for measurements that are asked for after it."""

import operator
from collections.abc import Callable

import numpy as np

from oscilloscope._scope.state import Entries

_NUMBERS = frozenset([float, int, np.float32, np.float64])


class LastState:
    """Holds a function that gives an adapter's whole state, or the scalars of a state that was given to `record`.

    To keep the trees of the latter would add to the peak of memory.

    Attributes:
        read: Gives the adapter's state, or is None.
    """

    __slots__ = ("_all_keys", "_pick", "_scalar_keys", "_scalars", "_step", "read")

    def __init__(self) -> None:
        self._all_keys: list[str] | None = None
        self._scalar_keys: list[str] = []
        self._pick: Callable[[Entries], tuple[object, ...]] = tuple
        self.read: Callable[[], Entries] | None = None
        self.forget_scalars()

    def forget_scalars(self) -> None:
        self._step: int | None = None
        self._scalars: tuple[object, ...] = ()

    def keep_scalars(self, step: int, state: Entries) -> None:
        """This runs on every step, so it looks at the entries only when the keys have changed."""
        if [*state] != self._all_keys:
            self._all_keys = [*state]
            keys = [key for key, x in state.items() if type(x) in _NUMBERS or getattr(x, "shape", None) == ()]
            # With one key twice, it gives a tuple however few there are.
            self._scalar_keys, self._pick = keys, operator.itemgetter(*keys, keys[0]) if keys else lambda state: ()
        self._step = step
        self._scalars = self._pick(state)

    def scalars(self, step: int) -> Entries:
        return dict(zip(self._scalar_keys, self._scalars, strict=False)) if step == self._step else {}
