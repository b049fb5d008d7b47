"""Plots runs as small multiples."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import oscilloscope as osc
from reporters._common.patterns import as_patterns
from reporters._log.reader import LogReader
from reporters._views.against import ParamAxis
from reporters._views.curves import Comparison
from reporters._views.panels import panels_of
from reporters._views.scores import Scoring
from reporters._views.series import check_smoothing
from reporters._views.sketch import Lines, Shading, Sketcher
from reporters._views.source import each_series, names_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 24
# A curve is thinned to 1,000 stretches of the axis, or as few as 100 where many share a panel.
_BUCKETS, _LEAST_BUCKETS, _BUCKETS_IN_PANEL = 1000, 100, 20_000


class NothingToPlot(ValueError):
    """The runs hold only what a plot does not show, such as images and text."""


def _sketches(
    comparison: Comparison, sketcher: Sketcher, titles: dict[str, list[str]], most: int | None
) -> tuple[list[Lines | Shading], int]:
    """Returns the panels of curves, then those of histograms, up to `most`, and how many there are in all."""
    lines: dict[str, Lines] = {}
    shadings: list[Shading] = []
    left_out = set()
    panels = {name: list[str]() for names in titles.values() for name in names}
    for title, names in titles.items():
        for name in names:
            panels[name].append(title)
    for name, histories in each_series(comparison.runs, list(panels)):
        shadings += sketcher.shadings(name, histories)
        for title in panels[name]:
            if title not in lines and len(lines) == most:
                if title not in left_out and next(comparison.curves(name, histories), None):
                    left_out.add(title)
                continue
            share = _BUCKETS_IN_PANEL // (len(titles[title]) * len(comparison.groups))
            if new := sketcher.lines(name, histories, max(_LEAST_BUCKETS, min(_BUCKETS, share))):
                panel = lines.setdefault(title, Lines(title))
                panel.lines += new
                panel.scale.add(histories)
    for panel in lines.values():
        if len({line.name for line in panel.lines}) == 1:
            panel.title = panel.lines[0].name
    found: list[Lines | Shading] = [*(lines[title] for title in titles if title in lines), *shadings]
    return found[:most], len(found) + len(left_out)


def _note(shown: int, count: int) -> str:
    return f"the first {shown} of {count:,} panels" if shown < count else ""


def plot_runs(
    runs: Sequence[LogReader],
    names: str | Iterable[str] | None = None,
    smoothing: float = 0.0,
    log_x: bool = False,
    log_y: bool = False,
) -> "Figure":
    return plot_comparison(Comparison(runs), Scoring(), names, smoothing, log_x, log_y)


def plot_comparison(
    comparison: Comparison,
    scoring: Scoring,
    names: str | Iterable[str] | None,
    smoothing: float,
    log_x: bool,
    log_y: bool,
) -> "Figure":
    check_smoothing(smoothing)
    osc.require("matplotlib", "plot", "Plotting")
    from reporters._views.draw import Drawing
    from reporters._views.draw_against import figure_against

    titles = panels_of(names_of(comparison.runs), None if names is None else as_patterns(names))
    most = _MAX_PANELS if names is None else None
    if comparison.param is None:
        panels, count = _sketches(comparison, Sketcher(comparison, smoothing, log_x), titles, most)
        if panels:
            return Drawing(comparison, log_x, log_y).figure(panels, _note(len(panels), count))
    else:
        # Unless they are asked for, layers come last, since each takes a panel.
        order = sorted(titles.values(), key=lambda members: names is None and len(members) > 1)
        chosen = list(dict.fromkeys(name for members in order for name in members))
        for name in chosen if names is not None and scoring.value == "best" else ():
            scoring.required_direction(name)
        if scores := scoring.numbers(comparison.runs, chosen):
            shown = {f"{scoring.value} {name}": scores[name] for name in list(scores)[:most]}
            note = _note(len(shown), len(scores))
            return figure_against(ParamAxis(comparison), shown, comparison.band, log_x, log_y, note)
    raise NothingToPlot(
        f"There are no numbers or histograms to plot in {', '.join(map(repr, comparison.labels[:20]))}."
    )
