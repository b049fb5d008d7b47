"""On TensorFlow, one trace serves every step, since a second would replay the `tf.random` stream.

That trace always returns the loss and gradients, which exist anyway. It stays on the model as its train function,
so that a later `fit`, with or without the callback, goes on with the same stream.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from oscilloscope import arrays
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import SEEN, Capture, Runner
from oscilloscope.adapters.keras._seen import APPLIED, TRACKED, Seen
from oscilloscope.adapters.keras._spy import Spy
from oscilloscope.adapters.keras._update import Batch
from oscilloscope.arrays._compile_clock import note_compilation
from oscilloscope.arrays.backends._wrappers import unwrap

# A train_step under its own tf.function keeps writing to these after a new `compile`, so they live with the model.
_SLOTS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def runner_for(model: Any, function: Any, reason: str | None) -> Runner:
    strategy = model.distribute_strategy
    if reason is None and strategy.num_replicas_in_sync > 1 and type(strategy) is not tf.distribute.MirroredStrategy:
        reason = f"steps cannot be captured under {type(strategy).__name__}."
    if reason is None and _internals.has_seeded_trace(function):
        reason = (
            "the model draws from a seeded tf.random stream and has already trained without the callback, so "
            "capturing would restart the stream. Compile it again, or give the first fit the callback too."
        )
    return TensorFlowRunner(model) if reason is None else Uncaptured(model, function, reason)


class _Trace:
    """Inner graphs assign to variables."""

    def __init__(self, slots: dict[str, Any] | None) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._slots = slots

    def is_nested(self) -> bool:
        return tf.compat.v1.get_default_graph() is not self._graph

    def can_return(self, value: Any) -> bool:
        return not self.is_nested()

    def write(self, values: Seen, counter: str) -> bool:
        if self._slots is None:
            return False
        values = {key: tf.convert_to_tensor(value) for key, value in values.items()}
        if not all(value.shape.is_fully_defined() for value in values.values()):
            return False
        for key, value in values.items():
            self._slot(key, value.shape, value.dtype).assign(value)
        self._slot(counter, (), tf.float32).assign_add(1.0)
        return True

    def _slot(self, key: str, shape: Any, dtype: Any) -> Any:
        assert self._slots is not None
        if key not in self._slots:
            with tf.init_scope():
                self._slots[key] = tf.Variable(tf.zeros(shape, dtype), trainable=False)
        return self._slots[key]

    def read(self) -> Seen:
        slots = self._slots or {}
        seen = {key: slot.read_value() for key, slot in slots.items()}
        for counter in slots.keys() & {APPLIED, TRACKED}:
            slots[counter].assign(0.0)
        return seen

    def logs_of(self, result: Any) -> Any:
        return result

    def is_of_this_batch(self, value: Any, result: Any, losses: Sequence[Any]) -> bool:
        """In a graph, it must be made of what went into the losses. Eagerly there is only its value to go by."""
        if tf.executing_eagerly():
            losses = [loss for loss in losses if isinstance(loss, tf.Tensor) and not tf.is_symbolic_tensor(loss)]
            means = [np.mean(loss) for loss in losses]
            known = [*means, *map(np.sum, losses), *([sum(means)] if means else [])]
            return bool(np.isclose(np.mean(value), known, rtol=1e-6, atol=0, equal_nan=True).any())
        if not tf.is_symbolic_tensor(value):
            return False
        forward = _operations_behind([loss for loss in losses if getattr(loss, "graph", None) is self._graph], set())
        inputs = [tensor for operation in _operations_behind([value], forward) for tensor in operation.inputs]
        reads_variables = any(tensor.dtype == tf.resource for tensor in inputs)
        return not reads_variables and any(tensor.op in forward for tensor in (value, *inputs))


def _operations_behind(tensors: Sequence[Any], stop: set[Any]) -> set[Any]:
    """The operations that the tensors are computed by, as far back as those in `stop`."""
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (operation := pending.pop()) not in found and operation not in stop:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found


def updates_between(before: dict[str, Any], after: dict[str, Any]) -> Callable[[], dict[str, Any]] | None:
    return (lambda: _difference(after, before)) if after.keys() == before.keys() else None


@arrays.jit
def _difference(after: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {path: after[path] - before[path] for path in after}


class Uncaptured(Runner):
    def params(self, lasting: bool) -> dict[str, Any]:
        # A read shares the variable's buffer, and TensorFlow copies only if it is still held at the next write.
        return {path: tf.convert_to_tensor(unwrap(variable)) for path, variable in self.trainable.items()}

    def running_logs(self) -> Any:
        if self.model.distribute_strategy.num_replicas_in_sync == 1 or not isinstance(self.logs, dict):
            return self.logs
        # Keras averages the replicas' results, which is wrong for an uneven split. Its epoch logs are read this way.
        results = self.model.get_metrics_result()
        return results if results.keys() == self.logs.keys() else self.logs


class TensorFlowRunner(Uncaptured):
    def __init__(self, model: Any) -> None:
        super().__init__(model, self._unwatched_function())
        self._strategy = model.distribute_strategy
        self._replicas = self._strategy.num_replicas_in_sync
        self._spy = Spy(model, self._replicas)
        self.why = self._spy.why
        self._step = model.train_step
        self._eager = model.run_eagerly
        self._traces = 0
        self._shared: list[Seen] = []
        # Given a list of one batch, it runs one step, whatever steps_per_execution is.
        self._keras = _internals.train_function(model, train_step=self._watched_step)
        self._loop = tf.function(self._traced_loop, autograph=False, reduce_retracing=True)
        self._draw_and_step = tf.function(self._traced_step, autograph=False, reduce_retracing=True)

    def _unwatched_function(self) -> Callable[[Any], Any]:
        def train_function(iterator: Any) -> Any:
            if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                return _opened(self._keras(iterator))[0]
            count = self.model.steps_per_execution
            if not self._advance(iterator, count, False)[0]:
                raise StopIteration
            return self.logs

        return train_function

    def _watched_step(self, data: Any) -> Any:
        self._traces += not tf.executing_eagerly()
        # Keras averages what differs between replicas. All of them return this one list, so it passes untouched.
        shared, index = self._shared, len(self._shared)
        shared.append({})
        if len(shared) == self._replicas:
            self._shared = []
        trace = _Trace(_SLOTS.setdefault(self.model, {}) if self._replicas == 1 else None)
        try:
            logs, shared[index] = self._spy.watch(lambda: self._step(data), data, trace)
        except BaseException:
            self._shared = []
            raise
        return {"logs": logs, SEEN: shared}

    def _traced_step(self, iterator: Any) -> tuple[Any, Any]:
        """Where Keras draws the batch in the graph, one trace serves batches of every size."""
        self._traces += 1
        data = iterator.get_next()
        return _opened(self._keras([data])), data

    def _traced_loop(self, iterator: Any, limit: Any) -> tuple[Any, Any]:
        """Keras's loop over an execution, but with a length that may change without a new trace."""
        self._traces += 1

        def boxed(data: Any) -> Any:
            return tf.experimental.Optional.from_value((_opened(self._keras([data])), data))

        step = tf.function(boxed, autograph=False).get_concrete_function(iterator.element_spec)

        def body(count: Any, _: Any, upcoming: Any) -> tuple[Any, Any, Any]:
            last = step(upcoming.get_value())
            return count + 1, last, tf.cond(count + 1 < limit, iterator.get_next_as_optional, lambda: upcoming)

        nothing = tf.experimental.Optional.empty(step.structured_outputs.element_spec)
        count, last, _ = tf.while_loop(
            lambda count, _, upcoming: (count < limit) & upcoming.has_value(),
            body,
            (tf.constant(0), nothing, iterator.get_next_as_optional()),
        )
        return count, last

    def run(self, args: Sequence[Any], capture: Capture, certain: int) -> Any:
        [iterator] = args
        left = total = self.model.steps_per_execution
        with_updates = capture is Capture.ALL
        while left:
            # For its updates, the last batch has to run alone, if it is known which one that is.
            size = max(1, min(left, certain - (total - left)) - 1) if with_updates else left
            size = size if self.window.size == 1 else 1
            count, batch = self._advance(iterator, size, with_updates and size == 1, certain >= total)
            if count:
                self.window.pass_over(count - 1)
                self.window.add(batch, bool(capture))
            left -= count
            if count < size:
                break
        if left == total:
            raise StopIteration
        return self.logs

    def _advance(self, iterator: Any, limit: int, with_updates: bool, expected: bool = False) -> tuple[int, Batch]:
        """Runs up to `limit` batches. Returns how many there were, and the last. `expected`: all should exist."""
        traces, start = self._traces, time.perf_counter()
        output: Any = None
        count, data, before = 0, None, {}
        if self.model.steps_per_execution > 1 and not self._eager:
            limit = tf.constant(limit)
            if with_updates:
                before = self._weights_before(lambda: self._loop.get_concrete_function(iterator, limit))
            ran, last = self._loop(iterator, limit)
            if count := int(ran):
                output, data = last.get_value()
        elif not (self._eager or _internals.TENSORFLOW_DRAWS_EAGERLY):
            if with_updates:
                before = self._weights_before(lambda: self._draw_and_step.get_concrete_function(iterator))
            count, (output, data) = 1, self._draw_and_step(iterator)
        else:
            while count < limit and (upcoming := _next_batch(iterator, expected)):
                [data] = upcoming
                if with_updates:
                    before = self._weights_before(lambda data=data: self._trace(data))  # type: ignore[misc]
                output = _opened(self._keras([data]))
                count += 1
        if self._traces != traces:
            note_compilation(time.perf_counter() - start)
        if not count:
            return 0, Batch()
        self.logs, seen = output
        if not seen:
            self.why["all"] = "Keras did not build its train function from model.train_step."
        parts = [data] if self._replicas == 1 else self._strategy.experimental_local_results(data)
        return count, Batch(parts, seen, updates_between(before, self.params(True)) if with_updates else None)

    def _trace(self, data: Any) -> None:
        tf.function(lambda data: self._keras([data]), autograph=False).get_concrete_function(data)

    def _weights_before(self, trace: Callable[[], object]) -> dict[str, Any]:
        """The weights before a step, even if the model creates them during that step."""
        if self._traces or self.logs:
            return self.params(True)
        if not self._eager:
            trace()
            self.prepare()
            return self.params(True)
        before = self.params(True)

        def read_new_weights() -> None:
            self._spy.before_apply = lambda: None
            self.prepare()
            if tf.executing_eagerly():
                before.update(self.params(True) | before)

        self._spy.before_apply = read_new_weights
        return before


def _next_batch(iterator: Any, expected: bool) -> list[Any]:
    """A list of the next batch, or an empty one. `next` is one operation in place of three, but logs at the end."""
    if expected and isinstance(iterator, tf.data.Iterator):
        return list(itertools.islice(iterator, 1))
    upcoming = iterator.get_next_as_optional()
    return [upcoming.get_value()] if upcoming.has_value() else []


def _opened(output: Any) -> tuple[Any, tuple[Seen, ...]]:
    return (output["logs"], tuple(output[SEEN])) if isinstance(output, dict) and SEEN in output else (output, ())
