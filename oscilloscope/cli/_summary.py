"""What the commands say of a run, as plain data."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

import reporters
from reporters._common.patterns import selects

_GOALS = {
    "min": re.compile(r"loss|error|err|mse|rmse|mae|mape|nll|perplexity|ppl|crossentropy|wer|cer|fid"),
    "max": re.compile(r"acc|accuracy|auc|auroc|f1|precision|recall|iou|miou|dice|bleu|rouge|psnr|reward|r2"),
}
# These say something of a loss or a score, and are not one.
_STATISTICS = re.compile(r"scale|std|var|count|nonfinite|norm|weight|grad")


def facts(run: reporters.RunLog) -> dict[str, Any]:
    fields = ("name", "experiment", "status", "last_step", "started", "updated")
    return {"path": str(run.path)} | {field: getattr(run, field) for field in fields}


def goal_of(name: str, minimize: Sequence[str] = (), maximize: Sequence[str] = ()) -> str | None:
    """Whether "min" or "max" is best, if the user or the name says so beyond doubt."""
    for goal, patterns in (("min", minimize), ("max", maximize)):
        if any(selects(pattern, name) for pattern in patterns):
            return goal
    words = re.findall(r"[a-z0-9]+", name.lower())
    goals = [goal for goal, pattern in _GOALS.items() if any(map(pattern.fullmatch, words))]
    return goals[0] if len(goals) == 1 and not any(map(_STATISTICS.fullmatch, words)) else None


def point(history: reporters.History, index: int) -> dict[str, Any]:
    value = history.values[index]
    return {"step": int(history.steps[index]), "value": value.item() if isinstance(value, np.generic) else value}


def extremes(history: reporters.History, goal: str | None) -> dict[str, Any]:
    """The count, and the last, least, greatest and best points. Only finite numbers can be the last three."""
    values = history.values
    if values.ndim > 1 or values.dtype == object:
        values = np.array([value if isinstance(value, int | float) else np.nan for value in values])
    finite = np.flatnonzero(np.isfinite(values))
    found = {
        key: point(history, finite[find(values[finite])]) if finite.size else None
        for key, find in (("min", np.argmin), ("max", np.argmax))
    }
    return {"count": len(values), "last": point(history, -1), **found, "best": found[goal] if goal else None}
