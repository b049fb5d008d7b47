"""Runs a JAX step so that it also gives the state entries "activations" and "activation_grads".

    def read(outputs, entries):    # Is traced once, and its result is dropped.
        measurement(entries)

    outputs, entries = call_with_taps(train_step, (state, batch), read)    # Inside `jax.jit`.

The step is traced with its marks, whole and already differentiated. What is read decides which marks become
reductions, and the others are removed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from oscilloscope._util.logging import logging
from oscilloscope.arrays._tap_sites import Site
from oscilloscope.arrays._taps import TAP_KEYS, Recording, Requests, Taps, Wanted, capture, everything, fill
from oscilloscope.arrays._trees import map_arrays
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends import _jax_tap
from oscilloscope.arrays.backends._jax_collect import Collected, collect, why_closed
from oscilloscope.arrays.backends._jax_flax import modules_marked
from oscilloscope.arrays.backends._jax_flow import Address
from oscilloscope.arrays.backends._jax_internals import JIT_NAMES, keeping_unused
from oscilloscope.arrays.backends._jax_marks import KEEP, mark_p, mark_weight_gradients
from oscilloscope.arrays.backends._jax_survey import Found, Source, Survey
from oscilloscope.arrays.backends._jax_tap import Marking, Tapped, tap_p
from oscilloscope.arrays.backends._jax_trees import pack
from oscilloscope.arrays.backends._jaxprs import with_inner_jaxprs

__all__ = ["Capture", "call_with_taps", "mark_weight_gradients"]

_SKIPPED = (
    "Only some branches of a cond compute the activations %s, or their gradients, and a measurement reads them without "
    "asking whether they were computed. On a step that takes another branch it gets NaN. Use a built-in such as norm, "
    "which then records nothing, or return osc.arrays.Conditional(taps.computed(path).all(), value)."
)


def call_with_taps(
    function: Callable[..., Tree],
    args: Sequence[Tree],
    read: Callable[[Tree, dict[str, Taps]], object] | None,
    weights: Callable[..., Mapping[str, Array]] = lambda *args: {},
) -> tuple[Tree, dict[str, Taps]]:
    """Returns `function(*args)`, and both entries filled with what `read` asks of them. The function is traced once.

    Args:
        function: A pure function that holds the forward and the backward pass, and may return any tree. If it rescales
            or averages its gradients, it should show the result to `mark_weight_gradients`.
        args: Trees that `jax.jit` takes.
        read: Is traced with the outputs and with entries that only note what is asked. None asks for every whole array.
        weights: Gives the arrays of the arguments by path, which tells the paths of NNX modules.
    """
    own, jitted = Capture(), jax.jit(lambda *args: pack(function(*args), lambda x: isinstance(x, jax.Array)))

    def call(*args: Tree) -> tuple[Tree, dict[str, Taps]]:
        with own.collect(weights(*args)) as collected:
            outputs = jitted(*args)
        return outputs.unpack(), own.entries(collected)

    def rehearse(*args: Tree) -> None:
        outputs, entries = call(*args)
        if read is not None:
            read(outputs, entries)

    jax.eval_shape(rehearse, *args)
    own.settle(wants_everything=read is None)
    return call(*args)


class _Export(NamedTuple):
    """Brings out a function of one operand of an equation, from each device along some axes."""

    operand: int
    function: Callable[[Array], Tree]
    axes: tuple[str, ...]


class Capture:
    """The parts of `call_with_taps`, for a jitted function that has to be called in some other way.

    Call it under `collect`, in a trace that is thrown away, and read the `entries`. Then `settle`, and do so again.
    """

    def __init__(self) -> None:
        self._marking = Marking()
        self._surveyed: ClosedJaxpr | None = None
        self._recordings: list[Recording] = []
        self._requests: list[Requests] | None = None

    @contextlib.contextmanager
    def collect(self, weights: Mapping[str, Array]) -> Iterator[Collected]:
        paths = {id(x): path for path, x in reversed(list(weights.items()))}

        def rewrite(closed: ClosedJaxpr, args: Sequence[Array]) -> ClosedJaxpr:
            if closed is not self._surveyed:
                self._surveyed = closed
                self._survey = Survey(closed.jaxpr, [paths.get(id(x)) for x in args], self._marking.tapped)
            return closed.replace(jaxpr=_rewritten(closed.jaxpr, self._exports(), ()))

        with modules_marked(), keeping_unused(KEEP), collect(self._marking, rewrite) as collected:
            yield collected

    def settle(self, wants_everything: bool = False) -> None:
        """Fixes what is captured: what has been read of the entries."""
        sites = (self._survey.values, self._survey.gradients)
        self._requests = list(map(everything, sites)) if wants_everything else [x.requests for x in self._recordings]
        if skipped := set().union(*(x.unguarded for x in self._recordings)):
            logging.warning(_SKIPPED, sorted(skipped)[:12])

    def entries(self, collected: Collected) -> dict[str, Taps]:
        survey = self._survey
        if self._requests is None:
            self._recordings = [Recording(sites, jnp.zeros) for sites in (survey.values, survey.gradients)]
            return dict(zip(TAP_KEYS, self._recordings, strict=True))
        exported = {tapped.site.label: tapped for tapped in collected.taps}
        filled: list[Taps] = []
        for sites, requests, is_gradient in zip((survey.values, survey.gradients), self._requests, (0, 1), strict=True):
            captured: list[list[Tree]] = [[] for _ in sites]
            factors: list[Array | None] = [None] * len(sites)
            for index in (index for index, wanted in enumerate(requests) if wanted):
                sources = [x for x in survey.sources[index] if x.cotangent or not is_gradient]
                captured[index] = _of_branch_taken([_captured(x, bool(is_gradient), exported) for x in sources])
                factors[index] = self._factor(sites[index], sources[0], exported) if is_gradient else None
            filled.append(fill(sites, requests, captured, factors))
        return dict(zip(TAP_KEYS, filled, strict=True))

    def _exports(self) -> dict[Address, set[_Export] | list[_Export]]:
        exports: dict[Address, set[_Export] | list[_Export]] = {}
        # The sites of taps that JAX has dropped come last, and have no sources.
        for sources, of_value, of_gradient in zip(self._survey.sources, *self._requests or ([], []), strict=False):
            for source in sources:
                for found, wanted in ((source.value, of_value), (source.cotangent, of_gradient)):
                    if found is not None and wanted:
                        function = functools.partial(_reduce, found, source.value.shape, wanted)
                        exports[found.place.address] = [_Export(0, function, source.axes)]
                for number, _ in source.scale.terms if of_gradient else ():
                    place, operand = self._survey.scales.operands[number]
                    exports[place.address] = {*exports.get(place.address, ()), _Export(operand, _size, source.axes)}
        return exports

    def _factor(self, site: Site, source: Source, exported: Mapping[object, Tapped]) -> Array | None:
        factor: Array = source.scale.constant
        if not source.scale.terms:
            return None if factor == 1 else factor
        parts = [loop.length for loop in site.loops if loop.over_parts]
        for number, power in source.scale.terms:
            term = exported[self._survey.scales.operands[number][0].address, source.axes].tree("value")
            factor = factor * term.reshape(term.shape + (1,) * (len(parts) - term.ndim)) ** power
        return jnp.broadcast_to(factor, parts).reshape(-1)


def _size(x: Array) -> Array:
    return jnp.abs(x).astype(jnp.promote_types(x.dtype, "float32")).reshape(())


def _reduce(found: Found, shape: tuple[int, ...], wanted: Wanted, x: Array) -> tuple[list[Tree], Array | None]:
    """Returns what is wanted of a value; and in a branch a flag, which reads as false when another is taken."""
    x = jnp.transpose(x, found.mark.order) if found.mark.order else jnp.asarray(x)
    # Under `vmap`, a gradient that is the same for all examples has no axis for them.
    x = x if x.shape == shape else jnp.broadcast_to(x, shape)
    if jnp.issubdtype(x.dtype, jnp.floating):
        # If XLA had to store the value itself, it would fuse the step otherwise, and so round otherwise.
        x = x * jax.lax.optimization_barrier(jnp.ones((), x.dtype))
    return capture(wanted, x), jnp.ones((), bool) if found.place.branches else None


def _captured(source: Source, is_gradient: bool, exported: Mapping[object, Tapped]) -> tuple[list[Tree], Array | None]:
    """Returns what `_reduce` gave, with an axis for each of the source's loops, in forward order."""
    found = source.cotangent if is_gradient and source.cotangent else source.value
    frames, lengths = source.loops_at(found.place), source.lengths(source.frames)
    whole = source.frames_of_pass()
    backwards = [axis for axis, x in enumerate(frames) if is_gradient and x.is_scan and x.address not in whole]

    def arranged(x: Array) -> Array:
        if len(frames) < len(lengths):
            x = jnp.expand_dims(x, range(len(frames), len(lengths)))
            x = jnp.broadcast_to(x, lengths + x.shape[len(lengths) :])
        return jnp.flip(x, backwards) if backwards else x

    return exported[found.place.address, source.axes].tree("value", arranged)  # type: ignore[no-any-return]


