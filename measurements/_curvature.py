"""The Hessian of the loss, seen through its products with vectors."""

import math

import numpy as np

from measurements._define import Measurement, check_count
from measurements._formulas import dot, l2, safe_scale, sum_of
from measurements._layers import Layers, Paths
from measurements._objective import Objective, from_objective
from oscilloscope.arrays import Array, Tree


def _lanczos(objective: Objective, start: list[Array], keep: list[Array] | None, iterations: int) -> Array:
    """Returns the largest Ritz value of the Hessian, or of its block for the layers whose factor in `keep` is true."""
    ops = objective.ops
    dtype = start[0].dtype
    slots = ops.asarray(np.arange(iterations), "int32")

    def restricted(vector: list[Array]) -> list[Array]:
        return vector if keep is None else [ops.where(on, x, 0.0) for on, x in zip(keep, vector, strict=True)]

    # Without reorthogonalization eigenvalues get found twice, which does the largest no harm and saves the basis.
    def iterate(index: Array, carry: Tree) -> Tree:
        vector, previous, beta, alphas, betas = carry
        rest = [x - beta * p for x, p in zip(restricted(objective.hvp(vector)), previous, strict=True)]
        alpha = dot(ops, rest, vector)
        rest = [x - alpha * v for x, v in zip(rest, vector, strict=True)]
        beta = l2(ops, rest)
        # When the space is used up, stay put: a zero vector would add a false eigenvalue of zero.
        following = [ops.where(beta > 0, x / beta, v) for x, v in zip(rest, vector, strict=True)]
        here = slots == index
        return following, vector, beta, ops.where(here, alpha, alphas), ops.where(here, beta, betas)

    start = restricted(start)
    length = ops.sqrt(dot(ops, start, start))
    blank = ops.asarray(np.zeros(iterations), dtype)
    carry = ([x / length for x in start], objective.zero, ops.zeros_like(length), blank, blank)
    *_, alphas, betas = ops.loop(iterations, iterate, carry)

    below, diagonal, above = (ops.asarray(np.eye(iterations, k=k), dtype) for k in (-1, 0, 1))
    matrix = diagonal * alphas + below * betas + above * betas[:, None]
    peak = ops.max(ops.abs(matrix))
    finite, scale = ops.isfinite(peak), safe_scale(ops, peak)  # TensorFlow's solver raises on NaN.
    return ops.where(finite, ops.max(ops.eigvalsh(ops.where(finite, matrix / scale, 0.0))) * scale, math.nan)


def _sharpness(objective: Objective, layers: Layers, iterations: int, seed: int) -> Tree:
    ops, start = objective.ops, objective.random_vector(seed, 0)
    if not layers.per_layer:
        return _lanczos(objective, start, None, iterations)
    # The number of each array's block of H, or those of its rows.
    blocks, count = [], 0
    for path, x in zip(objective.paths, start, strict=True):
        own = count + np.arange(len(layers.split({path: x})), dtype=np.int32)
        blocks.append(own.reshape([-1] + [1] * (len(x.shape) - 1) if layers.splits(path) else []))
        count += len(own)
    slots = ops.asarray(np.arange(count), "int32")

    def one_layer(layer: Array, found: Array) -> Array:
        keep = [layer == ops.asarray(own) for own in blocks]
        return ops.where(slots == layer, _lanczos(objective, start, keep, iterations), found)

    found = ops.loop(count, one_layer, ops.asarray(np.zeros(count), start[0].dtype))
    return objective.by_layer(layers, found)


def sharpness(
    *,
    iterations: int = 30,
    per_layer: bool = False,
    paths: Paths = None,
    batch: str = "batch",
    seed: int = 0,
    stacked: Paths = None,
) -> Measurement:
    """Measures the largest eigenvalue of the Hessian of the loss: the most positive, not the largest in magnitude.

    Formula: λmax(H) by the Lanczos method, which approaches it from below.
    Reads: "loss_fun", "params" and "batch".
    Cost: `iterations` Hessian-vector products, each about two gradients, and with `per_layer` that for each layer.
        It holds a few copies of the parameters.

    Args:
        iterations: The number of Lanczos steps.
        per_layer: Whether to give each array's value, from its diagonal block of H.
        paths: As in `norm`. The other parameters are held fixed.
        batch: The state entry to use as the batch.
        seed: With the step, it decides the random vectors, which are the same in every framework.
        stacked: As in `norm`.
    """
    check_count(iterations, "iterations")
    check_count(seed, "seed", 0)
    layers = Layers(per_layer, paths, stacked=stacked)
    return from_objective(lambda objective: _sharpness(objective, layers, int(iterations), seed), layers, batch)


def _trace(objective: Objective, layers: Layers, probes: int, seed: int) -> Tree:
    ops = objective.ops
    scale = 2.0 ** probes.bit_length()  # Keeps the sum from overflowing where the mean would not, and is exact.

    # A stacked array keeps its first axis.
    axes = [
        tuple(range(layers.splits(path), len(x.shape))) for path, x in zip(objective.paths, objective.zero, strict=True)
    ]

    def probe(index: Array, totals: list[Array]) -> list[Array]:
        signs = [x / ops.abs(x) for x in objective.random_vector(seed, index)]
        rows = zip(totals, signs, objective.hvp(signs), axes, strict=True)
        return [total + ops.sum(z * x, own) / scale for total, z, x, own in rows]

    totals = ops.loop(probes, probe, [ops.sum(x, own) for x, own in zip(objective.zero, axes, strict=True)])
    return objective.report(layers, lambda parts: sum_of(parts) / (probes / scale), totals)


def hessian_trace(
    *,
    probes: int = 30,
    per_layer: bool = False,
    paths: Paths = None,
    batch: str = "batch",
    seed: int = 0,
    stacked: Paths = None,
) -> Measurement:
    """Estimates the Hessian's trace by Hutchinson's unbiased method. The other arguments are those of `sharpness`.

    Formula: the mean of zᵀHz over `probes` vectors z of random signs. Its variance is 2·Σᵢ≠ⱼ Hᵢⱼ² / probes.
    Reads: "loss_fun", "params" and "batch".
    Cost: `probes` Hessian-vector products, each about two gradients, with or without `per_layer`.
    """
    check_count(probes, "probes")
    check_count(seed, "seed", 0)
    layers = Layers(per_layer, paths, stacked=stacked)
    return from_objective(lambda objective: _trace(objective, layers, int(probes), seed), layers, batch)
