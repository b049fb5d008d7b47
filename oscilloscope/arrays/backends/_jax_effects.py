"""Takes out of a jaxpr what it does to the world outside, so that it can be run once more."""

from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from oscilloscope.arrays.backends._jaxprs import inner_jaxprs, with_inner_jaxprs

_TO_HOST = ("debug_callback", "debug_print", "io_callback")
_WRITES = ("WriteEffect", "AccumEffect")


class Impure(Exception):
    """The results depend on a side effect. The message continues "the step ..."."""


def without_effects(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Returns the jaxpr without its prints and its callbacks. A `pure_callback` stays."""
    if any(type(effect).__name__ in _WRITES for effect in closed.effects):
        raise Impure("changes a jax.Ref")
    return closed.replace(jaxpr=_silenced(closed.jaxpr))


def _is_on_host(effect: object) -> bool:
    return "IO" in type(effect).__name__ or "Debug" in type(effect).__name__


def _silenced(jaxpr: Jaxpr) -> Jaxpr:
    if not any(map(_is_on_host, jaxpr.effects)):
        return jaxpr
    used = {x for x in (*jaxpr.outvars, *(x for one in jaxpr.eqns for x in one.invars)) if isinstance(x, Var)}
    equations = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in _TO_HOST:
            if not used.isdisjoint(equation.outvars):
                raise Impure("gets values from an io_callback")
        elif any(inner_jaxprs(equation.params)):
            params = with_inner_jaxprs(equation.params, lambda _, inner: _silenced(inner))
            equations.append(
                equation.replace(params=params, effects={x for x in equation.effects if not _is_on_host(x)})
            )
        else:
            equations.append(equation)
    return jaxpr.replace(eqns=equations, effects={x for x in jaxpr.effects if not _is_on_host(x)})
