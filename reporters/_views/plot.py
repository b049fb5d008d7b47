"""Plots runs as small multiples."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import oscilloscope as osc
from reporters._common.patterns import as_patterns
from reporters._log.reader import LogReader
from reporters._views.panels import labels_of, panels_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 24


def plot_runs(
    runs: Sequence[LogReader],
    names: str | Iterable[str] | None = None,
    smoothing: float = 0.0,
    log_x: bool = False,
    log_y: bool = False,
) -> "Figure":
    if not isinstance(smoothing, int | float) or not 0 <= smoothing < 1:
        raise ValueError(f"smoothing must be at least 0 and less than 1, not {smoothing!r}.")
    osc.require("matplotlib", "plot", "Plotting")
    from reporters._views.draw import Drawing

    labels = labels_of(runs)
    panels = panels_of(runs, None if names is None else as_patterns(names))
    if not panels:
        raise ValueError(f"There are no numbers or histograms to plot in {', '.join(map(repr, labels))}.")
    note = ""
    if names is None and len(panels) > _MAX_PANELS:
        panels, note = panels[:_MAX_PANELS], f"the first {_MAX_PANELS} of {len(panels):,} panels"
    return Drawing(labels, smoothing, log_x, log_y).figure(panels, [run.events for run in runs], note)
