"""One call of an unchanged step: runs it plainly or with measurements, and gives its state."""

import dataclasses
import functools
import pickle
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.adapters._loop import FREED
from oscilloscope.adapters._tracing_driver import Plan, TracingDriver
from oscilloscope.adapters._watching import Arguments, BatchOption, LossOption, as_returned, find_loss
from oscilloscope.adapters.jax._flops import GIVEN, flops_of_call
from oscilloscope.adapters.jax._inline import Inline
from oscilloscope.adapters.jax._jitted import Args, Callee, Compiler, Function, Kwargs
from oscilloscope.adapters.jax._observe import optimizers_observed
from oscilloscope.adapters.jax._optimizers import KEYS, read_optimizers
from oscilloscope.adapters.jax._places import Paths, Place, argument_paths, paths_of
from oscilloscope.adapters.jax._program import times_one
from oscilloscope.adapters.jax._results import Results, is_jax_array
from oscilloscope.arrays import Tree
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._jax_collect import collect
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._jax_trees import Packed, pack

_NOT_KEPT = Unavailable(
    "the step did not keep it, and cannot be run again, since it donates or changes its arguments, has side effects or "
    "is not jitted. Use a trigger that fires during training."
)
_STEP, _MASK = "_oscilloscope_step", "_oscilloscope_mask"


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """What was learned by watching a call, and holds for the calls like it.

    Attributes:
        entries: The optimizer's entries, with a `Place` for each array. None for one that the step does not leave.
        roots: The paths of the weights and the optimizers' states.
        calls_per_update: How many calls make an update, or None if only `opt_state` can tell.
        is_pure: Whether running it again would give the same, and change nothing.
    """

    entries: dict[str, Tree]
    roots: frozenset[str]
    calls_per_update: int | None
    flops: Lazy | Unavailable
    is_pure: bool


jax.tree_util.register_static(Layout)


class Seen(NamedTuple):
    """What a watched call gives besides its outputs. `kept` has entries that the step itself does not leave."""

    layout: Layout
    results: Results | None
    kept: Packed | None


class Call:
    """A call that has been made.

    Attributes:
        inputs: The step's arguments, or None once they are let go.
        seen: None if the call was not watched.
    """

    __slots__ = ("inputs", "outputs", "seen")

    def __init__(self, inputs: tuple[Args, Kwargs] | None, outputs: Tree, seen: Seen | None = None) -> None:
        self.inputs, self.outputs, self.seen = inputs, as_returned(outputs), seen

    def forget_kept(self) -> None:
        if self.seen is not None and self.seen.kept is not None:
            self.seen = self.seen._replace(kept=None)


class _Traced(BaseException):
    """Ends a call once it is traced, before it is compiled. It is no Exception, so that nothing else catches it."""


def _trace(compiler: Compiler, function: Callable[[Args, Kwargs], Tree], args: Args, kwargs: Kwargs) -> Tree:
    """Returns what a function gives for the traced arguments. Nothing is compiled, donated or changed."""

    def trace(*args: Tree, **kwargs: Tree) -> None:
        raise _Traced(function(args, kwargs))

    try:
        compiler.jit(trace)(*args, **kwargs)
    except _Traced as traced:
        return traced.args[0]


def _is_place(x: object) -> bool:
    return type(x) is Place


def _placed(entry: Tree, places: dict[int, Place]) -> Tree:
    found, skeleton = split(entry, is_jax_array)
    return skeleton.fill([places[id(x)] for x in found]) if all(id(x) in places for x in found) else None


