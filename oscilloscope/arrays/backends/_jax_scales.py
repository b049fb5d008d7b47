"""Finds what a step multiplies its gradients by, between the backward pass and the optimizer.

That may be the inverse of a loss scale, or a micro-batch's or a device's share in a mean. The gradient of an activation
has to be multiplied by the same. Clipping is told apart, since its factor comes from the gradients themselves; and so
is a rate for some layers, since the other gradients of their backward pass do not get it.
"""

import collections
import enum
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from oscilloscope.arrays.backends._jax_flow import Address, Place, follow
from oscilloscope.arrays.backends._jax_marks import Kind, mark_p

_NONLINEAR = frozenset(["abs", "integer_pow", "pow", "square", "sqrt", "rsqrt", "sign"])
_SAME = frozenset(["convert_element_type", "copy", "stop_gradient", "pvary", "pbroadcast"])
_LIMITING = frozenset(["max", "min", "lt", "le", "gt", "ge"])
_ARITHMETIC = frozenset(["add", "sub", "mul", "div", "max", "min"])


class Scale(NamedTuple):
    """A product of scalars, whose sign is ignored.

    Attributes:
        terms: The scalars that are known only when the step runs, each by a number and with its power.
        summed: The axes of a mesh over which the gradient has been summed.
        clipped_in: The frames in which clipping has begun, so that further factors belong to that; None if it has not.
        is_uneven: Whether it was also multiplied by an array, as by a mask or by a weight for each micro-batch.
        is_unclear: Whether some of its factors may belong to clipping.
        is_in_weights: Whether it has been added to something else, as it is to the weights of a further pass.
        last_factor: The number of the scalar that it was last multiplied by, and `constant` and `terms` before that.
    """

    constant: float = 1.0
    terms: tuple[tuple[int, int], ...] = ()
    summed: frozenset[str] = frozenset()
    clipped_in: frozenset[Address] | None = None
    is_uneven: bool = False
    is_unclear: bool = False
    is_in_weights: bool = False
    last_factor: tuple[int, float, tuple[tuple[int, int], ...]] | None = None


class Other(enum.Enum):
    # The value depends on the gradient, but is no multiple of it.
    DERIVED = enum.auto()
    # It holds the gradient under different scales.
    MIXED = enum.auto()


# How a value holds each marked cotangent that it depends on.
_Holds = dict[Address, Scale | Other]
# That, or for any other scalar a number that it shares with those that are computed in the same way.
_Fact = _Holds | int | None


def _either(a: Scale | Other, b: Scale | Other) -> Scale | Other:
    if a == b or Other.DERIVED in (a, b):
        return b if a is Other.DERIVED else a
    if isinstance(a, Other) or isinstance(b, Other) or a.terms != b.terms or not math.isclose(a.constant, b.constant):
        return Other.MIXED
    clipped = [x.clipped_in for x in (a, b) if x.clipped_in is not None]
    clipped_in = frozenset().union(*clipped) if clipped else None
    flags = a.is_uneven or b.is_uneven, a.is_unclear or b.is_unclear, a.is_in_weights or b.is_in_weights
    return Scale(a.constant, a.terms, a.summed & b.summed, clipped_in, *flags, a.last_factor)


def _join(a: _Fact, b: _Fact) -> _Fact:
    if a == b:
        return a
    if isinstance(a, dict) and isinstance(b, dict):
        return a | b | {source: _either(a[source], b[source]) for source in a.keys() & b.keys()}
    return a if isinstance(a, dict) else b if isinstance(b, dict) else None


def _is_linear(fact: _Fact) -> bool:
    return isinstance(fact, dict) and any(x is not Other.DERIVED for x in fact.values())


def _in_weights(fact: _Fact) -> list[Address]:
    holds = fact if isinstance(fact, dict) else {}
    return [source for source, x in holds.items() if isinstance(x, Scale) and x.is_in_weights]


def _begins_pass(place: Place, equation: JaxprEqn) -> bool:
    """Returns whether this is the gradient of a sum over a whole array, with which a backward pass begins."""
    if not place.is_backward or equation.primitive.name not in ("broadcast_in_dim", "dot_general"):
        return False
    x = equation.invars[0]
    return not (x.aval.shape or (isinstance(x, Literal) and not x.val)) and jnp.issubdtype(x.aval.dtype, jnp.floating)


def _summed(scale: Scale, axes: frozenset[str], place: Place) -> Scale:
    """A sum over devices of what is the same on each of them is a multiple of it."""
    sizes = {axis: n for x in place.frames if not x.is_scan for axis, n in x.equation.params["mesh"].shape.items()}
    copies = 1 if place.is_backward else math.prod(sizes.get(axis, 1) for axis in axes & scale.summed)
    return scale._replace(constant=scale.constant * copies, summed=scale.summed | axes)


