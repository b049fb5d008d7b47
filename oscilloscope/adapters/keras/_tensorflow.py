"""On TensorFlow, one trace serves due and other steps, since a second would replay the `tf.random` stream.

That trace always returns the loss and gradients, which exist anyway. It stays on the model as its train function,
so that a later `fit`, with or without the callback, goes on with the same stream.
Only activations are captured by further traces, where the step allows it.
"""

import contextlib
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from oscilloscope import arrays
from oscilloscope._replay.tape import Tape
from oscilloscope._scope.state import Entries
from oscilloscope.adapters._tap_readers import NOTHING_WANTED, Readers, refused
from oscilloscope.adapters.keras import _internals, _paths
from oscilloscope.adapters.keras._graph_trace import GraphTrace, Slots
from oscilloscope.adapters.keras._observe import observe
from oscilloscope.adapters.keras._optimizers import BeforeApply
from oscilloscope.adapters.keras._runner import EXTRAS, Capture, Runner, named_batch
from oscilloscope.adapters.keras._tensorflow_recorder import GraphRecorder
from oscilloscope.adapters.keras._tensorflow_replayed import GraphStep, Traced
from oscilloscope.adapters.keras._tensorflow_taps import Tapper, Traces
from oscilloscope.adapters.keras._trace import Observed
from oscilloscope.adapters.keras._update import MicroBatch
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import KnownTraces, is_computed, read_variables
from oscilloscope.arrays.backends._wrappers import unwrap

# An iterator of `tf.data` or of `tf.distribute`.
Data: TypeAlias = Any
# Followed by the name of a trace, it is the key under which a step returns what it captured of its activations.
_TAPS = "taps/"


# A train_step under its own tf.function keeps writing to these after a new `compile`, so they live with the model.
_SLOTS: weakref.WeakKeyDictionary[keras.Model, Slots] = weakref.WeakKeyDictionary()


def runner_for(model: keras.Model, function: Callable[..., Tree], reason: str | None) -> Runner:
    strategy = model.distribute_strategy
    if reason is None and strategy.num_replicas_in_sync > 1 and type(strategy) is not tf.distribute.MirroredStrategy:
        reason = f"steps cannot be captured under {type(strategy).__name__}."
    if reason is None and _internals.has_seeded_trace(function):
        reason = (
            "the model draws from a seeded tf.random stream and has already trained without the callback, so "
            "capturing would restart the stream. Compile it again, or give the first fit the callback too."
        )
    return TensorFlowRunner(model) if reason is None else PlainRunner(model, function, reason)


def read_weights(variables: dict[str, tf.Variable]) -> dict[str, Array]:
    return dict(zip(variables, read_variables(list(variables.values())), strict=True))


def updates_between(before: dict[str, Array], after: dict[str, Array]) -> Callable[[], dict[str, Array]] | None:
    return (lambda: _difference(after, before)) if after.keys() == before.keys() else None


@arrays.jit
def _difference(after: dict[str, Array], before: dict[str, Array]) -> dict[str, Array]:
    return {path: after[path] - before[path] for path in after}


class PlainRunner(Runner):
    """Runs the model's train function as it is."""

    def params(self, lasting: bool) -> dict[str, Array]:
        return read_weights({path: unwrap(variable) for path, variable in self.trainable.items()})

    def running_logs(self) -> Tree:
        if self.model.distribute_strategy.num_replicas_in_sync == 1 or not isinstance(self.logs, dict):
            return self.logs
        # Keras averages the replicas' results, which is wrong for an uneven split. Its epoch logs are read this way.
        results = self.model.get_metrics_result()
        return results if results.keys() == self.logs.keys() else self.logs


class _Step(NamedTuple):
    """One of Keras's train functions, and the quickest way to run one batch with it."""

    keras: Callable[[Tree], Tree]
    on_batch: Callable[[Tree], Tree]


