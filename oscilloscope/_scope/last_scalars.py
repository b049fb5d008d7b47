"""Keeps the scalars of a step that may turn out to be the last. To keep its trees would add to the peak of memory."""

import operator
from collections.abc import Callable
from typing import Any

from oscilloscope._values.row import ON_HOST


class LastScalars:
    """`hold` runs on every step, so it looks at the entries only when the state's keys have changed."""

    __slots__ = ("_all_keys", "_keys", "_pick", "_step", "_values")

    def __init__(self) -> None:
        self._all_keys: tuple[str, ...] | None = None
        self._keys: list[str] = []
        self._pick: Callable[[dict[str, Any]], tuple[Any, ...]] = tuple
        self.clear()

    def clear(self) -> None:
        self._step: int | None = None
        self._values: tuple[Any, ...] = ()

    def hold(self, step: int, state: dict[str, Any]) -> None:
        if tuple(state) != self._all_keys:
            self._all_keys = tuple(state)
            self._keys = [key for key, x in state.items() if type(x) in ON_HOST or getattr(x, "shape", None) == ()]
            # With one key twice, it gives a tuple however few there are.
            self._pick = operator.itemgetter(*self._keys, self._keys[0]) if self._keys else lambda state: ()
        self._step, self._values = step, self._pick(state)

    def of(self, step: int) -> dict[str, Any]:
        return dict(zip(self._keys, self._values, strict=False)) if step == self._step else {}
