"""Measuring in a loop that calls a JAX step from Python."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from oscilloscope._callback import MetricCallback
from oscilloscope._schedule import Plan
from oscilloscope._state import Lazy, Unavailable
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator, examples_in
from oscilloscope.adapters._loop import Stepper, as_keys, engine_of, unforeseen
from oscilloscope.adapters._separate import SeparateMeasurements
from oscilloscope.adapters.jax._population import as_population, per_member
from oscilloscope.adapters.jax._program import Outputs, Program, TrainStep, refuse_tracers, with_carry
from oscilloscope.adapters.jax._static import has_static, hide, reveal


def instrument(
    train_step: TrainStep,
    scope: MetricCallback,
    *,
    donate: bool = False,
    keep: Iterable[str] = (),
    start_step: int | None = None,
    accumulation_steps: int = 1,
    averaged: Iterable[str] = AVERAGED,
    population: int | Iterable[Any] | None = None,
    exact: bool = False,
) -> Callable[..., Any]:
    """Compiles `train_step(carry, batch) -> (carry, dynamic_state)` into `step(carry, batch) -> carry`.

    Each call counts a step and records what is due. The step is compiled at most three ways: plain, with the
    `compiled` measurements, and returning its state for the others.

    Args:
        train_step: A pure function. It may take more arguments after the carry.
        scope: The measurements, which afterwards also know the last step and its state.
        donate: Whether the step may reuse the carry's memory, which deletes the carry passed in.
        keep: State keys to get back on every call, which then returns `(carry, {key: entry})`.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        accumulation_steps: How many calls make one update, and so one step.
        averaged: The state keys to average, by example, over the calls of one update.
        population: For a step under `jax.vmap`, the number or the names of its members. Each gets its own series.
        exact: Whether to measure in a second pass, so that the weights are bit for bit those of the plain step.
            A due step then costs two.
    """
    keep = as_keys(keep, "keep")
    program = Program(train_step, engine_of(scope), keep, as_population(population), donate, donate and not exact)
    return _Step(program, scope, accumulation_steps, start_step, as_keys(averaged, "averaged"), exact)


class _Step(Stepper):
    def __init__(
        self,
        program: Program,
        scope: MetricCallback,
        accumulation_steps: int,
        start_step: int | None,
        averaged: tuple[str, ...],
        exact: bool,
    ) -> None:
        super().__init__(scope, accumulation_steps, start_step)
        self._program = program
        self._donate, self._averaged, self._exact = program.donate, averaged, exact
        self._separate = SeparateMeasurements(self._engine, jax.numpy.asarray)
        self._accumulator = Accumulator(averaged, stacked=program.population is not None)
        self._hides: bool | None = None
        self._inputs: list[tuple[Any, Any]] = []
        self._accumulating = False

    def _begin_update(self) -> None:
        self._inputs = []
        self._engine.last_state = None
        if self._calls_per_update > 1:
            self._accumulator.clear()
            self._accumulating = self._plan is not None or (self._donate and bool(unforeseen(self._engine)))

    def __call__(self, carry: Any, *args: Any) -> Any:
        if self._hides is None:
            refuse_tracers((carry, args))
            self._hides = has_static((carry, args))
        inputs = (hide(carry), hide(args)) if self._hides else (carry, args)
        plan = self._next_call()
        self._program.refresh()
        state = None
        if self._accumulating:
            outputs, state = self._measure(inputs, None, expose=True)
            self._accumulator.add(state, self._examples(args))
        elif plan is None:
            outputs = self._program.plain(*inputs)
        else:
            outputs, state = self._measure(inputs, plan, expose=not self._program.inline.covers(plan))
        if not self._donate:
            # Of the carries only the update's first is held; running it again gives the others.
            self._inputs.append((None, inputs[1]) if self._inputs else inputs)
        if self._completes_update():
            if self._accumulating:
                state = self._accumulator.result(state or {})
            self._engine.reach(self._step, functools.partial(self._last_state, self._inputs, outputs, state))
            if plan is not None:
                computed = None if self._accumulating else self._program.inline.computed(outputs.results)
                self._separate.run(plan, per_member(state or {}, self._program.population), computed)
        carry = reveal(outputs.carry) if self._hides else outputs.carry
        return (carry, outputs.kept.unpack()) if self._program.keep else carry

    def _examples(self, args: Any) -> int:
        # Under vmap, whether the first axis of a batch counts members or examples is not known here.
        return examples_in(args) if self._program.population is None else 1

    def _measure(self, inputs: tuple[Any, Any], plan: Plan | None, expose: bool) -> tuple[Outputs, Any]:
        program = self._program
        outputs = (program.exposing if expose else program.measuring)(*inputs, self._step, program.inline.mask(plan))
        if self._exact:
            plain = program.plain(*inputs)
            outputs = outputs._replace(carry=plain.carry, kept=plain.kept)
        return outputs, with_carry(outputs.state.unpack(), outputs.carry) if expose else None

    def _last_state(self, inputs: list[tuple[Any, Any]], outputs: Outputs, state: Any) -> Mapping[str, Any]:
        if state is None and self._donate:
            state = with_carry(outputs.state.unpack(), outputs.carry)
            if self._calls_per_update > 1:
                why = "the update's micro-batches were not kept. Register the measurement before training."
                state |= {key: Unavailable(why) for key in (*self._averaged, "batch") if key in state}
        elif state is None:
            state = self._program.late_state(*inputs[0], outputs.carry, lambda: self._replay(inputs, outputs.carry))
        return per_member(state, self._program.population)

    def _replay(self, inputs: list[tuple[Any, Any]], last_carry: Any) -> dict[str, Any]:
        carry = inputs[0][0]
        accumulator = Accumulator(self._averaged, stacked=self._program.population is not None)
        for _, args in inputs:
            outputs = self._program.replay(carry, args, self._step)
            carry = outputs.carry
            state: dict[str, Any] = with_carry(outputs.state.unpack(), last_carry)
            if len(inputs) == 1:
                return state
            accumulator.add(with_carry(outputs.state.unpack(), carry), self._examples(reveal(args)))
        return {key: x.compute() if type(x) is Lazy else x for key, x in accumulator.result(state).items()}
