"""Draws curves and histograms with matplotlib."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reporters._views.axis import is_alarm
from reporters._views.curves import Comparison
from reporters._views.figures import Grid, add_legend, colors_for, scale_y
from reporters._views.series import Floats
from reporters._views.sketch import Line, Lines, Shading

_MAX_IN_LEGEND, _MAX_GROUPS_IN_LEGEND = 8, 24
# A full legend of longer names would hide the curves.
_WIDE_LABEL = 30
_MAX_NAMED_EVENTS = 5
_DASHES = ("-", "--", ":", "-.")
_OF_SOME_RUNS = {"linestyle": (0, (1, 1.5)), "linewidth": 1.2}


def _spread(count: int, most: int) -> list[int]:
    """Returns indices for a legend: of many, some from first to last, since the colours run in that order."""
    return [round(index) for index in np.linspace(0, count - 1, min(count, most))]


def _plot(axes: Axes, x: Floats, y: Floats, /, **options: object) -> None:
    # A point with no neighbour makes no line.
    present = np.pad(~np.isnan(y), 1)
    if (alone := present[1:-1] & ~present[:-2] & ~present[2:]).any():
        options |= {"marker": "o", "markersize": 4, "markevery": alone.tolist()}
    axes.plot(x, y, **options)


class Drawing:
    """Draws one figure of a comparison."""

    def __init__(self, comparison: Comparison, log_x: bool, log_y: bool) -> None:
        self._comparison, self._groups = comparison, comparison.groups
        self._log_x, self._log_y = log_x, log_y
        self._colors = colors_for(len(self._groups))
        self._dashed = False

    def figure(self, panels: Sequence[Lines | Shading], note: str) -> Figure:
        comparison = self._comparison
        self._grid = grid = Grid(len(panels), comparison.axis.label)
        self._dashed = any(len({line.name for line in x.lines}) > 1 for x in panels if isinstance(x, Lines))
        starts = []
        for panel in panels:
            if isinstance(panel, Shading):
                axes = grid.add(panel.title, *[comparison.labels[panel.run]] * (len(comparison.runs) > 1))
                self._histograms(axes, panel)
                self._events(axes, panel.group, [panel.run])
                starts.append(panel.x[0])
            else:
                self._curves(axes := grid.add(panel.title), panel)
                for group in sorted({line.group for line in panel.lines}):
                    self._events(axes, group, self._groups[group].members)
                starts += [line.points[0].min() for line in panel.lines]
        self._x_axis(grid.figure.axes[0], min(starts))
        listed = _spread(len(self._groups), _MAX_GROUPS_IN_LEGEND)
        entries = {self._groups[index].label: Line2D([], [], **self._style(index)) for index in listed}
        if len(listed) < len(self._groups):
            note = "; ".join(filter(None, [f"{len(listed)} of {len(self._groups):,} are named", note]))
        if comparison.is_grouped:
            return grid.finish(entries, f"mean and {comparison.band} of each group's runs", note)
        return grid.finish(entries, note) if len(entries) > 1 else grid.finish({}, *entries, note)

    def _style(self, group: int) -> dict[str, object]:
        return {"color": self._colors[group], "linestyle": _DASHES[group % len(_DASHES) if self._dashed else 0]}

    def _x_axis(self, axes: Axes, first: float) -> None:
        if not self._log_x:
            integer = self._comparison.axis.label == "step"
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=integer, steps=[1, 2, 5, 10], min_n_ticks=1))
        elif first > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.set_xlim(left=first - 0.2)

    def _curves(self, axes: Axes, panel: Lines) -> None:
        names = list(dict.fromkeys(line.name for line in panel.lines))
        colors_taken = len(self._groups) if len(self._groups) > 1 else 0
        colors = dict(zip(names, colors_for(len(names), colors_taken), strict=True))
        values = np.concatenate([(line.raw or line.points)[1] for line in panel.lines])
        scale_y(axes, values, self._log_y, panel.scale.limits())
        for line in panel.lines:
            self._curve(axes, line, self._style(line.group) | ({"color": colors[line.name]} if len(names) > 1 else {}))
        axes.grid(alpha=0.25)
        if len(names) > 1:
            prefix = panel.title.removesuffix("/*") + "/"
            is_wide = len(names) > _MAX_IN_LEGEND and max(map(len, names)) - len(prefix) > _WIDE_LABEL
            listed = [names[index] for index in _spread(len(names), 3 if is_wide else _MAX_IN_LEGEND)]
            entries = {name.removeprefix(prefix): Line2D([], [], color=colors[name]) for name in listed}
            title = f"{len(listed)} of {len(names)}" if len(listed) < len(names) else None
            place = "best" if len(values) < 50_000 else "upper right"  # To find the best takes a look at every point.
            add_legend(axes, entries, fontsize=7, title=title, title_fontsize=7, labelspacing=0.2, loc=place)

    def _curve(self, axes: Axes, line: Line, style: dict[str, object]) -> None:
        x, y = line.points
        if line.band is not None and line.whole is not None:
            axes.fill_between(*line.band, color=style["color"], alpha=0.18, linewidth=0)
            _plot(axes, x, np.where(line.whole, y, np.nan), **style, linewidth=1.4)
            if (some := ~line.whole & ~np.isnan(y)).any():
                joined = some | np.pad(some[1:], (0, 1)) | np.pad(some[:-1], (1, 0))
                _plot(axes, x, np.where(joined, y, np.nan), **style | _OF_SOME_RUNS)
                self._grid.legend["not all of the runs"] = Line2D([], [], color="gray", **_OF_SOME_RUNS)
        elif line.raw is not None:
            _plot(axes, *line.raw, **style, alpha=0.3, linewidth=0.8)
            _plot(axes, x, y, **style, linewidth=1.4, zorder=3)
        else:
            _plot(axes, x, y, **style, linewidth=1.2)
        self._grid.mark_nonfinite(axes, line.broken)

    def _histograms(self, axes: Axes, panel: Shading) -> None:
        # On a log scale, so that a few outliers show beside the bulk.
        norm = LogNorm(1e-4, max(panel.shares.max(), 1e-3), clip=True)
        colors = colormaps["Blues"](0.2 + 0.8 * norm(np.maximum(panel.shares, 1e-4)).data)
        colors[panel.shares <= 0] = 0
        # Left sticky, it would put the last step of every panel on the frame, where a spike is hard to see.
        axes.pcolormesh(panel.x, panel.edges, colors, rasterized=True).sticky_edges.x.clear()
        self._grid.mark_nonfinite(axes, panel.broken)

    def _events(self, axes: Axes, group: int, runs: list[int]) -> None:
        events = [event for run in runs for event in self._comparison.events(run) if not np.isnan(event["x"])]
        for alarms in (False, True):
            if chosen := [event for event in events if is_alarm(event) == alarms]:
                color = "gray" if not alarms else "tab:red" if len(self._groups) == 1 else self._colors[group]
                style = {"color": color, "linestyle": (0, (3, 2)), "linewidth": 1.0}
                places = [event["x"] for event in chosen]
                axes.vlines(places, 0, 1, transform=axes.get_xaxis_transform(), zorder=1.5, **style)
                unit = "" if self._comparison.axis.label == "step" else "step "
                labels = [f"{event['name']} at {unit}{event['step']:,}" for event in chosen]
                if len(labels) > _MAX_NAMED_EVENTS:
                    labels = [labels[0], f"and {len(labels) - 1:,} more {'alarms' if alarms else 'events'}"]
                self._grid.legend |= {label: Line2D([], [], **style) for label in labels}
