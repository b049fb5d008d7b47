"""Reads the runs' series one at a time, and makes the report's cards of them."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

import oscilloscope as osc
from reporters._log.reader import History
from reporters._views.against import ParamAxis, needs_log
from reporters._views.axis import first_captured, is_alarm
from reporters._views.curves import Comparison, Scale
from reporters._views.panels import families_of, panels_of
from reporters._views.report.frames import stored_frames
from reporters._views.report.packing import Budget, Chunks, packed
from reporters._views.report.reduce import Data, reduced_curve, reduced_histograms
from reporters._views.scores import Scoring
from reporters._views.source import each_series, names_of

# Base64 adds a third, and Plotly's script under 5 MB.
_BYTES_OF_SERIES = 6.5e6
# A series with a chart of its own gets so many times the bytes of one layer.
_OWN_CHART = 30
_MAX_ELEMENTS = 512
SECTIONS = {
    "against": "Against {param}",
    "headline": "Loss and scores",
    "series": "Series",
    "layers": "Layers",
    "histograms": "Histograms",
    "media": "Images, audio, tables and text",
    "system": "System",
}


class Cards:
    """Makes the cards, and writes their data to `chunks`.

    Attributes:
        scores: For each loss or score, the value of each run.
    """

    def __init__(
        self, comparison: Comparison, scoring: Scoring, patterns: list[str] | None, chunks: Chunks, media_bytes: float
    ) -> None:
        self._comparison, self._scoring, self._chunks = comparison, scoring, chunks
        self._are_chosen, self._media_bytes = patterns is not None, media_bytes
        self._families = families_of(names := names_of(comparison.runs))
        panels = panels_of(names, patterns)
        self._panels = dict(sorted(panels.items(), key=lambda panel: self._rank(*panel)))
        self._budget = Budget(_BYTES_OF_SERIES, sum(len(x) * self._weight(x) for x in panels.values()))
        self._captures = [
            [(first_captured(x), x["step"]) for x in comparison.runs[group.members[0]].events if is_alarm(x)]
            for group in comparison.groups
        ]
        self._cards: list[Data] = []
        self._media: dict[str, dict[int, tuple[list[int], list[object]]]] = collections.defaultdict(dict)
        alone = [
            name for title, names in self._panels.items() if self._section(title, names) != "layers" for name in names
        ]
        self._all_scores = scoring.numbers(comparison.runs, alone)
        self.scores = {name: x for name, x in self._all_scores.items() if scoring.direction(name)}

    def make(self) -> list[Data]:
        series = each_series(self._comparison.runs, [name for names in self._panels.values() for name in names])
        for title, names in self._panels.items():
            self._add_panel(title, names, itertools.islice(series, len(names)))
        self._add_media()
        if self._comparison.param is not None:
            self._add_against(self._all_scores if self._are_chosen or not self.scores else self.scores)
        return sorted(self._cards, key=lambda card: list(SECTIONS).index(card["section"]))

    def _rank(self, title: str, names: list[str]) -> tuple[int, bool]:
        """Puts the loss first, and the others that say how training goes right after it."""
        return list(SECTIONS).index(self._section(title, names)), "loss" not in title.lower()

    def _section(self, title: str, names: list[str]) -> str:
        if title.startswith("system/"):
            return "system"
        if len(names) > 1 and all(self._families[name] != name for name in names if name != title):
            return "layers"
        return "headline" if self._scoring.direction(names[0]) else "series"

    @staticmethod
    def _weight(names: list[str]) -> float:
        return max(1, _OWN_CHART / len(names))

    def _add_panel(self, title: str, names: list[str], series: Iterator[tuple[str, dict[int, History]]]) -> None:
        comparison, curves, scale = self._comparison, list[Data](), Scale()
        section = self._section(title, names)
        for name, histories in series:
            size = self._budget.share(self._weight(names))
            found = list(comparison.curves(name, histories, elements=_MAX_ELEMENTS))
            for curve in found:
                data, taken = reduced_curve(curve, comparison.band, self._captures[curve.group], size / len(found))
                curves.append(data)
                self._budget.spend(taken)
            self._add_histograms(name, histories, size)
            self._note_media(name, histories)
            scale.add(histories)
        if drawn := list(dict.fromkeys(curve["name"] for curve in curves)):
            are_layers = len(drawn) > 1 and (section == "layers" or len(names) == 1)
            if section != "system":
                section = "layers" if are_layers else "series" if section == "layers" else section
            card: Data = {"section": section, "title": drawn[0] if len(drawn) == 1 else title, "names": drawn}
            span = [min(x["x"].min() for x in curves).item(), max(x["x"].max() for x in curves).item()]
            card |= {"chunk": self._chunks.add(packed(curves)), "span": span}
            self._cards.append(card | {"kind": "curves", "limits": scale.limits()})
            self._cards += [card | {"kind": "heatmap"}] * are_layers

    def _add_histograms(self, name: str, histories: dict[int, History], size: float) -> None:
        runs: list[Data] = []
        for run, history in histories.items():
            if data := reduced_histograms(*self._comparison.others(run, history, osc.Histogram), size / len(histories)):
                runs.append(data | {"run": run})
        if runs:
            self._budget.spend(len(content := packed(runs)))
            span = [min(x["bounds"][0] for x in runs).item(), max(x["bounds"][-1] for x in runs).item()]
            self._add("histograms", "histograms", name, chunk=self._chunks.add(content), span=span)

    def _note_media(self, name: str, histories: dict[int, History]) -> None:
        """Notes what no chart shows. It waits until all is known that shares its bytes; no file is read before."""
        for run, (steps, values, _) in histories.items():
            if values.dtype == object:
                chosen = np.flatnonzero([not isinstance(x, int | float | osc.Histogram) for x in values])
            else:
                chosen = np.arange(len(steps))[-1:] if values[0].size > _MAX_ELEMENTS else np.arange(0)
            if chosen.size:
                self._media[name][run] = steps[chosen].tolist(), list(values[chosen])

    def _add_media(self) -> None:
        series = [(name, run) for name, runs in self._media.items() for run in runs]
        budget, found = Budget(self._media_bytes, len(series)), {}
        # The short ones first, which leave the others what they do not need.
        for name, run in sorted(series, key=lambda key: len(self._media[key[0]][key[1]][0])):
            data, taken = stored_frames(self._chunks, *self._media[name][run], budget.share(1), budget.left)
            found[name, run] = data | {"run": run}
            budget.spend(taken)
        for name, runs in self._media.items():
            self._add("media", "media", name, chunk=self._chunks.add(packed([found[name, run] for run in runs])))

    def _add_against(self, panels: dict[str, dict[int, float]]) -> None:
        axis = ParamAxis(self._comparison)
        if not panels:
            raise ValueError(f"No series has a {self._scoring.value} value to draw against {axis.name!r}.")
        for name, scores in panels.items():
            lines = [
                {
                    "label": axis.labels[group],
                    "index": group,
                    "settings": [
                        {
                            "x": one.x,
                            "mean": one.spread.mean,
                            "bounds": one.bounds(self._comparison.band),
                            "scores": list(one.scores.items()),
                        }
                        for one in settings
                    ],
                }
                for group, settings in axis.lines(scores)
            ]
            data = {"lines": lines, "ticks": list(axis.ticks.items()), "logY": needs_log(scores)}
            data |= {"param": axis.name, "isNumeric": axis.is_numeric, "isJoined": axis.is_joined, "logX": axis.is_log}
            title = f"{self._scoring.value} {name}"
            self._add("against", "against", title, chunk=self._chunks.add(packed(data)))

    def _add(self, kind: str, section: str, title: str, **fields: object) -> None:
        self._cards.append({"kind": kind, "section": section, "title": title, "names": [title], **fields})