class WatchedStep:
    """A user's step, and the two compiled variants of it that measure: one returns the state for the host as well."""

    def __init__(self, step: Function, driver: TracingDriver, loss: LossOption, batch: BatchOption) -> None:
        self.callee = Callee(step)
        self._arguments = Arguments(self.callee.function, batch)
        self._driver, self._loss = driver, loss
        self._version = -1

    # Running it.

    def probe(self, args: Args, kwargs: Kwargs) -> Layout | None:
        """Traces a call without making it. Returns None for a step that is not compiled."""
        if (compiler := self.callee.compiler) is None:
            return None
        args, kwargs = self.callee.arguments(args, kwargs)
        generators = random.getstate(), np.random.get_state()
        layout: Layout = _trace(compiler, lambda args, kwargs: self._watch(args, kwargs)[1], args, kwargs)
        if pickle.dumps(generators) != pickle.dumps((random.getstate(), np.random.get_state())):
            # What is drawn while tracing becomes a constant, so the plain step has to draw the same.
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            _trace(compiler, lambda args, kwargs: self.callee.function(*args, **kwargs) is None, args, kwargs)
        return layout

    def run(self, args: Args, kwargs: Kwargs, step: int, plan: Plan | None, keep: bool) -> tuple[Tree, Seen]:
        """Makes a call, with the plan's compiled measurements. With `keep`, the whole state can be read afterwards."""
        compiler = self.callee.compiler
        args, kwargs = self.callee.arguments(args, kwargs)
        if compiler is None:
            outputs, layout, entries = self._watch(args, kwargs)
            return outputs, Seen(layout, None, pack(entries, is_jax_array))
        if self._version != self._driver.version:
            self._version, self._inline = self._driver.version, Inline(self._driver, None)
            self._variants = [compiler.jit(self._variant(self._inline, keeps)) for keeps in (False, True)]
        choice = self._inline.choose(plan)
        if plan is not None and not choice.is_complete:
            # A rate on the host reads a clock or a count, and is no reason to store every gradient.
            on_host = (entry for entry in plan.selection.entries if not entry.can_run_in_step)
            keep = keep or plan.serves_calls or not all(entry.is_rate for entry in on_host)
        if compiler.is_filtered:
            kwargs = {**kwargs, _STEP: np.asarray(step, np.int32), _MASK: choice.mask}
        else:
            kwargs = {**kwargs, _STEP: step, _MASK: choice.sent_mask}
        with transfers_allowed():
            return self._variants[keep](*args, **kwargs)  # type: ignore[no-any-return]

    def reads_on_host(self, plan: Plan) -> bool:
        """Returns whether a plan that `run` was given has more than the compiled measurements."""
        return not self._inline.choose(plan).is_complete

    def _watch(self, args: Args, kwargs: Kwargs) -> tuple[Tree, Layout, dict[str, Tree]]:
        """Calls the function once, eagerly or in a trace. Returns its outputs, and what its optimizers did."""
        named = self._arguments.by_name(args, kwargs)
        before = argument_paths(named)
        with optimizers_observed(), collect() as collected:
            outputs = self.callee.function(*args, **kwargs)
        arguments = argument_paths(named)
        after = paths_of(outputs, "outputs") | arguments
        entries, roots, calls_per_update = read_optimizers(collected.taps, before, after)
        places = {id(x): Place(path) for path, x in reversed(after.items())}
        compiler = self.callee.compiler
        changes = arguments.keys() != before.keys() or any(x is not before[path] for path, x in arguments.items())
        has_effects = any(program.effects for program in collected.programs)
        layout = Layout(
            {key: _placed(entry, places) for key, entry in entries.items()},
            roots,
            calls_per_update,
            flops_of_call(collected, compiler is not None),
            is_pure=compiler is not None and not (compiler.donates or changes or has_effects),
        )
        return outputs, layout, entries

    def _variant(self, inline: Inline, keeps: bool) -> Function:
        def train_step(*args: Tree, **kwargs: Tree) -> tuple[Tree, Seen]:
            step, mask = kwargs.pop(_STEP), kwargs.pop(_MASK)
            outputs, layout, entries = self._watch(args, kwargs)
            own = self._own_entries(self._arguments.by_name(args, kwargs), outputs, layout)
            kept = {key: entries[key] for key in KEYS if layout.entries[key] is None}
            if inline.group_count == 1 and not keeps:
                entries |= times_one(kept, mask[0])
            if self.callee.compiler is not None and self.callee.compiler.donates:
                kept["batch"] = own["batch"]
            results = inline.trace(pack(entries | own, is_jax_array), step, mask, some_due=not keeps)
            return outputs, Seen(layout, results, pack(kept, is_jax_array) if keeps else None)

        return train_step

    # Its state.

    def _own_entries(self, named: dict[str, Tree] | None, outputs: Tree, layout: Layout) -> dict[str, Tree]:
        return {
            "outputs": outputs,
            "loss": find_loss(outputs, self._loss, layout.roots),
            "args": FREED if named is None else named,
            "batch": FREED if named is None else self._arguments.batch_in(named),
            "flops": GIVEN if self._driver.is_static("flops") else layout.flops,
        }

    def named(self, call: Call) -> dict[str, Tree] | None:
        return None if call.inputs is None else self._arguments.by_name(*self.callee.arguments(*call.inputs))

    def state(self, call: Call, layout: Layout, replay: Callable[[], Seen] | None = None) -> dict[str, Tree]:
        """Returns a call's state. What it neither left nor kept comes from `replay`, if that is given."""
        named = self.named(call)

        @functools.cache
        def after() -> Paths:
            return paths_of(call.outputs, "outputs") | argument_paths(named or {})

        def fill(entry: Tree) -> Tree:
            places, skeleton = split(entry, _is_place)
            return skeleton.fill([after()[place.path] for place in places])

        def replayed(key: str) -> Tree:
            return replay().kept.unpack()[key]  # type: ignore[misc, union-attr]

        kept = {} if call.seen is None or call.seen.kept is None else call.seen.kept.unpack()
        state = self._own_entries(named, call.outputs, layout) | kept
        for key, entry in layout.entries.items():
            if key in kept:
                continue
            if entry is None:
                state[key] = _NOT_KEPT if replay is None else Lazy(functools.partial(replayed, key))
            elif type(entry) is Unavailable:
                state[key] = entry
            elif (call.seen is None or named is None) and not all(
                x.path in after() for x in split(entry, _is_place)[0]
            ):
                state[key] = FREED if named is None else _NOT_KEPT
            else:
                state[key] = Lazy(functools.partial(fill, entry))
        return state

    def last_state(self, call: Call, step: int, known: Layout) -> dict[str, Tree]:
        """Returns all that can still be had of a call, once it has turned out to be the last."""
        layout = call.seen.layout if call.seen is not None else call.inputs and self.probe(*call.inputs)
        if not layout:  # Of an earlier call, only the places of the weights and of the optimizer's state still hold.
            entries = dict.fromkeys(KEYS) | {key: known.entries[key] for key in ("params", "opt_state")}
            layout = dataclasses.replace(known, entries=entries, flops=_NOT_KEPT)
        if not layout.is_pure or call.inputs is None:
            return self.state(call, layout)
        inputs = call.inputs
        return self.state(call, layout, functools.cache(lambda: self.run(*inputs, step, None, keep=True)[1]))
