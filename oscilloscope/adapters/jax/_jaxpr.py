"""What the trace of a step tells about its outputs."""

from typing import TypeAlias

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

_Value: TypeAlias = Var | Literal


def _producers(jaxpr: Jaxpr, var: _Value) -> tuple[list[JaxprEqn], _Value]:
    """The equation that made a value, then that inside each nested `jit`; and the value as the innermost knows it."""
    for equation in reversed(jaxpr.eqns):
        for index, output in enumerate(equation.outvars):
            if output is var:
                if equation.primitive.name not in ("jit", "pjit"):
                    return [equation], var
                inner = equation.params["jaxpr"].jaxpr
                equations, var = _producers(inner, inner.outvars[index])
                return [equation, *equations], var
    return [], var


def origin(jaxpr: Jaxpr, var: _Value) -> tuple[int, ...]:
    """Equal for two outputs that are one value, even if they come out of a nested `jit` separately."""
    equations, var = _producers(jaxpr, var)
    return (*map(id, equations), id(var))


def comes_from_pmap(jaxpr: Jaxpr, var: _Value) -> bool:
    """Whether an output has a row for each of several devices of a `pmap`."""
    caller = None
    for equation in _producers(jaxpr, var)[0]:
        # In newer JAX, pmap is a shard_map in a jit of its own.
        if equation.primitive.name == "xla_pmap" or (equation.primitive.name == "shard_map" and caller == "_fun"):
            return bool(getattr(var.aval, "shape", ())[:1] > (1,))
        caller = equation.params.get("name")
    return False


def writes_refs(jaxpr: ClosedJaxpr) -> bool:
    """Whether running it changes a `jax.Ref` from outside."""
    return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects)
