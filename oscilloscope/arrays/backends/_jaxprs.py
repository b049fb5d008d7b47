"""Answers questions about a jaxpr and those nested in it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from oscilloscope.arrays.backends._jax_internals import JIT_NAMES, Params


def inner_jaxprs(params: Params) -> Iterator[Jaxpr]:
    for value in params.values():
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, ClosedJaxpr | Jaxpr):
                yield x.jaxpr if isinstance(x, ClosedJaxpr) else x


def with_inner_jaxprs(params: Params, change: Callable[[int, Jaxpr], Jaxpr]) -> Params:
    """Returns the parameters with `change(index, jaxpr)` for each inner jaxpr; the same object if none changes."""
    old = list(inner_jaxprs(params))
    new = list(itertools.starmap(change, enumerate(old)))
    if all(a is b for a, b in zip(old, new, strict=True)):
        return params
    remaining = iter(new)

    def replaced(x: object) -> object:
        if isinstance(x, ClosedJaxpr):
            return x.replace(jaxpr=next(remaining))
        return next(remaining) if isinstance(x, Jaxpr) else x

    def within(values: tuple[object, ...]) -> object:
        return getattr(values, "_make", tuple)(map(replaced, values)) if any(inner_jaxprs({"": values})) else values

    return {key: within(x) if isinstance(x, tuple) else replaced(x) for key, x in params.items()}


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations at every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation.params):
            yield from equations_in(inner)


JOINING = ("psum", "pmax", "pmin", "all_gather")
PARTING = ("axis_index", "ppermute", "all_to_all", "reduce_scatter")


def varying_results(jaxpr: Jaxpr, varying_args: Sequence[bool], axes: frozenset[str]) -> list[bool]:
    """Returns which results of a function under `shard_map` may differ between devices."""
    varying = set(itertools.compress(jaxpr.invars, varying_args))

    def vary(variables: Iterable[Var | Literal]) -> list[bool]:
        return [not isinstance(x, Literal) and x in varying for x in variables]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in JIT_NAMES:
            found = varying_results(params["jaxpr"].jaxpr, vary(equation.invars), axes)
            varying.update(itertools.compress(equation.outvars, found))
            continue
        if name in JOINING and params.get("axis_index_groups") is None:
            over = params.get("axes", params.get("axis_name"))
            if axes <= set(over if isinstance(over, tuple) else [over]):
                continue
        inside = [x.primitive.name for inner in inner_jaxprs(params) for x in equations_in(inner)]
        if any(vary(equation.invars)) or not {name, *inside}.isdisjoint(PARTING):
            varying.update(equation.outvars)
    return vary(jaxpr.outvars)
