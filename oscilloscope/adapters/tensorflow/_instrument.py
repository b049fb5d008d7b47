"""Measures in a loop that calls a TensorFlow step from Python."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries, Lazy, Unavailable
from oscilloscope._util.logging import logging
from oscilloscope.adapters._accumulate import AVERAGED, Accumulator
from oscilloscope.adapters._loop import FREED, NOT_ACCUMULATED, MicroBatches, as_keys, as_state
from oscilloscope.adapters._tap_readers import NOT_ASKED, NOTHING_WANTED, TAP_KEYS, TapReaders
from oscilloscope.adapters._tracing_driver import SignalHold, TracingDriver
from oscilloscope.adapters._watching import Arguments, FunctionOrMethod
from oscilloscope.adapters._weighting import PartSize, Size, UnknownWeights, batch_of, check_size, size_of
from oscilloscope.adapters.tensorflow._names import naming_weights
from oscilloscope.adapters.tensorflow._replicas import Replicas, as_reductions
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import GraphFunction, is_computed, step_tensor, unwrapped

TrainStep = Callable[..., Tree]

_RAN_OUT = (
    "The step ran out of data. That call is not counted as a micro-batch, but an optimizer with "
    "gradient_accumulation_steps may have counted it, and its updates would then no longer be the steps that are "
    "recorded. Draw each batch outside the step."
)
_ON_REPLICAS = Unavailable(
    "`instrument` does not capture it under a strategy. Return the values in the state, or use `watch`."
)
_NOT_ON_REPLICAS, _NOT_ASKED = dict.fromkeys(TAP_KEYS, _ON_REPLICAS), dict.fromkeys(TAP_KEYS, NOT_ASKED)


def instrument(
    train_step: TrainStep | None = None,
    scope: MetricCallback | Callable[[Any], MetricCallback] | None = None,
    *,
    jit_compile: bool = False,
    input_signature: Tree = None,
    strategy: tf.distribute.Strategy | None = None,
    reduce: str | Mapping[str, str] = "mean",
    run_eagerly: bool = False,
    keep: Iterable[str] = (),
    start_step: int | None = None,
    accumulation_steps: int = 1,
    averaged: Iterable[str] = AVERAGED,
    size: Size = None,
    name_weights: bool = False,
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
            (by `size`), "sum", "concat", "first", or "local" (the mean over this worker alone). Unless named,
            `batch` is joined and all else averaged.
        run_eagerly: Whether to leave the step uncompiled.
        keep: State keys to get back, as a dict, on every call. Without them a call returns None.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        accumulation_steps: How many calls make one update, and so one step.
        averaged: The state keys to average over the calls of one update.
        size: Gives the weight of a batch in these averages, such as its number of real tokens. It gets the state's
            "batch", or else the step's only argument, or else the tuple of them. By default, examples are counted.
        name_weights: Whether to key the state's lists of variables by their paths, such as "dense/kernel". Lists of
            "grads" and "updates" get the paths of "params".
    """
    keep, averaged = as_keys(keep, "keep"), as_keys(averaged, "averaged")
    reductions = as_reductions(reduce)
    check_size(size)
    if run_eagerly and (jit_compile or input_signature is not None):
        raise ValueError("run_eagerly=True leaves the step uncompiled, so it takes no jit_compile or input_signature.")

    def build(function: TrainStep, own_scope: MetricCallback) -> _Step:
        function, options = unwrapped(function, jit_compile=jit_compile or None, input_signature=input_signature)
        signature = inspect.signature(function)
        function = naming_weights(function) if name_weights else function
        replicas = None if strategy is None else Replicas(strategy, reductions, size, named=isinstance(reduce, Mapping))
        function = function if replicas is None else replicas.distribute(function)
        graph = None if run_eagerly else GraphFunction(function, signature, **options)
        return _Step(function, graph, replicas, own_scope, keep, averaged, size, accumulation_steps, start_step)

    def decorate(function: TrainStep) -> TrainStep:
        return FunctionOrMethod(function, scope, build)

    return decorate if train_step is None else decorate(train_step)


