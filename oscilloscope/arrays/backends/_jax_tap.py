"""Marks values inside a JAX program, and brings them out of the functions and loops that they arise in.

A tap is an identity primitive, which is bound only inside `collect`. There, each operation that holds a tap is replaced
by one with further outputs: its jaxpr is evaluated anew by a small interpreter, which has a rule for each kind.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, Tree
from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_internals import JIT_NAMES, Params


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """One call of `tap`.

    Attributes:
        label: What the caller said about it.
        parts: For each tree that was tapped, its structure, and which of the tap's operands are its leaves.
        shapes: The shape of each operand.
        max_repeats: How many runs under `scan` are worth keeping.
        lost: Why its values cannot be had, or None.
    """

    label: object
    parts: Mapping[str, tuple[Skeleton, slice]]
    shapes: Sequence[tuple[int, ...]]
    max_repeats: int | None
    lost: str | None = None

    def zeros(self, part: str) -> Tree:
        """Returns a tree that is shaped like a tapped one, and takes no memory."""
        skeleton, own = self.parts[part]
        return skeleton.fill([np.broadcast_to(0.0, shape) for shape in self.shapes[own]])


@dataclasses.dataclass(frozen=True)
class Lost:
    """Stands for a leaf that could not be brought out. The reason continues "it is ..."."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Tapped:
    """What a tap saw. A leaf that is also an argument or a result of the program is the very same object.

    Attributes:
        leaves: Arrays, or `Lost`.
        repeats: The lengths of the scans around it, outermost first. Each leaf has these as further axes, in the order
            in which the steps ran.
        zeroed: The leaves that arise in a branch of a `cond`, and are zero when another is taken.
    """

    site: Site
    leaves: Sequence[Array]
    repeats: tuple[int, ...] = ()
    zeroed: frozenset[int] = frozenset()

    def why_lost(self, part: str) -> str | None:
        lost = (x.reason for x in self.leaves[self.site.parts[part][1]] if type(x) is Lost)
        return next(lost, None)

    def is_zeroed(self, part: str) -> bool:
        return not self.zeroed.isdisjoint(range(len(self.leaves))[self.site.parts[part][1]])

    def tree(self, part: str, convert: Callable[[Array], Array] = lambda x: x) -> Tree:
        skeleton, own = self.site.parts[part]
        return skeleton.fill([convert(x) for x in self.leaves[own]])

    def map(self, function: Callable[[Array], Array]) -> "Tapped":
        return dataclasses.replace(self, leaves=[x if type(x) is Lost else function(x) for x in self.leaves])


@dataclasses.dataclass
class Collected:
    """What ran inside `collect`: the taps in order, the jitted functions, and the names of the other operations."""

    taps: list[Tapped] = dataclasses.field(default_factory=list)
    programs: list[ClosedJaxpr] = dataclasses.field(default_factory=list)
    others: set[str] = dataclasses.field(default_factory=set)


# The primitive.

tap_p = Primitive("oscilloscope_tap")
tap_p.multiple_results = True
tap_p.def_impl(lambda *leaves, site: leaves)
tap_p.def_abstract_eval(lambda *leaves, site: leaves)
mlir.register_lowering(tap_p, lambda context, *leaves, site: leaves)
# A value that is differentiated through, as an inner update of meta-learning is, counts as part of the model.
ad.primitive_jvps[tap_p] = lambda primals, tangents, site: (primals, tangents)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], site: Site) -> tuple[list[Array], Sequence[int | None]]:
    return tap_p.bind(*leaves, site=dataclasses.replace(site, lost="under jax.vmap")), axes


if hasattr(batching, "fancy_primitive_batchers"):
    batching.fancy_primitive_batchers[tap_p] = lambda _, leaves, axes, site: (
        _batch(leaves, axes, site) if any(axis is not None for axis in axes) else (tap_p.bind(*leaves, site=site), axes)
    )
else:
    batching.primitive_batchers[tap_p] = _batch


class _Thread(threading.local):
    is_collecting = False


_thread = _Thread()


def is_collecting() -> bool:
    return _thread.is_collecting


@contextlib.contextmanager
def collecting(is_on: bool) -> Iterator[None]:
    """Turns taps on or off. A function that was traced with the other setting is traced again."""
    before, _thread.is_collecting = _thread.is_collecting, is_on
    try:
        with internals.trace_cache("oscilloscope" if is_on else None):
            yield
    finally:
        _thread.is_collecting = before


def tap(label: object, trees: Mapping[str, Tree], max_repeats: int | None = None) -> dict[str, Tree]:
    """Returns the trees, and shows them to the enclosing `collect`, if there is one."""
    if not _thread.is_collecting:
        return dict(trees)
    leaves: list[Array] = []
    parts = {}
    for name, tree in trees.items():
        own, skeleton = split(tree, lambda x: isinstance(x, jax.Array))
        parts[name] = skeleton, slice(len(leaves), len(leaves) + len(own))
        leaves += own
    site = Site(label, parts, [x.shape for x in leaves], max_repeats)
    same = Tapped(site, tap_p.bind(*leaves, site=site))
    return {name: same.tree(name) for name in trees}


@contextlib.contextmanager
def collect() -> Iterator[Collected]:
    """Collects what is tapped inside. Python runs as it always does, so the code may be eager or be traced."""
    collected = Collected()

    def handle(primitive: Primitive, args: Sequence[Array], params: Params) -> Tree:
        if primitive.name in JIT_NAMES:
            collected.programs.append(params["jaxpr"])
        else:
            collected.others.add(primitive.name)
        if _holds_taps(primitive, params):
            return _run(primitive, args, params, collected.taps)
        return primitive.bind(*args, **params)

    with collecting(True), internals.intercept(handle):
        yield collected


