"""Has a step's `GradientTape`s also give the gradients of its activations, and finds what they were scaled by."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._trackers import is_among
from oscilloscope.arrays import Array, Tree

SKIP = "Leave it out with paths=."
_AMBIGUOUS = f"differentiated for several losses that train the same weights, so it has no one gradient. {SKIP}"
_NESTED = f"differentiated inside a tf.cond, a loop or a tf.function that it arises outside of. {SKIP}"


@dataclasses.dataclass
class Gradient:
    """What is known of the gradient of one tensor. With neither `value` nor `lost`, the step computes none.

    Attributes:
        factor: What `value` is still to be multiplied by.
        lost: Why it cannot be had. It continues "it is ...".
    """

    value: Array | None = None
    factor: Array | None = None
    lost: str | None = None


class _Pass(NamedTuple):
    """One call of `tape.gradient`: the identities of its variables, and its gradients by the identity of a tensor."""

    target: Tree
    trained: frozenset[int]
    gradients: dict[int, Array] | None


class _Product(NamedTuple):
    """A loss times a constant, or divided by one. Holding `result` keeps its identity from being used again."""

    result: Array
    loss: Array
    constant: Array
    power: int
    is_loss_scale: bool = False


class Backward:
    """The backward passes of one run or trace of a step.

    Attributes:
        is_wanted: Whether gradients are asked for. If not, it only tells when a pass is under way.
        is_running: Whether one is under way, so that a layer that is called is being recomputed.
    """

    def __init__(self, is_wanted: bool, is_nested: Callable[[], bool]) -> None:
        self.is_wanted, self.is_running = is_wanted, False
        self._is_nested = is_nested
        self._watched: dict[int, Array] = {}
        self._passes: list[_Pass] = []
        self._products: dict[int, _Product] = {}
        self._tracked: list[Array] = []
        # For the output of a softmax or sigmoid, each copy of its logits that a loss took in its place.
        self._logits: dict[int, list[tuple[Array, str]]] = {}

    def hooks(self) -> Iterator[Hook]:
        yield Hook(tf.GradientTape, "gradient", self._gradient)
        if not self.is_wanted:
            return
        yield Hook(_internals.tensorflow_losses(), "_get_logits", self._get_logits)
        yield Hook(keras.metrics.Mean, "update_state", self._update_state)
        for name, power in (("__mul__", 1), ("__rmul__", 1), ("__truediv__", -1)):
            yield Hook(tf.Tensor, name, functools.partial(self._multiply, power))
        for owner, name in _internals.loss_scalers():
            yield Hook(owner, name, self._scale_loss)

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
        [(target, _, gradients)] = chosen.values()
        if gradients is None:
            return Gradient(lost=_NESTED)
        terms = [tf.convert_to_tensor(gradients[id(x)])] if id(x) in gradients else []
        for logits, kind in self._logits.get(id(x), ()):
            if id(logits) in gradients:
                terms.append(tf.math.divide_no_nan(gradients[id(logits)], x if kind == "Softmax" else x * (1 - x)))
        return Gradient(sum(terms[1:], terms[0]), self._factor(target, returned))

    def _factor(self, target: Array, returned: Sequence[Array] | None) -> Array | None:
        """Undoes all that the loss was multiplied by after the step showed it, or else only an optimizer's scale."""
        products, shown = [], [] if returned is None else [*returned, *self._tracked]
        while not (is_loss := is_among(target, shown)) and id(target) in self._products:
            products.append(self._products[id(target)])
            target = products[-1].loss
        terms = [tf.abs(tf.cast(x.constant, tf.float32)) ** -x.power for x in products if is_loss or x.is_loss_scale]
        return functools.reduce(tf.multiply, terms) if terms else None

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
        found = {key: x for key, x in zip(self._watched, more, strict=True) if x is not None}
        self._passes.append(_Pass(target, trained, found))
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

    def _update_state(self, call: Call, mean: keras.Metric, values: Array, sample_weight: Array = None) -> Tree:
        self._tracked.append(values)
        return call()

    def _multiply(self, power: int, call: Call, x: Array, y: Array) -> Array:
        result = call()
        if isinstance(result, tf.Tensor) and result.shape.rank == 0 and not self.is_running:
            if power == 1 and not _tensorflow_internals.is_on_tape(x):
                x, y = y, x
            if _tensorflow_internals.is_on_tape(x) and not _tensorflow_internals.is_on_tape(y):
                constant = tf.convert_to_tensor(y, dtype_hint=result.dtype)
                self._products[id(result)] = _Product(result, x, constant, power)
        return result

    def _scale_loss(self, call: Call, optimizer: keras.Optimizer, loss: Array) -> Array:
        result = call()
        if result is not loss and _tensorflow_internals.is_on_tape(loss):
            self._products[id(result)] = _Product(result, loss, call(optimizer, tf.constant(1.0)), 1, True)
        return result


def variables_in(tree: Tree) -> frozenset[int]:
    """Returns the identities of the TensorFlow variables in a tree, be they Keras's or not."""
    found = map(_internals.backend_variable, tf.nest.flatten(tree))
    return frozenset(id(x) for x in found if isinstance(x, tf.Variable))
