"""All that watching a step needs of JAX beyond its public interface, and all that differs between its versions."""

import contextlib
import functools
import importlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config as _config
from jax._src import core as _core
from jax._src import effects as _effects
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.sharding_impls import UNSPECIFIED
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from oscilloscope._util.patches import patched
from oscilloscope.arrays._types import Array, Tree

Params = Mapping[str, Any]
# Is given each operation, and returns its results.
Handler = Callable[[Primitive, Sequence[Array], Params], Tree]
JIT_NAMES = ("jit", "pjit")

_equation_numbers = itertools.count()
_user_context = jax.make_user_context(None) if hasattr(jax, "make_user_context") else None


def trace_cache(key: str | None) -> contextlib.AbstractContextManager[object]:
    """Returns a context whose traces JAX keeps apart from those under any other key. None is the usual one."""
    if _user_context is not None:
        return _user_context(key)  # type: ignore[no-any-return]
    # Older versions have no such context, but a setting that is part of the cache key, and may match nothing.
    pattern = None if key is None else f"(?!){re.escape(key)}"
    return _config.hlo_source_file_canonicalization_regex(pattern)  # type: ignore[no-any-return]


class _Interceptor:
    """Stands in for the current trace. It is the same trace to all who ask, or NNX would refuse to change a module."""

    def __init__(self, trace: object, handler: Handler) -> None:
        self.intercepted, self._handler = trace, handler

    def __getattr__(self, name: str) -> object:
        return getattr(self.intercepted, name)

    def process_primitive(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Tree:
        with _core.set_current_trace(self.intercepted):
            return self._handler(primitive, args, params)


def intercept(handler: Handler) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which each operation goes to `handler`. A call of a jitted function is one operation."""
    return _core.set_current_trace(_Interceptor(_core.trace_ctx.trace, handler))  # type: ignore[no-any-return]


@contextlib.contextmanager
def not_intercepted() -> Iterator[None]:
    """Suspends `intercept`, if no transformation has begun since."""
    trace = _core.trace_ctx.trace
    with _core.set_current_trace(trace.intercepted if isinstance(trace, _Interceptor) else trace):
        yield


def is_tracing() -> bool:
    """Returns whether the caller is inside a transformation, such as `jit`."""
    return not _core.trace_state_clean()


def bind(primitive: Primitive, args: Sequence[Array], params: Params) -> list[Array]:
    """Runs an equation of a jaxpr."""
    given = primitive.get_bind_params(dict(params))
    functions, given = given if isinstance(given, tuple) else ((), given)
    results = primitive.bind(*functions, *args, **given)
    return list(results) if primitive.multiple_results else [results]


def define_batching(primitive: Primitive, rule: Callable[..., Tree]) -> None:
    """Sets a primitive's rule for `vmap`. It may be called with no mapped operand."""
    if hasattr(batching, "fancy_primitive_batchers"):
        batching.fancy_primitive_batchers[primitive] = lambda _, *args, **params: rule(*args, **params)
    else:
        batching.primitive_batchers[primitive] = rule


def define_checkpointing(primitive: Primitive, rule: Callable[..., Tree]) -> None:
    """Sets how `checkpoint` divides a primitive's equation between the forward and the backward pass."""
    _partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def define_known_params(primitive: Primitive, change: Callable[..., Params]) -> None:
    """Sets how a primitive's parameters change when partial evaluation finds all its operands known."""

    def rule(trace: Any, *tracers: Any, **params: object) -> Tree:
        is_known = all(x.is_known() for x in tracers)
        return trace.default_process_primitive(primitive, tracers, change(**params) if is_known else params)

    _partial_eval.custom_partial_eval_rules[primitive] = rule


def keeping_unused(effect: _effects.Effect) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which partial evaluation keeps the equations with an effect, in order, as in newer JAX."""

    def new_eqn_recipe(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        recipe = original(*args, **kwargs)._replace(eqn_id=next(_equation_numbers))
        if effect in recipe.effects and recipe.in_tracers:
            trace, unknown = recipe.in_tracers[0]._trace, _partial_eval.PartialVal.unknown(_core.abstract_token)
            vars(trace).setdefault("kept", []).append(_partial_eval.JaxprTracer(trace, unknown, recipe))
        return recipe

    def toposort(original: Callable[..., Any], ends: Sequence[Any]) -> Any:
        if not (kept := [x for trace in {x._trace for x in ends} for x in vars(trace).pop("kept", ())]):
            return original(ends)
        return sorted(original((*ends, *kept)), key=lambda x: getattr(x.recipe, "eqn_id", -1))

    is_needed = hasattr(_partial_eval, "toposort") and not hasattr(_partial_eval, "EffectHandle")
    changes = (new_eqn_recipe, toposort) if is_needed else ()
    return patched((_partial_eval, x.__name__, functools.partial(functools.partial, x)) for x in changes)


def new_effect() -> _effects.Effect:
    """Returns an effect that is allowed everywhere, and does nothing but keep its equation alive."""
    kind = type("Keep", (_effects.Effect,), {})
    for name in (
        "lowerable",
        "control_flow_allowed",
        "custom_derivatives_allowed",
        "remat_allowed",
        "partial_eval_kept",
    ):
        if (kinds := getattr(_effects, f"{name}_effects", None)) is not None:
            kinds.add_type(kind)
    return kind()


def with_more_outputs(params: Params, jaxpr: _core.ClosedJaxpr) -> Params:
    """Returns the parameters of a `jit` equation for a jaxpr that has further outputs."""
    more = len(jaxpr.out_avals) - len(params["out_shardings"])
    return {
        **params,
        "jaxpr": jaxpr,
        "out_shardings": (*params["out_shardings"], *[UNSPECIFIED] * more),
        "out_layouts": (*params["out_layouts"], *[None] * more),
    }


def checkpoint_of(jaxpr: _core.ClosedJaxpr, args: Sequence[Array], params: Params) -> tuple[list[Array], Params]:
    """Returns the operands and parameters of a `checkpoint` equation for another jaxpr, which may have constants."""
    barriers = params["prevent_cse"]
    barriers = (False,) * len(jaxpr.consts) + barriers if isinstance(barriers, tuple) else barriers
    changes = {"jaxpr": _partial_eval.convert_constvars_jaxpr(jaxpr.jaxpr), "prevent_cse": barriers}
    return [*jaxpr.consts, *args], {**params, **changes}


def without_dead_code(jaxpr: _core.Jaxpr) -> _core.Jaxpr:
    """Returns a jaxpr with the same constants, arguments and results, without what they do not need."""
    return _partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


class JitOptions(NamedTuple):
    """What `jax.jit` was told about a function's arguments."""

    static_argnums: tuple[int, ...]
    static_argnames: tuple[str, ...]
    donate_argnums: tuple[int, ...]
    donate_argnames: tuple[str, ...]

    @property
    def static(self) -> tuple[int | str, ...]:
        return (*self.static_argnums, *self.static_argnames)


def jit_options(function: object) -> JitOptions | None:
    """Returns the options of a function from `jax.jit`. None for any other, or if it cannot run in another `jit`."""
    if not isinstance(function, jax.stages.Wrapped) or type(function).__name__ != "PjitFunction":
        return None
    info = getattr(function, "_jit_info", None)
    if info is None or info.compiler_options_kvs or info.device or info.backend:
        return None
    if any(layout is not None for layout in (*info.in_layouts_leaves, *info.out_layouts_leaves)):
        return None
    return JitOptions(*(tuple(getattr(info, name)) for name in JitOptions._fields))


class ShardMap(NamedTuple):
    """A `shard_map` equation.

    Attributes:
        axes: The axes of the mesh that it maps over.
        is_checked: Whether the type of each value says along which axes it varies.
        apply: Maps a function of the same arguments, which returns the same results and a tree with the given specs.
    """

    in_specs: tuple[PartitionSpec, ...]
    axes: frozenset[str]
    is_checked: bool
    apply: Callable[[Callable[..., Tree], Tree], Callable[..., Tree]]


def shard_map_of(params: Params) -> ShardMap:
    mesh = params["mesh"]
    if "in_specs" in params:
        shard_map, in_specs, out_specs = jax.shard_map, params["in_specs"], params["out_specs"]
        axes, is_checked = params.get("newly_manual_axes") or params["manual_axes"], params["check_vma"]
        options = {"axis_names": axes, "check_vma": is_checked}
    else:
        from jax.experimental.shard_map import shard_map  # type: ignore[no-redef]

        in_specs, out_specs = (
            [PartitionSpec(*map(names.get, range(max(names, default=-1) + 1))) for names in params[key]]
            for key in ("in_names", "out_names")
        )
        axes, is_checked = frozenset(mesh.axis_names) - params["auto"], params["check_rep"]
        options = {"auto": params["auto"], "check_rep": is_checked}

    def apply(body: Callable[..., Tree], further: Tree) -> Callable[..., Tree]:
        specs = (list(out_specs), further)
        return shard_map(body, mesh=mesh, in_specs=tuple(in_specs), out_specs=specs, **options)  # type: ignore[no-any-return]

    return ShardMap(tuple(in_specs), frozenset(axes), is_checked, apply)


def varying_axes(aval: Any) -> frozenset[str]:
    """Returns the axes along which a value of this type, inside a checked `shard_map`, may differ."""
    return frozenset(aval.mat.varying | aval.mat.unreduced if hasattr(aval, "mat") else aval.vma)


def replicated(x: Array) -> Array:
    """Returns a traced array with no explicit sharding, which would have to be spelled out in each later reshape."""
    if not any(jax.typeof(x).sharding.spec):
        return x
    reshard = getattr(jax.sharding, "reshard", None) or importlib.import_module("jax.experimental.shard").reshard
    return reshard(x, jax.NamedSharding(jax.typeof(x).sharding.mesh, PartitionSpec()))


_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic")


def frames_of(equation: Any) -> Iterator[tuple[str, int]]:
    """Yields the file and line of the calls that made an equation, outwards, as far as the function it belongs to."""
    traceback = equation.source_info.traceback
    for frame in () if traceback is None else traceback.frames:
        if frame.function_name in _TRACING:  # What called it then need not be what calls it now.
            return
        yield frame.file_name, frame.line_num


def scopes_of(equation: Any) -> tuple[list[str], bool]:
    """Returns the name scopes of an equation, outermost first, and whether it is in a backward pass."""
    parts = [(type(part).__name__ == "Scope", part.name) for part in equation.source_info.name_stack.stack]
    return [name for is_scope, name in parts if is_scope], (False, "transpose") in parts


@contextlib.contextmanager
def derivatives_in_scopes(prefix: str, is_wanted: Callable[[Primitive], bool]) -> Iterator[None]:
    """Traces each primitive's derivative under a name scope, which is all that another thread can notice."""

    def scoped(name: str, rule: Callable[..., Tree], /, *args: Tree, **params: object) -> Tree:
        with jax.named_scope(prefix + name):
            return rule(*args, **params)

    rules = {primitive: rule for primitive, rule in ad.primitive_jvps.items() if is_wanted(primitive)}
    ad.primitive_jvps.update({x: functools.partial(scoped, x.name, rule) for x, rule in rules.items()})
    try:
        yield
    finally:
        ad.primitive_jvps.update(rules)


def value_on_devices(x: Array) -> Array:
    """Returns the arrays of all devices behind a value inside a `shard_map` that runs eagerly."""
    return x.val if isinstance(x, _core.Tracer) and isinstance(getattr(x, "val", None), jax.Array) else x
