"""A user's step, and the few compiled variants of it that a scope needs."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.adapters._loop import FREED, as_state
from oscilloscope.adapters._tracing_driver import TracingDriver
from oscilloscope.adapters._watching import Arguments
from oscilloscope.adapters.jax._carry import CarryLeaf, fill_from_carry
from oscilloscope.adapters.jax._draws import Draws, constants_of
from oscilloscope.adapters.jax._flops import first_outputs, flops_of
from oscilloscope.adapters.jax._inline import Inline, Variant, until_readers_are_known
from oscilloscope.adapters.jax._inside import (
    NO_POPULATION,
    NO_READERS,
    NOT_CAPTURED,
    TAP_KEYS,
    Readers,
    with_taps_on_demand,
)
from oscilloscope.adapters.jax._jaxpr import comes_from_pmap, origin, writes_refs
from oscilloscope.adapters.jax._mutation import MutationCheck
from oscilloscope.adapters.jax._population import Population, check_stacked
from oscilloscope.adapters.jax._recorder import Recorder
from oscilloscope.adapters.jax._replayed import JaxStep, Traced
from oscilloscope.adapters.jax._results import Results, is_jax_array
from oscilloscope.adapters.jax._static import unwrap_static, wrap_like, wrap_static
from oscilloscope.adapters.jax._tapped_step import call_tapped
from oscilloscope.arrays import Array, Taps, Tree
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._jax_trees import Packed, pack

TrainStep = Callable[..., tuple[Tree, Tree]]
_PER_WEIGHT = ("params", "grads", "updates", "opt_state")
_NO_SECOND_RUN = Unavailable("the step changes a jax.Ref, so it cannot be run again. Use instrument with donate=True.")


class Keywords(NamedTuple):
    """Last among a step's arguments, it holds those given by name."""

    given: dict[str, Tree]


class Outputs(NamedTuple):
    """What each variant returns. `kept` has the entries that the loop wants back, and `state` those that it needs.

    Each is None where it is not wanted, since JAX calls Python to build even an empty `Packed`.
    """

    carry: Tree
    kept: Packed | Tree
    results: Results | None
    state: Packed | Tree


def _traced(entry: Tree) -> Tree:
    """Traces a lazy entry at once. The compiler drops it from each variant that does not read it."""
    if type(entry) is not Lazy:
        return entry
    try:
        return entry.compute()
    except Exception as error:
        return Unavailable(f"computing it raised {error!r}.")


def call_step(
    train_step: TrainStep, carry: Tree, args: Tree, keep: tuple[str, ...] = ()
) -> tuple[Tree, dict[str, Tree]]:
    named = bool(args) and type(args[-1]) is Keywords
    refuse_mutation = MutationCheck(carry, args)
    result = train_step(carry, *args[:-1], **args[-1].given) if named else train_step(carry, *args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The train step must return (carry, dynamic_state), not a {type(result).__name__}.")
    state = {key: _traced(entry) for key, entry in as_state(result[1], keep).items()}
    refuse_mutation(result[0], [state[key] for key in keep])
    return result[0], state


def _with_batch(state: dict[str, Tree], args: Tree) -> dict[str, Tree]:
    return (
        state | {"batch": args[0]}
        if "batch" not in state and len(args) == 1 and type(args[0]) is not Keywords
        else state
    )


def _is_float_array(x: Array) -> bool:
    return is_jax_array(x) and x.ndim > 0 and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)


def times_one(tree: Tree, one: Array) -> Tree:
    """Multiplies the floating arrays of a tree by a 1 that the compiler cannot see.

    A norm has a branch for extreme values, whose operands XLA must store. Storing the gradients themselves would
    change how the update is fused, and so how it rounds. Where nothing needs them stored, the copies fuse away.
    """
    floats, skeleton = split(tree, _is_float_array)
    return skeleton.fill([x * one.astype(x.dtype) for x in floats])


def _refuse_pmap(key: str) -> None:
    raise ValueError(
        f"{key!r} comes from jax.pmap with a row for each device, and every copy would be counted. Return one from "
        f"the step, jax.tree.map(lambda x: x[0], {key}); or pass population= to measure each device on its own."
    )


