"""Runs' final or best values against a param."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from reporters._views.curves import Comparison
from reporters._views.params import as_typed, is_number, order_key, param_text, params_of
from reporters._views.scores import Spread

_MAX_JOINED = 20


class Setting(NamedTuple):
    """The runs of a group that have one value of the param: their scores by run, and the spread of those."""

    x: float
    scores: dict[int, float]
    spread: Spread

    def bounds(self, band: str) -> tuple[float, float]:
        mean, std, low, high, _ = self.spread
        return (low, high) if band == "range" else (mean - std, mean + std)


def needs_log(scores: dict[int, float]) -> bool:
    """Returns whether a score that is on its way to infinity would flatten the others on a linear axis."""
    finite = [x for x in scores.values() if abs(x) <= 1e150]
    return 0 < 100 * min(finite, default=0) < max(finite, default=0)


class ParamAxis:
    """Places runs by the comparison's param. Without groups, all runs are one.

    Attributes:
        ticks: The text of each value, by its position.
        is_numeric: Whether the positions are the values. If not, they count from 0.
        is_log: Whether the values span enough for a log axis, as learning rates do.
        is_joined: Whether a line may join them. Those of a random search are too many.
        labels: Those of the groups.
    """

    def __init__(self, comparison: Comparison) -> None:
        self.name = name = str(comparison.param)
        values = {run: as_typed(own[name]) for run, own in enumerate(params_of(comparison.runs)) if name in own}
        self.is_numeric = all(is_number(x) and abs(x) < 1e150 for x in values.values())
        distinct = dict(sorted({order_key(x): x for x in values.values()}.items()))
        places = {key: float(x if self.is_numeric else index) for index, (key, x) in enumerate(distinct.items())}
        self.ticks = {places[key]: param_text(x) for key, x in distinct.items()}
        self.is_log = self.is_numeric and 0 < 8 * min(self.ticks) <= max(self.ticks)
        self.is_joined = self.is_numeric and len(self.ticks) <= _MAX_JOINED
        self._places = {run: places[order_key(x)] for run, x in values.items()}
        # Grouped by this very param, each group would be a single point.
        groups = comparison.regrouped(without=name)
        self.labels = [group.label for group in groups] or [""]
        self._members = [group.members for group in groups] or [list(values)]

    def lines(self, scores: dict[int, float]) -> Iterator[tuple[int, list[Setting]]]:
        """Yields the index of each group that has scores, and its settings in order."""
        for index, members in enumerate(self._members):
            found: dict[float, dict[int, float]] = {}
            for run in members:
                if run in scores and run in self._places:
                    score = scores[run] if abs(scores[run]) <= 1e150 else math.nan
                    found.setdefault(self._places[run], {})[run] = score
            if found:
                yield index, [Setting(x, own, Spread.of(own, list(own))) for x, own in sorted(found.items())]
