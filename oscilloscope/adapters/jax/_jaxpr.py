"""What the trace of a step tells about its outputs."""

from typing import Any


def _makers(jaxpr: Any, var: Any) -> tuple[list[Any], Any]:
    """The equation that made a value, then that inside each nested `jit`; and the value as the innermost knows it."""
    for equation in reversed(jaxpr.eqns):
        for index, output in enumerate(equation.outvars):
            if output is var:
                if equation.primitive.name not in ("jit", "pjit"):
                    return [equation], var
                inner = equation.params["jaxpr"].jaxpr
                equations, var = _makers(inner, inner.outvars[index])
                return [equation, *equations], var
    return [], var


def origin(jaxpr: Any, var: Any) -> tuple[int, ...]:
    """Equal for two outputs that are one value, even if they come out of a nested `jit` separately."""
    equations, var = _makers(jaxpr, var)
    return (*map(id, equations), id(var))


def comes_from_pmap(jaxpr: Any, var: Any) -> bool:
    """Whether an output has a row for each of several devices of a `pmap`."""
    caller = None
    for equation in _makers(jaxpr, var)[0]:
        # In newer JAX, pmap is a shard_map in a jit of its own.
        if equation.primitive.name == "xla_pmap" or (equation.primitive.name == "shard_map" and caller == "_fun"):
            return bool(var.aval.shape[:1] > (1,))
        caller = equation.params.get("name")
    return False


def writes_refs(jaxpr: Any) -> bool:
    """Whether running it changes a `jax.Ref` from outside."""
    return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects)
