"""Turns the records of a log into MLflow's metric points, and tells the headline series from the crowded ones."""

import collections
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import oscilloscope as osc
from reporters._log.format import Record
from reporters._log.scan import Scan
from reporters._mlflow.keys import KeyMapper, StoreKind

# The key, the value, the time in milliseconds and the step: MLflow merges points that agree in all four.
MetricPoint = tuple[str, float, int, int]

_FITS = "A vector of up to 128 entries would fit, as would a dict of scalars, a histogram, an Image or a Table."
_MAX_FAMILY, _MAX_HEADLINE, _MAX_LAYOUTS = 16, 128, 256
_ALWAYS_HEADLINE = re.compile(r"(?i)events/.*|([^/\d]*/)?([a-z]+_)?(loss|acc|accuracy|lr|learning_rate)")


def line_digest(line: bytes) -> str:
    return hashlib.blake2b(line, digest_size=12).hexdigest()


def end_of_line(scan: Scan, digest: str | None) -> int:
    return 0 if digest is None else scan.end_of(lambda line: line_digest(line) == digest)


def count_points(record: Record) -> int:
    """Returns how many points a record gives, at most."""
    values = record["values"].values() if record["kind"] == "values" else [1.0] if record["kind"] == "event" else []
    return sum(1 if type(x) is float else len(osc.summarize_value(x)) for x in values)


def _family(key: str) -> tuple[str, int]:
    """Keys are of a family if they are equally deep in one top folder, or without a folder differ only in digits."""
    return re.sub(r"\d+", "", key.partition("/")[0]), key.count("/")


class Layout(NamedTuple):
    """The keys of a record's numbers, and the places among them of the headline series and of the crowded ones."""

    keys: tuple[str, ...]
    headline: list[int]
    crowded: list[int]


class Keys:
    """Gives each number of a log its key. A key goes to the first name that wants it, so begin at the first line.

    Attributes:
        is_crowded: For each key, in order of first appearance, whether it is one of many, as a layer's is.
    """

    def __init__(self, scan: Scan, warn: Callable[[str], None], store: StoreKind | None, arrays_from: int) -> None:
        self.is_crowded: dict[str, bool] = {}
        self._mapper, self._warn, self._arrays_from = KeyMapper(store), warn, arrays_from
        # Beside autolog, whose series of these names count epochs.
        self._by_step = str(scan.metadata.get("tags", {}).get("oscilloscope.by_step", "")).split(",")
        self._families = collections.Counter[tuple[str, int]]()
        self._headline_count = 0
        self._layouts: dict[tuple[str, ...], Layout] = {}
        self._unsupported: set[str] = set()

    def numbers(self, record: Record, end: int) -> tuple[Layout, Sequence[float]]:
        """Returns the numbers of the record whose line ends at `end`. It may fail, and then changes nothing."""
        if record["kind"] == "event":
            return self._layout([self._mapper.key_for(f"events/{record['name']}", "event")]), [float(record["step"])]
        values = record["values"]
        if not {float}.issuperset(map(type, values.values())):
            pairs = list(self._summaries(values, with_arrays=end > self._arrays_from))
            return self._layout([key for key, _ in pairs]), [number for _, number in pairs]
        if (layout := self._layouts.get(names := tuple(values))) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[names] = self._layout([key for key, _ in self._summaries(values, False)])
        return layout, list(values.values())

    def _layout(self, keys: list[str]) -> Layout:
        is_crowded = self.is_crowded
        new = [key for key in keys if key not in is_crowded]
        self._families.update(map(_family, new))
        for key in new:
            is_one_of_many = self._families[_family(key)] > _MAX_FAMILY or self._headline_count >= _MAX_HEADLINE
            is_crowded[key] = is_one_of_many and not _ALWAYS_HEADLINE.fullmatch(key)
            self._headline_count += not is_crowded[key]
        places: tuple[list[int], list[int]] = [], []
        for place, key in enumerate(keys):
            places[is_crowded[key]].append(place)
        return Layout(tuple(keys), *places)

    def _summaries(self, values: Record, with_arrays: bool) -> Iterator[tuple[str, float]]:
        for name, value in values.items():
            if not with_arrays and isinstance(value, np.ndarray):
                continue
            name = f"step/{name}" if name in self._by_step else name
            summary = {"": value} if type(value) is float else osc.summarize_value(value)
            for statistic, number in summary.items():
                key = (f"{name}/{statistic}", type(value).__name__.lower()) if statistic else (name,)
                yield self._mapper.key_for(*key), number
            if not summary and isinstance(value, np.ndarray) and name not in self._unsupported:
                self._unsupported.add(name)
                what = f"an array of shape {value.shape}"
                self._warn(f"MLflow cannot hold {name!r}, which is {what}. It is in the log only. {_FITS}")


class Stamps:
    """Makes points of numbers, so that of two at one step MLflow shows the later."""

    def __init__(self) -> None:
        self._last: dict[str, MetricPoint] = {}

    def points(self, record: Record, numbers: Iterable[tuple[str, float]]) -> list[MetricPoint]:
        step, milliseconds, points = record["step"], int(record["time"] * 1000), []
        for key, number in numbers:
            at, last = milliseconds, self._last.get(key)
            if last is not None and last[3] == step:
                if last[1].hex() == number.hex():
                    continue  # A final measurement often repeats the last periodic one.
                at = max(at, last[2] + 1)  # Of two in one millisecond, MLflow would show the greater, not the later.
            points.append(point := (key, number, at, step))
            self._last[key] = point
        return points
