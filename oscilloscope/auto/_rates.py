"""Keeps the panel's rates from being read over too short a time."""

import time
from collections.abc import Callable
from typing import NamedTuple

from oscilloscope._scope.measurement import Memory, Stateful
from oscilloscope._scope.state import State
from oscilloscope.arrays import Tree, compile_seconds

# The end of a step is noted some milliseconds late, and so is a thread's use of the CPU.
_MIN_SECONDS = 0.1
# The first stretch starts on time, so it cannot read too high, and it gives even the shortest run a point.
_FIRST_STEPS = 9


class _Stretch(NamedTuple):
    """The rate's own memory, when the stretch began, and the first and the latest step, until the first reading."""

    inner: Memory
    began: float | None = None
    first_step: int | None = None
    step: int = 0


def _now() -> float:
    return time.perf_counter() - compile_seconds()


class OverEnoughTime(Stateful):
    """A rate that records nothing, and counts on, until a tenth of a second has passed since its last reading."""

    compiled = timed = True
    _promise = "seldom"

    def __init__(self, rate: Stateful) -> None:
        self._rate = rate

    @property
    def _wants_none(self) -> bool:
        return True

    def initial(self) -> _Stretch:
        return _Stretch(self._rate.initial())

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return False

    def sample(self, state: State) -> Tree:
        return self._rate.sample(state)

    def update(self, memory: _Stretch, step: int, sample: Tree) -> _Stretch:
        inner = self._rate.update(memory.inner, step, sample)
        return _Stretch(inner, _now(), step, step) if memory.began is None else memory._replace(inner=inner, step=step)

    def read(self, memory: _Stretch) -> tuple[Tree, _Stretch]:
        is_first = memory.first_step is not None and memory.step - memory.first_step >= _FIRST_STEPS
        if memory.began is None or not (is_first or _now() - memory.began >= _MIN_SECONDS):
            return None, memory
        value, inner = self._rate.read(memory.inner)
        return value, _Stretch(inner, _now(), None, memory.step)
