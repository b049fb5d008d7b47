"""Finds, among the replayed calls, the first of those that led to an alarm."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from oscilloscope._replay.rerun import GRADIENT, LOSS, MEASURED, UPDATE, Sample

_WINDOW, _MIN_HISTORY = 20, 4
# How many times its usual noise a number must be off, to be wrong.
FAR = 5.0
_MIN_NOISE = 0.05
# A norm that has not grown this many times is no cause of anything.
_MIN_GROWTH = 2.5
# A diverging run swings, so a call or two in it may look healthy.
_MAX_GAP = 2
# How many calls an outsize update may take to show in the loss.
_MAX_DELAY = 10


class Usual(NamedTuple):
    """The median of a number over the healthy calls before, and how far it strayed from that."""

    level: float
    noise: float


class Onsets:
    """Judges each number of each call against the last healthy ones. `sign` is -1 if the alarm saw a fall."""

    def __init__(self, samples: Sequence[Sample], sign: int) -> None:
        self._samples, self._sign = samples, sign
        self.usual: list[dict[str, Usual]] = []
        self.wrong: list[list[str]] = []
        healthy = {name: collections.deque[float](maxlen=_WINDOW) for name in (MEASURED, LOSS, GRADIENT, UPDATE)}
        for sample in samples:
            self.usual.append({name: self._usual(name, past) for name, past in healthy.items() if past})
            self.wrong.append([])
            for name in (name for name in healthy if name in sample.numbers):
                is_known = len(healthy[name]) >= _MIN_HISTORY
                if not math.isfinite(x := sample.numbers[name]) or (is_known and self._is_wrong(name, x)):
                    self.wrong[-1].append(name)
                else:
                    healthy[name].append(x)

    def sign_of(self, name: str) -> int:
        return self._sign if name == MEASURED else 1

    def _usual(self, name: str, past: Sequence[float]) -> Usual:
        level = statistics.median(past)
        return Usual(level, max(*(self.sign_of(name) * (x - level) for x in past), _MIN_NOISE * abs(level)))

    def _is_wrong(self, name: str, x: float) -> bool:
        level, noise = self.usual[-1][name]
        has_grown = name not in (GRADIENT, UPDATE) or x > _MIN_GROWTH * level
        return has_grown and self.sign_of(name) * (x - level) > FAR * noise

    def _start(self, index: int, names: set[str], gap: int) -> int:
        """Returns where the run of calls begins that leads up to this one, and in which one of the numbers is wrong."""
        start, calm = index, 0
        for at in range(index - 1, -1, -1):
            if self._samples[at].is_broken:  # Training got over it, as when loss scaling skips a step.
                continue
            if names.intersection(self.wrong[at]):
                start, calm = at, 0
            elif (calm := calm + 1) > gap and (UPDATE in self._samples[at].numbers or names != {UPDATE}):
                break
        return start

    def first_bad(self, index: int) -> int:
        """Returns the call at which the trouble began that this one shows."""
        start = self._start(index, {MEASURED, LOSS, GRADIENT}, _MAX_GAP)
        # An update that is too large leaves its own loss as it was. One that has long been so is not the cause.
        recent = range(max(0, start - _MAX_DELAY), start)
        outsize = [at for at in recent if UPDATE in self.wrong[at] and not self._samples[at].is_broken]
        if outsize and start - (first := self._start(outsize[-1], {UPDATE}, 0)) <= _MAX_DELAY:
            is_alone = set(self.wrong[first]) == {UPDATE}
            return first if is_alone and self._leads_to(outsize[-1], start) else start
        return start

    def _leads_to(self, index: int, later: int) -> bool:
        return sum(UPDATE in sample.numbers for sample in self._samples[index + 1 : later]) <= _MAX_GAP
