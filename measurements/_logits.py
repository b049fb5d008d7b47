"""The logits of attention and of the output, whose growth comes before many divergences."""

import functools
import math
import numbers
from collections.abc import Callable

import oscilloscope as osc
from measurements._define import Measurement, check_flag, jit_formula
from measurements._formulas import is_above, norm_and_scale
from measurements._health import merge_rms, value
from measurements._layers import Layers, Paths, is_float
from measurements._parts import Mergeable, merge_mean, pack_summary
from measurements._reduction import has_factors, merged, summaries, summarized, unless_skipped
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree

Mask = str | Measurement | None
# Half of the mildest constant in use for masking, BERT's −10,000, which is added to a logit.
_MASKED_BELOW = -5e3


def _softmax(ops: Ops, logits: Array, top: Array) -> tuple[Array, Array, Array]:
    """Returns the logits less their row's largest, the exponentials of those, and each row's sum of these."""
    shifted = logits - top[..., None]
    weights = ops.exp(shifted)
    return shifted, weights, ops.sum(weights, -1)


def _entropies(ops: Ops, logits: Array, top: Array) -> Array:
    shifted, weights, total = _softmax(ops, logits, top)
    return ops.log(total) - ops.sum(weights * ops.where(weights > 0, shifted, weights), -1) / total


def _log_sums(ops: Ops, logits: Array, top: Array) -> Array:
    return ops.where(ops.isfinite(top), ops.log(_softmax(ops, logits, top)[2]) + top, top)


def _mean_of(rows: Callable[[Ops, Array, Array], Array]) -> Mergeable:
    def summarize(ops: Ops, logits: Array, top: Array, counts: Array) -> Array:
        values = rows(ops, logits, top)
        return pack_summary(ops, ops.sum(ops.where(counts, values, ops.zeros_like(values))), ops.count([counts]))

    return Mergeable(summarize, merge_mean)


def _summarize_largest(ops: Ops, _: Array, top: Array, counts: Array) -> Array:
    return pack_summary(ops, ops.max(ops.where(counts, top, _lowest(ops, top))), ops.count([counts]))


def _merge_largest(ops: Ops, _: Array, tops: Array, rows: Array) -> Array:
    top = ops.max(ops.where(rows > 0, tops, _lowest(ops, tops)), -1)
    return ops.where(top == -math.inf, top * 0, top)  # Of no logits, as their mean is, it is NaN.


def _lowest(ops: Ops, like: Array) -> Array:
    return ops.asarray(-math.inf, like.dtype)


def _check_mask(mask: Array, logits: Array) -> None:
    ours, theirs = tuple(mask.shape), tuple(logits.shape)
    if len(ours) != len(theirs) or any(
        a not in (1, None, b) and b is not None for a, b in zip(ours, theirs, strict=True)
    ):
        raise ValueError(
            f"The mask has the shape {ours}, and the logits {theirs}. Give it as many axes, each as long or of "
            'length 1, as in mask=lambda state: state["batch/mask"][:, None, None, :].'
        )


def _of_logits(
    statistic: Mergeable, key: str, layers: Layers, mask: Mask, causal: bool, masked_below: float
) -> Measurement:
    """`statistic.summarize` gets the masked logits, each row's largest, and which rows count."""
    check_flag(causal, "causal")
    if isinstance(masked_below, bool) or not isinstance(masked_below, numbers.Real) or not masked_below < 0:
        raise ValueError(f"`masked_below` must be a negative number, not {masked_below!r}.")
    if mask is not None and not isinstance(mask, str) and not callable(mask):
        raise TypeError(f"`mask` must name a state entry or be a function of the state, not a {type(mask).__name__}.")

    def summarize(ops: Ops, x: Array, allowed: Array = None) -> Array:
        if not is_float(x) or len(x.shape) < 1 + causal or (causal and len({*x.shape[-2:]} - {None}) > 1):
            wanted = "floats with the axes (..., queries, keys), as many of each" if causal else "an array of floats"
            raise ValueError(
                f"Logits must be {wanted}, but {key!r} has {x.dtype.name} of shape {tuple(x.shape)}. Choose the logits "
                "with `paths`" + (", or give a `mask`." if causal else ".")
            )
        [logits] = ops.floats([x])
        if allowed is not None:
            _check_mask(allowed, logits)
            logits = ops.where(allowed, logits, _lowest(ops, logits))
        if causal:
            positions = ops.arange(ops.size(logits, -1))
            logits = ops.where(positions[:, None] >= positions, logits, _lowest(ops, logits))
        top = ops.max(logits, -1)
        return statistic.summarize(ops, logits, top, is_above(top, masked_below))  # NaN counts, so that it shows.

    finish = merged(layers, statistic.merge)
    if mask is None:
        return summarized(key, layers, summarize, finish, not has_factors(key))
    read_mask = value(mask) if isinstance(mask, str) else mask

    @jit_formula
    def with_mask(ops: Ops, found: dict[str, Array], given: Array) -> Tree:
        may_be_added, given = is_float(given), ops.asarray(given, "float32")
        # A mask that is added to the logits has 0 where it allows, and so only zeros for a batch with no padding.
        is_added = (ops.max(-given) > 0) | ((ops.max(given) == 0) & may_be_added)
        allowed = ops.where(is_added, given > _MASKED_BELOW, given > 0)
        groups = summaries(ops, functools.partial(summarize, allowed=allowed), layers, found)
        return finish(groups, layers.split(found), {})

    def measure(state: osc.State) -> Tree:
        found, given = layers.select(state[key], key), read_mask(state)
        if not arrays.is_numeric(given):
            raise TypeError(f"The mask must be one array, not a {type(given).__name__}.")
        return with_mask(found, given)

    return unless_skipped(key, layers, measure)


