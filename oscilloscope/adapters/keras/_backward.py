"""Has a step's `GradientTape`s also give the gradients of its activations."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._flow import Flow, product
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._loss_scales import LossScales
from oscilloscope.adapters.keras._shares import Part, Share, Shares
from oscilloscope.arrays import Array, Tree

SKIP = "Leave it out with paths=."
_AMBIGUOUS = f"differentiated for several losses that train the same weights, so it has no one gradient. {SKIP}"
_NESTED = f"differentiated inside a tf.cond, a loop or a tf.function that it arises outside of. {SKIP}"
_UNKNOWN_SHARE = (
    "the gradient of one of several micro-batches, whose share in the update is unknown. Give the optimizer a sum or "
    "a weighted mean of the tapes' gradients, and clip only that; or return that sum or mean of their losses."
)


@dataclasses.dataclass
class Gradient:
    """What is known of the gradient of one tensor. With neither `value` nor `lost`, the step computes none.

    Attributes:
        factor: What `value` is still to be multiplied by.
        lost: Why it cannot be had. It continues "it is ...".
        part: The index of its backward pass among the step's parts, until its share is settled.
        onward: For one of an inner function, the factor that goes with the gradients that this returns, if it does.
        is_open: Whether that function leaves it to its caller to apply them.
    """

    value: Array | None = None
    factor: Array | None = None
    lost: str | None = None
    part: int | None = None
    onward: Array | None = None
    is_open: bool = False


class Unapplied(NamedTuple):
    """What the caller of an inner function needs to know of its backward passes.

    Attributes:
        trained: The identities of the variables whose gradients it has taken and not applied.
        results: Which of its flat results are those gradients.
        has_updates: Whether it updates any weights.
    """

    trained: frozenset[int]
    results: frozenset[int]
    has_updates: bool


class _Pass(NamedTuple):
    """One call of `tape.gradient`: the identities of its variables, and its gradients by the identity of a tensor."""

    target: Tree
    trained: frozenset[int]
    gradients: dict[int, Array] | None
    part: int | None = None


class Backward:
    """The backward passes of one run or trace of a step.

    Attributes:
        is_wanted: Whether gradients are asked for. If not, it only tells when a pass is under way.
        flow: The step's operations, outside its backward passes and optimizers.
        is_running: Whether one is under way, so that a layer that is called is being recomputed.
    """

    def __init__(self, is_wanted: bool, is_nested: Callable[[], bool]) -> None:
        self.is_wanted, self.is_running = is_wanted, False
        self._is_nested = is_nested
        self._watched: dict[int, Array] = {}
        self._passes: list[_Pass] = []
        self._scales = LossScales(lambda: self.is_running or is_nested())
        self.flow: Flow = Flow(lambda: self.is_running or self._shares.thread.is_applying or is_nested())
        self._shares = Shares(self.flow, is_nested)
        # For the output of a softmax or sigmoid, each copy of its logits that a loss took in its place.
        self._logits: dict[int, list[tuple[Array, str]]] = {}

    def hooks(self, replica: int | None) -> Iterator[Hook]:
        """Returns the hooks for this thread, which runs that replica."""
        self._shares.thread.replica = replica
        yield Hook(tf.GradientTape, "gradient", self._gradient)
        if not self.is_wanted:
            return
        yield Hook(_internals.tensorflow_losses(), "_get_logits", self._get_logits)
        yield from self._scales.hooks()
        yield from self._shares.hooks()

    def watch(self, x: Array) -> bool:
        """Asks for a tensor's gradient. If no tape has recorded it, a tape would give only a part of that."""
        if is_recorded := self.is_wanted and _tensorflow_internals.is_on_tape(x):
            self._watched[id(x)] = x
        return is_recorded

    def gradient(self, x: Array, weights: frozenset[int], returned: Sequence[Array] | None) -> Gradient:
        """Returns the gradient of a tensor, preferably of the loss that trains these weights.

        `returned` is what the step shows, among which may be its loss; None where that is only one replica's.
        """
        if id(x) not in self._watched:
            return Gradient()
        tensors = [x, *(logits for logits, _ in self._logits.get(id(x), ()))]
        reaching = [
            one for one in self._passes if one.gradients is None or any(id(y) in one.gradients for y in tensors)
        ]
        chosen = {id(one.target): one for one in [one for one in reaching if one.trained & weights] or reaching}
        if len(chosen) != 1:
            return Gradient(lost=_AMBIGUOUS if chosen else None)
        [(target, _, gradients, part)] = chosen.values()
        if gradients is None:
            return Gradient(lost=_NESTED)
        terms = [tf.convert_to_tensor(gradients[id(x)])] if id(x) in gradients else []
        for logits, kind in self._logits.get(id(x), ()):
            if id(logits) in gradients:
                terms.append(tf.math.divide_no_nan(gradients[id(logits)], x if kind == "Softmax" else x * (1 - x)))
        return Gradient(sum(terms[1:], terms[0]), self._scales.factor(target, returned), part=part)

    def settle(
        self, gradients: list[Gradient], returned: Sequence[Array] | None, reported: Tree, outputs: Tree
    ) -> None:
        """Multiplies the factor of each gradient by its share in the update, once the step has ended.

        Args:
            returned: As for `gradient`.
            reported: What the step itself gives as the gradients of its weights.
            outputs: What it returns, if it is an inner function.
        """
        shares, shown = self._shares, self._scales.shown(returned)
        if not shares.parts:
            return
        shares.end(reported)

        @functools.cache
        def share_of(part: Part) -> tuple[Share | bool, Array | None, Array | None]:
            share, terms = shares.of(part, shown), shares.in_gradients(part, outputs)
            factor = product(share.terms) if isinstance(share, Share) else None
            return share, factor, None if terms is None else product(terms, tf.constant(1.0))

        for x in gradients:
            if x.part is None or x.value is None:
                continue
            part = shares.parts[x.part]
            share, factor, onward = share_of(part)
            # The factor of an inner function's gradient leads to its results, where this step's begins.
            inner = x.onward if x.is_open else None
            if isinstance(share, Share):
                x.factor = _times(factor, x.factor if share.by_loss and x.is_open else inner)
            elif share and onward is not None:
                x.factor = _times(onward, inner)
            elif share:
                x.value, x.lost = None, _UNKNOWN_SHARE
            x.onward = None if onward is None else _times(onward, inner)
            x.part, x.is_open = None, shares.is_open(part)

    def unapplied(self, outputs: Tree) -> Unapplied:
        """Describes an inner function, given its results, after `settle`."""
        shares = self._shares
        parts = list(filter(shares.is_open, shares.parts))
        results = (i for i, x in enumerate(tf.nest.flatten(outputs)) if any(shares.held_by(x, one) for one in parts))
        return Unapplied(frozenset().union(*(x.trained for x in parts)), frozenset(results), shares.has_updates)

    def note_call(self, inner: Unapplied, outputs: Tree, gradients: list[Gradient]) -> None:
        """Makes a part of the passes that a call of an inner function has left unapplied."""
        if inner.has_updates:
            self._shares.note_update()
        if not inner.trained or self._is_nested():
            return
        flat = list(enumerate(tf.nest.flatten(outputs)))
        scalars = [x for i, x in flat if i not in inner.results and isinstance(x, tf.Tensor) and x.shape.rank == 0]
        losses = [x for x in scalars if x.dtype.is_floating]
        for x in gradients:
            x.part = len(self._shares.parts) if x.is_open else None
        own = [x for i, x in flat if i in inner.results]
        self._shares.add(inner.trained, own, [(losses[0], ())] if len(losses) == 1 else [])

    def _gradient(
        self,
        call: Call,
        tape: tf.GradientTape,
        target: Tree,
        sources: Tree,
        output_gradients: Tree = None,
        unconnected_gradients: object = tf.UnconnectedGradients.NONE,
    ) -> Tree:
        if self.is_running:
            return call()
        self.is_running = True
        try:
            # A gradient of anything but weights, as for a penalty, is part of the model.
            if not (self._watched and (trained := variables_in(sources))):
                return call()
            if self._is_nested():
                self._passes.append(_Pass(target, trained, None))
                return call()
            own, more = call(tape, target, (sources, list(self._watched.values())), output_gradients)
        finally:
            self.is_running = False
        self._scales.follow(own)
        found = {key: x for key, x in zip(self._watched, more, strict=True) if x is not None}
        self._passes.append(_Pass(target, trained, found, len(self._shares.parts)))
        self._shares.add(trained, own, self._scales.losses(target))
        if tf.UnconnectedGradients(unconnected_gradients) is tf.UnconnectedGradients.NONE:
            return own
        return tf.nest.map_structure(lambda source, x: tf.zeros_like(source) if x is None else x, sources, own)

    def _get_logits(self, call: Call, output: Array, from_logits: bool, op_type: str, fn_name: str) -> Tree:
        """A cross-entropy goes back to the logits, so the gradient of the probabilities has to come from theirs."""
        logits, from_logits = call()
        if logits is not output and id(output) in self._watched and not self._is_nested():
            self.watch(logits := tf.identity(logits))
            self._logits.setdefault(id(output), []).append((logits, op_type))
        return logits, from_logits


def _times(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a * b


def variables_in(tree: Tree) -> frozenset[int]:
    """Returns the identities of the TensorFlow variables in a tree, be they Keras's or not."""
    found = map(_internals.backend_variable, tf.nest.flatten(tree))
    return frozenset(id(x) for x in found if isinstance(x, tf.Variable))
