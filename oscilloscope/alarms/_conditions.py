"""The built-in conditions."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Literal, Protocol

import numpy as np

from oscilloscope._util.checks import as_real
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.kinds.histogram import Histogram
from oscilloscope._values.kinds.media import Media
from oscilloscope._values.steps import as_count
from oscilloscope.alarms._alarm import MAX_ENTRIES, Condition, Detector, Faults, entries_of, faults_of
from oscilloscope.arrays.backends._registry import is_array

# A spike is judged against the median of this many samples, once there have been this many.
_BASELINE = 9
_WARM_UP = 40
# Without a floor, the smallest rise of a smooth series would be a spike.
_MIN_NOISE = 0.05


class _Test(Protocol):
    """Judges one number, sample by sample."""

    def __call__(self, step: int, value: Value) -> bool: ...

    def save(self) -> list[Value]: ...

    def load(self, saved: list[Value]) -> None: ...


def _not_numbers(value: Value) -> str | None:
    if isinstance(value, str):
        return "the value is text. Give add_alarm a function of the text as its condition."
    if isinstance(value, Media):
        return f"the value is {value!r}. Give add_alarm a function of it as its condition."
    return "the value is an empty array." if is_array(value) and 0 in tuple(value.shape) else None


def _judge(detect: Callable[[int, Value], Faults], statistic: str | None, step: int, value: Value) -> Faults:
    """Judges a histogram by one of the numbers in its summary. Values that are in no bin are always wrong."""
    if not isinstance(value, Histogram):
        return detect(step, value)
    faults = {"/nonfinite": value.nonfinite} if value.nonfinite else {}
    if statistic is not None and (number := value.summary().get(statistic)) is not None and detect(step, number):
        faults[f"/{statistic}"] = number
    return faults


class _EachEntry(Detector):
    """Follows each entry of an array with a test of its own."""

    def __init__(self, start: Callable[[], _Test], statistic: str, why_never: Callable[[Value], str | None]) -> None:
        super().__init__(functools.partial(_judge, self._detect, statistic))
        self._tests: dict[str, _Test] = collections.defaultdict(start)
        self._why_never = why_never

    def _detect(self, step: int, value: Value) -> Faults:
        if not isinstance(value, np.ndarray):
            return faults_of(value, self._tests[""](step, value))
        if (why := self._why_never(value)) is not None:
            raise ValueError(why)
        return {ending: x for ending, x in entries_of(value).items() if self._tests[ending](step, x)}

    def save(self) -> dict[str, Value]:
        return {ending: test.save() for ending, test in self._tests.items()}

    def load(self, saved: dict[str, Value]) -> None:
        for ending, memory in saved.items():
            self._tests[ending].load(memory)


def _elementwise(
    name: str,
    healthy: Callable[[Value], Value],
    statistic: str | None,
    why_never: Callable[[Value], str | None] = _not_numbers,
) -> Condition:
    def detect(step: int, value: Value) -> Faults:
        verdict = healthy(value)
        return {} if verdict is True else faults_of(value, np.logical_not(verdict))

    return Condition(name, lambda: Detector(functools.partial(_judge, detect, statistic)), why_never)


def _with_memory(name: str, start: Callable[[], _Test], statistic: str) -> Condition:
    """A condition that follows each entry of an array as a series of its own."""

    def why_never(value: Value) -> str | None:
        if is_array(value) and (size := math.prod(value.shape)) > MAX_ENTRIES:
            return f"the value has {size:,} entries, and {name}() follows {MAX_ENTRIES:,} at most. Watch a norm of it."
        if isinstance(value, Histogram) and statistic == "mean" and value.mean is None:
            return f"{name}() judges a histogram by its mean, which this one does not state."
        return _not_numbers(value)

    return Condition(name, lambda: _EachEntry(start, statistic, why_never), why_never)


def nonfinite() -> Condition:
    """Holds for NaN or an infinity, and for an array or histogram that has one."""

    def finite(value: Value) -> Value:
        return math.isfinite(value) if type(value) is float else np.isfinite(value)

    def why_never(value: Value) -> str | None:
        if is_array(value) and value.dtype.name.startswith(("int", "uint", "bool")):
            return f"the value is of type {value.dtype.name}, which is always finite. On a count, use above(0)."
        return _not_numbers(value)

    return _elementwise("nonfinite", finite, None, why_never)


def above(threshold: float) -> Condition:
    """Holds for a value, an entry of one or a histogram's maximum, that is greater than `threshold` or is NaN."""
    threshold = as_real(threshold, "threshold of above()")
    return _elementwise("above", lambda value: value <= threshold, "max")


