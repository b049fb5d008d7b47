"""Draws panels with matplotlib, without pyplot, so that no window, backend or global state is involved."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from reporters._common.text import escaped
from reporters._log.format import Record
from reporters._views.panels import Curve, Panel
from reporters._views.series import Floats, density, drawable, smoothed, thinned

_BUCKETS = 1000
_COLUMNS, _ROWS = 200, 48
_MAX_IN_LEGEND = 8
_MAX_NAMED_EVENTS = 5
# No red, which marks trouble.
_COLORS = [f"tab:{name}" for name in ("blue", "orange", "green", "purple", "brown", "cyan", "pink", "olive", "gray")]
_DASHES = ("-", "--", ":", "-.")
_AS_TEXT = {"parse_math": False, "usetex": False}


class RunFigure(Figure):  # type: ignore[misc]
    def _repr_png_(self) -> bytes:
        """Lets a notebook show it. A plain Figure is shown only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def _printable(text: str, width: int = 44) -> str:
    """Spells out the characters that the font lacks, since empty boxes would make different names look alike."""
    families = [font_manager.FontProperties(family=[name]) for name in font_manager.FontProperties().get_family()]
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    text = "".join(c if any(f.get_char_index(ord(c)) for f in fonts) else ascii(c)[1:-1] for c in escaped(text))
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[1 - width // 2 :]}"


def _legend(owner: Axes | Figure, entries: dict[str, Line2D], **options: object) -> None:
    # The labels are set afterwards, since matplotlib leaves out those that start with "_".
    legend = owner.legend(list(entries.values()), ["label"] * len(entries), **options)
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=_printable(label), **_AS_TEXT)


def _colors(count: int, taken: int = 0) -> Sequence[object]:
    free = _COLORS[taken:]
    return free[:count] if count <= len(free) else list(colormaps["viridis"](np.linspace(0, 0.92, count)))


