"""Lays runs out as rows, for data frames and exports."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from reporters._common.params import Params
from reporters._log.reader import History
from reporters._views.curves import Comparison
from reporters._views.params import differing, keys_of, params_of
from reporters._views.scores import Scoring, Spread
from reporters._views.source import each_series

# None is a cell in which nothing was measured, as opposed to a NaN that was.
Row = list[Any]
_STATISTICS = ("mean", "std", "min", "max", "runs")


class Rows(NamedTuple):
    header: list[str]
    rows: Iterable[Row]


def _columns(names: Iterable[str], taken: Sequence[str], prefix: str) -> list[str]:
    """Returns headings for names, prefixed where another column has one. A measurement may be called "step"."""
    names, used, headings = list(names), set(taken), []
    for name in names:
        column = name
        while column in used or (column != name and column in names):
            column = f"{prefix}/{column}"
        used.add(column)
        headings.append(column)
    return headings


def _cells(history: History) -> list[Any]:
    return history.values.tolist() if history.values.ndim == 1 else list(history.values)


def _has_x_column(comparison: Comparison, names: Sequence[str], long: bool) -> bool:
    """Returns whether the x axis needs a column of its own."""
    if comparison.param is not None:
        raise ValueError(f"{comparison.param!r} is a param. A summary has each run's value beside its params.")
    return comparison.axis.label != "step" and (long or comparison.axis.name not in names)


def _places(comparison: Comparison, run: int, history: History) -> list[float | None]:
    return [None if np.isnan(x) else x for x in comparison.axis.place(run, history).tolist()]


def points(comparison: Comparison, names: list[str], *, long: bool, with_run: bool, with_params: bool) -> Rows:
    """Returns a row for each step of each run, or with `long` for each point."""
    has_x = _has_x_column(comparison, names, long)
    header = ["run"] * with_run + (["name", "step", "time", "value"] if long else ["step"])
    reserved = [*header, "text"] if long else header
    header += [] if long else _columns(names, reserved, "values")
    header += _columns([comparison.axis.name] * has_x, [*reserved, *header], "values")
    params = params_of(comparison.runs) if with_params else [{}] * len(comparison.runs)
    keys = sorted(keys_of(params), key=lambda key: key.startswith("environment/"))
    header += _columns(keys, [*reserved, *header], "params")

    def long_rows(run: int) -> Iterator[Row]:
        for name, found in each_series([comparison.runs[run]], names):
            for history in found.values():
                columns = [history.steps.tolist(), history.times.tolist(), _cells(history)]
                columns += [_places(comparison, run, history)] if has_x else []
                yield from ([name, *row] for row in zip(*columns, strict=True))

    def wide_rows(run: int) -> Iterator[Row]:
        columns: dict[str, dict[int, Any]] = {name: {} for name in names}
        places: dict[int, float | None] = {}
        for name, found in each_series([comparison.runs[run]], names):
            for history in found.values():
                columns[name] = dict(zip(steps := history.steps.tolist(), _cells(history), strict=True))
                if has_x:
                    places = dict(zip(steps, _places(comparison, run, history), strict=True)) | places
        for step in sorted(set().union(*columns.values())):
            yield [step, *(column.get(step) for column in columns.values()), *[places.get(step)] * has_x]

    def rows() -> Iterator[Row]:
        for run, label in enumerate(comparison.labels):
            own = [params[run].get(key) for key in keys]
            yield from ([label] * with_run + row + own for row in (long_rows if long else wide_rows)(run))

    return Rows(header, rows())


def means(comparison: Comparison, names: list[str]) -> Rows:
    """Returns a row for each group, name and position, with the statistics of the group's runs there."""
    _has_x_column(comparison, names, True)
    [x] = _columns([comparison.axis.name], ["name", *_STATISTICS], "values")
    header, keys = ["name", x, *_STATISTICS], keys_of([group.params for group in comparison.groups])

    def rows() -> Iterator[Row]:
        for name, histories in each_series(comparison.runs, names):
            for curve in comparison.curves(name, histories):
                assert curve.band is not None
                own = [comparison.groups[curve.group].params.get(key) for key in keys]
                places = curve.x.astype(np.int64) if comparison.axis.label == "step" else curve.x
                columns = [places.tolist(), *(getattr(curve.band, field).tolist() for field in _STATISTICS)]
                yield from ([*own, curve.name, *row] for row in zip(*columns, strict=True))

    return Rows(_columns(keys, header, "params") + header, rows())


def _summary(
    lead: dict[str, list[Any]], values: dict[str, list[Any]], params: Sequence[Params], first: list[str]
) -> Rows:
    """Joins columns: `lead`, the params `first`, the values, and the other params."""
    keys = list(dict.fromkeys([*first, *keys_of(params)]))
    names = _columns(values, list(lead), "values")
    headings = _columns(keys, [*lead, *names], "params")
    settings = [(heading, [own.get(key) for own in params]) for heading, key in zip(headings, keys, strict=True)]
    measured = zip(names, values.values(), strict=True)
    columns = dict([*lead.items(), *settings[: len(first)], *measured, *settings[len(first) :]])
    return Rows(list(columns), map(list, zip(*columns.values(), strict=True)))


def summary(comparison: Comparison, names: list[str], scoring: Scoring) -> Rows:
    """Returns a row for each run with its params and scores, or for each group with the statistics of those."""
    runs, groups = comparison.runs, comparison.groups
    values: dict[str, list[Any]] = {}
    if comparison.is_grouped:
        for name, scores in scoring.numbers(runs, names).items():
            spreads = [Spread.of(scores, group.members) for group in groups]
            values |= {f"{name}/{field}": [getattr(x, field) for x in spreads] for field in _STATISTICS}
        params = [group.params for group in groups]
        counts = {
            "runs": [len(group.members) for group in groups],
            "finished": [sum(runs[run].status == "finished" for run in group.members) for group in groups],
        }
        return _summary(counts, values, params, keys_of(params))
    for name, found in scoring.points(runs, names).items():
        values[name] = [found[run].value if run in found else None for run in range(len(runs))]
    lead: dict[str, list[Any]] = {"run": list(comparison.labels)}
    lead |= {field: [getattr(run, field) for run in runs] for field in ("status", "last_step")}
    return _summary(lead, values, params := params_of(runs), differing(params))