class TensorFlowRunner(PlainRunner):
    can_keep_scalars = True

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, self._plain_function())
        self._strategy = model.distribute_strategy
        self._replicas = self._strategy.num_replicas_in_sync
        self._slots = _SLOTS.setdefault(model, Slots()) if self._replicas == 1 else None
        self._before_apply: BeforeApply | None = None
        self._step = model.train_step
        self._eager = model.run_eagerly
        self._traces = 0
        self._has_run_usual = False
        self._last_seconds = 0.0
        self._shared: list[Observed] = []
        self._skeletons: dict[str, Skeleton] = {}
        self._trained: list[int] = []
        self._steps = Traces(
            self._make_step(None),
            self._make_step,
            lambda step: _internals.has_seeded_trace(step.keras),
            functools.partial(_paths.of_model, model),
            bool(model.jit_compile),
        )
        self._make_callers()

    def _make_step(self, tapper: Tapper | None) -> _Step:
        observed = self._observed_step if tapper is None else lambda data: self._tapped_step(tapper, data)
        function = _internals.train_function(self.model, train_step=observed)
        step = _internals.compiled_step(function)

        def on_batch(data: Tree) -> Tree:
            return function([data])  # Given a list of one batch, it runs one step, whatever steps_per_execution is.

        return _Step(function, on_batch if step is None else KnownTraces(step, on_batch))

    def _make_callers(self) -> None:
        """Makes the functions that call the usual step from a graph."""
        self._loop = tf.function(self._traced_loop, autograph=False, reduce_retracing=True)
        self._draw_and_step = tf.function(self._traced_step, autograph=False, reduce_retracing=True)
        self._only_traced = tf.function(self._run_batch, autograph=False)

    def _plain_function(self) -> Callable[[Tree], Tree]:
        def train_function(iterator: Data) -> Tree:
            if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                return self._split_output(self._steps.run(frozenset(), lambda step: step.keras(iterator))[0])[0]
            self.wanted = NOTHING_WANTED
            if not self._advance(iterator, self.model.steps_per_execution, False)[0]:
                raise StopIteration
            return self.logs

        return train_function

    def _tapped_step(self, tapper: Tapper, data: Tree) -> Tree:
        if not tf.executing_eagerly() and self._trained != list(map(id, self.model.trainable_variables)):
            raise RuntimeError("Layers were frozen or thawed since the step was first traced. Compile the model again.")
        forward, index = tapper.begin(), len(self._shared)
        with forward.collecting():
            output = self._observed_step(data)
        tensors, skeleton = split(tapper.entries(forward, output["logs"], lambda: {"batch": data}), is_computed)
        key = _TAPS + (f"eager/{index}" if tf.executing_eagerly() else str(len(self._skeletons)))
        self._skeletons[key] = skeleton
        output[EXTRAS][index][key] = (*tensors, tf.constant(0))  # An empty tuple could not leave a loop.
        return output

    def _observed_step(self, data: Tree) -> Tree:
        self._traces += not tf.executing_eagerly()
        # Keras averages what differs between replicas. All of them return this one list, so it passes untouched.
        shared, index = self._shared, len(self._shared)
        shared.append({})
        if len(shared) == self._replicas:
            self._shared = []
        step, trace = lambda: self._step(data), GraphTrace(self._slots)
        try:
            logs, shared[index] = observe(
                self.model, step, data, trace, self.optimizers, self.reasons, self._replicas, self._before_apply
            )
        except BaseException:
            self._shared = []
            raise
        if not tf.executing_eagerly():
            self._trained = list(map(id, self.model.trainable_variables))
        return {"logs": logs, EXTRAS: shared}

    def _run_batch(self, data: Tree) -> tuple[Tree, tuple[Observed, ...]]:
        return self._split_output(self._steps.usual.on_batch(data))

    def _traced_step(self, iterator: Data) -> tuple[Tree, Tree]:
        """Draws the batch in the graph, as older Keras does, so that one trace serves batches of every size."""
        self._traces += 1
        data = iterator.get_next()
        return self._run_batch(data), data

    def _traced_loop(self, iterator: Data, limit: Tree) -> tuple[Tree, Tree]:
        """Runs Keras's loop over an execution, but with a length that may change without a new trace."""
        self._traces += 1

        def boxed(data: Tree) -> Tree:
            return tf.experimental.Optional.from_value((self._run_batch(data), data))

        step = tf.function(boxed, autograph=False).get_concrete_function(iterator.element_spec)

        def body(count: Tree, _: Tree, upcoming: Tree) -> tuple[Tree, Tree, Tree]:
            last = step(upcoming.get_value())
            return count + 1, last, tf.cond(count + 1 < limit, iterator.get_next_as_optional, lambda: upcoming)

        nothing = tf.experimental.Optional.empty(step.structured_outputs.element_spec)
        count, last, _ = tf.while_loop(
            lambda count, _, upcoming: (count < limit) & upcoming.has_value(),
            body,
            (tf.constant(0), nothing, iterator.get_next_as_optional()),
        )
        return count, last

    def run(self, args: Sequence[Tree], capture: Capture, known_left: int) -> Tree:
        [iterator] = args
        left = total = self.model.steps_per_execution
        with_updates = capture is Capture.ALL
        while left:
            # For its updates or activations, the last batch has to run alone, if it is known which one that is.
            size = max(1, min(left, known_left - (total - left)) - 1) if with_updates or self.wanted.due else left
            size = size if self.counter.per_update == 1 and not self.recorders else 1
            due = self.wanted.due if size == 1 else frozenset()
            count, batch = self._advance(iterator, size, with_updates and size == 1, known_left >= total, due)
            if count:
                self.counter.skip(count - 1)
                self.counter.add(batch, bool(capture))
            left -= count
            if count < size:
                break
        if left == total:
            raise StopIteration
        return self.logs

    def run_batch(self, args: Sequence[Tree], capture: Capture) -> Tree:
        self.counter.add(self._run_drawn(next(args[0]), capture is Capture.ALL, self.wanted.due), bool(capture))
        return self.logs

    def _run_drawn(self, data: Tree, with_updates: bool, due: Readers) -> MicroBatch:
        before = self._before_step(lambda: self._only_traced, (data,), with_updates)
        with self._recording(lambda: self._only_traced, (data,)) as drawn:
            output, refusal = self._steps.run(due, lambda step: step.on_batch(data), self._eager)
            drawn.append(data)
        return self._micro_batch(self._split_output(output), data, before, due, refusal)

    def _micro_batch(
        self, output: Tree, data: Tree, before: dict[str, Array] | None, due: Readers, refusal: str | None
    ) -> MicroBatch:
        self.logs, observed = output
        parts = [data] if self._replicas == 1 else self._strategy.experimental_local_results(data)
        updates = None if before is None else updates_between(before, self.params(True))
        return MicroBatch(
            parts, observed, updates, () if not due else refused(refusal) if refusal else self._taps(observed)
        )

    def _taps(self, observed: Sequence[Observed]) -> list[Entries]:
        keys = [(one, key) for one in observed for key in one if key.startswith(_TAPS)]
        return [part for one, key in keys for part in self._skeletons[key].fill(one[key])]

    def _advance(
        self, iterator: Data, limit: int, with_updates: bool, expected: bool = False, due: Readers = frozenset()
    ) -> tuple[int, MicroBatch]:
        """Runs up to `limit` batches. Returns how many there were, and the last. `expected`: all should exist."""
        traces, start = self._traces, time.perf_counter()
        # The usual trace may be made early, and TensorFlow optimises it only when it first runs.
        is_new = not (due or self._has_run_usual or self._eager)
        self._has_run_usual |= not due
        count, batch, before = 0, MicroBatch(), None
        is_loop = self.model.steps_per_execution > 1
        in_graph = not self._eager and (is_loop or not _internals.TENSORFLOW_DRAWS_EAGERLY)
        if in_graph:
            args = (iterator, tf.constant(limit)) if is_loop else (iterator,)
            before = self._before_step(lambda: self._loop if is_loop else self._draw_and_step, args, with_updates)
        # A trace that captures gets a batch that is already drawn, so that the usual one can take over if it fails.
        if not in_graph or self._steps.is_separate(due):
            while count < limit and (upcoming := _next_batch(iterator, expected)):
                count, batch = count + 1, self._run_drawn(upcoming[0], with_updates, due)
            in_graph, due = in_graph and not count, frozenset()
        if in_graph:
            with self._recording(lambda: self._loop if is_loop else self._draw_and_step, args) as drawn:
                (ran, last), refusal = self._steps.run(
                    due, lambda _: self._loop(*args) if is_loop else (1, self._draw_and_step(*args))
                )
                if count := int(ran):
                    output, data = last.get_value() if is_loop else last
                    batch = self._micro_batch(output, data, before, due, refusal)
                    drawn.append(data)
        seconds = time.perf_counter() - start
        if is_new or self._traces != traces:
            note_compilation(max(0.0, seconds - count * self._last_seconds))  # Its batches count as steps.
        elif count:
            self._last_seconds = seconds / count
        return count, batch

    @contextlib.contextmanager
    def _recording(self, caller: Callable[[], Tree], args: tuple[Tree, ...]) -> Iterator[list[Tree]]:
        """Keeps for a replay the block's call of `caller()(*args)`. The block adds the batch to the list."""

        def trace() -> Tree:
            return None if self._eager else caller().get_concrete_function(*args)

        drawn: list[Tree] = []
        for recorder, _ in self.recorders:
            recorder.before(trace)
        yield drawn
        for recorder, offset in self.recorders if drawn else ():
            recorder.after(offset + self._step_of(0), tuple(drawn), {}, trace)

    def recorder(self, tape: Tape) -> GraphRecorder:
        def trace(step: Callable[[Tree], Tree], args: tuple[Tree, ...], _: object) -> Traced:
            [data], model = args, self.model
            observed = observe(model, lambda: step(data), data, GraphTrace(self._slots), self.optimizers, self.reasons)[
                1
            ]
            return Traced(observed.get("loss"), data, (data, observed))

        step = GraphStep(
            self._step,
            None if self._eager else {"jit_compile": self.model.jit_compile},
            trace,
            lambda args, _: named_batch(args[0]),
            lambda rest: self._replayed_entries(*rest),
            functools.partial(_paths.of_model, self.model),
            # They do not bear on the step, and a fresh model has none until it has run.
            lambda: [x for metric in self.model.metrics if metric.name == "compile_metrics" for x in metric.variables],
        )
        return GraphRecorder(tape, step)

    def _before_step(
        self, caller: Callable[[], Tree], args: tuple[Tree, ...], with_updates: bool
    ) -> dict[str, Array] | None:
        """Comes before `caller()(*args)`. With `with_updates` it returns the weights."""
        if self.wanted.registered and not (self._traces or self.logs or self._eager):

            def trace(_: _Step) -> None:
                self._make_callers()
                caller().get_concrete_function(*args)

            self._steps.begin(self.wanted.registered, trace)
            self.prepare()
        return self._weights_before(caller(), *args) if with_updates else None

    def _weights_before(self, function: tf.types.experimental.PolymorphicFunction, *args: Tree) -> dict[str, Array]:
        """Returns the weights before `function(*args)`, even if the model creates them during that step."""
        if self._traces or self.logs:
            return self.params(True)
        if not self._eager:
            function.get_concrete_function(*args)
            self.prepare()
            return self.params(True)
        before = self.params(True)

        def read_new_weights(*_: object) -> None:
            self._before_apply = None
            self.prepare()
            if tf.executing_eagerly():
                before.update(self.params(True) | before)

        self._before_apply = read_new_weights
        return before


def _next_batch(iterator: Data, expected: bool) -> list[Tree]:
    """Returns a list of the next batch, or an empty one. `next` is quicker, but logs at the end of the data."""
    if expected and isinstance(iterator, tf.data.Iterator):
        return list(itertools.islice(iterator, 1))
    upcoming = iterator.get_next_as_optional()
    return [upcoming.get_value()] if upcoming.has_value() else []
