"""Finds, in the steps before an alarm, which layers went wrong first."""

import math
from collections.abc import Mapping

_FACTOR = 5.0
_MIN_NOISE = 0.05
_MIN_HISTORY = 4


def first_wrong(series: Mapping[str, list[tuple[int, float]]]) -> tuple[int | None, list[str]]:
    """Returns the earliest step since which some series has been wrong throughout, and those series, worst first.

    A value is wrong if it is not finite, or far above what the older half of its series shows.
    """
    onsets = {name: onset for name, points in series.items() if (onset := _onset(points)) is not None}
    if not onsets:
        return None, []
    first = min(step for step, _ in onsets.values())
    return first, sorted((name for name in onsets if onsets[name][0] == first), key=lambda name: -onsets[name][1])


def _onset(points: list[tuple[int, float]]) -> tuple[int, float] | None:
    """Returns where the last unbroken run of wrong values starts, and by how many times the usual noise."""
    usual = [value for _, value in points[: len(points) // 2] if math.isfinite(value)]
    middle, noise = math.inf, 1.0
    if len(usual) >= _MIN_HISTORY:
        middle = sorted(usual)[len(usual) // 2]
        noise = max(max(usual) - middle, _MIN_NOISE * abs(middle), math.ulp(0.0))
    onset = None
    for step, value in reversed(points):
        excess = (value - middle) / noise if math.isfinite(value) else math.inf
        if excess <= _FACTOR:
            break
        onset = (step, excess)
    return onset
