"""Collects the outputs of layers and the tapped values in one run or trace of a TensorFlow step."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import TypeAlias

import keras
import tensorflow as tf

from oscilloscope._util.logging import logging
from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._backward import SKIP, Backward, Gradient, Unapplied, variables_in
from oscilloscope.adapters.keras._hooks import TAPS, Call, Hook, hooked, on_each_replica, refusing_draws, unconverted
from oscilloscope.adapters.keras._layers import LayerCalls
from oscilloscope.adapters.keras._trackers import is_among
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays.backends._numpy import host_numbers
from oscilloscope.arrays.backends._tensorflow import BACKEND, taps_in
from oscilloscope.arrays.backends._tensorflow_graphs import AsReturned, GraphFunction, unwrapped

_NESTED = (
    "inside a tf.cond or a compiled loop, out of which it cannot be brought. Unroll a loop with Python's range in "
    "place of tf.range or a tensor; or run one micro-batch in each call of the step, and pass accumulation_steps=. If "
    "only a part of the model is in there, leave that out with paths=."
)
_NOT_DENSE = f"sparse, or of unknown rank. {SKIP}"
_NOT_RUN = "a tap whose result is no part of the Functional model. Write `x = osc.tap(name, x)`."
_UNREACHED = (
    f"the gradient of a tap that the tape did not reach: the loss does not depend on it in the usual way. {SKIP}"
)
_RECOMPUTED = f"recomputed for its gradient, as under keras.remat, out of sight of the step's tape. {SKIP}"
_IN_FUNCTION = (
    "a gradient that arises inside a tf.function that is called under the tape. Remove that decorator, or leave it out "
    "with paths=."
)
_IN_TRACE = (
    "inside a ConcreteFunction, which cannot be traced again. Call the tf.function that it came from, or leave it out "
    "with paths=."
)
_SEEDED_FUNCTION = (
    "the step calls a tf.function that draws from a seeded tf.random stream, which a second trace would restart. "
    "Compile the whole step, and watch it before its first call."
)

# For each of the step's inner `tf.function`s, its copies that also return their values; or why there can be none.
Copies: TypeAlias = "weakref.WeakKeyDictionary[object, dict[tuple[bool, bool], GraphFunction | str]]"


@dataclasses.dataclass
class Value:
    """One array of a layer's output, or of a tap.

    Attributes:
        source: The layer, or the name of the tap.
        leaf: Its path in their tree.
        lost: Why it cannot be had, in which case `x` is None.
        is_under_tape: Whether it arose in a training pass.
        weights: The identities of the weights of its layer, or else of the last layer before it that has some.
        before: For a tap, the tensor that it was given, whose gradient counts if its result is not used.
        is_rectified: As for a `Site`.
    """

    source: keras.Layer | str
    leaf: str
    x: Array | None
    lost: str | None
    replica: int
    is_under_tape: bool
    gradient: Gradient = dataclasses.field(default_factory=Gradient)
    weights: frozenset[int] = frozenset()
    before: Array | None = None
    is_rectified: bool = False


@dataclasses.dataclass
class _Thread:
    replica: int | None
    layers: LayerCalls = dataclasses.field(init=False)
    weights: frozenset[int] = frozenset()


class Forward:
    """The values of one graph, or of one eager run. It adds no operation, unless gradients are wanted.

    Attributes:
        refusal: Why the values are not all there.
    """

    def __init__(self, with_gradients: bool, copies: Copies, is_inside: bool = False) -> None:
        self.refusal: str | None = None
        self._graph = tf.compat.v1.get_default_graph()
        self._backward = Backward(with_gradients, self._is_nested)
        self._copies, self._is_inside = copies, is_inside
        self._values: list[Value] = []
        self._recomputed: list[object] = []
        self._has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1

    @unconverted
    @contextlib.contextmanager
    def collecting(self, replica: int | None = None) -> Iterator[None]:
        thread = _Thread(replica)
        self._has_replicas |= replica is not None
        note = functools.partial(self._note, thread)
        thread.layers = LayerCalls(note, functools.partial(self._note_lost, thread, _NOT_RUN), self._is_inside)
        hooks = [
            *thread.layers.hooks(),
            *(() if tf.executing_eagerly() else refusing_draws()),
            *self._backward.hooks(replica),
            Hook(
                BACKEND, "tap", lambda call, name, x: x if _internals.is_inferring_shapes() else note(name, call(), x)
            ),
            Hook(tf.__internal__.function.Function, "__call__", functools.partial(self._call_function, thread)),
            Hook(
                _tensorflow_internals.concrete_function_class(), "__call__", functools.partial(self._call_trace, thread)
            ),
            on_each_replica(self.collecting, TAPS),
        ]
        with hooked(hooks, TAPS), self._backward.flow.recording():
            yield

    @unconverted
    def finish(self, returned: Tree, reported: Tree = None, outputs: Tree = None) -> list[Value]:
        """Returns the values in forward order, with their gradients. The arguments are those of `Backward.settle`."""
        shown = None if self._has_replicas else [x for _, x in _leaves(returned)]
        for value in self._values:
            if value.before is not None:
                gradients = (self._backward.gradient(x, value.weights, shown) for x in (value.x, value.before))
                found = (x for x in gradients if x.value is not None or x.lost)
                value.gradient = next(found, Gradient(lost=_UNREACHED if isinstance(value.source, str) else None))
            elif value.source in self._recomputed:
                value.gradient = Gradient(lost=_RECOMPUTED)
            value.before = None
            value.is_rectified |= value.x is not None and self._backward.flow.is_rectified(value.x)
        self._backward.settle([value.gradient for value in self._values], shown, reported, outputs)
        return self._values

    @unconverted
    def _finish_function(self, outputs: Tree) -> tuple[list[Value], Unapplied, str | None]:
        tensors = [x for _, x in _leaves(outputs)]
        return _detached(self.finish(outputs, outputs=tensors)), self._backward.unapplied(tensors), self.refusal

    def _is_nested(self) -> bool:
        return tf.compat.v1.get_default_graph() is not self._graph

    # Layers and taps.

    def _note_lost(self, thread: _Thread, reason: str, name: str) -> None:
        self._values.append(Value(name, "", None, reason, thread.replica or 0, _tensorflow_internals.is_taping()))

    def _note(self, thread: _Thread, source: keras.Layer | str, outputs: Tree, arguments: Tree) -> Tree:
        backward, is_tap = self._backward, isinstance(source, str)
        if backward.is_running:
            self._recomputed.append(source)
            return outputs
        try:
            given = outputs
            if backward.is_wanted:
                thread.weights = variables_in(getattr(source, "trainable_weights", ())) or thread.weights
                outputs = outputs if self._is_nested() else _apart_from(outputs, tf.nest.flatten(arguments))
            found = [(leaf, x) for leaf, x in _leaves(outputs) if tf.is_tensor(x) and (is_tap or _is_float(x))]
            before = dict(_leaves(given)) if is_tap else {}
            for leaf, x in found:
                value = self._value(thread, source, leaf if is_tap or len(found) > 1 else "", x)
                if value.x is not None and _is_float(x) and backward.watch(value.x):
                    value.before = before[leaf] if is_tap and isinstance(x, tf.Tensor) else value.x
                    backward.watch(value.before)
                self._values.append(value)
            for leaf, x in _leaves(outputs) if is_tap else ():
                if (numbers := host_numbers(x)) is not None:
                    self._values.append(self._value(thread, source, leaf, tf.constant(numbers)))
        except Exception as error:  # An eager step cannot be taken again without the hooks.
            logging.debug("The activations are not captured.", exc_info=error)
            self.refusal = f"looking at the output of {getattr(source, 'name', source)!r} failed with {error!r}."
        return outputs

    def _value(self, thread: _Thread, source: keras.Layer | str, leaf: str, x: Array) -> Value:
        x = x.flat_values if isinstance(x, tf.RaggedTensor) else x
        x = tf.convert_to_tensor(x) if variables_in(x) else x
        lost = _NESTED if self._is_nested() else None
        if not isinstance(x, tf.Tensor) or x.shape.rank is None:
            lost = _NOT_DENSE
        replica, is_under_tape = thread.replica or 0, _tensorflow_internals.is_taping()
        return Value(source, leaf, None if lost else x, lost, replica, is_under_tape, weights=thread.weights)

    # Inner functions.

    def _call_function(self, thread: _Thread, call: Call, function: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        """A function that has been traced would not run its Python again, so a copy of it is called."""
        module = str(getattr(function.python_function, "__module__", ""))
        is_internal = (
            module.startswith(("tensorflow.", "oscilloscope.")) and module != _tensorflow_internals.MIRRORED_RUN[0]
        )
        is_hidden = thread.layers.is_over_time or _internals.is_inferring_shapes()
        if is_internal or is_hidden or tf.config.functions_run_eagerly():
            return call()
        copies, key = self._copies.setdefault(function, {}), (thread.layers.is_inside, tf.executing_eagerly())
        try:
            if key not in copies:
                if tf.executing_eagerly():
                    with hooked((), TAPS):  # Only its own first trace may create variables.
                        function.get_concrete_function(*args, **kwargs)
                is_seeded = tf.executing_eagerly() and _tensorflow_internals.is_seeded(function)
                copies[key] = _SEEDED_FUNCTION if is_seeded else self._copy(function, thread.layers.is_inside)
            if not isinstance(copy := copies[key], str):
                with hooked((), TAPS):
                    outputs, values, unapplied, refusal = copy(*args, **kwargs)
        except tf.errors.OpError:
            raise
        except Exception as error:  # Nothing has run. If the fault is the function's own, it raises that next.
            copy = copies[key] = f"tracing one of the step's tf.functions again failed with {error!r}."
        if isinstance(copy, str):
            self.refusal = copy
            with hooked((), TAPS):
                return call()
        self.refusal = self.refusal or refusal
        values = [self._brought_out(thread, value) for value in values]
        self._backward.note_call(unapplied, [x for _, x in _leaves(outputs)], [value.gradient for value in values])
        self._values += values
        return outputs

    def _call_trace(self, thread: _Thread, call: Call, trace: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        """Its layers are unknown, so one that is trained, and that no layer stands for, goes by its own name."""
        is_trained = trace.trainable_variables and _tensorflow_internals.is_taping() and not thread.layers.is_inside
        if not (self._backward.is_running or _internals.is_inferring_shapes()):
            for name in taps_in(trace.graph) or ([trace.graph.name] if is_trained else []):
                self._note_lost(thread, _IN_TRACE, name)
        return call()

    def _copy(self, function: Tree, is_inside: bool) -> GraphFunction:
        python_function, options = unwrapped(function)
        begin = unconverted(functools.partial(Forward, self._backward.is_wanted, self._copies, is_inside))

        def with_values(*args: Tree, **kwargs: Tree) -> Tree:
            forward = begin()
            with forward.collecting():
                outputs = python_function(*args, **kwargs)
            return AsReturned(outputs), *forward._finish_function(outputs)

        return GraphFunction(with_values, inspect.signature(python_function), **options)

    def _brought_out(self, thread: _Thread, value: Value) -> Value:
        if thread.replica is not None:
            value.replica = thread.replica
        if _tensorflow_internals.is_taping():
            value.is_under_tape = True
            if value.x is not None and _is_float(value.x):
                value.gradient = Gradient(lost=_IN_FUNCTION)
        return dataclasses.replace(value, x=None, lost=_NESTED, gradient=Gradient()) if self._is_nested() else value


def _leaves(node: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    if (opened := open_container(node)) is None:
        yield path, node
        return
    for key, child in zip(opened[0], opened[1], strict=True):
        yield from _leaves(child, f"{path}/{key}" if path else str(key))


def _is_float(x: Array) -> bool:
    return not isinstance(x, tf.SparseTensor) and bool(tf.as_dtype(x.dtype).is_floating)


def _apart_from(outputs: Tree, inputs: list[Tree]) -> Tree:
    """Copies each output that is also an input, whose gradient would include that of the input's other uses."""

    def is_shared(x: Tree) -> bool:
        return (
            isinstance(x, tf.Tensor)
            and is_among(x, inputs)
            and _tensorflow_internals.is_on_tape(x)
            and not has_logits(x)
        )

    def has_logits(x: Array) -> bool:
        return hasattr(x, "_keras_logits") or (tf.is_symbolic_tensor(x) and x.op.type in ("Softmax", "Sigmoid"))

    if not any(map(is_shared, tf.nest.flatten(outputs))):
        return outputs
    return tf.nest.map_structure(lambda x: _internals.copy_mask(x, tf.identity(x)) if is_shared(x) else x, outputs)


@unconverted
def _detached(values: list[Value]) -> list[Value]:
    """Keeps further results of a function out of its backward pass."""
    return [dataclasses.replace(x, x=None if x.x is None else tf.stop_gradient(x.x)) for x in values]
