"""Draws runs' final or best values against a param, with matplotlib."""

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reporters._views.against import ParamAxis, Setting, needs_log
from reporters._views.figures import AS_TEXT, Grid, colors_for, printable, scale_y

_MAX_TICKS = 8


def _draw(grid: Grid, axes: Axes, settings: list[Setting], band: str, color: object, is_joined: bool) -> None:
    x, means = [one.x for one in settings], [one.spread.mean for one in settings]
    axes.plot(x, means, color=color, marker="o", markersize=5, linewidth=1.4, linestyle="-" if is_joined else "none")
    several = [one for one in settings if len(one.scores) > 1]
    if several:
        axes.vlines([one.x for one in several], *zip(*(one.bounds(band) for one in several), strict=True), color=color)
        points = [(one.x, score) for one in several for score in one.scores.values()]
        axes.plot(*zip(*points, strict=True), color=color, marker=".", linestyle="none", alpha=0.5)
    grid.mark_nonfinite(axes, np.array([one.x for one in settings if one.spread.runs < len(one.scores)]))


def figure_against(
    axis: ParamAxis, panels: dict[str, dict[int, float]], band: str, log_x: bool, log_y: bool, note: str
) -> Figure:
    """Returns a panel for each title, given the scores by run."""
    grid, colors = Grid(len(panels), axis.name), colors_for(len(axis.labels))
    for title, scores in panels.items():
        axes, values = grid.add(title), np.array(list(scores.values()))
        scale_y(axes, np.where(np.abs(values) <= 1e150, values, np.nan), log_y or needs_log(scores), None)
        for group, settings in axis.lines(scores):
            _draw(grid, axes, settings, band, colors[group], axis.is_joined)
        axes.grid(alpha=0.25)
    first = grid.figure.axes[0]
    if axis.is_numeric and (log_x or axis.is_log):
        least = min((abs(x) for x in axis.ticks if x), default=1)
        first.set_xscale(**{"value": "log"} if min(axis.ticks) > 0 else {"value": "symlog", "linthresh": least})
    if not axis.is_numeric or len(axis.ticks) <= _MAX_TICKS:
        first.xaxis.set_minor_locator(ticker.NullLocator())
        slant = {"rotation": 30, "ha": "right"} if sum(map(len, axis.ticks.values())) > 40 else {}
        for axes in grid.figure.axes:
            axes.set_xticks(list(axis.ticks), [printable(x, 20) for x in axis.ticks.values()], **AS_TEXT, **slant)
    if not axis.is_numeric:
        first.set_xlim(-0.5, len(axis.ticks) - 0.5)
    entries = {label: Line2D([], [], color=color) for label, color in zip(axis.labels, colors, strict=True) if label}
    return grid.finish(entries, note)
