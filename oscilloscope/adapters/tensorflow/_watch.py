"""Measures a TensorFlow step as it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries, Lazy, Unavailable
from oscilloscope._values.steps import as_count
from oscilloscope.adapters._accumulate import Accumulator
from oscilloscope.adapters._loop import FREED, NOT_ACCUMULATED
from oscilloscope.adapters._returned_metrics import ReturnedMetrics
from oscilloscope.adapters._tap_readers import NOTHING_WANTED, TAP_KEYS, TapReaders
from oscilloscope.adapters._tracing_driver import SignalHold, TracingDriver
from oscilloscope.adapters._watching import (
    Arguments,
    BatchOption,
    FunctionOrMethod,
    LossOption,
    Step,
    as_returned,
    check_loss_option,
    find_loss,
)
from oscilloscope.adapters._weighting import PartSize, UnknownWeights, size_of
from oscilloscope.adapters.tensorflow._bundle import bundled, unbundled
from oscilloscope.adapters.tensorflow._readers import UpdateReaders
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._tensorflow_graphs import (
    AsReturned,
    GraphFunction,
    is_tf_function,
    step_tensor,
    unwrapped,
)

_OWN = ("outputs", "args", "loss", "batch")


def watch(
    step: Step,
    scope: MetricCallback | Callable[[Any], MetricCallback],
    *,
    loss: LossOption = None,
    batch: BatchOption = None,
    start_step: int | None = None,
    accumulation_steps: int | None = None,
) -> Step:
    """Returns a training step that also records what is due. It takes and returns what `step` does.

    Measurements can read `grads`, `updates`, `params`, `opt_state`, `learning_rate` and `learning_rates`, which come
    from the Keras optimizers that the step applies, and `outputs`, `args`, `loss`, `batch`, `activations` and
    `activation_grads`.

    Args:
        step: A function or a method, plain or a `tf.function`, that has not been called yet.
        scope: The measurements. For a method it may be a function from the instance to its scope.
        loss: The key or index of the loss in what the step returns, or a function of that. By default it is the
            entry "loss" of a returned mapping, or else the only floating scalar.
        batch: The name of the argument that is the batch, a list of names, or a function of the arguments by name.
            By default it is the argument called `batch`.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        accumulation_steps: The calls in an update, if the step itself accumulates gradients. An optimizer's
            `gradient_accumulation_steps` need not be given.

    Examples:
        >>> import keras, tensorflow as tf
        >>> w, optimizer = keras.Variable(3.0, name="w"), keras.optimizers.SGD(0.25)
        >>> @tf.function(autograph=False)
        ... def train_step():
        ...     with tf.GradientTape() as tape:
        ...         loss = w * w
        ...     optimizer.apply(tape.gradient(loss, [w]), [w])
        ...     return loss
        >>> memory = reporters.MemoryReporter()
        >>> scope = osc.MetricCallback(reporter=memory)
        >>> scope.add_measurement("grad_norm", osc.every(1), measurements.norm("grads"))
        >>> train_step = watch(train_step, scope)
        >>> losses = [train_step() for _ in range(2)]
        >>> memory.store["grad_norm"]
        [6.0, 3.0]
    """
    check_loss_option(loss)
    per_update = None if accumulation_steps is None else as_count(accumulation_steps, "accumulation_steps")

    def build(function: Step, own_scope: MetricCallback) -> Step:
        return _WatchedStep(function, own_scope, loss, batch, start_step, per_update)

    return FunctionOrMethod(step, scope, build)


class _Parts(Accumulator):
    """The losses, batches and returned metrics of the calls of one update."""

    def __init__(self) -> None:
        self.metrics = ReturnedMetrics()
        super().__init__(("loss",))

    def clear(self) -> None:
        super().clear()
        self.metrics.clear()
        self.count = 0

    def add(self, state: Entries, read_size: Callable[[], PartSize]) -> None:
        super().add(state, read_size)
        self.count += 1


class _WatchedStep:
    """Runs a step, counts its calls as micro-batches or updates, and records what is due."""

    def __init__(
        self,
        function: Step,
        scope: MetricCallback,
        loss: LossOption,
        batch: BatchOption,
        start_step: int | None,
        per_update: int | None,
    ) -> None:
        # Only now, since `instrument` and `Probe` do without Keras.
        from oscilloscope.adapters.keras._tape import TapeObserver
        from oscilloscope.adapters.tensorflow._tapped import TappedCalls, TappedGraph

        python_function, options = unwrapped(function)
        self._arguments, self._loss = Arguments(python_function, batch), loss
        self._driver = TracingDriver(scope, start_step, step_array=step_tensor, weak=True)
        self._readers = UpdateReaders(self._driver)
        self._observer = observer = TapeObserver(per_update)
        self._function: Step = function
        self._graph: GraphFunction | None = None
        if is_tf_function(function) and observer.may_trace_again(function):

            def observed(*args: Tree, **kwargs: Tree) -> Tree:
                with observer.observing() as seen:
                    outputs = python_function(*args, **kwargs)
                return AsReturned(outputs), (seen, None) if options["jit_compile"] else bundled(seen)

            self._graph = GraphFunction(observed, inspect.signature(python_function), **options)
            self._tapped_graph = TappedGraph(self._graph, self._describe, observer.paths)
        self._tapped_calls = TappedCalls(self._describe, observer.paths)
        self._tap_readers, self._wanted = TapReaders(self._driver), NOTHING_WANTED
        # Calls that loss scaling withholds make up attempted updates of their own.
        self._taken, self._withheld = _Parts(), _Parts()
        self._captures = False
        self._tape = self._driver.tape

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        if not tf.executing_eagerly():
            raise TypeError(
                "A watched step decides on the host what is due, so it cannot run inside a tf.function. Watch the "
                "outermost function that the loop calls; for a whole loop in one function, use Probe."
            )
        with SignalHold():
            return self._call(args, kwargs)

    def _call(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        driver, observer = self._driver, self._observer
        if not (observer.is_mid_update and driver.continue_step()):
            self._begin_update()
        observer.begin_call(self._captures, self._readers.may_read(driver.planned))
        wanted, taps = self._wanted, list[Entries]()
        if keeps := self._tape.memory:
            trace = functools.partial(self._trace, args, kwargs)
            self._recorder.before(trace)
        if self._graph is None and wanted.due:
            run = functools.partial(observer.run, self._function, args, kwargs)
            (outputs, read_seen), taps = self._tapped_calls.call(wanted.due, run, args, kwargs)
        elif self._graph is None:
            outputs, read_seen = observer.run(self._function, args, kwargs)
        else:
            tensors, skeleton, taps = self._tapped_graph.call_flat(wanted, args, kwargs)
            outputs, read_seen = tensors[0], lambda: unbundled(*skeleton.fill(tensors)[1])
        if keeps:
            self._recorder.after(driver.step + 1, args, kwargs, trace)
        read_own: Callable[[], Entries] = functools.partial(self._own_entries, as_returned(outputs), args, kwargs)
        read_update = observer.end_call(read_seen, taps)
        if observer.per_update > 1:
            read_own = self._accumulated(read_own(), completes=read_update is not None)
        if read_update is not None:
            self._complete(read_own, read_update)
        return outputs

    def _trace(self, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Tree:
        if self._graph is not None:
            return self._tapped_graph.usual(self._wanted, args, kwargs).function.get_concrete_function(*args, **kwargs)
        return self._function.get_concrete_function(*args, **kwargs) if is_tf_function(self._function) else None  # type: ignore[attr-defined]

    @functools.cached_property
    def _recorder(self) -> Any:
        from oscilloscope.adapters.keras._tensorflow_recorder import GraphRecorder
        from oscilloscope.adapters.keras._tensorflow_replayed import GraphStep, Traced

        observer, arguments, option = self._observer, self._arguments, self._loss

        def trace(step: Step, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> Traced:
            with observer.observing() as seen:
                outputs = step(*args, **kwargs)
            named = arguments.by_name(args, kwargs)
            own = {"outputs": outputs, "loss": find_loss(outputs, option), "batch": arguments.batch_in(named)}
            return Traced(own["loss"], own["batch"], (own, seen))

        function, options = unwrapped(self._function)
        compiled = options if is_tf_function(self._function) else None
        step = GraphStep(
            function,
            compiled,
            trace,
            arguments.given,
            lambda rest: rest[0] | observer.entries_of(rest[1]),
            observer.paths,
        )
        return GraphRecorder(self._tape, step)

    def _begin_update(self) -> None:
        driver = self._driver
        if self._observer.per_update == 1:
            driver.replace_last_state(self._only_variables)  # Frees the last gradients before the next are made.
        self._captures = driver.plan() or self._readers.has_events
        if self._observer.may_withhold:
            self._captures, self._wanted = bool(driver.entries), self._tap_readers.of_next_steps(2, with_events=True)
        else:
            self._wanted = self._tap_readers.of_plan(driver.planned, with_events=True)

    def _complete(self, read_own: Callable[[], Entries], read_update: Callable[[], dict[str, Tree]]) -> None:
        def read_state() -> dict[str, Tree]:
            return {**read_own(), **read_update()}

        if (plan := self._driver.advance(read_state)) is not None:
            self._readers.record(plan, read_own(), read_update)
        self._readers.examine_events(read_state)

    def _describe(
        self, result: Tree, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> tuple[Tree, Callable[[], Entries], None]:
        outputs = result[0].tree if type(result[0]) is AsReturned else result[0]
        return outputs, functools.partial(self._own_entries, outputs, args, kwargs), None

    def _own_entries(self, outputs: Tree, args: tuple[Tree, ...], kwargs: dict[str, Tree]) -> dict[str, Tree]:
        named, arguments, loss = self._arguments.by_name(args, kwargs), self._arguments, self._loss
        return {
            "outputs": outputs,
            "args": named,
            "loss": Lazy(lambda: loss(outputs)) if callable(loss) else find_loss(outputs, loss),
            "batch": arguments.batch_in(named),
        }

    def _accumulated(self, own: Entries, completes: bool) -> Callable[[], Entries]:
        """Adds a micro-batch, and returns what gives the entries of its update."""
        parts = {key: own[key] for key in ("loss", "batch") if type(own[key]) is not Unavailable}
        update = self._withheld if self._observer.was_withheld else self._taken
        read_size = functools.partial(_size, parts.get("batch", own["args"]))
        update.metrics.add(own["outputs"], read_size)
        own = {**own, "outputs": update.metrics.entry(own["outputs"], len(update.metrics) == self._observer.per_update)}
        if self._captures:
            update.add(parts, read_size)
        if completes and update.count == self._observer.per_update and self._observer.is_whole:
            own = update.result(own)
        else:
            own = {**own, **dict.fromkeys(parts, NOT_ACCUMULATED)}
        if completes:
            update.clear()
        return lambda: own

    def _only_variables(self) -> Entries:
        return (
            dict.fromkeys((*_OWN, *TAP_KEYS, "grads", "updates", "learning_rate"), FREED) | self._observer.variables()
        )


def _size(batch: Tree) -> PartSize:
    if any(isinstance(x, tf.data.Iterator | tf.distribute.DistributedValues) for x in tf.nest.flatten(batch)):
        raise UnknownWeights("their examples cannot be counted", "Use `instrument`, which takes size= and strategy=.")
    return size_of(batch)