class Drawing:
    """Draws one figure of the runs that `labels` name."""

    def __init__(self, labels: Sequence[str], smoothing: float, log_x: bool, log_y: bool) -> None:
        self._labels = labels
        self._smoothing, self._log_x, self._log_y = smoothing, log_x, log_y
        self._colors = _colors(len(labels))
        self._figure_legend: dict[str, Line2D] = {}
        self._dashed = False

    def figure(self, panels: Sequence[Panel], events: Sequence[list[Record]], note: str) -> Figure:
        columns = 2 if len(panels) == 4 else min(len(panels), 3 if len(panels) <= 12 else 4)
        rows = math.ceil(len(panels) / columns)
        size = (max(6.0, 4.0 * columns), max(3.2, 2.7 * rows) + 0.6)
        figure = RunFigure(figsize=size, layout="constrained")
        self._dashed = any(len({curve.name for curve in panel.curves}) > 1 for panel in panels)
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1, sharex=figure.axes[0] if index else None)
            title = _printable(panel.title)
            if panel.holds_histograms:
                self._histograms(axes, panel.curves[0])
                title += f"\n{_printable(self._labels[panel.curves[0].run])}" if len(self._labels) > 1 else ""
            else:
                self._curves(axes, panel)
            for run in sorted({curve.run for curve in panel.curves}):
                self._events(axes, run, events[run])
            axes.set_title(title, fontsize=10, loc="left", **_AS_TEXT)
            axes.tick_params(labelsize=8, which="both")
            axes.spines[["top", "right"]].set_visible(False)
            if index + columns >= len(panels):
                axes.set_xlabel("step", fontsize=8)
        self._step_axis(figure.axes[0], min(curve.steps[0] for panel in panels for curve in panel.curves))
        title = "; ".join(filter(None, [self._labels[0] if len(self._labels) == 1 else "", note]))
        if title:
            figure.suptitle(_printable(title, 32 * columns + 32), fontsize=11, **_AS_TEXT)
        entries = {label: Line2D([], [], **self._style(run)) for run, label in enumerate(self._labels)}
        if entries := (entries if len(entries) > 1 else {}) | self._figure_legend:
            _legend(figure, entries, loc="outside lower center", ncols=columns + 1, fontsize=8, frameon=False)
        return figure

    def _style(self, run: int) -> dict[str, object]:
        return {"color": self._colors[run], "linestyle": _DASHES[run % len(_DASHES) if self._dashed else 0]}

    def _positions(self, curve: Curve) -> Floats:
        steps = curve.steps.astype(np.float64)
        return np.log1p(steps) if self._log_x else steps

    def _step_axis(self, axes: Axes, first: int) -> None:
        if not self._log_x:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        elif first > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.set_xlim(left=-0.2)

    def _curves(self, axes: Axes, panel: Panel) -> None:
        names = list(dict.fromkeys(curve.name for curve in panel.curves))
        colors_taken = len(self._labels) if len(self._labels) > 1 else 0
        colors = dict(zip(names, _colors(len(names), colors_taken), strict=True))
        if self._log_y:
            _use_log_scale(axes, np.concatenate([drawable(curve.values) for curve in panel.curves]))
        for curve in panel.curves:
            self._curve(axes, curve, self._style(curve.run) | ({"color": colors[curve.name]} if len(names) > 1 else {}))
        axes.grid(alpha=0.25)
        if len(names) > 1:
            # Of many layers, some from first to last: the colours run in that order.
            listed = [names[round(i)] for i in np.linspace(0, len(names) - 1, min(len(names), _MAX_IN_LEGEND))]
            prefix = panel.title.removesuffix("/*") + "/"
            entries = {name.removeprefix(prefix): Line2D([], [], color=colors[name]) for name in listed}
            title = f"{len(listed)} of {len(names)}" if len(listed) < len(names) else None
            _legend(axes, entries, fontsize=7, title=title, title_fontsize=7, labelspacing=0.2, loc="best")

    def _curve(self, axes: Axes, curve: Curve, style: dict[str, object]) -> None:
        positions, values = self._positions(curve), drawable(curve.values)

        def draw(numbers: Floats, **options: object) -> None:
            kept = thinned(positions, numbers, _BUCKETS)
            # A point with no neighbour makes no line.
            present = np.pad(~np.isnan(numbers[kept]), 1)
            if (alone := present[1:-1] & ~present[:-2] & ~present[2:]).any():
                options |= {"marker": "o", "markersize": 4, "markevery": alone.tolist()}
            axes.plot(curve.steps[kept], numbers[kept], **style, **options)

        if self._smoothing and len(values) > 1:
            draw(values, alpha=0.3, linewidth=0.8)
            draw(smoothed(values, self._smoothing), linewidth=1.4, zorder=3)
        else:
            draw(values, linewidth=1.2)
        self._mark_nonfinite(axes, curve, np.isnan(values))

    def _mark_nonfinite(self, axes: Axes, curve: Curve, broken: NDArray[np.bool_]) -> None:
        if broken.any():
            steps = curve.steps[broken]
            steps = steps[thinned(self._positions(curve)[broken], np.zeros(len(steps)), _BUCKETS // 10)]
            style = {"color": "tab:red", "marker": "x", "markersize": 5, "linestyle": "none"}
            axes.plot(steps, np.full(len(steps), 0.98), transform=axes.get_xaxis_transform(), **style)
            self._figure_legend["not finite"] = Line2D([], [], **style)

    def _histograms(self, axes: Axes, curve: Curve) -> None:
        starts, edges, shares = density(self._positions(curve), list(curve.values), _COLUMNS, _ROWS)
        steps = curve.steps[starts].astype(np.float64)
        bounds = np.concatenate([steps[:1], (steps[1:] + steps[:-1]) / 2, curve.steps[-1:]])
        if len(steps) == 1:
            bounds = np.array([0.95 * steps[0], 1.05 * steps[0] + 0.5])
        # On a log scale, so that a few outliers show beside the bulk.
        norm = LogNorm(1e-4, max(shares.max(), 1e-3), clip=True)
        colors = colormaps["Blues"](0.2 + 0.8 * norm(np.maximum(shares, 1e-4)).data)
        colors[shares <= 0] = 0
        # Left sticky, it would put the last step of every panel on the frame, where a spike is hard to see.
        axes.pcolormesh(bounds, edges, colors, rasterized=True).sticky_edges.x.clear()
        broken = [bool(x.nonfinite) or np.isnan(drawable(x.edges)).any() for x in curve.values]
        self._mark_nonfinite(axes, curve, np.array(broken))

    def _events(self, axes: Axes, run: int, events: list[Record]) -> None:
        def is_alarm(name: str) -> bool:
            return "alarm" in name.split("/")

        for alarms in (False, True):
            if chosen := [event for event in events if is_alarm(event["name"]) == alarms]:
                color = "gray" if not alarms else "tab:red" if len(self._labels) == 1 else self._colors[run]
                style = {"color": color, "linestyle": (0, (3, 2)), "linewidth": 1.0}
                steps = [event["step"] for event in chosen]
                axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), zorder=1.5, **style)
                labels = [f"{event['name']} at {event['step']:,}" for event in chosen]
                if len(labels) > _MAX_NAMED_EVENTS:
                    labels = [labels[0], f"and {len(labels) - 1:,} more {'alarms' if alarms else 'events'}"]
                self._figure_legend |= {label: Line2D([], [], **style) for label in labels}


def _use_log_scale(axes: Axes, values: Floats) -> None:
    """Sets a log scale, which is linear around zero if it would otherwise drop zeros or negative values."""
    sizes = np.abs(values[~np.isnan(values) & (values != 0)])
    if not sizes.size:
        return
    if np.nanmin(values) > 0:
        axes.set_yscale("log")
    else:
        axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(max(sizes.min(), sizes.max() / 1e12, 1e-150))))
