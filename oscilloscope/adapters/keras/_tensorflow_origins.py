"""Notes, while a TensorFlow step is traced, the layer that each operation is in, and what each gradient is of."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from oscilloscope.adapters.keras import _internals, _tensorflow_internals
from oscilloscope.adapters.keras._hooks import TAPS, Call, Hook, hooked, refusing_draws, unconverted
from oscilloscope.adapters.keras._layers import LayerCalls, LayerPaths
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.arrays import Tree, leaves
from oscilloscope.arrays.backends._tensorflow import BACKEND


class Origin(NamedTuple):
    """`forward` is the operation that this one is a part of the gradient of."""

    layer: str | None = None
    is_backward: bool = False
    forward: tf.Operation | None = None


class Origins:
    def __init__(self) -> None:
        self._layers: dict[tf.Operation, keras.Layer | str] = {}
        self._forward: dict[tf.Operation, tf.Operation | None] = {}
        self._differentiated: set[tf.Operation] = set()
        self._paths: dict[tf.Operation, str] = {}
        self._context = tf.__internal__.autograph.control_status_ctx()

    def converted(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Returns the function as `tf.function` would trace it."""
        return tf.__internal__.autograph.tf_convert(function, self._context)  # type: ignore[no-any-return]

    def of(self, operation: tf.Operation) -> Origin:
        forward = self._forward.get(operation)
        return Origin(self._paths.get(forward or operation), operation in self._forward, forward)

    def resolved(self, weights: Callable[[], Paths]) -> "Origins":
        """Names the layers, which can be done only once they are built."""
        paths = LayerPaths(weights())
        self._paths = {op: x if isinstance(x, str) else paths.of(x) for op, x in self._layers.items()}
        return self

    @contextlib.contextmanager
    def noting(self, may_draw: bool) -> Iterator[None]:
        calls = LayerCalls(self._output, lambda _: None, around=lambda layer: self._labelling(self._layers, layer))
        hooks = [
            *calls.hooks(),
            *(() if may_draw else refusing_draws()),
            Hook(BACKEND, "tap", lambda _, name, x: self._output(name, x)),
            Hook(tf.GradientTape, "gradient", self._backward),
            Hook(*_tensorflow_internals.gradient_look_up(), self._look_up),
            Hook(tf.__internal__.function.Function, "__call__", self._inline),
        ]
        with hooked(hooks, TAPS):
            yield

    @contextlib.contextmanager
    def _labelling(self, labels: dict[tf.Operation, Any], label: object) -> Iterator[None]:
        """Gives a label to the operations of a block, but for those that an inner block has labelled."""
        graph = tf.compat.v1.get_default_graph()
        start = graph.num_operations()
        yield
        for operation in graph.get_operations()[start:]:
            labels.setdefault(operation, label)

    def _output(self, source: keras.Layer | str, outputs: Tree, *_: Tree) -> Tree:
        if isinstance(source, str) and not _internals.is_inferring_shapes():
            for x in filter(tf.is_symbolic_tensor, leaves(outputs).values()):
                self._layers.setdefault(x.op, source)
        return outputs

    def _inline(self, call: Call, function: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        """A function that has been traced would not show its layers again."""
        if str(getattr(function.python_function, "__module__", "")).startswith("tensorflow."):
            return call()
        return self.converted(function.python_function)(*args, **kwargs)

    def _backward(self, call: Call, /, *_: Tree, **__: Tree) -> Tree:
        with self._labelling(self._forward, None):
            return call()

    def _look_up(self, call: Call, registry: object, kind: str) -> Tree:
        rule = call()
        if rule is None or not _tensorflow_internals.is_gradient_registry(registry):
            return rule
        return unconverted(functools.partial(self._differentiate, rule))

    def _differentiate(self, rule: Callable[..., Tree], operation: Tree, *gradients: Tree) -> Tree:
        with self._labelling(self._forward, self._real(operation)):
            return rule(operation, *gradients)

    def _real(self, stand_in: Tree) -> tf.Operation | None:
        """A tape shows only the kind of an operation, and those of its tensors that the gradient needs."""
        if isinstance(stand_in, tf.Operation):
            return stand_in
        outputs, inputs = (
            [x for x in own or () if tf.is_symbolic_tensor(x)] for own in (stand_in.outputs, stand_in.inputs)
        )
        if outputs:
            found = [outputs[0].op]
        else:
            found = inputs[0].consumers() if inputs else tf.compat.v1.get_default_graph().get_operations()
        alike = [
            x for x in found if x.type == stand_in.type and x not in self._differentiated and x not in self._forward
        ]
        real = max(alike, key=lambda x: x._id, default=outputs[0].op if outputs else None)
        self._differentiated.add(real)
        return real
