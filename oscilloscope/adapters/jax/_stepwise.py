"""Runs the jaxpr of a step one operation at a time, through its functions, loops and branches."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from oscilloscope._replay.flow import Flow, Note, Operation
from oscilloscope._replay.sources import Source, better, source_in
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array
from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_flax import modules_marked
from oscilloscope.arrays.backends._jax_marks import KEEP, LAYER_SCOPE, Kind, mark_p
from oscilloscope.arrays.backends._jax_survey import root_paths
from oscilloscope.arrays.backends._jax_tap import Marking, collecting, tap_p
from oscilloscope.arrays.backends._jaxprs import inner_jaxprs

_DERIVATIVE_SCOPE = "oscilloscope_derivative_"
_CALLS = (
    *internals.JIT_NAMES,
    *("remat2", "checkpoint", "closed_call", "core_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"),
)
_NESTING = (*_CALLS, "scan", "while", "cond", "shard_map", "xla_pmap", mark_p.name, tap_p.name)
_NAMES = {"convert_element_type": "cast"}

Noted = tuple[Array, Note]


@contextlib.contextmanager
def layers_marked(marking: Marking) -> Iterator[None]:
    """A step that is traced inside shows the layer of each operation, and what each derivative is of."""

    def is_plain(primitive: Primitive) -> bool:
        return primitive.name not in _NESTING

    with (
        modules_marked(),
        internals.keeping_unused(KEEP),
        internals.derivatives_in_scopes(_DERIVATIVE_SCOPE, is_plain),
        collecting(True, marking),
    ):
        yield


class _Around(NamedTuple):
    """What an operation inherits from the functions and loops that it is in. `runs` counts through the scans."""

    equations: tuple[JaxprEqn, ...] = ()
    layer: str | None = None
    is_backward: bool = False
    runs: str = ""


def _source(equations: Sequence[JaxprEqn]) -> Source | None:
    return functools.reduce(better, (source_in(internals.frames_of(x)) for x in reversed(equations)), None)


class Stepwise:
    """`paths` has those of the jaxpr's arguments, which give NNX modules theirs."""

    def __init__(self, jaxpr: ClosedJaxpr, marking: Marking, paths: Sequence[str]) -> None:
        roots = root_paths(jaxpr.jaxpr, paths)
        self._jaxpr = jaxpr
        self._layers = [f"{roots.get(root, '')}/{path}".strip("/") for root, path in marking.layers or ()]
        self._flow = Flow()

    def run(self, inputs: Sequence[Noted], flow: Flow) -> list[Note]:
        self._flow = flow
        given = [(x if isinstance(x, jax.Array) else jnp.asarray(x), note) for x, note in inputs]
        # A user who checks every operation must not be stopped by the very NaN that is being looked for.
        with jax.debug_nans(False), jax.debug_infs(False):
            return [note for _, note in self._evaluate(self._jaxpr, given, _Around())]

    def _evaluate(self, closed: ClosedJaxpr | Jaxpr, args: Sequence[Noted], around: _Around) -> list[Noted]:
        jaxpr, consts = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, [])
        values = dict(zip(jaxpr.invars, args, strict=True))
        values.update((var, (x, self._flow.constant(x))) for var, x in zip(jaxpr.constvars, consts, strict=True))
        last_use = {x: index for index, one in enumerate(jaxpr.eqns) for x in one.invars if isinstance(x, Var)}
        last_use |= {x: -1 for x in jaxpr.outvars if isinstance(x, Var)}

        def read(x: Var | Literal) -> Noted:
            return (x.val, self._flow.constant(np.asarray(x.val))) if isinstance(x, Literal) else values[x]

        for index, equation in enumerate(jaxpr.eqns):
            results = self._equation(equation, list(map(read, equation.invars)), around)
            values.update((var, x) for var, x in zip(equation.outvars, results, strict=True) if var in last_use)
            for var in equation.invars:
                if isinstance(var, Var) and last_use[var] == index:
                    values.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, args: list[Noted], outer: _Around) -> list[Noted]:
        primitive, params = equation.primitive, equation.params
        scopes, is_backward = internals.scopes_of(equation)
        layers = [self._layers[int(x.removeprefix(LAYER_SCOPE))] for x in scopes if x.startswith(LAYER_SCOPE)]
        layer = layers[-1] + outer.runs if layers and layers[-1] else outer.layer
        around = _Around((*outer.equations, equation), layer, outer.is_backward or is_backward, outer.runs)
        name = primitive.name
        if primitive is tap_p:
            return args[: len(equation.outvars)]
        if primitive is mark_p:
            return [self._mark(equation, args[0], around)]
        if name in _CALLS:
            inner = next(x for x in params.values() if isinstance(x, ClosedJaxpr | Jaxpr))
            return self._evaluate(inner, args, around)
        if name == "scan" and params["length"]:
            return self._scan(equation, args, around)
        if name == "while":
            return self._while(equation, args, around)
        if name == "cond":
            return self._evaluate(params["branches"][_as_int(args[0][0])], args[1:], around)
        if name == "shard_map" and (found := self._shard_map(equation, args, around)) is not None:
            return found
        with equation.ctx.manager:
            results = internals.bind(primitive, [x for x, _ in args], params)
        of = next((x.removeprefix(_DERIVATIVE_SCOPE) for x in scopes if x.startswith(_DERIVATIVE_SCOPE)), name)
        source = functools.partial(_source, around.equations)
        operation = Operation(_NAMES.get(of, of), source, layer, around.is_backward, is_derivative=of != name)
        notes = self._flow.step(operation, args, list(map(internals.value_on_devices, results)))
        return list(zip(results, notes, strict=True))

    def _mark(self, equation: JaxprEqn, arg: Noted, around: _Around) -> Noted:
        """A tap is a layer of one operation."""
        mark = equation.params["mark"]
        if mark.label.root is not None or mark.kind not in (Kind.VALUE, Kind.COTANGENT):
            return arg
        source = functools.partial(_source, around.equations)
        operation = Operation("tap", source, mark.label.path + around.runs, mark.kind is Kind.COTANGENT)
        return arg[0], self._flow.step(operation, [arg], [internals.value_on_devices(arg[0])])[0]

    def _moved(self, notes: Sequence[Note], x: Array) -> Noted:
        return x, self._flow.moved(notes, internals.value_on_devices(x))

    def _scan(self, equation: JaxprEqn, args: list[Noted], around: _Around) -> list[Noted]:
        params = equation.params
        first, count = params["num_consts"], params["num_carry"]
        consts, carry, stacks = args[:first], args[first : first + count], args[first + count :]
        # Only a scan over stacked weights is one over layers.
        is_over_layers = any(note.is_weight for _, note in stacks)
        rows: dict[int, list[Noted]] = {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            own = [self._moved([note], jax.lax.dynamic_index_in_dim(x, index, keepdims=False)) for x, note in stacks]
            own = [(x, note.of_layer(index)) for x, note in own]
            runs = f"{around.runs}/{index}" if is_over_layers else around.runs
            results = self._evaluate(params["jaxpr"], [*consts, *carry, *own], around._replace(runs=runs))
            carry, rows[index] = results[:count], results[count:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return carry + [self._moved([note for _, note in own], jnp.stack([x for x, _ in own])) for own in columns]

    def _while(self, equation: JaxprEqn, args: list[Noted], around: _Around) -> list[Noted]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[second:]
        while _as_int(self._evaluate(params["cond_jaxpr"], args[:first] + carry, around)[0][0]):
            carry = self._evaluate(params["body_jaxpr"], args[first:second] + carry, around)
        return carry

    def _shard_map(self, equation: JaxprEqn, args: list[Noted], around: _Around) -> list[Noted] | None:
        """Returns None if it cannot be run eagerly. It then counts as one operation."""
        [jaxpr], notes = inner_jaxprs(equation.params), list[Note]()

        def body(*shards: Array) -> tuple[list[Array], tuple[()]]:
            results = self._evaluate(jaxpr, list(zip(shards, (note for _, note in args), strict=True)), around)
            notes[:] = [note for _, note in results]
            return [x for x, _ in results], ()

        try:
            results = internals.shard_map_of(equation.params).apply(body, ())(*(x for x, _ in args))[0]
        except Exception as error:
            logging.debug("A shard_map is not looked into.", exc_info=error)
            return None
        return list(zip(results, notes, strict=True))


def _as_int(x: Array) -> int:
    """Raises for a value that differs between devices."""
    [value] = set(np.asarray(internals.value_on_devices(x)).ravel().tolist())
    return int(value)
