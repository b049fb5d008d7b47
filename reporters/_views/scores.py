"""One number for a series, its final or its best, and the order that it gives to runs."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reporters._common.patterns import selects
from reporters._log.reader import LogReader, Point
from reporters._views.groups import Group
from reporters._views.params import order_key, param_or_series, params_of
from reporters._views.series import drawable
from reporters._views.source import summaries_of

_GOALS = {
    "min": re.compile(r"loss|error|err|mse|rmse|mae|mape|nll|perplexity|ppl|crossentropy|wer|cer|fid"),
    "max": re.compile(r"acc|accuracy|auc|auroc|f1|precision|recall|iou|miou|dice|bleu|rouge|psnr|reward|r2"),
}
# These say something of a loss or a score, and are not one.
_STATISTICS = re.compile(r"scale|std|var|count|nonfinite|norm|weight|grad")


def best_direction(name: str, minimize: Sequence[str] = (), maximize: Sequence[str] = ()) -> str | None:
    """Returns whether "min" or "max" is best, or None unless the user or the name says so beyond doubt."""
    if chosen := _chosen_direction(name, minimize, maximize):
        return chosen
    words = re.findall(r"[a-z0-9]+", name.lower())
    goals = [goal for goal, pattern in _GOALS.items() if any(map(pattern.fullmatch, words))]
    return goals[0] if len(goals) == 1 and not any(map(_STATISTICS.fullmatch, words)) else None


def _chosen_direction(name: str, minimize: Sequence[str], maximize: Sequence[str]) -> str | None:
    choices = (("min", minimize), ("max", maximize))
    return next((goal for goal, patterns in choices if any(selects(pattern, name) for pattern in patterns)), None)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Whether a series counts by its "final" or its "best" value, and the names whose direction the user gave."""

    value: str = "final"
    minimize: Sequence[str] = ()
    maximize: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.value not in ("final", "best"):
            raise ValueError(f'value must be "final" or "best", not {self.value!r}.')

    @classmethod
    def of(cls, value: str, mode: str | None) -> "Scoring":
        if mode not in (None, "min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        return cls(value, ["*"] * (mode == "min"), ["*"] * (mode == "max"))

    def direction(self, name: str) -> str | None:
        return best_direction(name, self.minimize, self.maximize)

    def required_direction(self, name: str) -> str:
        if (direction := self.direction(name)) is None:
            raise ValueError(
                f"The name {name!r} does not say whether less or more is better. Give mode='min' or mode='max', or on "
                "the command line --minimize or --maximize."
            )
        return direction

    def points(self, runs: Sequence[LogReader], names: Sequence[str]) -> dict[str, dict[int, Point]]:
        """Returns the point that counts, by name and run. A name whose direction is not known has no best."""
        found: dict[str, dict[int, Point]] = {}
        for name, summaries in summaries_of(runs, names).items():
            field = "last" if self.value == "final" else self.direction(name)
            found[name] = {run: getattr(x, field) or x.last for run, x in summaries.items() if field}
        return found

    def numbers(self, runs: Sequence[LogReader], names: Sequence[str]) -> dict[str, dict[int, float]]:
        """Returns those that are numbers, finite or not, for the names that have any."""
        found = {
            name: {run: float(x) for run, (_, x) in points.items() if isinstance(x, int | float)}
            for name, points in self.points(runs, names).items()
        }
        return {name: scores for name, scores in found.items() if scores}


class Spread(NamedTuple):
    """Statistics of the finite scores in a group, of which there are `runs`."""

    mean: float
    std: float
    min: float
    max: float
    runs: int

    @classmethod
    def of(cls, scores: dict[int, float], members: Sequence[int]) -> "Spread":
        values = drawable(np.array([scores.get(run, math.nan) for run in members]))
        if not (values := values[~np.isnan(values)]).size:
            return cls(math.nan, math.nan, math.nan, math.nan, 0)
        offsets = values - values[0]  # So that equal values have exactly their own mean, and no spread.
        std = float(offsets.std(ddof=1)) if values.size > 1 else math.nan
        return cls(float(values[0] + offsets.mean()), std, float(values.min()), float(values.max()), values.size)


def ranked(runs: Sequence[LogReader], groups: Sequence[Group], by: str, scoring: Scoring) -> tuple[list[Group], int]:
    """Returns the groups in order of a param, or best first by a series, and how many have a value to be ranked by.

    A group in which a run lacks a finite score comes after those that are whole, since its mean is of the survivors.
    """
    name, is_param = param_or_series(by, runs)
    chosen = next(filter(None, (_chosen_direction(x, scoring.minimize, scoring.maximize) for x in (by, name))), None)
    if is_param:
        params = params_of(runs)
        having = [group for group in groups if name in params[group.members[0]]]
        having.sort(key=lambda group: order_key(params[group.members[0]][name]), reverse=chosen == "max")
    else:
        direction = chosen or scoring.required_direction(name)
        sign = 1 if direction == "min" else -1
        scores = Scoring.of(scoring.value, direction).numbers(runs, [name]).get(name, {})
        spreads = [(Spread.of(scores, group.members), group) for group in groups]
        spreads.sort(key=lambda x: (x[0].runs < len(x[1].members), sign * x[0].mean if x[0].runs else 0))
        having = [group for spread, group in spreads if spread.runs]
    taken = {group.members[0] for group in having}
    return having + [group for group in groups if group.members[0] not in taken], len(having)
