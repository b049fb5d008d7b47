"""A user's step, and the few compiled variants of it that a scope needs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from oscilloscope._scope.engine import Engine
from oscilloscope._scope.state import Lazy, Unavailable
from oscilloscope.adapters._loop import LET_GO, as_state, unforeseen
from oscilloscope.adapters.jax._inline import Inline, on_device
from oscilloscope.adapters.jax._jaxpr import comes_from_pmap, origin, writes_refs
from oscilloscope.adapters.jax._mutation import MutationCheck
from oscilloscope.adapters.jax._population import Population, check_stacked
from oscilloscope.adapters.jax._static import like, reveal
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._jax_trees import Packed, pack

TrainStep = Callable[..., tuple[Any, Any]]
_PER_WEIGHT = ("params", "grads", "updates", "opt_state")
_NO_SECOND_RUN = Unavailable("the step changes a jax.Ref, so it cannot be run again. Use instrument with donate=True.")


class InCarry:
    """Stands for a leaf of the state that is also a leaf of the carry, and so need not be returned twice."""

    def __init__(self, index: int) -> None:
        self.index = index


class Keywords(NamedTuple):
    """Last among a step's arguments, it holds those given by name."""

    given: dict[str, Any]


class Outputs(NamedTuple):
    carry: Any
    kept: Packed
    results: list[Packed]
    state: Packed


def resolved(entry: Any) -> Any:
    """A lazy entry is traced at once, and the compiler drops it from each variant that does not read it."""
    if type(entry) is not Lazy:
        return entry
    try:
        return entry.compute()
    except Exception as error:
        return Unavailable(f"computing it raised {error!r}.")


def call_step(train_step: TrainStep, carry: Any, args: Any, keep: tuple[str, ...] = ()) -> tuple[Any, dict[str, Any]]:
    named = bool(args) and type(args[-1]) is Keywords
    refuse_mutation = MutationCheck(carry, args)
    result = train_step(carry, *args[:-1], **args[-1].given) if named else train_step(carry, *args)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The train step must return (carry, dynamic_state), not a {type(result).__name__}.")
    state = {key: resolved(entry) for key, entry in as_state(result[1], keep).items()}
    refuse_mutation(result[0], [state[key] for key in keep])
    return result[0], state


def _is_float_array(x: Any) -> bool:
    return on_device(x) and x.ndim > 0 and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)


def _refuse_copies(key: str) -> None:
    raise ValueError(
        f"{key!r} comes from jax.pmap with a row for each device, and every copy would be counted. Return one from "
        f"the step, jax.tree.map(lambda x: x[0], {key}); or pass population= to measure each device on its own."
    )


