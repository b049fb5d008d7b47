"""Brings tapped values out of the functions and loops that they arise in.

Inside `collect`, each operation that holds a tap is replaced by one with further outputs: its jaxpr is evaluated anew
by a small interpreter, which has a rule for each kind.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, jaxpr_as_fun
from jax.sharding import PartitionSpec

from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_internals import JIT_NAMES, Params
from oscilloscope.arrays.backends._jax_tap import (
    Lost,
    Marking,
    Site,
    Tapped,
    collecting,
    holds_taps,
    sites_in,
    sites_of,
    tap_p,
)
from oscilloscope.arrays.backends._jaxprs import varying_results


@dataclasses.dataclass
class Collected:
    """What ran inside `collect`: the taps in order, the jitted functions, and the names of the other operations."""

    taps: list[Tapped] = dataclasses.field(default_factory=list)
    programs: list[ClosedJaxpr] = dataclasses.field(default_factory=list)
    others: set[str] = dataclasses.field(default_factory=set)


@contextlib.contextmanager
def collect(
    marking: Marking | None = None, rewrite: Callable[[ClosedJaxpr, Sequence[Array]], ClosedJaxpr] | None = None
) -> Iterator[Collected]:
    """Collects what is tapped inside. Python runs as it always does, so the code may be eager or be traced.

    With a `marking`, activations are marked too, and `rewrite(jaxpr, args)` takes the marks out of each jitted call.
    """
    collected = Collected()

    def handle(primitive: Primitive, args: Sequence[Array], params: Params) -> Tree:
        if primitive.name in JIT_NAMES:
            if rewrite is not None:
                params = {**params, "jaxpr": rewrite(params["jaxpr"], args)}
            collected.programs.append(params["jaxpr"])
        else:
            collected.others.add(primitive.name)
        if holds_taps(primitive, params):
            return _run(primitive, args, params, collected.taps)
        return primitive.bind(*args, **params)

    with collecting(True, marking), internals.intercept(handle):
        yield collected


# The interpreter.


def _evaluate(closed: ClosedJaxpr, args: Sequence[Array], taps: list[Tapped]) -> list[Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(variables: Iterable[Var | Literal]) -> list[Array]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for equation in jaxpr.eqns:
        primitive, params, source = equation.primitive, equation.params, equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
            if holds_taps(primitive, params):
                results = _run(primitive, read(equation.invars), params, taps)
            else:
                results = internals.bind(primitive, read(equation.invars), params)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _run(primitive: Primitive, args: Sequence[Array], params: Params, taps: list[Tapped]) -> list[Array]:
    """Runs an operation that is a tap or holds some."""
    if primitive is tap_p:
        site = params["site"]
        if site.function is not None:
            found, skeleton = split(site.function(*args))
            # A copy is no argument or result of a shard_map, which would be seen whole from outside.
            found = [jnp.copy(x) if site.axes else x for x in found]
            taps.append(Tapped(dataclasses.replace(site, parts={"value": (skeleton, slice(None))}), found))
            return []
        taps.append(Tapped(site, args) if site.lost is None else _lost(site, site.lost))
        return list(args)
    rule = _give_up if why_closed(primitive, params) else _RULES[primitive.name]
    results, found = rule(primitive, list(args), params)
    taps += found
    return results


def _lost(site: Site, reason: str) -> Tapped:
    return Tapped(site, [Lost(reason)] * len(site.shapes))


class _Threaded(NamedTuple):
    """A jaxpr that also returns what is tapped in it. The taps' leaves are places among its arguments and results."""

    jaxpr: ClosedJaxpr
    taps: list[Tapped]

    def fill(self, values: Sequence[Array]) -> list[Tapped]:
        return [tapped.map(values.__getitem__) for tapped in self.taps]


_threaded: "weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, dict[bool, _Threaded]]" = weakref.WeakKeyDictionary()


def _thread_out(jaxpr: Jaxpr | ClosedJaxpr, reuse: bool = True) -> _Threaded:
    """With `reuse`, a tapped value that is an argument or a result already gets no output of its own."""
    known = _threaded.setdefault(jaxpr, {})
    if reuse not in known:
        closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
        taps: list[Tapped] = []

        def with_taps(*args: Array) -> list[Array]:
            values = [*args, *_evaluate(closed, args, taps)]
            places: dict[int, int] = {id(x): index for index, x in reversed(list(enumerate(values)))} if reuse else {}

            def place(x: Array) -> int:
                if id(x) not in places:
                    places[id(x)] = len(values)
                    values.append(x)
                return places[id(x)]

            taps[:] = [tapped.map(place) for tapped in taps]
            return values[len(args) :]

        known[reuse] = _Threaded(jax.make_jaxpr(with_taps)(*closed.in_avals), taps)
    return known[reuse]


# The rules. Each runs an operation, and returns its results and what was tapped in it.

_Ran = tuple[list[Array], list[Tapped]]


def why_closed(primitive: Primitive, params: Params) -> str | None:
    """Returns where a value inside this operation is, if it cannot be brought out."""
    name = primitive.name
    if name == "scan" and not ("num_carry" in params and params["length"]):
        return f"inside a scan of {params['length']} steps"
    return None if name in _RULES else "inside " + {"while": "a while_loop", "xla_pmap": "jax.pmap"}.get(name, name)


def _give_up(primitive: Primitive, args: list[Array], params: Params, where: str | None = None) -> _Ran:
    where = where or why_closed(primitive, params) or f"inside {primitive.name}"
    return internals.bind(primitive, args, params), [_lost(site, where) for site in sites_of(primitive, params)]


