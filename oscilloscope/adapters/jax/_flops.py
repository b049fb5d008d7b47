"""Counts a step's floating-point operations with the compiler's cost analysis."""

import functools
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays.backends._jax_collect import Collected
from oscilloscope.arrays.backends._jax_internals import without_dead_code
from oscilloscope.arrays.backends._jax_tap import sites_in
from oscilloscope.arrays.backends._jaxprs import equations_in, inner_jaxprs, with_inner_jaxprs

_PRODUCTS = frozenset(["dot_general", "conv_general_dilated", "ragged_dot_general"])
_MISCOUNTED = {
    "while": "how often a while_loop runs is not known in advance",
    **dict.fromkeys(("shard_map", "xla_pmap"), "XLA counts one device's share of a shard_map or pmap"),
    **dict.fromkeys(("pallas_call", "ffi_call", "custom_partitioning"), "XLA does not count a custom kernel"),
}
_ADVICE = "Give the count yourself, as 'flops' in the scope's static state."
# Reading an unavailable entry falls through to the static state.
GIVEN = Unavailable("the static state has it.")
_counts: "weakref.WeakKeyDictionary[ClosedJaxpr, float]" = weakref.WeakKeyDictionary()
_surveys: "weakref.WeakKeyDictionary[ClosedJaxpr, tuple[str | None, bool]]" = weakref.WeakKeyDictionary()


def _has_products(equations: Iterable[JaxprEqn]) -> bool:
    return any(equation.primitive.name in (*_PRODUCTS, "scan") for equation in equations)


def _why_miscounted(equation: JaxprEqn) -> str | None:
    name = equation.primitive.name
    if name == "cond" and any(_has_products(equations_in(branch)) for branch in inner_jaxprs(equation.params)):
        return "XLA counts the costliest branch of a cond, whichever is taken"
    return _MISCOUNTED.get("ffi_call" if name.startswith("dot_product_attention") else name)


def _survey(program: ClosedJaxpr) -> tuple[str | None, bool]:
    """Returns why the count would be wrong, if it would, and whether the program multiplies matrices or loops."""
    if program not in _surveys:
        equations = list(equations_in(program.jaxpr))
        _surveys[program] = next(filter(None, map(_why_miscounted, equations)), None), _has_products(equations)
    return _surveys[program]


def _rolled(jaxpr: Jaxpr) -> Jaxpr:
    """Returns the jaxpr with no scan unrolled."""
    equations = []
    for equation in jaxpr.eqns:
        params = with_inner_jaxprs(equation.params, lambda _, inner: _rolled(inner))
        equations.append(
            equation.replace(params={**params, "unroll": 1} if equation.primitive.name == "scan" else params)
        )
    return jaxpr.replace(eqns=equations)


def _further_runs(jaxpr: Jaxpr, runs: int = 1) -> Iterator[tuple[ClosedJaxpr, int]]:
    """Yields the body of each scan, and how often it runs beyond the once that XLA counts each time it is reached."""
    for equation in jaxpr.eqns:
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        if length > 1:
            yield equation.params["jaxpr"], runs * (length - 1)
        for inner in inner_jaxprs(equation.params):
            yield from _further_runs(inner, runs * length)


def _cost_analysis(program: ClosedJaxpr) -> float:
    traced = jax.jit(jaxpr_as_fun(program)).trace(*program.in_avals)
    # Before it is compiled, the program is not yet divided among devices.
    lowered = traced.lower(lowering_platforms=(jax.default_backend(),))
    costs = lowered.cost_analysis()
    if costs is None and jax.device_count() == 1:
        costs = lowered.compile().cost_analysis()
    if costs is None:
        raise ValueError(f"XLA gives no cost analysis of the whole step on {jax.default_backend()}. {_ADVICE}")
    return float(costs.get("flops", 0.0))


def _count(program: ClosedJaxpr) -> float:
    if program not in _counts:
        start = time.perf_counter()
        whole = program.replace(jaxpr=_rolled(without_dead_code(program.jaxpr)))
        further = sum(runs * _cost_analysis(body) for body, runs in _further_runs(whole.jaxpr))
        _counts[program] = _cost_analysis(whole) + further
        note_compilation(time.perf_counter() - start)  # Or the rate that asked for it would count it as training.
    return _counts[program]


def _total(programs: Sequence[ClosedJaxpr], calls: int) -> float:
    return calls * sum(map(_count, programs))


def flops_of(programs: Sequence[ClosedJaxpr], calls: int = 1) -> Lazy | Unavailable:
    """Returns the state entry for a step that runs these programs, `calls` times."""
    for reason in filter(None, (_survey(program)[0] for program in programs)):
        return Unavailable(f"{reason}. {_ADVICE}")
    return Lazy(functools.partial(_total, programs, calls))


def first_outputs(program: ClosedJaxpr, count: int) -> ClosedJaxpr:
    """Returns the program without its other outputs. The compiler drops what only those need."""
    return jax.make_jaxpr(lambda *args: jaxpr_as_fun(program)(*args)[:count])(*program.in_avals)


def flops_of_call(collected: Collected, is_compiled: bool) -> Lazy | Unavailable:
    """Returns the entry for a call that was collected. Of a Python step, the jitted calls that do the work count."""
    if is_compiled:
        return flops_of(collected.programs)
    programs = [x for x in collected.programs if sites_in(x.jaxpr) or any(_survey(x))]
    updates = sum(len(sites_in(x.jaxpr)) for x in programs)
    if not 0 < updates == len(collected.taps) or not collected.others.isdisjoint({*_PRODUCTS, *_MISCOUNTED, "scan"}):
        return Unavailable(f"part of the step's work is not compiled. {_ADVICE}")
    return flops_of(programs)