class Program:
    """The step compiled as `plain`, as `measuring` with a mask of what is due, and as `with_state`, which returns both.

    `lean` is `measuring` for the mask of a `Choice.lean`. Each takes the carry and a tuple of the step's other
    arguments, and gives `Outputs`.

    Args:
        calls_per_update: How many of its calls make an update.
        averaged: Under accumulation, the keys that are averaged over the user's micro-batches.
        as_update: Makes the step that is compiled from the user's.
    """

    def __init__(
        self,
        train_step: TrainStep,
        driver: TracingDriver,
        keep: tuple[str, ...],
        population: Population,
        donate: bool = False,
        donate_when_due: bool = False,
        calls_per_update: int = 1,
        averaged: tuple[str, ...] | None = None,
        as_update: Callable[[TrainStep], TrainStep] = lambda step: step,
    ) -> None:
        if not callable(train_step):
            raise TypeError(f"The train step must be callable, not {train_step!r}.")
        self.population = population
        self._user_step, self._averaged, self._as_update = train_step, averaged, as_update
        self._driver = driver
        self.keep = keep
        self.donate = donate
        self.calls_per_update = calls_per_update
        self._donate_when_due = donate_when_due
        self._writes_refs: bool | None = None
        self._draws, self._is_plain = Draws(), True
        self._set_step(train_step)
        self.plain = self._variant(self.trace_plain, donate)
        self.version = -1
        self.refresh()

    def _set_step(self, train_step: TrainStep) -> None:
        self._train_step = self._as_update(train_step)
        # Through jit, so that the user's Python runs once however many variants there are.
        self._own_step = jax.jit(self._traced_step, inline=True)
        self._step = jax.jit(self._step_refusing_pmap, inline=True)

    def _set_measurements(self, inline: Inline) -> None:
        self.inline = inline
        self.measuring, self.lean, self.with_state = (
            Variant(functools.partial(self._variant, functools.partial(self.trace_measuring, x), self._donate_when_due))
            for x in (False, False, True)
        )

    def refresh(self) -> None:
        """Follows a change in the scope's measurements."""
        if self.version == self._driver.version:
            return
        self.version = self._driver.version
        self._serving: dict[Readers, Program] = {}
        if self.donate:  # What it returns in case it is the last depends on them.
            self.plain = self._variant(self.trace_plain, self.donate)
        self._set_measurements(Inline(self._driver, self.population))

    def serving(self, readers: Readers) -> "Program":
        """Returns the program whose `measuring` and `with_state` have the activations that these measurements read."""
        if readers == NO_READERS:
            return self
        if readers not in self._serving:
            program = self._serving[readers] = copy.copy(self)
            program._is_plain = False
            program._set_measurements(self.inline.serving(readers or NO_READERS))
            read = None if readers is None else program.inline.rehearse
            program._set_step(functools.partial(self._tapped_step, read))
        return self._serving[readers]

    def _tapped_step(
        self, read: Callable[[dict[str, Tree]], None] | None, carry: Tree, *args: Tree, **kwargs: Tree
    ) -> tuple[Tree, dict[str, Tree]]:
        args = (*args, Keywords(kwargs)) if kwargs else args
        with self._draws.repeated(functools.partial(self._constants, carry, args)):
            return call_tapped(self._user_call, carry, args, read, self._averaged)

    def _user_call(self, carry: Tree, args: Tree) -> tuple[Tree, dict[str, Tree]]:
        carry, state = call_step(self._user_step, carry, args)
        return carry, _with_batch(state, args)

    def _constants(self, carry: Tree, args: Tree) -> list[bytes]:
        arrays = jax.jit(lambda *given: pack(self._user_call(*map(unwrap_static, given)), is_jax_array))
        found: list[bytes] = []
        jax.eval_shape(lambda: found.extend(constants_of(lambda: arrays(wrap_static(carry), wrap_static(args)))))
        return found

    def _variant(self, trace: Callable[..., Outputs], donate: bool) -> Callable[..., Outputs]:
        def train_step(carry: Tree, *rest: Tree) -> Outputs:
            return trace(carry, *rest)

        variant: Callable[..., Outputs] = jax.jit(train_step, donate_argnums=(0,) if donate else ())
        return variant

    def _traced_step(self, carry: Tree, args: Tree) -> tuple[Tree, Packed]:
        with self._draws.noted() if self._is_plain else contextlib.nullcontext():
            new_carry, state = call_step(self._train_step, unwrap_static(carry), unwrap_static(args), self.keep)
        if self.population is not None:
            check_stacked(state, self.population)
        else:
            state = _with_batch(state, unwrap_static(args))
        return wrap_like(carry, new_carry), pack(state, is_jax_array)

    def _step_refusing_pmap(self, carry: Tree, args: Tree) -> tuple[Tree, Packed]:
        """The step, with an error in place of the weights and gradients that a `pmap` has replicated."""
        new_carry, state = self._own_step(carry, args)
        state = self._with_flops(carry, args, state)
        if self.population is not None or jax.device_count() == 1:
            return new_carry, state
        jaxpr = self._own_step.trace(carry, args).jaxpr.jaxpr
        outputs = zip(state.arrays, jaxpr.outvars[len(jaxpr.outvars) - len(state.arrays) :], strict=True)
        copies = {id(x) for x, var in outputs if comes_from_pmap(jaxpr, var)}
        whole = state.unpack()
        for key in _PER_WEIGHT:
            if key not in self.keep and split(whole.get(key), lambda x: id(x) in copies)[0]:
                whole[key] = Lazy(functools.partial(_refuse_pmap, key))
        return new_carry, pack(whole, is_jax_array)

    def _with_flops(self, carry: Tree, args: Tree, state: Packed) -> Packed:
        if self.population is not None or self._driver.is_static("flops"):
            return state
        whole = self._own_step.trace(carry, args).jaxpr
        plain = first_outputs(whole, len(whole.out_avals) - len(state.arrays))
        return pack({"flops": flops_of([plain], self.calls_per_update), **state.unpack()}, is_jax_array)

    def can_run_twice(self, carry: Tree, args: Tree) -> bool:
        if self._writes_refs is None:
            self._writes_refs = writes_refs(self._step.trace(carry, args).jaxpr)
        return not self._writes_refs

    def _state_without_carry(self, carry: Tree, args: Tree, state: Packed) -> dict[str, Tree]:
        """The state, with `CarryLeaf` in place of each leaf that the carry holds."""
        jaxpr = self._step.trace(carry, args).jaxpr.jaxpr
        origins = [origin(jaxpr, var) for var in jaxpr.outvars]
        count = len(origins) - len(state.arrays)
        in_carry = {source: CarryLeaf(index) for index, source in enumerate(origins[:count])}
        leaves = [in_carry.get(source, x) for source, x in zip(origins[count:], state.arrays, strict=True)]
        return dict(state.skeleton.fill(leaves))

    def _outputs(self, carry: Tree, args: Tree, with_state: bool) -> tuple[Outputs, Packed]:
        new_carry, state = self._step(carry, args)
        whole = state.unpack()
        kept = pack({key: whole[key] for key in self.keep}, is_jax_array) if self.keep else None
        returned = self._state_without_carry(carry, args, state) if with_state or self.donate else {}
        if not with_state and self.donate:
            returned = self._state_if_last(returned, state)
        packed = pack(returned, is_jax_array) if with_state or self.donate else None
        return Outputs(new_carry, kept, None, packed), state

    def _state_if_last(self, returned: dict[str, Tree], state: Packed) -> dict[str, Tree]:
        """Chooses what a donating step returns in case it is the last, since it cannot be run again."""
        wanted = set(self.keep)
        rank = 0 if self.population is None else 1
        scalars = {key for key, x in returned.items() if is_jax_array(x) and x.ndim == rank}
        for entry in self._driver.entries:
            if entry.fires_on_events or entry.fires_on_last_step:
                read = self.inline.keys_read(entry, state) if entry.compiled else None
                # `at_last_step()` takes only what is cheap to return on every step.
                wanted |= scalars if read is None else read if entry.fires_on_events else read & scalars
        return {
            key: x
            if key in wanted or not split(x, is_jax_array)[0]
            else NOT_CAPTURED
            if isinstance(x, Taps)
            else Unavailable(f"the step's inputs were donated. Pass keep=[{key!r}] or donate=False to instrument.")
            for key, x in returned.items()
        }

    def trace_plain(self, carry: Tree, args: Tree) -> Outputs:
        return self._outputs(carry, args, False)[0]

    def trace_measuring(self, with_state: bool, carry: Tree, args: Tree, step: Array, mask: Array) -> Outputs:
        outputs, state = self._outputs(carry, args, with_state)
        if len(mask) == 1 and not with_state:
            state = self._with_copies(carry, args, state, outputs.carry, mask[0])
        return outputs._replace(results=self.inline.trace(state, step, mask, some_due=not with_state))

    def _with_copies(self, carry: Tree, args: Tree, state: Packed, new_carry: Tree, one: Array) -> Packed:
        """The state, with `times_one` of what is not in the carry."""
        copies = times_one(self._state_without_carry(carry, args, state), one)
        return pack(fill_from_carry(copies, new_carry), is_jax_array)

    def recorder(self) -> Recorder:
        """Returns what keeps the calls of the user's step for a replay. They are given to it as `plain` takes them."""
        arguments = Arguments(self._user_step, None)

        def named(given: Tree, _: object) -> dict[str, Tree]:
            carry, args = map(unwrap_static, given)
            keywords = args[-1].given if args and type(args[-1]) is Keywords else None
            return arguments.given((carry, *args[: -1 if keywords else None]), keywords or {})

        def trace(given: Tree, _: object) -> Traced:
            carry, args = map(unwrap_static, given)
            with self._draws.repeated(functools.partial(self._constants, carry, args)):
                carry, state = self._user_call(carry, args)
            batch = state.get("batch") if self.population is None else ()
            return Traced(wrap_like(given[0], carry), state.get("loss"), batch, state)

        return Recorder(self._driver.tape, JaxStep(trace, named), self.donate)

    def replay(self, carry: Tree, args: Tree, step: int, readers: Readers = NO_READERS) -> Outputs:
        """Runs a step for its state alone."""
        self.refresh()
        mask = self.inline.choose(None).mask
        outputs: Outputs = until_readers_are_known(lambda: self.serving(readers).with_state(carry, args, step, mask))
        return outputs

    def with_taps(
        self, state: dict[str, Tree], carry: Tree, args: Tree, replay: Callable[[Readers], dict[str, Tree]] | None
    ) -> dict[str, Tree]:
        """Returns a state on the host, with the activations that `replay` gives."""
        if self.population is not None or replay is None:
            return with_taps_on_demand(state, self._driver, NO_POPULATION if self.population else NOT_CAPTURED)

        def guarded(readers: Readers) -> dict[str, Tree]:
            with transfers_allowed():
                return replay(readers) if self.can_run_twice(carry, args) else dict.fromkeys(TAP_KEYS, _NO_SECOND_RUN)

        return with_taps_on_demand(state, self._driver, guarded)

    def recover_state(self, carry: Tree, args: Tree, replay: Callable[[], dict[str, Tree]] | None) -> dict[str, Tree]:
        """Returns the state of a step that did not return it: from the carry where it can be, and else by `replay`."""
        replayed = replay and functools.cache(replay)

        def replayed_entry(key: str) -> Tree:
            with transfers_allowed():
                entry = replayed()[key]  # type: ignore[misc]
            return entry.compute() if type(entry) is Lazy else entry

        state = self._state_without_carry(carry, args, jax.eval_shape(self._step, carry, args)[1])
        for key, entry in state.items():
            if not split(entry, lambda x: isinstance(x, jax.ShapeDtypeStruct))[0]:
                state[key] = fill_from_carry(entry, carry)
            elif replayed is None:
                state[key] = FREED
            else:
                can_replay = self.can_run_twice(carry, args)
                state[key] = Lazy(functools.partial(replayed_entry, key)) if can_replay else _NO_SECOND_RUN
        return state


def step_array(step: int) -> Array:
    with transfers_allowed():
        return jax.numpy.asarray(step)


def refuse_tracers(tree: Tree) -> None:
    if any(map(is_traced, jax.tree.leaves(tree))):
        raise TypeError(
            "An instrumented step decides on the host what is due, so it cannot run inside jit, scan or vmap. "
            "It compiles the step itself. For a loop use oscilloscope.adapters.jax.scan; for many seeds pass "
            "jax.vmap(train_step) with population=."
        )
