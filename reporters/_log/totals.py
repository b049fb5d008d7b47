"""The count, the last point and the extremes of a series, kept up as its points are read."""

import dataclasses
import math
from collections.abc import Iterable

import orjson

_NUMBERS = (float, int, bool)


@dataclasses.dataclass(slots=True)
class Totals:
    """The extremes are those of the finite numbers, each at the first step that has it, or at step -1 without any.

    Attributes:
        last_line: The offset of the line that holds the value of the last step.
    """

    count: int = 0
    last_step: int = -1
    last_line: int = 0
    min_step: int = -1
    max_step: int = -1
    min: float = math.inf
    max: float = -math.inf


# By name. None stands where a late point or a rewind has made them unknown, until the whole series is read again.
AllTotals = dict[str, Totals | None]


def add_values(all_totals: AllTotals, step: int, line: int, values: dict[str, float]) -> None:
    inf = math.inf
    for name, value in values.items():
        try:
            if (totals := all_totals[name]) is None:
                continue
        except KeyError:
            totals = all_totals[name] = Totals()
        is_number = type(value) in _NUMBERS
        if step > totals.last_step:
            totals.count += 1
        elif step < totals.last_step or _loses_extreme(totals, value if is_number else math.nan):
            all_totals[name] = None
            continue
        totals.last_step, totals.last_line = step, line
        if is_number:
            if -inf < value < totals.min:
                totals.min, totals.min_step = value, step
            if totals.max < value < inf:
                totals.max, totals.max_step = value, step


def _loses_extreme(totals: Totals, replacement: float) -> bool:
    extremes = ((totals.min_step, totals.min), (totals.max_step, totals.max))
    return any(step == totals.last_step and value != replacement for step, value in extremes)


def after_rewind(all_totals: AllTotals, step: int, names_left: Iterable[str]) -> AllTotals:
    return {name: x if (x := all_totals[name]) and x.last_step <= step else None for name in names_left}


def as_json(all_totals: AllTotals) -> bytes:
    rows = {name: x and [getattr(x, field) for field in x.__slots__] for name, x in all_totals.items()}
    return orjson.dumps({name: row and (row[:3] if row[3] < 0 else row) for name, row in rows.items()})


def from_json(text: bytes) -> AllTotals:
    return {name: row and Totals(*row) for name, row in orjson.loads(text).items()}
