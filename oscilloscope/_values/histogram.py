"""The histogram value."""

import dataclasses
from typing import Any

import numpy as np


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

    counts: Any
    edges: Any
    nonfinite: Any = 0
    mean: Any = None
    std: Any = None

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