def max_attention_logit(
    key: str,
    per_layer: bool = False,
    *,
    mask: Mask = None,
    causal: bool = False,
    masked_below: float = _MASKED_BELOW,
    paths: Paths = None,
    stacked: Paths = None,
) -> Measurement:
    """Measures the largest input of attention's softmax (Wortsman et al., 2023). Other arguments are those of `norm`.

    Logits that are tapped after masking, with −inf or a large negative number, need neither `mask` nor `causal`.

    Formula: the largest logit that is not masked, or NaN if all are.
    Reads: `key`, such as "activations/attention_logits": arrays with the axes (..., queries, keys).
    Cost: one pass over the logits. With a `mask`, the step keeps them whole.

    Args:
        mask: A state entry or a function of the state: true or 1 where a query may attend. It has as many axes as the
            logits, each as long or of length 1. Floats with no positive entry are taken as a mask that is added.
        causal: Whether a query attends only to keys up to its own position.
        masked_below: A query whose logits are all at or below this is fully masked, as padding is, and is left out.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _of_logits(Mergeable(_summarize_largest, _merge_largest), key, layers, mask, causal, masked_below)


def attention_entropy(
    key: str,
    per_layer: bool = False,
    *,
    mask: Mask = None,
    causal: bool = False,
    masked_below: float = _MASKED_BELOW,
    paths: Paths = None,
    stacked: Paths = None,
) -> Measurement:
    """Measures attention's mean entropy, in nats, from its logits. The arguments are those of `max_attention_logit`.

    Formula: the mean over examples, heads and queries that are not fully masked of −Σₖ pₖ ln pₖ, where p is the softmax
        over the keys that are not masked.
    Reads: `key`.
    Cost: about one more softmax. With a `mask`, the step keeps the logits whole.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _of_logits(_mean_of(_entropies), key, layers, mask, causal, masked_below)


def attention_logit_rms(
    key: str,
    per_layer: bool = False,
    *,
    mask: Mask = None,
    causal: bool = False,
    masked_below: float = _MASKED_BELOW,
    paths: Paths = None,
    stacked: Paths = None,
) -> Measurement:
    """Measures the RMS of the attention logits that are not masked. The arguments are those of `max_attention_logit`.

    Formula: √(Σx²/n) over the n logits that are not masked. One counts as masked if it is at or below both
        `masked_below` and −10 times the largest, so logits that have grown beyond `masked_below` still count.
    Reads: `key`.
    Cost: two passes over the logits. With a `mask`, the step keeps them whole.
    """

    def summarize(ops: Ops, logits: Array, top: Array, _: Array) -> Array:
        counts = is_above(logits, masked_below) | (logits > -10 * ops.maximum(ops.max(top), 0.0))
        kept = ops.where(counts, logits, ops.zeros_like(logits))
        return pack_summary(ops, *norm_and_scale(ops, [kept]), ops.count([counts]))

    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _of_logits(Mergeable(summarize, merge_rms), key, layers, mask, causal, masked_below)


def log_z(
    key: str, per_layer: bool = False, *, mask: Mask = None, paths: Paths = None, stacked: Paths = None
) -> Measurement:
    """Measures the logarithm of the output softmax's denominator. The arguments are those of `max_attention_logit`.

    Formula: the mean over examples and positions of ln Σₖ exp(yₖ), for logits y along the last axis. Rows that `mask`
        leaves nothing of, such as padding, do not count.
    Reads: `key`, such as "activations/logits".
    Cost: about one more softmax. With a `mask`, the step keeps the logits whole.
    """
    layers = Layers(per_layer, paths, relative=True, stacked=stacked)
    return _of_logits(_mean_of(_log_sums), key, layers, mask, False, -math.inf)
