"""Measuring in a loop that calls a JAX step from Python."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import NO_STATE, Entries
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator, join_rows
from oscilloscope.adapters._loop import NOT_ACCUMULATED, MicroBatches, as_keys
from oscilloscope.adapters._tracing_driver import Plan, SignalHold, TracingDriver
from oscilloscope.adapters._weighting import PartSize, Size, as_weight, batch_of, check_size, size_of
from oscilloscope.adapters.jax._carry import attach_carry, fill_from_carry
from oscilloscope.adapters.jax._inline import until_readers_are_known
from oscilloscope.adapters.jax._inside import NO_READERS, Readers
from oscilloscope.adapters.jax._mutation import refuse_opaque_nnx
from oscilloscope.adapters.jax._population import as_population, check_own_batch, member, per_member
from oscilloscope.adapters.jax._program import Keywords, Outputs, Program, TrainStep, refuse_tracers, step_array
from oscilloscope.adapters.jax._static import has_static, unwrap_static, wrap_static
from oscilloscope.arrays import Tree
from oscilloscope.arrays._compile_clock import first_call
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
    population: int | Iterable[object] | None = None,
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
    averaged, names = as_keys(averaged, "averaged"), as_population(population)
    check_size(size)
    driver = TracingDriver(scope, start_step, step_array=step_array)
    micro_batches = MicroBatches(driver, accumulation_steps)
    count = micro_batches.per_update
    program = Program(
        train_step, driver, keep, names, donate, donate and not exact, count, averaged if count > 1 else None
    )
    return _Step(program, driver, micro_batches, averaged, size, exact)


# A tree as it was when given, as its leaves and its structure: the caller may go on to change its containers.
_Frozen = tuple[list[Tree], Any]
_freeze: Callable[[Tree], _Frozen] = jax.tree_util.default_registry.flatten


def _thawed(frozen: _Frozen) -> Tree:
    return frozen[1].unflatten(frozen[0])


class _Update:
    """What is kept of one update, in case it turns out to be the last.

    Attributes:
        start: The carry that it began with, while it can be run again from there.
        args: The other arguments of each call.
        state: The state that its last call returned, with marks for what is in the carry.
        averaged: The entries that were accumulated over its calls.
    """

    def __init__(self, step: int) -> None:
        self.step = step
        self.start: _Frozen | None = None
        self.args: list[_Frozen] = []
        self.state: Packed | None = None
        self.averaged: dict[str, Tree] | None = None


class _Step:
    def __init__(
        self,
        program: Program,
        driver: TracingDriver,
        micro_batches: MicroBatches,
        averaged: tuple[str, ...],
        size: Size,
        exact: bool,
    ) -> None:
        self._program, self._driver, self._micro_batches = program, driver, micro_batches
        self._averaged, self._size, self._exact = averaged, size, exact
        self._join = join_rows if program.population is None else jax.vmap(join_rows)
        self._accumulator = Accumulator(averaged, self._join)
        self._accumulating = self._ran_plain = False
        self._has_static: bool | None = None
        # Whether a call is a whole update, and changes nothing but through its results. The first call shows it.
        self._is_functional: bool | None = None
        self._update = _Update(driver.step)
        self._carry = _freeze(None)
        self._carry_of_failed_call: Tree = _NONE
        self._tape, self._recorder = driver.tape, program.recorder()

    def __call__(self, carry: Tree, *args: Tree, **kwargs: Tree) -> Tree:
        if kwargs:
            args = (*args, Keywords(kwargs))
        if self._is_functional:
            return self._call(carry, args)
        returned = []
        try:
            with SignalHold():
                returned.append(self._call(carry, args))
        except BaseException as error:
            if returned:  # A signal has waited for the call.
                attach_carry(error, returned[0][0] if self._program.keep else returned[0], self._driver.step)
            raise
        return returned[0]

    def _call(self, carry: Tree, args: tuple[Tree, ...]) -> Tree:
        driver, program = self._driver, self._program
        if self._has_static is None:
            refuse_tracers((carry, args))
            refuse_opaque_nnx((carry, args))
            self._has_static = has_static((carry, args))
        if self._carry_of_failed_call is not _NONE:
            # A loop that goes on from the carry it had has dropped the failed call's update, which then is no step.
            if carry is self._carry_of_failed_call and driver.step == self._update.step:
                driver.take_back_step()
            self._carry_of_failed_call = _NONE
        inputs = (wrap_static(carry), wrap_static(args)) if self._has_static else (carry, args)
        if self._micro_batches.begin():
            self._begin_update()
        if keeps := self._tape.memory:
            self._recorder.before(self._update.step, inputs, {})
        outputs, needs_state = self._run(inputs, None if self._accumulating else driver.planned)
        if keeps:
            self._recorder.after(outputs.carry)
        new_carry = unwrap_static(outputs.carry) if self._has_static else outputs.carry
        try:
            if self._is_functional is None:
                self._is_functional = self._micro_batches.per_update == 1 and program.can_run_twice(*inputs)
            self._end_call(inputs, outputs, needs_state)
        except BaseException as error:
            if self._micro_batches.per_update == 1 and driver.step < self._update.step:
                # A signal came before the count, and the carry that is handed back is this update's.
                self._update.args.clear()
                self._keep_call(inputs, outputs)
                driver.reach(self._update.step, functools.partial(self._state, self._update))
            if not program.donate and self._micro_batches.per_update == 1 and driver.step == self._update.step:
                self._carry_of_failed_call = carry
            attach_carry(error, new_carry, driver.step)
            raise
        return (new_carry, outputs.kept.unpack()) if program.keep else new_carry

    def _begin_update(self) -> None:
        driver = self._driver
        if self._micro_batches.per_update == 1:
            self._update.start = None  # Or three carries would be alive during the step.
        else:
            self._accumulator.clear()
            self._accumulating = driver.planned is not None or (self._program.donate and driver.has_event_measurements)
        self._update = _Update(driver.step + 1)

    def _run(self, inputs: tuple[Tree, Tree], plan: Plan | None) -> tuple[Outputs, bool]:
        """Runs the variant that suits the plan. Returns its outputs, and whether they hold the whole state."""
        program, needs_state = self._program, self._accumulating
        program.refresh()
        if plan is None and not needs_state:
            outputs = program.plain(*inputs) if self._ran_plain else self._first_plain(inputs)
        else:
            if self._exact and not program.can_run_twice(*inputs):
                raise TypeError("exact=True runs a due step twice, which would change its jax.Ref twice. Leave it off.")
            with transfers_allowed():
                outputs, needs_state = until_readers_are_known(self._measure, inputs, plan)
            if self._exact:
                plain = program.plain(*inputs)
                outputs = outputs._replace(carry=plain.carry, kept=plain.kept)
        self._update.state = outputs.state
        return outputs, needs_state

    def _first_plain(self, inputs: tuple[Tree, Tree]) -> Outputs:
        self._ran_plain = True
        with first_call():
            return self._program.plain(*inputs)

    def _measure(self, inputs: tuple[Tree, Tree], plan: Plan | None) -> tuple[Outputs, bool]:
        program = self._program
        _, mask, is_complete, readers, lean = program.inline.choose(plan)
        if self._accumulating:
            is_complete, readers = False, program.inline.choose(self._driver.planned).readers
        if is_complete and lean is not None and not self._exact:
            return program.serving(lean.readers).lean(*inputs, self._update.step, lean.sent_mask), False
        due = program.serving(readers)
        return (due.measuring if is_complete else due.with_state)(*inputs, self._update.step, mask), not is_complete

    def _keep_call(self, inputs: tuple[Tree, Tree], outputs: Outputs) -> None:
        update, self._carry = self._update, _freeze(outputs.carry)
        if not self._program.donate:
            update.start = update.start or _freeze(inputs[0])
            update.args.append(_freeze(inputs[1]))

    def _end_call(self, inputs: tuple[Tree, Tree], outputs: Outputs, needs_state: bool) -> None:
        """Counts a call that has run, and records if it completes a due update."""
        update, driver = self._update, self._driver
        self._keep_call(inputs, outputs)
        if self._accumulating:
            self._add(self._accumulator, fill_from_carry(outputs.state.unpack(), outputs.carry), inputs[1])
        if not self._micro_batches.end():
            return
        if self._accumulating:
            update.averaged = self._accumulator.result({})
        if (plan := driver.advance(functools.partial(self._state, update))) is None:
            return
        if self._accumulating or outputs.results is None:
            driver.record(plan, self._state(update, plan))
        else:
            driver.record(plan, self._state(update) if needs_state else NO_STATE, outputs.results.computed())

    def _add(self, accumulator: Accumulator, state: dict[str, Tree], args: Tree) -> None:
        accumulator.add(state, functools.partial(self._size_of, state, args))

    def _size_of(self, state: dict[str, Tree], args: Tree) -> PartSize:
        size, population = self._size, self._program.population
        given = [x for arg in unwrap_static(args) for x in (arg.given.values() if type(arg) is Keywords else [arg])]
        batch = batch_of(state, given)
        with transfers_allowed():
            if population is None:
                return size_of(batch, size)
            if size is not None:
                check_own_batch(state)
                return PartSize((tuple(as_weight(size(member(batch, index))) for index in range(len(population))),))
        # Only in the state is the first axis known to count the members, and so the second the examples.
        shapes = [x.shape[1:2] if "batch" in state else x.shape for x in size_of(batch).arrays]
        return PartSize(tuple(n for shape in shapes for n in shape))

    def _state(self, update: _Update, plan: Plan | None = None) -> Entries:
        carry = _thawed(self._carry)
        replay = functools.partial(self._replay, update.start, update) if update.start else None
        args = _thawed(update.args[-1]) if update.args else None
        if update.state is None:
            state = self._program.recover_state(carry, args, replay)
        else:
            state = fill_from_carry(update.state.unpack(), carry)
            if update.averaged is not None:
                state |= update.averaged
            elif self._micro_batches.per_update > 1:
                state |= {key: NOT_ACCUMULATED for key in (*self._averaged, "batch") if key in state}
        # What was captured for the measurements that are due need not be had again.
        is_captured = (
            plan is not None
            and "activations" in state
            and all(x.can_run_in_step or x.is_rate for x in plan.selection.entries)
        )
        state = self._program.with_taps(state, carry, args, None if is_captured else replay)
        return per_member(state, self._program.population)

    def _replay(self, start: _Frozen, update: _Update, readers: Readers = NO_READERS) -> dict[str, Tree]:
        carry = _thawed(start)
        accumulator = Accumulator(self._averaged, self._join)
        for args in update.args:
            outputs = self._program.replay(carry, _thawed(args), update.step, readers)
            carry = outputs.carry
            state: dict[str, Tree] = fill_from_carry(outputs.state.unpack(), carry)
            if len(update.args) == 1:
                return state
            self._add(accumulator, state, _thawed(args))
        return accumulator.result(state)
