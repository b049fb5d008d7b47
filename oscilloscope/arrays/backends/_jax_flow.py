"""Follows what is known of each value through a jaxpr and those nested in it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from oscilloscope.arrays.backends._jax_collect import why_closed
from oscilloscope.arrays.backends._jaxprs import inner_jaxprs

Fact = TypeVar("Fact")
# The index of an equation, then that of one of its jaxprs, then that of an equation in there, and so on.
Address = tuple[int, ...]


class Frame(NamedTuple):
    """A `scan` or a `shard_map`, whose body runs several times."""

    address: Address
    equation: JaxprEqn

    @property
    def is_scan(self) -> bool:
        return bool(self.equation.primitive.name == "scan")


class Place(NamedTuple):
    """Where an equation lies.

    Attributes:
        frames: Those around it, outermost first.
        branches: The address of each branch of a `cond` around it.
        transforms: The names of those that it was traced under, such as "jvp" and "transpose".
        closed: Why no value can be brought out from there, or None.
    """

    address: Address = ()
    frames: tuple[Frame, ...] = ()
    branches: tuple[Address, ...] = ()
    transforms: frozenset[str] = frozenset()
    closed: str | None = None

    @property
    def is_backward(self) -> bool:
        return "transpose" in self.transforms

    @property
    def is_forward(self) -> bool:
        """Whether it is in the forward pass of something that is differentiated."""
        return "jvp" in self.transforms and not self.is_backward

    def of_equation(self, index: int, equation: JaxprEqn) -> "Place":
        own = [x.name for x in equation.source_info.name_stack.stack if type(x).__name__ == "Transform"]
        return self._replace(address=(*self.address, index), transforms=self.transforms.union(own))

    def inside(self, equation: JaxprEqn, index: int) -> "Place":
        name, address = equation.primitive.name, (*self.address, index)
        return self._replace(
            address=address,
            frames=(*self.frames, Frame(self.address, equation)) if name in ("scan", "shard_map") else self.frames,
            branches=(*self.branches, address) if name == "cond" else self.branches,
            closed=self.closed or why_closed(equation.primitive, equation.params),
        )


def follow(
    jaxpr: Jaxpr,
    facts: Sequence[Fact | None],
    rule: Callable[[Place, JaxprEqn, list[Fact | None]], Fact | None],
    join: Callable[[Fact | None, Fact | None], Fact | None],
    around: Place = Place(),  # noqa: B008
) -> list[Fact | None]:
    """Returns a fact about each result, given one about each argument. None says nothing.

    Args:
        rule: Gives the fact about the results of an equation that is not looked into. Under a scan it is called twice.
        join: Gives what holds of a value that may be either of two.
    """
    known: dict[Var, Fact | None] = dict(zip(jaxpr.invars, facts, strict=True))

    def read(variables: Sequence[Var | Literal]) -> list[Fact | None]:
        return [None if isinstance(x, Literal) else known.get(x) for x in variables]

    for index, equation in enumerate(jaxpr.eqns):
        place, given, name = around.of_equation(index, equation), read(equation.invars), equation.primitive.name
        inner = [(x, place.inside(equation, number)) for number, x in enumerate(inner_jaxprs(equation.params))]
        if not inner or why_closed(equation.primitive, equation.params):
            for body, inside in inner:
                follow(body, [None] * len(body.invars), rule, join, inside)
            results = [rule(place, equation, given)] * len(equation.outvars)
        else:
            each = [follow(body, given[name == "cond" :], rule, join, inside) for body, inside in inner]
            choice = given[: name == "cond"]
            results = [functools.reduce(join, (*column, *choice)) for column in zip(*each, strict=True)]
            if name == "scan":
                start, count = equation.params["num_consts"], equation.params["num_carry"]
                carry = list(map(join, given[start : start + count], results))
                if carry != given[start : start + count]:
                    given[start : start + count] = carry
                    results = follow(inner[0][0], given, rule, join, inner[0][1])
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
