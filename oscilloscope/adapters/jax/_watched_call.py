"""One call of an unchanged step: runs it plainly or with measurements, and gives its state."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from oscilloscope._scope.state import Lazy, Unavailable, available
from oscilloscope._util.logging import logging
from oscilloscope.adapters._loop import FREED
from oscilloscope.adapters._python_state import AS_THEY_ARE_NOW, python_state_kept
from oscilloscope.adapters._tracing_driver import Computed, Plan, TracingDriver
from oscilloscope.adapters._watching import Arguments, BatchOption, LossOption, find_loss
from oscilloscope.adapters.jax._call import Call, Layout, Seen
from oscilloscope.adapters.jax._draws import Draws, constants_of
from oscilloscope.adapters.jax._flops import GIVEN, flops_of_call
from oscilloscope.adapters.jax._inline import Inline, Variant, until_readers_are_known
from oscilloscope.adapters.jax._inside import NO_READERS, NOT_CAPTURED, Readers, as_entries, with_taps_on_demand
from oscilloscope.adapters.jax._jitted import Args, Callee, Compiler, Function, Kwargs
from oscilloscope.adapters.jax._observe import optimizers_observed
from oscilloscope.adapters.jax._optimizers import KEYS, read_optimizers
from oscilloscope.adapters.jax._places import Paths, Place, argument_paths, paths_of
from oscilloscope.adapters.jax._program import times_one
from oscilloscope.adapters.jax._recorder import Recorder
from oscilloscope.adapters.jax._replayed import JaxStep, Traced
from oscilloscope.adapters.jax._results import is_jax_array
from oscilloscope.arrays import Tree, to_numpy
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._jax_capture import Capture
from oscilloscope.arrays.backends._jax_collect import collect
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._jax_tap import current_marking
from oscilloscope.arrays.backends._jax_trees import are_identical, pack

_NOT_KEPT = Unavailable(
    "the step did not keep it, and cannot be run again, since it donates or changes its arguments, has side effects or "
    "is not jitted. Use a trigger that fires during training, such as at(n) for a last step n."
)
_NOT_JITTED = Unavailable(
    "the step is plain Python, and would have to be run twice. Put it under jax.jit, nnx.jit or eqx.filter_jit, or "
    "watch the jitted function that it calls."
)
_CHANGED = Unavailable(
    "running the step again gave another loss, so its arguments have been changed since, as by refilling a NumPy "
    "batch. Give each step a batch of its own, or use a `compiled` measurement that is due during training."
)
_RATES = ("learning_rate", "learning_rates")
_STEP, _MASK = "_oscilloscope_step", "_oscilloscope_mask"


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
    """A user's step, and the compiled variants of it that measure. Some keep the state for the host as well."""

    def __init__(self, step: Function, driver: TracingDriver, loss: LossOption, batch: BatchOption) -> None:
        self._step, self.callee = step, Callee(step)
        self._arguments = Arguments(self.callee.function, batch)
        self._driver, self._loss = driver, loss
        self._version = -1
        self._draws = Draws()

    # Running it.

    def probe(self, args: Args, kwargs: Kwargs) -> Layout | None:
        """Traces a call without making it. Returns None for a step that is not compiled."""
        if (compiler := self.callee.compiler) is None:
            return None
        args, kwargs = self.callee.arguments(args, kwargs)
        with self._draws.noted():
            layout: Layout = _trace(compiler, lambda args, kwargs: self._watch(args, kwargs)[1], args, kwargs)
        if self._draws.has_moved and self._draws.rewind(functools.partial(self._constants, args, kwargs)):
            # The plain step has to draw the same.
            _trace(compiler, lambda args, kwargs: self.callee.function(*args, **kwargs) is None, args, kwargs)
        return layout

    def _constants(self, args: Args, kwargs: Kwargs) -> list[bytes]:
        def constants(args: Args, kwargs: Kwargs) -> list[bytes]:
            return constants_of(lambda: self.callee.function(*args, **kwargs))

        assert self.callee.compiler is not None
        return _trace(self.callee.compiler, constants, args, kwargs)  # type: ignore[no-any-return]

    def run(self, args: Args, kwargs: Kwargs, step: int, plan: Plan | None, keep: bool) -> tuple[Tree, Seen]:
        """Makes a call, with the plan's compiled measurements, and the activations that those of the planned step read.

        With `keep`, the whole state can be read afterwards.
        """
        if self.callee.compiler is None:
            outputs, layout, entries = self._watch(*self.callee.arguments(args, kwargs))
            return outputs, Seen(layout, None, pack(entries, is_jax_array))
        inline, planned = self._current_inline(), self._driver.planned
        if plan is not None and not inline.choose(plan).is_complete:
            # A rate on the host reads a clock or a count, and is no reason to store every gradient.
            on_host = (entry for entry in plan.selection.entries if not entry.can_run_in_step)
            keep = keep or plan.serves_calls or not all(entry.is_rate for entry in on_host)
        return until_readers_are_known(
            lambda: self._call(args, kwargs, step, plan, keep, inline.choose(planned).readers)
        )

    def _current_inline(self) -> Inline:
        if self._version != self._driver.version:
            self._version, self._inline = self._driver.version, Inline(self._driver, None)
            self._variants: dict[tuple[bool, Readers, int], Variant] = {}
        return self._inline

    def _call(
        self, args: Args, kwargs: Kwargs, step: int, plan: Plan | None, keep: bool, readers: Readers
    ) -> tuple[Tree, Seen]:
        compiler, choice = self.callee.compiler, self._current_inline().choose(plan)
        assert compiler is not None
        if choice.lean is not None and not keep:
            readers, choice = choice.lean.readers, choice.lean
        if (key := (keep, readers, len(choice.mask))) not in self._variants:
            self._variants[key] = Variant(lambda: compiler.jit(self._variant(compiler, keep, readers)))
        args, kwargs = self.callee.arguments(args, kwargs)
        if compiler.is_filtered:
            kwargs = {**kwargs, _STEP: np.asarray(step, np.int32), _MASK: choice.mask}
        else:
            kwargs = {**kwargs, _STEP: step, _MASK: choice.sent_mask}
        with transfers_allowed():
            return self._variants[key](*args, **kwargs)  # type: ignore[no-any-return]

    def _replay(self, call: Call, is_late: bool, readers: Readers = NO_READERS) -> dict[str, Tree]:
        """Makes a pure call again, and returns what it keeps. If late, its arguments may have been changed."""
        assert call.inputs is not None
        args, kwargs = call.inputs
        outputs, seen = until_readers_are_known(
            lambda: self._call(args, kwargs, self._driver.step, None, True, readers)
        )
        assert seen.kept is not None
        kept: dict[str, Tree] = seen.kept.unpack()
        if not is_late or self._has_loss_of(call, outputs, seen.layout):
            return kept
        # Another variant may round otherwise, but the step itself gives its loss again to the last digits.
        is_same = self._has_loss_of(call, self._step(*args, **kwargs), seen.layout)
        return kept if is_same else dict.fromkeys(kept, _CHANGED)

    def measure_again(self, call: Call, plan: Plan) -> Computed | None:
        """Measures a finished call by making it again in the variant for due steps, which saves a compilation.

        Returns None unless the plan has some of the seldom measurements, which read gradients and so need a second call
        anyway, and that call gives the very same outputs.
        """
        if call.inputs is None or not any(entry.promise == "seldom" for entry in plan.selection.entries):
            return None
        if (layout := self._layout_of(call)) is None or not layout.is_pure:
            return None
        (args, kwargs), inline = call.inputs, self._current_inline()
        if any(is_jax_array(x) and x.is_deleted() for x in jax.tree.leaves((call.inputs, call.outputs))):
            return None
        try:
            outputs, seen = until_readers_are_known(
                lambda: self._call(args, kwargs, plan.step, plan, False, inline.choose(plan).readers)
            )
            is_same = are_identical(outputs, call.outputs)
        except jax.errors.JaxRuntimeError as error:  # As for lack of memory. What the call left can still be measured.
            logging.warning("The last step, %d, could not be run again: %r.", plan.step, error)
            return None
        assert seen.results is not None
        return seen.results.computed_for(plan.selection.entries) if is_same else None

    def _has_loss_of(self, call: Call, outputs: Tree, layout: Layout) -> bool:
        losses = [find_loss(x, self._loss, layout.roots) for x in (outputs, call.outputs)]
        numbers = [to_numpy(x, gather=True).astype(float) for x in losses if is_jax_array(x)]
        return len(numbers) < 2 or np.allclose(numbers[0], numbers[1], 1e-5, 1e-10, equal_nan=True)

    def reads_on_host(self, plan: Plan) -> bool:
        """Returns whether a plan that `run` was given has more than the compiled measurements."""
        return not self._inline.choose(plan).is_complete

    def _watch(
        self, args: Args, kwargs: Kwargs, capture: Capture | None = None
    ) -> tuple[Tree, Layout, dict[str, Tree]]:
        """Calls the function once, eagerly or in a trace. Returns its outputs, and what its optimizers did."""
        named = self._arguments.by_name(args, kwargs)
        before = argument_paths(named)
        with optimizers_observed(), capture.collect(before) if capture else collect(current_marking()) as collected:
            outputs = self.callee.function(*args, **kwargs)
        arguments = argument_paths(named)
        after = paths_of(outputs, "outputs") | arguments
        entries, roots, calls_per_update, rates_left = read_optimizers(collected.taps, before, after)
        places = {id(x): Place(path) for path, x in reversed(after.items())}
        compiler = self.callee.compiler
        changes = arguments.keys() != before.keys() or any(x is not before[path] for path, x in arguments.items())
        has_effects = any(program.effects for program in collected.programs)
        layout = Layout(
            {key: _placed(entry, places) for key, entry in entries.items()},
            roots,
            calls_per_update,
            flops_of_call(collected, compiler is not None),
            is_in_place=changes or has_effects or compiler is None,
            is_pure=compiler is not None and not (compiler.donates or changes or has_effects),
            rates_left=rates_left,
        )
        return outputs, layout, entries if capture is None else entries | as_entries(capture.entries(collected))

    def _variant(self, compiler: Compiler, keeps: bool, readers: Readers) -> Function:
        inline = self._inline.serving(readers or NO_READERS)

        def rehearse(capture: Capture, args: Args, kwargs: Kwargs) -> None:
            outputs, layout, entries = self._watch(args, kwargs, capture)
            inline.rehearse(entries | self._own_entries(self._arguments.by_name(args, kwargs), outputs, layout))

        def train_step(*args: Tree, **kwargs: Tree) -> tuple[Tree, Seen]:
            step, mask = kwargs.pop(_STEP), kwargs.pop(_MASK)
            capture = None if readers == NO_READERS else Capture()
            with self._draws.repeated(functools.partial(self._constants, args, kwargs)):
                if capture is not None:
                    _trace(compiler, functools.partial(rehearse, capture), args, kwargs)
                    capture.settle(wants_everything=readers is None)
                outputs, layout, entries = self._watch(args, kwargs, capture)
            own = self._own_entries(self._arguments.by_name(args, kwargs), outputs, layout)
            kept = {key: entries[key] for key in KEYS if layout.entries[key] is None}
            if inline.group_count and not keeps:
                entries |= times_one(kept, mask.any())
            kept |= {key: entries[key] for key in entries if key not in KEYS}
            if compiler.donates:
                kept["batch"] = own["batch"]
            results = inline.trace(pack(entries | own, is_jax_array), step, mask, some_due=not keeps)
            return outputs, Seen(layout, results, pack(kept, is_jax_array) if keeps else None)

        return train_step

    # Replaying it.

    def recorder(self) -> Recorder:
        compiler = self.callee.compiler

        def trace(args: Args, kwargs: Kwargs) -> Traced:
            draws = functools.partial(self._draws.repeated, functools.partial(self._constants, args, kwargs))
            given = self._arguments.given(args, kwargs)
            with draws() if compiler else python_state_kept(self.callee.function, given, may_keep_arrays=False):
                outputs, layout, entries = self._watch(args, kwargs)
            entries |= self._own_entries(self._arguments.by_name(args, kwargs), outputs, layout)
            return Traced(outputs, entries["loss"], entries["batch"], entries)

        step = JaxStep(trace, self._arguments.given, caveat=None if compiler else AS_THEY_ARE_NOW)
        return Recorder(self._driver.tape, step, compiler is None or compiler.donates, compiler)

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

    def state(self, call: Call, layout: Layout, is_update: bool = True, is_late: bool = False) -> dict[str, Tree]:
        """Returns a call's state. If it is a whole update and pure, what it did not keep comes from making it again."""
        named = self.named(call)
        can_replay = is_update and layout.is_pure and named is not None
        replay = functools.cache(functools.partial(self._replay, call, is_late))

        @functools.cache
        def after() -> Paths:
            return paths_of(call.outputs, "outputs") | argument_paths(named or {})

        def fill(entry: Tree) -> Tree:
            places, skeleton = split(entry, _is_place)
            return skeleton.fill([after()[place.path] for place in places])

        def replayed(key: str) -> Tree:
            return available(key, replay()[key])

        kept = {} if call.seen is None or call.seen.kept is None else call.seen.kept.unpack()
        state = self._own_entries(named, call.outputs, layout) | kept
        for key, entry in layout.entries.items():
            if key in kept:
                continue
            if entry is None:
                state[key] = Lazy(functools.partial(replayed, key)) if can_replay else _NOT_KEPT
            elif type(entry) is Unavailable:
                state[key] = entry
            elif (call.seen is None or named is None) and not all(
                x.path in after() for x in split(entry, _is_place)[0]
            ):
                state[key] = FREED if named is None else _NOT_KEPT
            else:
                state[key] = Lazy(functools.partial(fill, entry))
        state |= {
            key: x
            for key, x in self.rates_left(state, layout).items()
            if key not in kept and layout.entries[key] is None
        }
        reason = _NOT_JITTED if self.callee.compiler is None else NOT_CAPTURED
        return with_taps_on_demand(state, self._driver, replay if can_replay else reason)

    def rates_left(self, state: dict[str, Tree], layout: Layout) -> dict[str, Tree]:
        """Returns the learning rates of the latest update, if they can be told from the optimizer's state."""
        if (read := layout.rates_left) is None or type(opt_state := state["opt_state"]) is not Lazy:
            return {}

        def rates(key: str) -> Tree:
            with transfers_allowed():
                return available(key, read(opt_state.compute())[key])

        return {
            key: Lazy(functools.partial(rates, key)) for key in _RATES if type(layout.entries[key]) is not Unavailable
        }

    def _layout_of(self, call: Call) -> Layout | None:
        if call.seen is None and call.probed is None and call.inputs is not None:
            call.probed = self.probe(*call.inputs)
        return call.probed if call.seen is None else call.seen.layout

    def last_state(self, call: Call, known: Layout) -> dict[str, Tree]:
        """Returns all that can still be had of a call, once it has turned out to be the last."""
        if (layout := self._layout_of(call)) is None:
            # Of an earlier call, only the places of the weights and of the optimizer's state still hold.
            entries = dict.fromkeys(KEYS) | {key: known.entries[key] for key in ("params", "opt_state")}
            layout = dataclasses.replace(known, entries=entries, flops=_NOT_KEPT, rates_left=None)
        return self.state(call, layout, is_late=True)
