"""On TensorFlow, one trace serves every step, since a second would replay the `tf.random` stream.

That trace always returns the loss and gradients, which exist anyway. It stays on the model as its train function,
so that a later `fit`, with or without the callback, goes on with the same stream.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from oscilloscope import arrays
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._graph_trace import GraphTrace, Slots
from oscilloscope.adapters.keras._observe import observe
from oscilloscope.adapters.keras._optimizers import BeforeApply
from oscilloscope.adapters.keras._runner import EXTRAS, Capture, Runner
from oscilloscope.adapters.keras._trace import Observed
from oscilloscope.adapters.keras._update import MicroBatch
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays.backends._tensorflow_graphs import KnownTraces
from oscilloscope.arrays.backends._wrappers import unwrap

# An iterator of `tf.data` or of `tf.distribute`.
Data: TypeAlias = Any
# From this many variables on, one compiled call reads them sooner than a call for each.
_MIN_READ_TOGETHER = 12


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
    """A read shares a variable's buffer, and TensorFlow copies that only if it is still held at the next write."""
    values = list(variables.values())
    return dict(zip(variables, (_read if len(values) < _MIN_READ_TOGETHER else _read_together)(values), strict=True))


def _read(variables: list[tf.Variable]) -> list[Array]:
    return list(map(tf.convert_to_tensor, variables))


_read_together = arrays.jit(_read)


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


class TensorFlowRunner(PlainRunner):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model, self._plain_function())
        self._strategy = model.distribute_strategy
        self._replicas = self._strategy.num_replicas_in_sync
        self._slots = _SLOTS.setdefault(model, Slots()) if self._replicas == 1 else None
        self._before_apply: BeforeApply | None = None
        self._step = model.train_step
        self._eager = model.run_eagerly
        self._traces = 0
        self._shared: list[Observed] = []
        # Given a list of one batch, it runs one step, whatever steps_per_execution is.
        self._keras = _internals.train_function(model, train_step=self._observed_step)
        keras_function, step = self._keras, _internals.compiled_step(self._keras)
        self._on_batch: Callable[[Tree], Tree] = lambda data: keras_function([data])
        if step is not None:
            self._on_batch = KnownTraces(step, self._on_batch)
        self._loop = tf.function(self._traced_loop, autograph=False, reduce_retracing=True)
        self._draw_and_step = tf.function(self._traced_step, autograph=False, reduce_retracing=True)
        self._only_traced = tf.function(self._run_batch, autograph=False)

    def _plain_function(self) -> Callable[[Tree], Tree]:
        def train_function(iterator: Data) -> Tree:
            if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                return self._split_output(self._keras(iterator))[0]
            if not self._advance(iterator, self.model.steps_per_execution, False)[0]:
                raise StopIteration
            return self.logs

        return train_function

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
        return {"logs": logs, EXTRAS: shared}

    def _run_batch(self, data: Tree) -> tuple[Tree, tuple[Observed, ...]]:
        return self._split_output(self._on_batch(data))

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
            # For its updates, the last batch has to run alone, if it is known which one that is.
            size = max(1, min(left, known_left - (total - left)) - 1) if with_updates else left
            size = size if self.counter.per_update == 1 else 1
            count, batch = self._advance(iterator, size, with_updates and size == 1, known_left >= total)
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
        data = next(args[0])
        before = self._weights_before(self._only_traced, data) if capture is Capture.ALL else None
        self.counter.add(self._micro_batch(self._run_batch(data), data, before), bool(capture))
        return self.logs

    def _micro_batch(self, output: Tree, data: Tree, before: dict[str, Array] | None) -> MicroBatch:
        self.logs, observed = output
        parts = [data] if self._replicas == 1 else self._strategy.experimental_local_results(data)
        return MicroBatch(parts, observed, None if before is None else updates_between(before, self.params(True)))

    def _advance(
        self, iterator: Data, limit: int, with_updates: bool, expected: bool = False
    ) -> tuple[int, MicroBatch]:
        """Runs up to `limit` batches. Returns how many there were, and the last. `expected`: all should exist."""
        traces, start = self._traces, time.perf_counter()
        output: Tree = None
        count, data, before = 0, None, {}
        if self.model.steps_per_execution > 1 and not self._eager:
            limit = tf.constant(limit)
            if with_updates:
                before = self._weights_before(self._loop, iterator, limit)
            ran, last = self._loop(iterator, limit)
            if count := int(ran):
                output, data = last.get_value()
        elif not (self._eager or _internals.TENSORFLOW_DRAWS_EAGERLY):
            if with_updates:
                before = self._weights_before(self._draw_and_step, iterator)
            count, (output, data) = 1, self._draw_and_step(iterator)
        else:
            while count < limit and (upcoming := _next_batch(iterator, expected)):
                [data] = upcoming
                if with_updates:
                    before = self._weights_before(self._only_traced, data)
                output = self._run_batch(data)
                count += 1
        if self._traces != traces:
            note_compilation(time.perf_counter() - start)
        if not count:
            return 0, MicroBatch()
        return count, self._micro_batch(output, data, before if with_updates else None)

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
