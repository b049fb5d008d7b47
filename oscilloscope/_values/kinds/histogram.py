"""Histograms."""

import dataclasses

import numpy as np

from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.contract import Json, Kind, Value
from oscilloscope._values.kinds.number import NUMBER
from oscilloscope.arrays import Array, is_array


@dataclasses.dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of values in adjoining bins, as `Histogram(*numpy.histogram(x))` gives.

    Attributes:
        counts: How many finite values fell in each of n bins.
        edges: The n + 1 ascending bounds of the bins.
        nonfinite: How many values were NaN or infinite, and so are in no bin.
        mean: The mean of the finite values, if known.
        std: Their standard deviation, if known.
    """

    counts: Array
    edges: Array
    nonfinite: Array = 0
    mean: Array = None
    std: Array = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Histogram) and all(
            a is b if a is None or b is None else np.array_equal(a, b, equal_nan=True)
            for a, b in zip(vars(self).values(), vars(other).values(), strict=True)
        )

    def summary(self) -> dict[str, float]:
        """Scalars for stores that hold nothing else: `count`, `nonfinite`, `min`, `max`, `mean` and `std`.

        `min` and `max` are the outer edges of the occupied bins. What is not known is left out, not estimated.
        """
        counts, edges = np.asarray(self.counts), np.asarray(self.edges)
        summary = {"count": float(counts.sum()), "nonfinite": float(self.nonfinite)}
        occupied = np.flatnonzero(counts)
        if occupied.size:
            summary |= {"min": float(edges[occupied[0]]), "max": float(edges[occupied[-1] + 1])}
            summary |= {key: float(x) for key, x in (("mean", self.mean), ("std", self.std)) if x is not None}
        return summary


class HistogramKind(Kind):
    host_type = Histogram
    tag = "$histogram"

    def check(self, name: str, value: Histogram) -> Histogram:
        fields = {key: _check_field(name, x) for key, x in vars(value).items()}
        shapes = [tuple(getattr(x, "shape", ())) for x in fields.values()]
        counts, edges, *scalars = shapes
        numeric = all(x is None or isinstance(x, int | float) or is_array(x) for x in fields.values())
        if len(counts) != 1 or edges != (counts[0] + 1,) or any(scalars) or not numeric:
            raise ValueError(
                f"The histogram {name!r} needs n counts, n + 1 edges and scalars; its shapes are {shapes}."
            )
        return Histogram(**fields)

    def encode(self, value: Histogram) -> Json:
        kinds = {key: ARRAY if isinstance(x, np.ndarray) else NUMBER for key, x in vars(value).items()}
        return {self.tag: {key: x if x is None else kinds[key].encode(x) for key, x in vars(value).items()}}

    def decode(self, data: dict[str, Json]) -> Histogram:
        fields = dict(data[self.tag])
        counts, edges = ARRAY.decode(fields.pop("counts")), ARRAY.decode(fields.pop("edges"))
        histogram = Histogram(
            counts, edges, **{k: NUMBER.decode(x) if type(x) is dict else x for k, x in fields.items()}
        )
        if edges.shape != (counts.size + 1,):
            raise ValueError("A histogram needs n counts and n + 1 edges.")
        statistics = [histogram.nonfinite, *(x for x in (histogram.mean, histogram.std) if x is not None)]
        if not all(map(NUMBER.recognizes, statistics)):
            raise ValueError("A histogram's statistics must be numbers.")
        return histogram

    def summarize(self, value: Histogram) -> dict[str, float]:
        return value.summary()


def _check_field(name: str, x: Value) -> Value:
    return ARRAY.check(name, x) if ARRAY.recognizes(x) else NUMBER.check(name, x) if NUMBER.recognizes(x) else x


HISTOGRAM = HistogramKind()