class Program:
    """The step as `plain`, as `measuring` with a mask of what is due, and as `exposing`, which also returns its state.

    Each takes the carry and a tuple of the step's other arguments, and gives `Outputs`.
    """

    def __init__(
        self,
        train_step: TrainStep,
        engine: Engine,
        keep: tuple[str, ...],
        population: Population,
        donate: bool = False,
        donate_when_due: bool = False,
    ) -> None:
        if not callable(train_step):
            raise TypeError(f"The train step must be callable, not {train_step!r}.")
        self.population = population
        self._train_step = train_step
        self._engine = engine
        self.keep = keep
        self.donate = donate
        self._donate_when_due = donate_when_due
        # Through jit, so that the user's Python runs once however many variants there are.
        self._own_step = jax.jit(self._traced_step, inline=True)
        self._step = jax.jit(self._step_without_copies, inline=True)
        self._writes_refs: bool | None = None
        self.plain: Any = None
        self.version = -1
        self.refresh()

    def refresh(self) -> None:
        """Follows a change in the scope's measurements."""
        if self.version == self._engine.schedule.version:
            return
        self.version = self._engine.schedule.version
        self.inline = Inline(self._engine, self.population)
        if self.plain is None or self.donate:
            self.plain = self._variant(self.trace_plain, self.donate)
        self.measuring = self._variant(functools.partial(self.trace_measuring, False), self._donate_when_due)
        self.exposing = self._variant(functools.partial(self.trace_measuring, True), self._donate_when_due)

    def _variant(self, trace: Callable[..., Outputs], donate: bool) -> Any:
        def train_step(carry: Any, *rest: Any) -> Outputs:
            return trace(carry, *rest)

        return jax.jit(train_step, donate_argnums=(0,) if donate else ())

    def _traced_step(self, carry: Any, args: Any) -> tuple[Any, Packed]:
        new_carry, state = call_step(self._train_step, reveal(carry), reveal(args), self.keep)
        if self.population is not None:
            check_stacked(state, self.population)
        elif len(reveal(args)) == 1 and type(reveal(args)[0]) is not Keywords:
            state.setdefault("batch", reveal(args)[0])
        return like(carry, new_carry), pack(state, on_device)

    def _step_without_copies(self, carry: Any, args: Any) -> tuple[Any, Packed]:
        """The step, with an error in place of the weights and gradients that a `pmap` has replicated."""
        new_carry, state = self._own_step(carry, args)
        if self.population is not None or jax.device_count() == 1:
            return new_carry, state
        jaxpr = self._own_step.trace(carry, args).jaxpr.jaxpr
        outputs = zip(state.arrays, jaxpr.outvars[len(jaxpr.outvars) - len(state.arrays) :], strict=True)
        copies = {id(x) for x, var in outputs if comes_from_pmap(jaxpr, var)}
        whole = state.unpack()
        for key in _PER_WEIGHT:
            if key not in self.keep and split(whole.get(key), lambda x: id(x) in copies)[0]:
                whole[key] = Lazy(functools.partial(_refuse_copies, key))
        return new_carry, pack(whole, on_device)

    def can_run_twice(self, carry: Any, args: Any) -> bool:
        if self._writes_refs is None:
            self._writes_refs = writes_refs(self._step.trace(carry, args).jaxpr)
        return not self._writes_refs

    def _state_beside_carry(self, carry: Any, args: Any, state: Packed) -> dict[str, Any]:
        """The state, with `InCarry` in place of each leaf that the carry holds."""
        jaxpr = self._step.trace(carry, args).jaxpr.jaxpr
        origins = [origin(jaxpr, var) for var in jaxpr.outvars]
        count = len(origins) - len(state.arrays)
        in_carry = {source: InCarry(index) for index, source in enumerate(origins[:count])}
        leaves = [in_carry.get(source, x) for source, x in zip(origins[count:], state.arrays, strict=True)]
        return dict(state.skeleton.fill(leaves))

    def _outputs(self, carry: Any, args: Any, expose: bool) -> tuple[Outputs, Packed]:
        new_carry, state = self._step(carry, args)
        whole = state.unpack()
        kept = pack({key: whole[key] for key in self.keep}, on_device)
        shown = self._state_beside_carry(carry, args, state) if expose or self.donate else {}
        if not expose and self.donate:
            shown = self._for_afterwards(shown, state)
        return Outputs(new_carry, kept, [], pack(shown, on_device)), state

    def _for_afterwards(self, shown: dict[str, Any], state: Packed) -> dict[str, Any]:
        """What a donating step returns in case it is the last, since it cannot be run again to find out more."""
        wanted = set(self.keep)
        rank = 0 if self.population is None else 1
        scalars = {key for key, x in shown.items() if on_device(x) and x.ndim == rank}
        whole = unforeseen(self._engine)
        for entry in self._engine.schedule.entries.values():
            if entry in whole or entry.trigger._wants_last:
                read = self.inline.keys_read(entry, state) if entry.spec["compiled"] else None
                # `at_last_step()` takes only what is cheap to return on every step.
                wanted |= scalars if read is None else read if entry in whole else read & scalars
        return {
            key: x
            if key in wanted or not split(x, on_device)[0]
            else Unavailable(f"the step's inputs were donated. Pass keep=[{key!r}] or donate=False to instrument.")
            for key, x in shown.items()
        }

    def trace_plain(self, carry: Any, args: Any) -> Outputs:
        return self._outputs(carry, args, False)[0]

    def trace_measuring(self, expose: bool, carry: Any, args: Any, step: Any, mask: Any) -> Outputs:
        outputs, state = self._outputs(carry, args, expose)
        if self.inline.width == 1 and not expose:
            state = self._with_own_copies(carry, args, state, outputs.carry, mask[0])
        return outputs._replace(results=self.inline.trace(state, step, mask, some_due=not expose))

    def _with_own_copies(self, carry: Any, args: Any, state: Packed, new_carry: Any, one: Any) -> Packed:
        """The state, with what is not in the carry multiplied by a 1 that the compiler cannot see.

        A norm has a branch for extreme values, whose operands XLA must store. Storing the gradients themselves would
        change how the update is fused, and so how it rounds. Where nothing needs them stored, the copies fuse away.
        """
        floats, skeleton = split(self._state_beside_carry(carry, args, state), _is_float_array)
        return pack(with_carry(skeleton.fill([x * one.astype(x.dtype) for x in floats]), new_carry), on_device)

    def replay(self, carry: Any, args: Any, step: int) -> Outputs:
        """Runs a step for its state alone."""
        self.refresh()
        return self.exposing(carry, args, step, self.inline.mask(None))  # type: ignore[no-any-return]

    def late_state(self, carry: Any, args: Any, replay: Callable[[], dict[str, Any]] | None) -> dict[str, Any]:
        """The state of a step that did not return it: from the carry where it can be, and else by `replay`."""
        replayed = replay and functools.cache(replay)

        def late(key: str) -> Any:
            with transfers_allowed():
                entry = replayed()[key]  # type: ignore[misc]
            return entry.compute() if type(entry) is Lazy else entry

        state = self._state_beside_carry(carry, args, jax.eval_shape(self._step, carry, args)[1])
        for key, entry in state.items():
            if not split(entry, lambda x: isinstance(x, jax.ShapeDtypeStruct))[0]:
                state[key] = with_carry(entry, carry)
            elif replayed is None:
                state[key] = LET_GO
            else:
                state[key] = Lazy(functools.partial(late, key)) if self.can_run_twice(carry, args) else _NO_SECOND_RUN
        return state


def with_carry(tree: Any, carry: Any) -> Any:
    """A state, or part of one, with the carry's leaves put back."""
    marks, skeleton = split(tree, lambda x: type(x) is InCarry)
    leaves = jax.tree.leaves(carry) if marks else []
    return skeleton.fill([leaves[mark.index] for mark in marks])


def with_its_carry(error: BaseException, carry: Any, step: int | None) -> None:
    """An exception keeps the carry from being returned, and the one passed in may be donated or many steps old."""
    error.carry = carry  # type: ignore[attr-defined]
    error.add_note(f"The carry at step {step} is in this exception's `carry` attribute.")


def step_array(step: int) -> Any:
    with transfers_allowed():
        return jax.numpy.asarray(step)


def refuse_tracers(tree: Any) -> None:
    if any(map(is_traced, jax.tree.leaves(tree))):
        raise TypeError(
            "An instrumented step decides on the host what is due, so it cannot run inside jit, scan or vmap. "
            "It compiles the step itself. For a loop use oscilloscope.adapters.jax.scan; for many seeds pass "
            "jax.vmap(train_step) with population=."
        )
