"""Chooses the charts that the dashboard opens on, from a run's metric keys."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from reporters._views.panels import families_of

OTHER_SCALARS = "Training"
# The dashboard makes a request for each line.
_MAX_LINES = 24
_MAX_CHARTS = 12
_HELD_OUT = {"val", "valid", "validation", "eval", "test", "dev"}
_SPLITS = _HELD_OUT | {"train", "training", "batch", "epoch", "step", "outputs"}
_NOT_A_LOSS = {"scale", "norm", "grad", "weight"}
_HISTOGRAM = ("count", "nonfinite", "min", "max", "mean", "std")


class Chart(NamedTuple):
    title: str
    keys: list[str]

    @property
    def is_log(self) -> bool:
        """Whether it is of sizes that span decades from layer to layer."""
        words = _words(self.title)
        return not {"grad", "update"}.isdisjoint(words) and not {"norm", "ratio"}.isdisjoint(words)


def _words(key: str) -> list[str]:
    return re.findall(r"[^\W_]+", key.lower())


def _is_loss(key: str) -> bool:
    return "loss" in _words(key) and _NOT_A_LOSS.isdisjoint(_words(key))


def _overlay(title: str, keys: list[str]) -> Chart:
    """Returns a chart of these keys, or if they are too many, of some from the first to the last."""
    if len(keys) <= _MAX_LINES:
        return Chart(title, keys)
    chosen = [keys[index * (len(keys) - 1) // (_MAX_LINES - 1)] for index in range(_MAX_LINES)]
    return Chart(f"{title} ({_MAX_LINES} of {len(keys):,})", chosen)


def _layer_charts(keys: Collection[str]) -> tuple[list[Chart], list[str]]:
    """Returns a chart for each per-layer quantity and for the spread of histograms, and the keys that are neither."""
    known = set(keys)
    histograms = {key[:-6] for key in keys if key.endswith("/count") and f"{key[:-6]}/nonfinite" in known}
    families = families_of([*keys, *histograms])
    groups: dict[str, list[str]] = {}
    others = []
    for key in keys:
        name, _, statistic = key.rpartition("/")
        if name in histograms and statistic in _HISTOGRAM:
            if statistic == ("std" if f"{name}/std" in known else "max"):
                groups.setdefault(f"{families[name]}: {statistic}", []).append(key)
        elif (quantity := families[key]) != key and not _is_loss(key):
            groups.setdefault(quantity, []).append(key)
        else:
            others.append(key)
    return [_overlay(title, group) for title, group in groups.items()], others


def sections_of(keys: Iterable[str]) -> dict[str, list[Chart]]:
    """Returns the charts by section. The training and validation series of one metric share a chart."""
    layers, others = _layer_charts([key for key in keys if not key.startswith(("system/", "events/"))])
    metrics: dict[str, list[str]] = {}
    for key in others:
        metrics.setdefault("_".join(word for word in _words(key) if word not in _SPLITS) or key, []).append(key)
    first, rest = [], []
    for metric in sorted(metrics, key=lambda metric: (metric != "loss", not _is_loss(metric))):
        group = metrics[metric]
        if _is_loss(metric) or any(_HELD_OUT.intersection(_words(key)) for key in group):
            first.append(_overlay(metric if len(group) > 1 else group[0], group))
        else:
            rest += [Chart(key, [key]) for key in group if key != "epoch/number"]
    sections = {"Loss and validation": first, "Layers": layers, OTHER_SCALARS: rest}
    return {name: charts[:_MAX_CHARTS] for name, charts in sections.items() if charts}
