"""Conditions for `MetricCallback.add_alarm`. Any function `value -> bool` is one too."""

import collections
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from oscilloscope._alarm import Condition, Detector
from oscilloscope._checks import as_count, as_real
from oscilloscope._histogram import Histogram

__all__ = ["above", "below", "nonfinite", "plateau", "spike"]

# A spike is judged against the median of this many samples, once there have been this many.
_BASELINE = 9
_WARM_UP = 40
# Without a floor, the smallest rise of a smooth series would be a spike.
_MIN_NOISE = 0.05


def _unless_all(name: str, healthy: Callable[[Any], Any]) -> Condition:
    def detect(step: int, value: Any) -> bool:
        verdict = healthy(value)
        return not (verdict if type(verdict) is bool else verdict.all())

    return Condition(name, lambda: detect)


def nonfinite() -> Condition:
    """Holds for NaN or an infinity, and for an array or histogram that has one."""

    def finite(value: Any) -> Any:
        if type(value) is float:
            return math.isfinite(value)
        return value.nonfinite == 0 if isinstance(value, Histogram) else np.isfinite(value)

    return _unless_all("nonfinite", finite)


def above(threshold: float) -> Condition:
    """Holds for a value, or any element of one, that is greater than `threshold` or is NaN."""
    threshold = as_real(threshold, "threshold of above()")
    return _unless_all("above", lambda value: value <= threshold)


def below(threshold: float) -> Condition:
    """Holds for a value, or any element of one, that is less than `threshold` or is NaN."""
    threshold = as_real(threshold, "threshold of below()")
    return _unless_all("below", lambda value: value >= threshold)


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

    def __call__(self, step: int, value: Any) -> bool:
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

    def _add_to_noise(self, deviation: float) -> None:
        peaks = self._peaks
        while peaks and peaks[-1][1] <= deviation:
            peaks.pop()
        peaks.append((self._count, deviation))
        if peaks[0][0] <= self._count - self._window:
            peaks.popleft()


def spike(factor: float = 6.0, *, window: int = 500, direction: Literal["up", "down"] = "up") -> Condition:
    """Holds when a scalar jumps by `factor` times more than it has lately, or is not finite.

    The jump is the distance from the median of the 9 samples before. It is compared with the largest such distance
    in the last `window` samples, spikes left out, and with 5% of that median. The largest is used, not a standard
    deviation, because mini-batch losses have heavy tails. The first 40 finite samples only set the scale.
    """
    factor, window = as_real(factor, "factor of spike()", above=1), as_count(window, "window of spike()")
    sign = _sign(direction, "direction of spike()", {"up": 1, "down": -1})
    return Condition("spike", lambda: _Spike(factor, window, sign))


def plateau(
    patience: int, *, min_delta: float = 0.0, mode: Literal["min", "max"] = "min", smooth: int = 1
) -> Condition:
    """Holds when a scalar has not bettered its best by more than `min_delta` for `patience` steps.

    `mode` says which way is better. With `smooth`, the mean of that many samples is judged, not each one.
    """
    patience, smooth = as_count(patience, "patience of plateau()"), as_count(smooth, "smooth of plateau()")
    min_delta = abs(as_real(min_delta, "min_delta of plateau()"))
    sign = _sign(mode, "mode of plateau()", {"min": 1, "max": -1})

    def start() -> Detector:
        recent: collections.deque[float] = collections.deque(maxlen=smooth)
        best, best_step = math.inf, -1

        def detect(step: int, value: Any) -> bool:
            nonlocal best, best_step
            recent.append(sign * float(value))
            if len(recent) < smooth:
                return False
            if (mean := sum(recent) / smooth) < best - min_delta:
                best, best_step = mean, step
            elif best_step < 0:
                best_step = step
            return step - best_step >= patience

        return detect

    return Condition("plateau", start)
