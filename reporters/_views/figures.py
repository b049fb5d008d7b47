"""What matplotlib figures share. There is no pyplot, so no window, backend or global state is involved."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from reporters._common.text import escaped
from reporters._views.series import Floats

# No red, which marks trouble.
_COLORS = [f"tab:{name}" for name in ("blue", "orange", "green", "purple", "brown", "cyan", "pink", "olive", "gray")]
AS_TEXT = {"parse_math": False, "usetex": False}
CROSS = {"color": "tab:red", "marker": "x", "markersize": 5, "linestyle": "none"}


class RunFigure(Figure):  # type: ignore[misc]
    def _repr_png_(self) -> bytes:
        """Lets a notebook show it. A plain Figure is shown only once pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def printable(text: str, width: int = 44) -> str:
    """Spells out the characters that the font lacks, since empty boxes would make different names look alike."""
    families = [font_manager.FontProperties(family=[name]) for name in font_manager.FontProperties().get_family()]
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    text = "".join(c if any(f.get_char_index(ord(c)) for f in fonts) else ascii(c)[1:-1] for c in escaped(text))
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[1 - width // 2 :]}"


def add_legend(owner: Axes | Figure, entries: dict[str, Line2D], **options: object) -> None:
    # The labels are set afterwards, since matplotlib leaves out those that start with "_".
    legend = owner.legend(list(entries.values()), ["label"] * len(entries), **options)
    for text, label in zip(legend.get_texts(), entries, strict=True):
        text.set(text=printable(label), **AS_TEXT)


def colors_for(count: int, taken: int = 0) -> Sequence[object]:
    free = _COLORS[taken:]
    return free[:count] if count <= len(free) else list(colormaps["viridis"](np.linspace(0, 0.92, count)))


class Grid:
    """A figure of small multiples that share their x axis.

    Attributes:
        legend: What the legend below them is to hold.
    """

    def __init__(self, count: int, x_label: str) -> None:
        self._count, self._x_label = count, x_label
        self._columns = 2 if count == 4 else min(count, 3 if count <= 12 else 4)
        self._rows = math.ceil(count / self._columns)
        size = (max(6.0, 4.0 * self._columns), max(3.2, 2.7 * self._rows) + 0.6)
        self.figure = RunFigure(figsize=size, layout="constrained")
        self.legend: dict[str, Line2D] = {}

    def add(self, *title: str) -> Axes:
        earlier = self.figure.axes
        axes = self.figure.add_subplot(self._rows, self._columns, len(earlier) + 1, sharex=next(iter(earlier), None))
        axes.set_title("\n".join(map(printable, title)), fontsize=10, loc="left", **AS_TEXT)
        axes.tick_params(labelsize=8, which="both")
        axes.spines[["top", "right"]].set_visible(False)
        if len(earlier) + self._columns >= self._count:
            axes.set_xlabel(printable(self._x_label), fontsize=8, **AS_TEXT)
        return axes

    def mark_nonfinite(self, axes: Axes, x: Floats) -> None:
        if len(x):
            axes.plot(x, np.full(len(x), 0.98), transform=axes.get_xaxis_transform(), **CROSS)
            self.legend["not finite"] = Line2D([], [], **CROSS)

    def finish(self, first: dict[str, Line2D], *notes: str) -> Figure:
        """Adds the title, and the legend with the entries `first` at its head."""
        if title := "; ".join(filter(None, notes)):
            self.figure.suptitle(printable(title, 32 * self._columns + 32), fontsize=11, **AS_TEXT)
        if entries := first | self.legend:
            columns = self._columns + 1 if max(map(len, entries)) > 20 else max(3, 2 * self._columns)
            # A long legend must not take the panels' room.
            self.figure.set_figheight(self.figure.get_figheight() + 0.18 * max(0, len(entries) // columns - 2))
            add_legend(self.figure, entries, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
        return self.figure


def scale_y(axes: Axes, values: Floats, log: bool, limits: tuple[float, float] | None) -> None:
    """Sets a log scale, which is linear around zero if it would otherwise drop zeros or negative values."""
    sizes = np.abs(values[~np.isnan(values) & (values != 0)])
    if log and sizes.size and np.nanmin(values) > 0:
        axes.set_yscale("log")
    elif log and sizes.size:
        axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(max(sizes.min(), sizes.max() / 1e12, 1e-150))))
    if limits is not None:
        scale = axes.yaxis.get_transform()
        low, high = scale.transform(np.maximum(limits, sizes.min()) if axes.get_yscale() == "log" else limits)
        axes.set_ylim(*scale.inverted().transform(np.array([low, high]) + np.array([-0.05, 0.1]) * (high - low)))
