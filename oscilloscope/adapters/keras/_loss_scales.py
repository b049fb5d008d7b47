"""Finds what a TensorFlow step multiplies its loss by before it differentiates that."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._flow import Term, size_key
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._tensorflow_internals import is_on_tape
from oscilloscope.adapters.keras._trackers import is_among
from oscilloscope.arrays import Array, Tree


class _Product(NamedTuple):
    """A loss times a scalar, or divided by one. Holding `result` keeps its identity from being used again.

    Attributes:
        power: That of the scalar, or 0 for a cast, which has none.
        is_constant: False if the scalar is on the tape too, so that it may be either a loss or a trainable variable.
    """

    result: Array
    loss: Array
    scalar: Array
    power: int
    is_constant: bool = True
    is_loss_scale: bool = False


class LossScales:
    """Follows the products of scalars in one run or trace of a step, except while `is_paused`."""

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self._is_paused = is_paused
        self._products: dict[int, list[_Product]] = {}
        self._tracked: list[Array] = []
        self._gradients: dict[int, Array] = {}
        # What the gradients of the weights are divided and multiplied by, and each quotient with its divisor.
        self._divisors: list[Array] = []
        self._multipliers: list[Array] = []
        self._quotients: list[tuple[Array, Array]] = []

    def hooks(self) -> Iterator[Hook]:
        yield Hook(keras.metrics.Mean, "update_state", self._update_state)
        kernels = _tensorflow_internals.math_kernels()
        yield Hook(kernels, "mul", functools.partial(self._multiply, 1))
        yield Hook(kernels, "real_div", functools.partial(self._multiply, -1))
        yield Hook(kernels, "cast", self._cast)
        for owner, name in _internals.loss_scalers():
            yield Hook(owner, name, self._scale_loss)

    def follow(self, gradients: Tree) -> None:
        """Says that these are gradients of weights."""
        self._gradients |= {id(x): x for x in tf.nest.flatten(gradients, expand_composites=True) if x is not None}

    def factor(self, target: Array, returned: Sequence[Array] | None) -> Array | None:
        """Returns what undoes the scaling of a tape's target, or None if there is none.

        That is all that the loss was multiplied by after the step showed it. If it shows none, it is what an optimizer
        scaled it by, or the step divides the gradients by again.
        """
        products, shown = list[_Product](), self.shown(returned)
        while not (is_shown := is_among(target, shown)):
            if (product := self._product(target)) is None:
                break
            products.append(product)
            target = product.loss
        scales = [x for x in products if x.power and (is_shown or x.is_loss_scale or self._is_undone(x))]
        terms = [tf.abs(tf.cast(x.scalar, tf.float32)) ** -x.power for x in scales]
        return functools.reduce(tf.multiply, terms) if terms else None

    def shown(self, returned: Sequence[Array] | None) -> list[Array]:
        return [] if returned is None else [*returned, *self._tracked]

    def losses(self, target: Array) -> list[tuple[Array, tuple[Term, ...]]]:
        """Returns a target and the losses that it is a multiple of, each with what undoes the multiplying."""
        found: list[tuple[Array, tuple[Term, ...]]] = [(target, ())]
        while (product := self._product(found[-1][0])) is not None:
            undoing = [Term(product.scalar, -product.power)] if product.power else []
            found.append((product.loss, (*found[-1][1], *undoing)))
        return found

    def _product(self, result: Array) -> _Product | None:
        return next((x for x in self._products.get(id(result), ()) if x.is_constant or self._is_undone(x)), None)

    def _is_undone(self, product: _Product) -> bool:
        inverses = [divisor for quotient, divisor in self._quotients if is_among(quotient, self._multipliers)]
        undone = set(map(size_key, [*self._divisors, *inverses]))
        # A learning rate may happen to be the inverse of a loss's weight, but hardly of a power of two this large.
        sizes = [x for x in map(size_key, self._multipliers) if isinstance(x, float)]
        undone.update(1 / x for x in sizes if x < 0.1 and math.frexp(x)[0] == 0.5)
        return product.power == 1 and size_key(product.scalar) in undone

    def _update_state(self, call: Call, mean: keras.Metric, values: Array, sample_weight: Array = None) -> Tree:
        self._tracked.append(values)
        return call()

    def _multiply(self, power: int, call: Call, x: Array, y: Array, name: str | None = None) -> Array:
        result = call()
        if self._is_paused():
            return result
        for own, other in [(x, y), (y, x)][: 2 if power == 1 else 1]:
            if id(own) in self._gradients:
                if (scalar := tf.convert_to_tensor(other, result.dtype)).shape.rank == 0:
                    (self._multipliers if power == 1 else self._divisors).append(scalar)
            elif result.shape.rank == 0 and is_on_tape(own):
                scalar = tf.convert_to_tensor(other, result.dtype)
                product = _Product(result, own, scalar, power, is_constant=not is_on_tape(scalar))
                self._products.setdefault(id(result), []).append(product)
        if power == -1 and result.shape.rank == 0 and isinstance(y, tf.Tensor):
            self._quotients.append((result, y))
        return result

    def _cast(self, call: Call, x: Array, *args: Tree, **kwargs: Tree) -> Array:
        result = call()
        if id(x) in self._gradients:
            self.follow(result)
        elif result.shape.rank == 0 and not self._is_paused() and is_on_tape(x):
            self._products[id(result)] = [_Product(result, x, None, 0)]
        return result

    def _scale_loss(self, call: Call, optimizer: keras.Optimizer, loss: Array) -> Array:
        result = call()
        if result is not loss and is_on_tape(loss):
            scale = call(optimizer, tf.constant(1.0))
            self._products[id(result)] = [_Product(result, loss, scale, 1, is_loss_scale=True)]
        return result
