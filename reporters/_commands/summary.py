"""Summarises runs and series as plain data."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from reporters._common.patterns import selects
from reporters._log.reader import History
from reporters._read import RunLog

# Plain data, as `--json` prints it.
Summary = dict[str, Any]

_GOALS = {
    "min": re.compile(r"loss|error|err|mse|rmse|mae|mape|nll|perplexity|ppl|crossentropy|wer|cer|fid"),
    "max": re.compile(r"acc|accuracy|auc|auroc|f1|precision|recall|iou|miou|dice|bleu|rouge|psnr|reward|r2"),
}
# These say something of a loss or a score, and are not one.
_STATISTICS = re.compile(r"scale|std|var|count|nonfinite|norm|weight|grad")


def run_summary(run: RunLog) -> Summary:
    fields = ("name", "experiment", "status", "last_step", "started", "updated")
    return {"path": str(run.path)} | {field: getattr(run, field) for field in fields}


def best_direction(name: str, minimize: Sequence[str] = (), maximize: Sequence[str] = ()) -> str | None:
    """Returns whether "min" or "max" is best, or None unless the user or the name says so beyond doubt."""
    for goal, patterns in (("min", minimize), ("max", maximize)):
        if any(selects(pattern, name) for pattern in patterns):
            return goal
    words = re.findall(r"[a-z0-9]+", name.lower())
    goals = [goal for goal, pattern in _GOALS.items() if any(map(pattern.fullmatch, words))]
    return goals[0] if len(goals) == 1 and not any(map(_STATISTICS.fullmatch, words)) else None


def point_at(history: History, index: int) -> Summary:
    value = history.values[index]
    return {"step": int(history.steps[index]), "value": value.item() if isinstance(value, np.generic) else value}


def series_summary(history: History, goal: str | None) -> Summary:
    """Returns the count, and the last, least, greatest and best points. The last three are finite numbers."""
    values = history.values
    if values.ndim > 1 or values.dtype == object:
        values = np.array([value if isinstance(value, int | float) else np.nan for value in values])
    finite = np.flatnonzero(np.isfinite(values))
    found = {
        key: point_at(history, finite[find(values[finite])]) if finite.size else None
        for key, find in (("min", np.argmin), ("max", np.argmax))
    }
    return {"count": len(values), "last": point_at(history, -1), **found, "best": found[goal] if goal else None}