class Scales:
    """What becomes of each marked cotangent of a step.

    Attributes:
        operands: For each term, an equation that takes it, and which of its operands it is.
        inputs: For each marked value, the cotangents that it depends on, by way of an earlier update.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.operands: dict[int, tuple[Place, int]] = {}
        self.inputs: dict[Address, frozenset[Address]] = {}
        self._numbers: dict[Hashable, int] = {}
        # The scalars that a loss is multiplied by, what each scalar was divided by, and what each cotangent was.
        self._loss_factors: set[int] = set()
        self._divisors = collections.defaultdict[int | Address, set[int]](set)
        # For each cotangent, the first gradients that it reaches, and how each of their leaves holds it.
        self._reached: dict[Address, tuple[object, dict[Address, Scale | Other]]] = {}
        # For each cotangent, those that it comes from in its own pass.
        self._above: dict[Address, list[Address]] = {}
        # The cotangents that have changed the weights of a further forward pass.
        self._in_later_pass: set[Address] = set()
        # The scales under which a gradient's size is taken, and the scalars that such a size is compared with.
        self._measured: set[tuple[object, ...]] = set()
        self._limits: set[int] = set()
        arguments: list[_Fact] = [self._number(x) for x in jaxpr.invars]
        follow(jaxpr, arguments, self._rule, _join)

    def of(self, cotangent: Address) -> Scale | Other:
        """Returns the scale under which a cotangent reaches the optimizer, or `DERIVED` if it does not."""
        if cotangent not in self._reached:
            return Other.DERIVED
        label = self._reached[cotangent][0]
        of_pass = (self._reached.get(source, (None, {})) for source in (cotangent, *self._above[cotangent]))
        scales = [x for own, by_leaf in of_pass if own is label for x in by_leaf.values()]
        if (common := functools.reduce(_either, scales)) is not Other.MIXED:
            return common
        # If any gradient is left as it is, the loss was not scaled, and the rest have rates of their own.
        return next((x for x in scales if isinstance(x, Scale) and x[:2] == Scale()[:2]), common)

    def is_unscaled_somewhere(self, cotangent: Address) -> bool:
        """Returns whether the step divides what comes of a cotangent by something that it multiplied its loss by."""
        return bool(self._divisors[cotangent] & self._loss_factors - {self._literal(1)})

    def _literal(self, value: complex) -> int:
        return self._number(f"{abs(value):.6g}")

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _scalar(self, place: Place, equation: JaxprEqn, facts: list[_Fact], index: int) -> int:
        x, fact = equation.invars[index], facts[index]
        if isinstance(x, Literal):
            return self._literal(complex(x.val))
        return fact if isinstance(fact, int) else self._number((place.address[:-1], x))

    def _rule(self, place: Place, equation: JaxprEqn, facts: list[_Fact]) -> _Fact:
        name = equation.primitive.name
        if equation.primitive is mark_p:
            return self._at_mark(place, equation, facts[0])
        if place.is_backward:
            facts = list(map(self._without_weights, facts))
        if _begins_pass(place, equation) and not any(map(_is_linear, facts)):
            return _join(functools.reduce(_join, facts), {place.address: Scale()})
        if not any(isinstance(fact, dict) for fact in facts):
            if name not in _SAME | _ARITHMETIC or equation.outvars[0].aval.shape:
                return None
            operands = [self._scalar(place, equation, facts, index) for index in range(len(facts))]
            if name in _SAME:
                return operands[0]
            number = self._number((name, *operands))
            self._divisors[number] |= self._divisors[operands[0]] | (
                {operands[1]} if name == "div" else self._divisors[operands[1]]
            )
            self._loss_factors.update(operands if name == "mul" and place.is_backward else ())
            return number
        holds = functools.reduce(_join, facts)
        assert isinstance(holds, dict)
        linear = [index for index, fact in enumerate(facts) if _is_linear(fact)]
        change: Callable[[Scale], Scale] | None = None
        if name in _LIMITING and not linear:
            self._limits.update(self._scalar(place, equation, facts, i) for i in (0, 1) if type(facts[i]) is not dict)
        if name.startswith(("psum", "reduce_scatter")):
            axes = equation.params.get("axes", equation.params.get("axis_name"))
            change = functools.partial(
                _summed, axes=frozenset(axes if isinstance(axes, tuple) else [axes]), place=place
            )
        elif linear and not place.is_backward:
            is_product = name in ("mul", "div", "dot_general")
            is_float = any(jnp.issubdtype(getattr(x.aval, "dtype", bool), jnp.inexact) for x in equation.outvars)
            is_square = is_product and (len(linear) > 1 or (name == "div" and linear == [1]))
            if place.is_forward or name in _NONLINEAR or is_square or not is_float:
                self._in_later_pass.update(_in_weights(holds) if place.is_forward else ())
                self._measured.update(x[:2] for x in holds.values() if is_float and isinstance(x, Scale))
                return dict.fromkeys(holds, Other.DERIVED)
            if name in ("add", "sub") and (len(linear) == 1 or any(map(_in_weights, facts))):
                change = functools.partial(Scale._replace, is_in_weights=True)
            elif is_product:
                self._note_division(place, equation, facts, 1 - linear[0])
                change = functools.partial(self._times, place=place, equation=equation, facts=facts, by=1 - linear[0])
        if change is None:
            return holds
        changed = {x: change(x) if isinstance(x, Scale) else x for x in set(holds.values())}
        return {source: changed[x] for source, x in holds.items()}

    def _without_weights(self, fact: _Fact) -> _Fact:
        """Marks as `DERIVED` the gradients in updated weights, of which a later backward pass is no multiple."""
        if not self._in_later_pass or not isinstance(fact, dict):
            return fact
        return fact | dict.fromkeys(self._in_later_pass.intersection(_in_weights(fact)), Other.DERIVED)

    def _note_division(self, place: Place, equation: JaxprEqn, facts: list[_Fact], by: int) -> None:
        factor, holds, number = equation.invars[by], facts[1 - by], self._scalar(place, equation, facts, by)
        if equation.primitive.name == "div":
            divisors = {number}
        else:
            size = abs(complex(factor.val)) if isinstance(factor, Literal) else 0
            # A learning rate may happen to be the inverse of a loss's weight, but hardly of a power of two this large.
            divisors = (
                {self._literal(1 / size)} if size < 0.1 and math.frexp(size)[0] == 0.5 else self._divisors[number]
            )
        for source in holds if divisors and isinstance(holds, dict) else ():
            if source not in self._reached:  # What the optimizer divides by is its own affair.
                self._divisors[source] |= divisors

    def _times(self, scale: Scale, place: Place, equation: JaxprEqn, facts: list[_Fact], by: int) -> Scale:
        factor, power = equation.invars[by], -1 if equation.primitive.name == "div" else 1
        if scale.clipped_in is not None:
            return scale
        if isinstance(facts[by], dict):
            scale = self._before_clipping(scale)._replace(clipped_in=frozenset(x.address for x in place.frames))
        if math.prod(factor.aval.shape) != 1:
            return scale._replace(is_uneven=True)
        if scale.clipped_in is not None:
            return scale
        number = self._scalar(place, equation, facts, by)
        scale = scale._replace(last_factor=(number, *scale[:2]) if power == 1 else None)
        if isinstance(factor, Literal) and (size := abs(complex(factor.val))):
            return scale._replace(constant=scale.constant * size**power)
        self.operands.setdefault(number, (place, by))
        powers = collections.Counter(dict(scale.terms))
        powers[number] += power
        return scale._replace(terms=tuple(sorted(pair for pair in powers.items() if pair[1])))

    def _before_clipping(self, scale: Scale) -> Scale:
        """Returns the scale under which the gradient's size was taken for clipping."""
        if (last := scale.last_factor) is None or scale[:2] in self._measured or last[1:] not in self._measured:
            return scale
        if last[0] in self._limits:  # As in `g * limit / maximum(norm, limit)`.
            return scale._replace(constant=last[1], terms=last[2])
        return scale._replace(is_unclear=True)

    def _at_mark(self, place: Place, equation: JaxprEqn, fact: _Fact) -> _Fact:
        mark, holds = equation.params["mark"], fact if isinstance(fact, dict) else {}
        if mark.kind is Kind.COTANGENT:
            self._above[place.address] = [source for source, x in holds.items() if x == Scale()]
            return holds | {place.address: Scale()}
        if mark.kind is Kind.VALUE:
            self.inputs[place.address] = frozenset(holds.keys() & self._above.keys())
        elif mark.kind in (Kind.WEIGHT_GRADIENT, Kind.FINAL_GRADIENT):
            for source in (source for source, scale in holds.items() if scale is not Other.DERIVED):
                first, by_leaf = self._reached.setdefault(source, (mark.label, {}))
                if first is mark.label:
                    by_leaf[place.address] = holds[source]
                elif mark.kind is Kind.FINAL_GRADIENT:
                    self._reached[source] = mark.label, {place.address: holds[source]}
        return fact
