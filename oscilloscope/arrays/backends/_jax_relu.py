"""Finds the marked values of a step that go into a ReLU and nothing else."""

from jax.extend.core import Jaxpr, JaxprEqn, Literal

from oscilloscope.arrays.backends._jax_flow import Address, Place, follow
from oscilloscope.arrays.backends._jax_marks import Kind, mark_p

_SAME = frozenset(["convert_element_type", "copy", "stop_gradient", "sharding_constraint", "name", "reduce_precision"])
# The derivative of a ReLU compares its input.
_COMPARISONS = frozenset(["gt", "ge", "lt", "le", "eq"])
# The marked values that an array is.
_Fact = frozenset[Address] | None


def _join(*facts: _Fact) -> frozenset[Address]:
    return frozenset().union(*filter(None, facts))


def _is_relu(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "custom_jvp_call":
        inner = equation.params["call_jaxpr"].eqns
        return len(inner) == 1 and inner[0].params.get("name") in ("relu", "relu6")
    zeros = (isinstance(x, Literal) and not x.aval.shape and x.val == 0 for x in equation.invars)
    return equation.primitive.name == "max" and any(zeros)


def rectified_in(jaxpr: Jaxpr) -> set[Address]:
    rectified, used = set[Address](), set[Address]()

    def rule(place: Place, equation: JaxprEqn, facts: list[_Fact]) -> _Fact:
        if equation.primitive is mark_p:
            is_value = equation.params["mark"].kind is Kind.VALUE
            return _join(facts[0], frozenset([place.address])) if is_value else facts[0]
        if equation.primitive.name in _SAME:
            return facts[0]
        if any(facts) and equation.primitive.name not in _COMPARISONS:
            (rectified if _is_relu(equation) else used).update(_join(*facts))
        return None

    follow(jaxpr, [None] * len(jaxpr.invars), rule, _join)
    return rectified - used
