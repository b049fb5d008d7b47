"""Measuring in a loop that calls a JAX step from Python."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.schedule import Plan
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator
from oscilloscope.adapters._loop import NOT_ACCUMULATED, Stepper, as_keys, engine_of, unforeseen
from oscilloscope.adapters._separate import SeparateMeasurements
from oscilloscope.adapters._weights import Lengths, Size, arrays_with_rows, as_weight, batch_of, check_size
from oscilloscope.adapters.jax._mutation import refuse_opaque_nnx
from oscilloscope.adapters.jax._population import as_population, check_own_batch, member, per_member
from oscilloscope.adapters.jax._program import (
    Keywords,
    Outputs,
    Program,
    TrainStep,
    refuse_tracers,
    step_array,
    with_carry,
    with_its_carry,
)
from oscilloscope.adapters.jax._static import has_static, hide, reveal
from oscilloscope.arrays.backends._jax_devices import transfers_allowed
from oscilloscope.arrays.backends._jax_trees import Packed

_NONE = object()


def instrument(
    train_step: TrainStep,
    scope: MetricCallback,
    *,
    donate: bool = False,
    keep: Iterable[str] = (),
    start_step: int | None = None,
    accumulation_steps: int = 1,
    averaged: Iterable[str] = AVERAGED,
    size: Size = None,
    population: int | Iterable[Any] | None = None,
    exact: bool = False,
) -> Callable[..., Any]:
    """Compiles `train_step(carry, batch) -> (carry, dynamic_state)` into `step(carry, batch) -> carry`.

    Each call counts a step and records what is due. The step is compiled at most three ways: plain, with the
    `compiled` measurements, and returning its state for the others. If a measurement raises, the exception's `carry`
    is what the call would have returned.

    Args:
        train_step: A pure function. It may take more arguments after the carry, but not change them in place.
        scope: The measurements, which afterwards also know the last step and its state.
        donate: Whether the step may reuse the carry's memory, which deletes the carry passed in.
        keep: State keys to get back on every call, which then returns `(carry, {key: entry})`.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        accumulation_steps: How many calls make one update, and so one step.
        averaged: The state keys to average over the calls of one update.
        size: Gives the weight of a batch in that average, such as its number of real tokens. It gets the state's
            "batch", or else the only argument after the carry, or else a tuple of them. By default it counts examples.
        population: For a step under `jax.vmap`, the number or the names of its members. Each gets its own series.
        exact: Whether to measure in a second pass, so that the weights are bit for bit those of the plain step.
            A due step then costs two.
    """
    keep = as_keys(keep, "keep")
    check_size(size)
    program = Program(train_step, engine_of(scope), keep, as_population(population), donate, donate and not exact)
    return _Step(program, scope, accumulation_steps, start_step, as_keys(averaged, "averaged"), size, exact)


class _Held:
    """A tree as it was when given: the caller may go on to change the containers that it is made of."""

    __slots__ = ("_leaves", "_treedef")

    def __init__(self, tree: Any) -> None:
        self._leaves, self._treedef = jax.tree.flatten(tree)

    def tree(self) -> Any:
        return self._treedef.unflatten(self._leaves)


class _Update:
    """What is held of one update, in case it turns out to be the last.

    Attributes:
        start: The carry that it began with, while it can be run again from there.
        args: The other arguments of each call.
        shown: The state that its last call returned, with marks for what is in the carry.
        averaged: The entries that were accumulated over its calls.
    """

    def __init__(self) -> None:
        self.start: _Held | None = None
        self.args: list[_Held] = []
        self.shown: Packed | None = None
        self.averaged: dict[str, Any] | None = None


class _Step(Stepper):
    def __init__(
        self,
        program: Program,
        scope: MetricCallback,
        accumulation_steps: int,
        start_step: int | None,
        averaged: tuple[str, ...],
        size: Size,
        exact: bool,
    ) -> None:
        super().__init__(scope, accumulation_steps, start_step)
        self._program = program
        self._donate, self._averaged, self._size, self._exact = program.donate, averaged, size, exact
        self._separate = SeparateMeasurements(self._engine, step_array)
        self._accumulator = Accumulator(averaged, stacked=program.population is not None)
        self._accumulating = False
        self._hides: bool | None = None
        self._update = _Update()
        self._carry = _Held(None)
        self._carry_of_failed_call: Any = _NONE

    def _begin_update(self) -> None:
        if self._calls_per_update == 1:
            self._update.start = None  # Or three carries would be alive during the step.
        else:
            self._accumulator.clear()
            self._accumulating = self._plan is not None or (self._donate and bool(unforeseen(self._engine)))
        self._update = _Update()

    def __call__(self, carry: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = (*args, Keywords(kwargs))
        if self._hides is None:
            refuse_tracers((carry, args))
            refuse_opaque_nnx((carry, args))
            self._hides = has_static((carry, args))
        if self._carry_of_failed_call is not _NONE:
            self._follow_failure(carry)
        inputs = (hide(carry), hide(args)) if self._hides else (carry, args)
        plan = self._next_call()
        outputs = self._run(inputs, None if self._accumulating else plan)
        new_carry = reveal(outputs.carry) if self._hides else outputs.carry
        try:
            self._follow(inputs, outputs, plan)
        except BaseException as error:
            if not self._donate and self._calls_per_update == 1 and self._engine.step == self._step:
                self._carry_of_failed_call = carry
            with_its_carry(error, new_carry, self._engine.step)
            raise
        return (new_carry, outputs.kept.unpack()) if self._program.keep else new_carry

    def _follow_failure(self, carry: Any) -> None:
        """A loop that goes on from the carry it had has dropped the failed call's update, which then is no step."""
        if carry is self._carry_of_failed_call and self._engine.step == self._step:
            self._engine.step = self._step - 1
        self._carry_of_failed_call = _NONE

    def _run(self, inputs: tuple[Any, Any], plan: Plan | None) -> Outputs:
        program = self._program
        program.refresh()
        expose = self._accumulating or (plan is not None and not program.inline.covers(plan))
        if plan is None and not expose:
            outputs: Outputs = program.plain(*inputs)
        else:
            if self._exact and not program.can_run_twice(*inputs):
                raise TypeError("exact=True runs a due step twice, which would change its jax.Ref twice. Leave it off.")
            variant = program.exposing if expose else program.measuring
            with transfers_allowed():
                outputs = variant(*inputs, self._step, program.inline.mask(plan))
            if self._exact:
                plain = program.plain(*inputs)
                outputs = outputs._replace(carry=plain.carry, kept=plain.kept)
        self._update.shown = outputs.state if expose or self._donate else None
        return outputs

    def _follow(self, inputs: tuple[Any, Any], outputs: Outputs, plan: Plan | None) -> None:
        """Counts a call that has run, and records if it completes a due update."""
        update = self._update
        self._carry = _Held(outputs.carry)
        if not self._donate:
            update.start = update.start or _Held(inputs[0])
            update.args.append(_Held(inputs[1]))
        if self._accumulating:
            self._add(self._accumulator, with_carry(outputs.state.unpack(), outputs.carry), inputs[1])
        if not self._completes_update():
            return
        if self._accumulating:
            update.averaged = self._accumulator.result({})
        self._engine.reach(self._step, functools.partial(self._state, update))
        if plan is not None:
            inline = self._program.inline
            if self._accumulating:
                self._separate.run(plan, self._state(update))
            else:
                self._separate.run(
                    plan, {} if inline.covers(plan) else self._state(update), inline.computed(outputs.results)
                )

    def _add(self, accumulator: Accumulator, state: dict[str, Any], args: Any) -> None:
        accumulator.add(state, functools.partial(self._lengths, state, args))

    def _lengths(self, state: dict[str, Any], args: Any) -> tuple[Lengths, list[Any]]:
        size, population = self._size, self._program.population
        given = [x for arg in reveal(args) for x in (arg.given.values() if type(arg) is Keywords else [arg])]
        batch = batch_of(state, given)
        if size is not None:
            with transfers_allowed():
                if population is None:
                    return (as_weight(size(batch)),), []
                check_own_batch(state)
                return (tuple(as_weight(size(member(batch, index))) for index in range(len(population))),), []
        found = arrays_with_rows(batch)
        if population is None:
            return tuple(x.shape[0] for x in found), found
        # Only in the state is the first axis known to count the members, and so the second the examples.
        return tuple(n for x in found for n in (x.shape[1:2] if "batch" in state else x.shape)), []

    def _state(self, update: _Update) -> Mapping[str, Any]:
        carry = self._carry.tree()
        if update.shown is None:
            replay = functools.partial(self._replay, update.start, update.args) if update.start else None
            state = self._program.late_state(carry, update.args[-1].tree(), replay)
        else:
            state = with_carry(update.shown.unpack(), carry)
            if update.averaged is not None:
                state |= update.averaged
            elif self._calls_per_update > 1:
                state |= {key: NOT_ACCUMULATED for key in (*self._averaged, "batch") if key in state}
        return per_member(state, self._program.population)

    def _replay(self, start: _Held, calls: list[_Held]) -> dict[str, Any]:
        carry = start.tree()
        accumulator = Accumulator(self._averaged, stacked=self._program.population is not None)
        for args in calls:
            outputs = self._program.replay(carry, args.tree(), self._step)
            carry = outputs.carry
            state: dict[str, Any] = with_carry(outputs.state.unpack(), carry)
            if len(calls) == 1:
                return state
            self._add(accumulator, state, args.tree())
        return accumulator.result(state)
