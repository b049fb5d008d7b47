"""Brings values out of a TensorFlow step's inner graphs, through variables."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.adapters.keras._trace import Observed
from oscilloscope.arrays import Array, Tree


class Slots:
    """The variables that inner graphs assign to, and for each counter or sum, the keys that were last traced."""

    def __init__(self) -> None:
        self.keys: dict[str, list[str]] = {}
        self._variables: dict[str, tf.Variable] = {}

    def variable(self, key: str, like: Array) -> tf.Variable:
        if key not in self._variables:
            with tf.init_scope():
                self._variables[key] = _tensorflow_internals.plain_tensorflow_variable(tf.zeros(like.shape, like.dtype))
        return self._variables[key]

    def read(self) -> Observed:
        return {key: self._variables[key].read_value() for keys in self.keys.values() for key in keys}

    def reset(self) -> None:
        for counter in map(self._variables.__getitem__, self.keys):
            counter.assign(np.zeros(counter.shape, np.float32), read_value=False)


class GraphTrace:
    """A `Trace` whose inner graphs assign to variables, if it has `slots`. `graph` is by default the current one."""

    def __init__(self, slots: Slots | None, graph: tf.Graph | None = None) -> None:
        self._graph = graph or tf.compat.v1.get_default_graph()
        self._slots = slots
        self._written: dict[str, list[str]] = {}

    def is_nested(self) -> bool:
        return tf.compat.v1.get_default_graph() is not self._graph

    def can_return(self, value: Array) -> bool:
        return not self.is_nested()

    def write(self, values: Observed, counter: str) -> bool:
        # Branches that write different keys would each leave the other's values of an earlier step.
        if self._slots is None or set(self._written.setdefault(counter, list(values))) != set(values):
            return False
        values = {key: tf.convert_to_tensor(value) for key, value in values.items()}
        if not all(value.shape.is_fully_defined() for value in values.values()):
            return False
        for key, value in values.items():
            self._slots.variable(key, value).assign(value)
        self.add(counter, tf.constant(1.0))
        self._slots.keys[counter] = [*values, counter]
        return True

    def add(self, key: str, value: Array) -> bool:
        if self._slots is not None:
            self._slots.variable(key, value).assign_add(value)
            self._slots.keys[key] = [key]
        return self._slots is not None

    def read(self) -> Observed:
        slots = self._slots or Slots()
        written = slots.read()
        slots.reset()
        return written

    def is_of_this_batch(self, value: Array, result: Tree, losses: Sequence[Array]) -> bool:
        # In a graph, it must be made of what went into the losses. Eagerly there is only its value to go by.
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


def _operations_behind(tensors: Sequence[Array], stop: set[tf.Operation]) -> set[tf.Operation]:
    """Returns the operations that the tensors are computed by, as far back as those in `stop`."""
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (operation := pending.pop()) not in found and operation not in stop:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found