def _of_branch_taken(branches: list[tuple[list[Tree], Array | None]]) -> list[Tree]:
    """A value that the step did not compute reads as NaN, and a count of it as zero."""
    if branches[0][1] is None:
        return branches[0][0]

    def choose(*values: Array) -> Array:
        chosen = jnp.full_like(values[0], jnp.nan if jnp.issubdtype(values[0].dtype, jnp.inexact) else 0)
        for x, (_, is_taken) in zip(values, branches, strict=True):
            chosen = jnp.where(jnp.expand_dims(is_taken, range(jnp.ndim(is_taken), x.ndim)), x, chosen)
        return chosen

    return map_arrays(choose, *(captured for captured, _ in branches))  # type: ignore[no-any-return]


def _repeated_results(equation: JaxprEqn) -> dict[Var, Var]:
    """Pairs results with earlier ones that they equal. A backward pass saves a value both before and after its mark."""
    name, first = equation.primitive.name, dict[Var, Var]()
    if name not in ("scan", *JIT_NAMES) or why_closed(equation.primitive, equation.params):
        return {}
    pairs = list(zip(equation.params["jaxpr"].jaxpr.outvars, equation.outvars, strict=True))
    saved = [(inner, outer) for inner, outer in pairs[equation.params.get("num_carry", 0) :] if type(outer) is Var]
    return {outer: first.setdefault(inner, outer) for inner, outer in saved if isinstance(inner, Var)}


