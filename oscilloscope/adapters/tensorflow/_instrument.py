"""Measuring in a loop that calls a TensorFlow step from Python."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from oscilloscope._callback import MetricCallback
from oscilloscope._state import Lazy, Unavailable
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator, examples_in
from oscilloscope.adapters._loop import Stepper, as_keys, as_state, unforeseen
from oscilloscope.adapters._separate import SeparateMeasurements
from oscilloscope.adapters.tensorflow._replicas import Replicas
from oscilloscope.arrays._jit import GraphFunction


def instrument(
    train_step: Callable[..., Any] | None = None,
    scope: MetricCallback | Callable[[Any], MetricCallback] | None = None,
    *,
    jit_compile: bool = False,
    input_signature: Any = None,
    strategy: Any = None,
    reduce: str | Mapping[str, str] = "mean",
    run_eagerly: bool = False,
    keep: Iterable[str] = (),
    start_step: int | None = None,
    accumulation_steps: int = 1,
    averaged: Iterable[str] = AVERAGED,
) -> Callable[..., Any]:
    """Makes `train_step(*args) -> dynamic_state` a `tf.function` that counts steps and records what is due.

    One trace serves due and other steps, so the step draws the random numbers that it would without the library.
    As `@instrument(scope=...)` it decorates a function or a method.

    Args:
        train_step: A Python function, or a `tf.function`, whose options are then taken over.
        scope: The measurements. For a method it may be a function from the instance to its scope.
        jit_compile: As for `tf.function`.
        input_signature: As for `tf.function`.
        strategy: A `tf.distribute` strategy on whose replicas to run the step.
        reduce: How replicas' `loss` and `grads` are combined, or a mapping from any state key to how it is: "mean"
            (by example), "sum", "concat", "first", or "local" (the mean over this worker alone). Unless named,
            `batch` is joined and all else averaged.
        run_eagerly: Whether to leave the step uncompiled.
        keep: State keys to get back, as a dict, on every call. Without them a call returns None.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        accumulation_steps: How many calls make one update, and so one step.
        averaged: The state keys to average, by example, over the calls of one update.
    """
    keep, averaged = as_keys(keep, "keep"), as_keys(averaged, "averaged")
    if run_eagerly and (jit_compile or input_signature is not None):
        raise ValueError("run_eagerly=True leaves the step uncompiled, so it takes no jit_compile or input_signature.")

    def build(function: Any, own_scope: Any) -> _Step:
        options = {"jit_compile": jit_compile or None, "input_signature": input_signature}
        function, options = _unwrapped(function, options)
        replicas = None if strategy is None else Replicas(strategy, reduce)
        function = function if replicas is None else replicas.distribute(function)
        graph = None if run_eagerly else GraphFunction(function, **options)
        return _Step(function, graph, replicas, own_scope, keep, averaged, accumulation_steps, start_step)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"The train step must be callable, not {function!r}.")
        return _FunctionOrMethod(function, scope, build)

    return decorate if train_step is None else decorate(train_step)


def _unwrapped(function: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A `tf.function` returns copies of variables, which would make every update copy the weights."""
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return function, options
    own = {name: getattr(function, f"_{name}") for name in ("jit_compile", "reduce_retracing", "autograph")}
    own["input_signature"] = function.input_signature
    return function.python_function, own | {name: value for name, value in options.items() if value is not None}


class _FunctionOrMethod:
    """Called, it is one step. Looked up on an instance, it gives that instance a step of its own."""

    def __init__(self, function: Any, scope: Any, build: Callable[[Any, Any], "_Step"]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._scope, self._build = function, scope, build
        self._name = f"_instrumented_{id(self)}"
        self._step = None if callable(scope) else build(function, scope)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._step is None:
            raise TypeError("The scope is a function of an instance, so the step must be called as a method.")
        return self._step(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._name not in vars(instance):
            scope = self._scope(instance) if callable(self._scope) else self._scope
            vars(instance)[self._name] = self._build(self._function.__get__(instance, owner), scope)
        return vars(instance)[self._name]


class _Step(Stepper):
    def __init__(
        self,
        function: Callable[..., Any],
        graph: GraphFunction | None,
        replicas: Replicas | None,
        scope: MetricCallback,
        keep: tuple[str, ...],
        averaged: tuple[str, ...],
        accumulation_steps: int,
        start_step: int | None,
    ) -> None:
        super().__init__(scope, accumulation_steps, start_step)
        self._function, self._graph, self._replicas = function, graph, replicas
        self._keep, self._averaged = keep, averaged
        self._separate = SeparateMeasurements(self._engine, step_tensor)
        self._accumulator = Accumulator(averaged)
        self._accumulating = self._checked = False
        self._result: Callable[[], Any] = dict
        # Weak, so that a scope that outlives the model does not keep its variables.
        self._last_state = functools.partial(state_if_alive, weakref.WeakMethod(self._update_state))

    def _begin_update(self) -> None:
        self._engine.last_state = None
        if self._calls_per_update > 1:
            self._accumulator.clear()
            self._accumulating = self._plan is not None or bool(unforeseen(self._engine))

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any] | None:
        if not tf.executing_eagerly():
            raise TypeError(
                "An instrumented step decides on the host what is due, so it cannot run inside a tf.function. It "
                "compiles the step itself; for a whole loop in one function, use Probe."
            )
        plan = self._next_call()
        self._result = dict  # Frees the last gradients before the next are made.
        if self._graph is None:
            result = self._function(*args, **kwargs)
            self._result = lambda: result
        else:
            tensors, skeleton = self._graph.call_flat(*args, **kwargs)
            self._result = functools.partial(skeleton.fill, tensors)
        kept = None
        if self._keep or self._accumulating or not self._checked:
            state, self._checked = self._call_state(), True
            kept = {key: x.compute() if type(x := state[key]) is Lazy else x for key in self._keep} or None
            if self._accumulating:
                examples = self._replicas.examples(self._result()) if self._replicas else examples_in((args, kwargs))
                self._accumulator.add(state, examples)
        if self._completes_update():
            self._engine.reach(self._step, self._last_state)
            if plan is not None:
                self._separate.run(plan, self._update_state())
        return kept

    def _call_state(self) -> dict[str, Any]:
        result = self._result()
        return as_state(result if self._replicas is None else self._replicas.combined(result), self._keep)

    def _update_state(self) -> dict[str, Any]:
        state = self._call_state()
        if self._accumulating:
            return self._accumulator.result(state)
        if self._calls_per_update > 1:
            why = "the update's micro-batches were not kept. Register the measurement before training."
            state |= {key: Unavailable(why) for key in (*self._averaged, "batch") if key in state}
        return state


def step_tensor(step: int) -> Any:
    return tf.constant(step, tf.int64)


def state_if_alive(method: "weakref.WeakMethod[Callable[[], dict[str, Any]]]") -> Mapping[str, Any]:
    alive = method()
    return {} if alive is None else alive()