class _Step:
    """Runs a train step, counts its calls as micro-batches or updates, and records what is due."""

    def __init__(
        self,
        function: TrainStep,
        graph: GraphFunction | None,
        replicas: Replicas | None,
        scope: MetricCallback,
        keep: tuple[str, ...],
        averaged: tuple[str, ...],
        size: Size,
        accumulation_steps: int,
        start_step: int | None,
    ) -> None:
        self._driver = TracingDriver(scope, start_step, step_array=step_tensor, weak=True)
        self._micro_batches = MicroBatches(self._driver, accumulation_steps)
        self._function, self._graph, self._replicas = function, graph, replicas
        self._keep, self._averaged, self._size = keep, averaged, size
        # An entry that is this worker's own is weighted by this worker's examples.
        self._local_keys = tuple(key for key in averaged if replicas is not None and key in replicas.local_keys)
        self._local_accumulator = Accumulator(self._local_keys)
        self._accumulator = Accumulator(tuple(key for key in averaged if key not in self._local_keys))
        self._accumulating = self._checked = self._ran_out = False
        self._only_variables: Callable[[], Entries] = dict
        self._tap_readers, self._wanted = TapReaders(self._driver), NOTHING_WANTED
        self._returns_taps: bool | None = None

    def _begin_update(self) -> None:
        driver = self._driver
        self._wanted = self._tap_readers.of_plan(driver.planned, with_events=True)
        if self._micro_batches.per_update == 1:
            driver.replace_last_state(self._only_variables)  # Frees the last gradients before the next are made.
        else:
            self._accumulator.clear()
            self._local_accumulator.clear()
            self._accumulating = driver.planned is not None or driver.has_event_measurements

    def __call__(self, *args: Tree, **kwargs: Tree) -> dict[str, Tree] | None:
        if not tf.executing_eagerly():
            raise TypeError(
                "An instrumented step decides on the host what is due, so it cannot run inside a tf.function. It "
                "compiles the step itself; for a whole loop in one function, use Probe."
            )
        with SignalHold():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> dict[str, Tree] | None:
        if self._micro_batches.begin():
            self._begin_update()
        if keeps := self._driver.tape.memory:
            trace = functools.partial(self._trace, args, kwargs)
            self._recorder.before(trace)
        try:
            tensors, skeleton, taps = self._run(args, kwargs)
        except tf.errors.OutOfRangeError:
            if self._graph is not None and self._micro_batches.per_update > 1 and not self._ran_out:
                self._ran_out = True
                logging.warning(_RAN_OUT)
            raise
        if keeps:
            self._recorder.after(self._driver.step + 1, args, kwargs, trace)
        state_of_call = functools.partial(_state, self._replicas, self._keep, skeleton, tensors, taps)
        returned = None
        if self._keep or self._accumulating or not self._checked:
            state, self._checked = state_of_call(), True
            returned = {key: x.compute() if type(x := state[key]) is Lazy else x for key in self._keep} or None
            if self._accumulating:
                if self._replicas is None:
                    read_size = functools.partial(self._size_of, batch_of(state, [*args, *kwargs.values()]))
                else:
                    read_size = functools.partial(self._replicas.total_size, skeleton.fill(tensors), local=False)
                    own = {key: state[key] for key in self._local_keys if key in state}
                    self._local_accumulator.add(own, functools.partial(read_size, local=True))
                self._accumulator.add(state, read_size)
        if not self._micro_batches.end():
            return returned
        if self._micro_batches.per_update == 1:
            self._only_variables = functools.partial(_without_tensors, self._replicas, skeleton, len(tensors))
            self._driver.complete(state_of_call)
        else:
            self._driver.complete(self._state_of_update(state_of_call()))
        return returned

    def _run(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> tuple[list[Array], Skeleton, Entries]:
        """Returns the step's result taken apart, and its activations if any measurement reads them."""
        graph, wanted = self._graph, self._wanted
        if self._replicas is None and wanted.registered and self._returns_taps is None:
            is_own = graph is not None and not as_state(graph.traced_result(*args, **kwargs)).keys().isdisjoint(
                TAP_KEYS
            )
            self._returns_taps = is_own
        if self._returns_taps is not False:
            absent = {} if self._returns_taps else _NOT_ON_REPLICAS if self._replicas else _NOT_ASKED
            if graph is None:
                return *split(self._function(*args, **kwargs), is_computed), absent
            return *graph.call_flat(*args, **kwargs), absent
        if graph is None:
            result, taps = self._tapped.call(
                wanted.due, functools.partial(self._function, *args, **kwargs), args, kwargs
            )
            tensors, skeleton = split(result, is_computed)
        else:
            tensors, skeleton, taps = self._tapped.call_flat(wanted, args, kwargs)
        return tensors, skeleton, _NOT_ON_REPLICAS if len(taps) > 1 else {**_NOT_ASKED, **(taps[0] if taps else {})}

    @functools.cached_property
    def _tapped(self) -> Any:
        # Only now, since `instrument` otherwise does without Keras.
        from oscilloscope.adapters.tensorflow._tapped import TappedCalls, TappedGraph

        return TappedCalls(_describe) if self._graph is None else TappedGraph(self._graph, _describe)

    def _trace(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        return None if self._graph is None else self._graph.function.get_concrete_function(*args, **kwargs)

    @functools.cached_property
    def _recorder(self) -> Any:
        from oscilloscope.adapters.keras._paths import Paths
        from oscilloscope.adapters.keras._tensorflow_recorder import GraphRecorder
        from oscilloscope.adapters.keras._tensorflow_replayed import GraphStep, Traced

        def trace(step: TrainStep, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Traced:
            state = as_state(step(*args, **kwargs))
            return Traced(state.get("loss"), None, state)

        options, signature = (None, None) if self._graph is None else (self._graph.options, self._graph.signature)
        named = Arguments(signature or self._function, None).given
        return GraphRecorder(self._driver.tape, GraphStep(self._function, options, trace, named, dict, Paths))

    def _size_of(self, batch: Tree) -> PartSize:
        iterators = split(batch, lambda x: isinstance(x, tf.data.Iterator))[0] if self._size is None else []
        if any(spec.shape[:1].as_list() == [None] for spec in tf.nest.flatten([x.element_spec for x in iterators])):
            raise UnknownWeights(
                "the step draws batches from an iterator, and they may differ in length",
                'Return each as "batch" in the state; or, to weight them equally, pass size=lambda _: 1.',
            )
        return size_of(batch, self._size)

    def _state_of_update(self, last: Entries) -> Entries:
        if self._accumulating:
            return self._local_accumulator.result(self._accumulator.result(last))
        return {**last} | {key: NOT_ACCUMULATED for key in (*self._averaged, "batch") if key in last}


def _describe(result: Tree, *_: Tree) -> tuple[Tree, Callable[[], Entries], Tree]:
    state = as_state(result)
    return state.get("loss"), lambda: state, split(state.get("grads"), is_computed)[0]


def _state(
    replicas: Replicas | None, keep: tuple[str, ...], skeleton: Skeleton, tensors: list[Array], taps: Entries
) -> Entries:
    result = skeleton.fill(tensors)
    state = as_state(result if replicas is None else replicas.combined(result), keep)
    return {**taps, **state} if taps else state


def _without_tensors(replicas: Replicas | None, skeleton: Skeleton, count: int) -> Entries:
    """Returns the state with only the entries that hold no tensor of the step, such as variables."""
    result = skeleton.fill([FREED] * count)
    state = result if replicas is None else result[0].state
    return {key: FREED if split(x, lambda leaf: leaf is FREED)[0] else x for key, x in state.items()}