def _inline(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    """The step is differentiated already, so a custom derivative that is still there has no use."""
    [jaxpr] = (x for x in params.values() if isinstance(x, ClosedJaxpr))
    taps: list[Tapped] = []
    return _evaluate(jaxpr, args, taps), taps


def _jit(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    threaded = _thread_out(params["jaxpr"])
    results = internals.bind(primitive, args, internals.with_more_outputs(params, threaded.jaxpr))
    return results[: len(params["jaxpr"].out_avals)], threaded.fill(args + results)


def _checkpoint(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    threaded = _thread_out(params["jaxpr"])
    results = internals.bind(primitive, *internals.checkpoint_of(threaded.jaxpr, args, params))
    return results[: len(params["jaxpr"].outvars)], threaded.fill(args + results)


def _scan(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    body, length = params["jaxpr"], params["length"]
    limits = [site.max_repeats for site in sites_in(body.jaxpr)]
    if all(limit is not None and length > limit for limit in limits):
        return _give_up(primitive, args, params, f"inside a scan of {length} steps")
    threaded = _thread_out(body, reuse=False)
    results = internals.bind(primitive, args, {**params, "jaxpr": threaded.jaxpr})
    taps = [dataclasses.replace(x, repeats=(length, *x.repeats)) for x in threaded.fill(args + results)]
    return results[: len(body.out_avals)], [x.map(lambda rows: rows[::-1]) if params["reverse"] else x for x in taps]


_padded: "weakref.WeakKeyDictionary[ClosedJaxpr, dict[tuple[ClosedJaxpr, ...], tuple[ClosedJaxpr, ...]]]"
_padded = weakref.WeakKeyDictionary()


def _cond(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    branches, operands = params["branches"], args[1:]
    count = len(branches[0].out_avals)
    threaded = [_thread_out(branch) for branch in branches]
    # What a branch returns is not what it tapped when another is taken, so each has outputs of its own.
    places = [sorted({x for tapped in one.taps for x in tapped.leaves if type(x) is int}) for one in threaded]
    places = [[x - len(operands) for x in own if x >= len(operands)] for own in places]

    def padded(taken: int, *operands: Array) -> list[Array]:
        results: list[Array] = jaxpr_as_fun(threaded[taken].jaxpr)(*operands)
        return results[:count] + [
            results[place] if branch == taken else jnp.zeros_like(threaded[branch].jaxpr.out_avals[place])
            for branch, own in enumerate(places)
            for place in own
        ]

    known = _padded.setdefault(branches[0], {})
    if branches[1:] not in known:
        traces = (jax.make_jaxpr(functools.partial(padded, taken)) for taken in range(len(branches)))
        known[branches[1:]] = tuple(trace(*branches[0].in_avals) for trace in traces)
    results = internals.bind(primitive, args, {**params, "branches": known[branches[1:]]})
    further, taps = iter(results[count:]), []
    for one, own in zip(threaded, places, strict=True):
        values = dict(enumerate(operands)) | {len(operands) + place: next(further) for place in own}
        for tapped in one.taps:
            inside = {index for index, x in enumerate(tapped.leaves) if type(x) is int and x >= len(operands)}
            taps.append(dataclasses.replace(tapped.map(values.__getitem__), zeroed=tapped.zeroed | inside))
    return results[:count], taps


def _shard_map(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    mapped, count = internals.shard_map_of(params), len(params["jaxpr"].outvars)
    first = len(args) + count
    # By the axes along which they are stacked, the further results under their places.
    specs = {x.axes: PartitionSpec(x.axes) if x.axes else PartitionSpec() for x in sites_in(params["jaxpr"])}
    taps: list[Tapped] = []

    def body(*shards: Array) -> tuple[list[Array], dict[tuple[str, ...], dict[int, Array]]]:
        threaded = _thread_out(params["jaxpr"])
        results, taps[:] = jaxpr_as_fun(threaded.jaxpr)(*shards), threaded.taps
        if mapped.is_checked:
            varies = [bool(internals.varying_axes(jax.typeof(x))) for x in results]
        else:
            is_split = [any(axis is not None for axis in spec) for spec in mapped.in_specs]
            varies = varying_results(threaded.jaxpr.jaxpr, is_split, mapped.axes)
        further: dict[tuple[str, ...], dict[int, Array]] = {axes: {} for axes in specs}
        for tapped in taps:
            for place in (x for x in tapped.leaves if type(x) is int and x >= first):
                x, site = results[place - len(args)], tapped.site
                if site.function is not None or not varies[place - len(args)]:
                    further[site.axes][place] = jnp.expand_dims(x, 0) if site.axes else x
        return results[:count], further

    results, further = mapped.apply(body, specs)(*args)
    values, lost = [*args, *results], Lost("different on each device of a shard_map or pmap")

    def value(axes: tuple[str, ...], place: int) -> Array:
        if axes:
            return internals.replicated(further[axes][place])
        return values[place] if place < first else further[axes].get(place, lost)

    return results, [tapped.map(functools.partial(value, tapped.site.axes)) for tapped in taps]


_RULES: dict[str, Callable[[Primitive, list[Array], Params], _Ran]] = {
    **dict.fromkeys(JIT_NAMES, _jit),
    **dict.fromkeys(("remat2", "checkpoint"), _checkpoint),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "closed_call"), _inline),
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
