"""How the gradients gᵢ of a batch's B examples scatter about their mean g.

gᵢ is the gradient of `loss_fun` on a batch that holds example i alone.
"""

import math
from collections.abc import Callable

import numpy as np

from measurements._batches import example_count
from measurements._define import Measurement, check_count
from measurements._formulas import cast_count, dot, is_above, largest, safe_scale, sum_of
from measurements._layers import Layers, Paths
from measurements._objective import Objective, from_objective
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree


class _ExampleGradients:
    """Computes sums over the examples' gradients, of which at most `chunk_size` exist at a time.

    Attributes:
        count: B, as a float.
        mean: g. Like every gradient here it is divided by a scale near its size, which cancels in each statistic and
            keeps the squares in range. With `by_entry`, each entry has its own scale.
    """

    def __init__(self, objective: Objective, layers: Layers, chunk_size: int, by_entry: bool) -> None:
        self.ops = ops = objective.ops
        self.objective = objective
        self.layers = layers
        found = arrays.leaves(objective.batch, strict=True)
        self._size = example_count(found, "Per-example gradients need one row for each example.")
        self._chunk = max(1, min(chunk_size, self._size)) if isinstance(self._size, int) else chunk_size
        self.count = cast_count(ops, self._size, objective.zero[0])
        # A pass of its own: subtracting g from sums of squares afterwards would lose a small scatter to rounding.
        mean = [total / self.count for total in self._total(lambda gradient: gradient, objective.zero)]
        sizes = [ops.abs(x) if by_entry else ops.max(ops.abs(x)) for x in mean]
        if not by_entry and not layers.per_layer:
            sizes = [largest(ops, sizes)] * len(sizes)
        self._scales = [safe_scale(ops, size) for size in sizes]
        self.mean = [x / scale for x, scale in zip(mean, self._scales, strict=True)]

    def _total(self, term: Callable[[list[Array]], list[Array]], zero: list[Array]) -> list[Array]:
        ops, batch = self.ops, self.objective.batch
        size, known = ops.asarray(self._size, "int32"), self._size if isinstance(self._size, int) else None

        def has_rows(x: Array) -> bool:
            """Random keys are split among the examples only if there is one for each."""
            return bool(arrays.example_arrays(x)) and x.shape[0] in (None, known)

        def of_example(row: Array) -> list[Array]:
            is_real = row < size  # The last chunk is filled up with repeats of row 0, which do not count.
            rows = ops.where(is_real, row, 0)[None]
            example = arrays.map_arrays(lambda x: ops.take(x, rows) if has_rows(x) else x, batch)
            return [ops.where(is_real, x, 0.0) for x in term(self.objective.gradient(example))]

        def add_chunk(index: Array, totals: list[Array]) -> list[Array]:
            terms = ops.vmap(of_example, index * self._chunk + ops.asarray(np.arange(self._chunk), "int32"))
            return [total + ops.sum(x, 0) for total, x in zip(totals, terms, strict=True)]

        totals: list[Array] = ops.loop((self._size + self._chunk - 1) // self._chunk, add_chunk, zero)
        return totals

    def _deviation(self, gradient: list[Array]) -> list[Array]:
        return [x / scale - mean for x, scale, mean in zip(gradient, self._scales, self.mean, strict=True)]

    def variances(self) -> list[Array]:
        """Returns Σᵢ(gᵢ − g)² / (B − 1), entry by entry."""
        totals = self._total(lambda gradient: [x * x for x in self._deviation(gradient)], self.objective.zero)
        return [total / (self.count - 1) for total in totals]

    def relative_error(self, part: Callable[[list[Array], list[Array]], list[Array]]) -> Tree:
        """Returns √(Σᵢ‖part(gᵢ − g, g)‖² / (B(B − 1))) / ‖g‖."""
        ops, report = self.ops, self.objective.report

        def squared(deviation: list[Array], mean: list[Array]) -> Array:
            kept = part(deviation, mean)
            return dot(ops, kept, kept) / dot(ops, mean, mean)

        def term(gradient: list[Array]) -> list[Array]:
            found = arrays.leaves(report(self.layers, squared, self._deviation(gradient), self.mean))
            return [ops.stack([found[name] for name in names])]

        names = self.objective.layer_names(self.layers) if self.layers.per_layer else [""]
        [totals] = self._total(term, [ops.asarray(np.zeros(len(names)), self.count.dtype)])
        results = ops.sqrt(totals / self.count / (self.count - 1))
        return self.objective.by_layer(self.layers, results) if self.layers.per_layer else results[0]

    def along(self, deviation: list[Array], mean: list[Array]) -> list[Array]:
        share = dot(self.ops, deviation, mean) / dot(self.ops, mean, mean)
        return [share * x for x in mean]

    def across(self, deviation: list[Array], mean: list[Array]) -> list[Array]:
        return [x - y for x, y in zip(deviation, self.along(deviation, mean), strict=True)]


def _measurement(
    formula: Callable[[_ExampleGradients], Tree],
    chunk_size: int,
    per_layer: bool,
    paths: Paths,
    stacked: Paths,
    batch: str,
    by_entry: bool = False,
) -> Measurement:
    check_count(chunk_size, "chunk_size")
    layers = Layers(per_layer, paths, stacked=stacked)
    return from_objective(
        lambda objective: formula(_ExampleGradients(objective, layers, int(chunk_size), by_entry)), layers, batch
    )


def norm_test(
    *, chunk_size: int = 32, per_layer: bool = False, paths: Paths = None, batch: str = "batch", stacked: Paths = None
) -> Measurement:
    """Measures the standard error of the batch gradient, relative to its length (Byrd et al., 2012).

    Formula: √(Σᵢ‖gᵢ − g‖² / (B(B − 1))) / ‖g‖, for the gradients gᵢ of B examples and their mean g.
    Reads: "loss_fun", "params" and "batch".
    Cost: every example's gradient twice, with `chunk_size` of them in memory at a time.

    Args:
        chunk_size: How many examples to differentiate at once.
        per_layer: Whether to give a value for each array, from its part of the gradients.
        paths: As in `norm`. The other parameters are held fixed.
        batch: The state entry to use as the batch. A batch of one example gives NaN.
        stacked: As in `norm`.
    """
    return _measurement(
        lambda g: g.relative_error(lambda deviation, _: deviation), chunk_size, per_layer, paths, stacked, batch
    )


def inner_product_test(
    *, chunk_size: int = 32, per_layer: bool = False, paths: Paths = None, batch: str = "batch", stacked: Paths = None
) -> Measurement:
    """Measures the part of `norm_test` along the gradient (Bollapragada et al., 2018), with the same arguments.

    Formula: √(Σᵢ(gᵢ·g / ‖g‖² − 1)² / (B(B − 1))).
    Reads: "loss_fun", "params" and "batch".
    Cost: that of `norm_test`.
    """
    return _measurement(lambda g: g.relative_error(g.along), chunk_size, per_layer, paths, stacked, batch)


def orthogonality_test(
    *, chunk_size: int = 32, per_layer: bool = False, paths: Paths = None, batch: str = "batch", stacked: Paths = None
) -> Measurement:
    """Measures the part of `norm_test` across the gradient (Bollapragada et al., 2018), with the same arguments.

    Formula: √(Σᵢ‖gᵢ − (gᵢ·g / ‖g‖²) g‖² / (B(B − 1))) / ‖g‖.
    Reads: "loss_fun", "params" and "batch".
    Cost: that of `norm_test`.
    """
    return _measurement(lambda g: g.relative_error(g.across), chunk_size, per_layer, paths, stacked, batch)


def _noise_scale(gradients: _ExampleGradients, debias: bool) -> Tree:
    ops = gradients.ops

    def ratio(mean: list[Array], variances: list[Array]) -> Array:
        noise, signal = sum_of(map(ops.sum, variances)), dot(ops, mean, mean)
        if debias:
            signal = signal - noise / gradients.count
        return ops.where(signal < 0, math.inf, noise / signal)

    return gradients.objective.report(gradients.layers, ratio, gradients.mean, gradients.variances())


def gradient_noise_scale(
    *,
    debias: bool = True,
    chunk_size: int = 32,
    per_layer: bool = False,
    paths: Paths = None,
    batch: str = "batch",
    stacked: Paths = None,
) -> Measurement:
    """Measures the batch size at which the gradient's noise equals its signal (McCandlish et al., 2018).

    Formula: S / (‖g‖² − S/B), where S = Σᵢ‖gᵢ − g‖² / (B − 1). It is inf where the batch is too small to show any
        signal. Without `debias` it is S / ‖g‖², which stays finite but understates scales near B and above.
    Reads: "loss_fun", "params" and "batch".
    Cost: that of `norm_test`, whose other arguments it takes.
    """
    return _measurement(lambda g: _noise_scale(g, debias), chunk_size, per_layer, paths, stacked, batch)


def _snr(gradients: _ExampleGradients) -> Tree:
    ops = gradients.ops

    def mean_ratio(mean: list[Array], variances: list[Array]) -> Array:
        pairs = list(zip(mean, variances, strict=True))
        # A spread this small is rounding, as where weight decay alone acts. A NaN is kept, so that it shows.
        varies = [is_above(variance, 1e-10 * x * x) for x, variance in pairs]
        total = sum_of(ops.sum(ops.where(on, x * x / v, 0.0)) for on, (x, v) in zip(varies, pairs, strict=True))
        return total / ops.asarray(ops.count(varies), total.dtype)

    return gradients.objective.report(gradients.layers, mean_ratio, gradients.mean, gradients.variances())


def gradient_snr(
    *, chunk_size: int = 32, per_layer: bool = False, paths: Paths = None, batch: str = "batch", stacked: Paths = None
) -> Measurement:
    """Measures the gradient's signal-to-noise ratio (Liu et al., 2020), averaged over the parameters.

    Formula: the mean over entries j of gⱼ² / sⱼ², where sⱼ² = Σᵢ(gᵢⱼ − gⱼ)² / (B − 1). Entries on which all examples
        agree, such as unused rows of an embedding, are left out.
    Reads: "loss_fun", "params" and "batch".
    Cost: that of `norm_test`, whose arguments it takes.
    """
    return _measurement(_snr, chunk_size, per_layer, paths, stacked, batch, by_entry=True)
