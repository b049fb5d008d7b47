"""Decides which series share a panel."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oscilloscope as osc
from reporters._common.patterns import select
from reporters._log.reader import LogReader

_MAX_ELEMENTS = 32
# A log does not say which names are per layer, and "train/loss" must not share an axis with "train/accuracy".
_OF_LAYERS = re.compile(r"(?i)(?<![a-z])(norm|ratio|grad|gradient|weight|param|update|nonfinite|zero)s?(?![a-z])")
_A_LAYER = re.compile(r"(?i)kernel|bias|weights?|embeddings?|gamma|beta|scale|[wb]\d*|\d+|(dense|conv|layer|block).*")


@dataclasses.dataclass(frozen=True)
class Curve:
    run: int
    name: str
    steps: NDArray[np.int64]
    values: NDArray[Any]


@dataclasses.dataclass
class Panel:
    """Curves of numbers, or else one curve of histograms."""

    title: str
    curves: list[Curve]
    holds_histograms: bool = False


def _family(name: str) -> str:
    """Returns the measurement of which this name is one layer, or else the name itself."""
    parts = name.split("/")
    for end in range(1, len(parts)):
        if _OF_LAYERS.search(parts[end - 1]):
            return "/".join(parts[:end])
    for end in range(1, len(parts)):
        if _A_LAYER.fullmatch(parts[end]):
            return "/".join(parts[:end])
    return name


def _titles(patterns: list[str] | None, names: list[str]) -> list[tuple[str, str]]:
    """Returns each name to draw, with the title of its panel."""
    if patterns is None:
        return [(name, _family(name)) for name in names]
    titles = []
    for pattern, chosen in select(patterns, names).items():
        for name in chosen:
            is_prefix = name.startswith(pattern.rstrip("/") + "/")
            titles.append((name, _family(name) if is_prefix else pattern))
    return list(dict.fromkeys(titles))


def _numeric(curve: Curve) -> list[Curve]:
    """Returns a curve of numbers, or one for each element of a small array, or none for text."""
    values = curve.values
    if values.dtype == object:
        numbers = np.array([isinstance(value, int | float) for value in values], dtype=bool)
        return [Curve(curve.run, curve.name, curve.steps[numbers], values[numbers])] if numbers.any() else []
    if values.ndim == 1:
        return [curve]
    if values[0].size > _MAX_ELEMENTS:
        return []
    return [
        Curve(curve.run, f"{curve.name}/{','.join(map(str, index))}", curve.steps, values[:, *index])
        for index in np.ndindex(values.shape[1:])
    ]


def panels_of(runs: Sequence[LogReader], patterns: list[str] | None) -> list[Panel]:
    """Returns the panels of curves, then those of histograms, each in order of first appearance."""
    names = list(dict.fromkeys(name for run in runs for name in run.names))
    titles = _titles(patterns, names)
    wanted = {name for name, _ in titles}
    histories = [run.histories([name for name in run.names if name in wanted]) for run in runs]
    lines: dict[str, list[Curve]] = collections.defaultdict(list)
    pictures = []
    for name, title in titles:
        for index, history in enumerate(histories):
            if name in history:
                steps, values, _ = history[name]
                if curves := _numeric(Curve(index, name, steps, values)):
                    lines[title] += curves
                if values.dtype == object and any(chosen := [isinstance(x, osc.Histogram) for x in values]):
                    pictures.append(Panel(name, [Curve(index, name, steps[chosen], values[chosen])], True))
    return [
        Panel(curves[0].name if len({curve.name for curve in curves}) == 1 else title, curves)
        for title, curves in lines.items()
    ] + pictures


def labels_of(runs: Sequence[LogReader]) -> list[str]:
    """Returns the runs' names, with as much of their paths as tells apart those of one name."""
    labels = []
    for index, run in enumerate(runs):
        namesakes = [other.path.parts for other in runs if other.name == run.name and other.path != run.path]
        parts = run.path.parts
        depth = next(n for n in range(1, len(parts) + 1) if all(parts[-n:] != namesake[-n:] for namesake in namesakes))
        label = f"{run.name} ({parts[-depth]})" if namesakes else run.name
        labels.append(label if label not in labels else f"{label} #{index + 1}")
    return labels