def below(threshold: float) -> Condition:
    """Holds for a value, an entry of one or a histogram's minimum, that is less than `threshold` or is NaN."""
    threshold = as_real(threshold, "threshold of below()")
    return _elementwise("below", lambda value: value >= threshold, "min")


def _sign(choice: str, what: str, signs: dict[str, int]) -> int:
    if choice not in signs:
        raise ValueError(f"The {what} must be one of {list(signs)}, not {choice!r}.")
    return signs[choice]


class _Spike:
    def __init__(self, factor: float, window: int, sign: int) -> None:
        self._factor, self._window, self._sign = factor, window, sign
        self._count = 0
        self._recent: collections.deque[float] = collections.deque(maxlen=_BASELINE)
        # Deviations join the noise late, or a blow-up over a few steps would keep raising its own bar.
        self._unjudged: collections.deque[float] = collections.deque()
        self._peaks: collections.deque[tuple[int, float]] = collections.deque()

    def __call__(self, step: int, value: Value) -> bool:
        value = self._sign * float(value)
        if not math.isfinite(value):
            return True
        baseline = sorted(self._recent)[len(self._recent) // 2] if self._recent else value
        self._recent.append(value)
        self._count += 1
        noise = max(self._peaks[0][1] if self._peaks else 0.0, _MIN_NOISE * abs(baseline))
        spiked = self._count > _WARM_UP and value - baseline > self._factor * noise
        self._unjudged.append(0.0 if spiked else abs(value - baseline))
        if len(self._unjudged) > _BASELINE:
            self._add_to_noise(self._unjudged.popleft())
        return bool(spiked)

    def save(self) -> list[Value]:
        return [self._count, list(self._recent), list(self._unjudged), list(self._peaks)]

    def load(self, saved: list[Value]) -> None:
        self._count, recent, unjudged, peaks = saved
        self._recent.extend(recent)
        self._unjudged.extend(unjudged)
        self._peaks.extend(peaks)

    def _add_to_noise(self, deviation: float) -> None:
        peaks = self._peaks
        while peaks and peaks[-1][1] <= deviation:
            peaks.pop()
        peaks.append((self._count, deviation))
        if peaks[0][0] <= self._count - self._window:
            peaks.popleft()


def spike(factor: float = 6.0, *, window: int = 500, direction: Literal["up", "down"] = "up") -> Condition:
    """Holds when a number jumps by `factor` times more than it has lately, or is not finite.

    The jump is the distance from the median of the 9 samples before. It is compared with the largest such distance
    in the last `window` samples, spikes left out, and with 5% of that median. The largest is used, not a standard
    deviation, because mini-batch losses have heavy tails. The first 40 finite samples only set the scale.
    Each entry of an array is judged on its own, and a histogram by its maximum, or for "down" its minimum.
    """
    factor, window = as_real(factor, "factor of spike()", above=1), as_count(window, "window of spike()")
    sign = _sign(direction, "direction of spike()", {"up": 1, "down": -1})
    return _with_memory("spike", lambda: _Spike(factor, window, sign), "max" if sign > 0 else "min")


class _Plateau:
    def __init__(self, patience: int, min_delta: float, sign: int, smooth: int) -> None:
        self._patience, self._min_delta, self._sign, self._smooth = patience, min_delta, sign, smooth
        self._recent: collections.deque[float] = collections.deque(maxlen=smooth)
        self._best, self._best_step = math.inf, -1

    def __call__(self, step: int, value: Value) -> bool:
        self._recent.append(self._sign * float(value))
        if len(self._recent) < self._smooth:
            return False
        if (mean := sum(self._recent) / self._smooth) < self._best - self._min_delta:
            self._best, self._best_step = mean, step
        elif self._best_step < 0:
            self._best_step = step
        return step - self._best_step >= self._patience

    def save(self) -> list[Value]:
        return [self._best, self._best_step, list(self._recent)]

    def load(self, saved: list[Value]) -> None:
        self._best, self._best_step, recent = saved
        self._recent.extend(recent)


def plateau(
    patience: int, *, min_delta: float = 0.0, mode: Literal["min", "max"] = "min", smooth: int = 1
) -> Condition:
    """Holds when a number has not bettered its best by more than `min_delta` for `patience` steps.

    `mode` says which way is better. With `smooth`, the mean of that many samples is judged, not each one.
    Each entry of an array is judged on its own, and a histogram by its mean.
    """
    patience, smooth = as_count(patience, "patience of plateau()"), as_count(smooth, "smooth of plateau()")
    min_delta = abs(as_real(min_delta, "min_delta of plateau()"))
    sign = _sign(mode, "mode of plateau()", {"min": 1, "max": -1})
    return _with_memory("plateau", lambda: _Plateau(patience, min_delta, sign, smooth), "mean")