def _rewritten(jaxpr: Jaxpr, exports: Mapping[Address, set[_Export] | list[_Export]], address: Address) -> Jaxpr:
    """Returns the jaxpr without its marks, and with a tap for each export."""
    same: dict[Var, Var | Literal] = {}

    def read(variables: Sequence[Var | Literal]) -> list[Var | Literal]:
        return [same.get(x, x) if isinstance(x, Var) else x for x in variables]

    def inside(index: int, number: int, inner: Jaxpr) -> Jaxpr:
        return _rewritten(inner, exports, (*address, index, number))

    equations: list[JaxprEqn] = []
    for index, equation in enumerate(jaxpr.eqns):
        operands, at = read(equation.invars), (*address, index)
        for operand, function, axes in exports.get(at, ()):
            site = _jax_tap.Site((at, axes), {}, [()], None, function=function, axes=axes)
            changes = {"invars": [operands[operand]], "outvars": [], "params": {"site": site}, "effects": set()}
            equations.append(equation.replace(primitive=tap_p, **changes))
        if equation.primitive is mark_p:
            same[equation.outvars[0]] = operands[0]
            continue
        params = with_inner_jaxprs(equation.params, functools.partial(inside, index))
        if params is not equation.params or any(a is not b for a, b in zip(operands, equation.invars, strict=True)):
            equation = equation.replace(invars=operands, params=params, effects=equation.effects - {KEEP})
            same |= _repeated_results(equation)
        equations.append(equation)
    if (
        not same
        and len(equations) == len(jaxpr.eqns)
        and all(a is b for a, b in zip(equations, jaxpr.eqns, strict=True))
    ):
        return jaxpr
    return jaxpr.replace(eqns=equations, outvars=read(jaxpr.outvars), effects=jaxpr.effects - {KEEP})