# Finding taps.

_sites: "weakref.WeakKeyDictionary[Jaxpr, list[Site]]" = weakref.WeakKeyDictionary()


def inner_jaxprs(params: Params) -> Iterator[Jaxpr]:
    for value in params.values():
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, ClosedJaxpr | Jaxpr):
                yield x.jaxpr if isinstance(x, ClosedJaxpr) else x


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations at every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation.params):
            yield from equations_in(inner)


def sites_in(jaxpr: Jaxpr) -> list[Site]:
    if jaxpr not in _sites:
        _sites[jaxpr] = [site for equation in jaxpr.eqns for site in _sites_of(equation.primitive, equation.params)]
    return _sites[jaxpr]


def _sites_of(primitive: Primitive, params: Params) -> list[Site]:
    return [params["site"]] if primitive is tap_p else [x for jaxpr in inner_jaxprs(params) for x in sites_in(jaxpr)]


def _holds_taps(primitive: Primitive, params: Params) -> bool:
    return bool(_sites_of(primitive, params))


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
            if _holds_taps(primitive, params):
                results = _run(primitive, read(equation.invars), params, taps)
            else:
                results = internals.bind(primitive, read(equation.invars), params)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _run(primitive: Primitive, args: Sequence[Array], params: Params, taps: list[Tapped]) -> list[Array]:
    """Runs an operation that is a tap or holds some."""
    if primitive is tap_p:
        site = params["site"]
        taps.append(Tapped(site, args) if site.lost is None else _lost(site, site.lost))
        return list(args)
    rule = _RULES.get(primitive.name, _give_up)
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


def _give_up(primitive: Primitive, args: list[Array], params: Params, where: str | None = None) -> _Ran:
    name = {"while": "a while_loop", "xla_pmap": "jax.pmap"}.get(primitive.name, primitive.name)
    lost = [_lost(site, where or f"inside {name}") for site in _sites_of(primitive, params)]
    return internals.bind(primitive, args, params), lost


def _jit(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    threaded = _thread_out(params["jaxpr"])
    results = internals.bind(primitive, args, internals.with_more_outputs(params, threaded.jaxpr))
    return results[: len(params["jaxpr"].out_avals)], threaded.fill(args + results)


def _checkpoint(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    threaded = _thread_out(params["jaxpr"])
    if threaded.jaxpr.consts:
        return _give_up(primitive, args, params)
    results = internals.bind(primitive, args, {**params, "jaxpr": threaded.jaxpr.jaxpr})
    return results[: len(params["jaxpr"].outvars)], threaded.fill(args + results)


def _scan(primitive: Primitive, args: list[Array], params: Params) -> _Ran:
    body, length = params["jaxpr"], params["length"]
    limits = [site.max_repeats for site in sites_in(body.jaxpr)]
    if "num_carry" not in params or not length or all(limit is not None and length > limit for limit in limits):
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
    taps: list[Tapped] = []
    is_kept: list[bool] = []

    def body(*shards: Array) -> tuple[list[Array], list[Array]]:
        threaded = _thread_out(params["jaxpr"])
        results = jaxpr_as_fun(threaded.jaxpr)(*shards)
        if mapped.is_checked:
            varies = [internals.varies_by_type(x) for x in results]
        else:
            is_split = [any(axis is not None for axis in spec) for spec in mapped.in_specs]
            varies = _varying_results(threaded.jaxpr.jaxpr, is_split, mapped.axes)
        taps[:], is_kept[:] = threaded.taps, [not x for x in varies[count:]]
        return results[:count], list(itertools.compress(results[count:], is_kept))

    results, replicated = mapped.apply(body)(*args)
    kept = iter(replicated)
    lost = Lost("different on each device of a shard_map or pmap")
    values = [*args, *results, *(next(kept) if keep else lost for keep in is_kept)]
    return results, [tapped.map(values.__getitem__) for tapped in taps]


_JOINING = ("psum", "pmax", "pmin", "all_gather")
_PARTING = ("axis_index", "ppermute", "all_to_all", "reduce_scatter")


def _varying_results(jaxpr: Jaxpr, varying_args: Sequence[bool], axes: frozenset[str]) -> list[bool]:
    """Returns which results of a function under `shard_map` may differ between devices."""
    varying = set(itertools.compress(jaxpr.invars, varying_args))

    def vary(variables: Iterable[Var | Literal]) -> list[bool]:
        return [not isinstance(x, Literal) and x in varying for x in variables]

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in JIT_NAMES:
            found = _varying_results(params["jaxpr"].jaxpr, vary(equation.invars), axes)
            varying.update(itertools.compress(equation.outvars, found))
            continue
        if name in _JOINING and params.get("axis_index_groups") is None:
            over = params.get("axes", params.get("axis_name"))
            if axes <= set(over if isinstance(over, tuple) else [over]):
                continue
        inside = [x.primitive.name for inner in inner_jaxprs(params) for x in equations_in(inner)]
        if any(vary(equation.invars)) or not {name, *inside}.isdisjoint(_PARTING):
            varying.update(equation.outvars)
    return vary(jaxpr.outvars)


_RULES: dict[str, Callable[[Primitive, list[Array], Params], _Ran]] = {
    **dict.fromkeys(JIT_NAMES, _jit),
    **dict.fromkeys(("remat2", "checkpoint"), _checkpoint),
    "scan": _scan,
    "cond": _cond,
    "shard_map": _shard_map,
}
