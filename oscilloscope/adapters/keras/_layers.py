"""Intercepts the output of each layer that a step calls, and gives the layer the path that its weights have."""

import contextlib
from collections.abc import Callable, Iterator

import keras

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._keras_symbolic import tap_name, unused_taps

# What these call runs once for each time step, and on most backends in a loop.
_OVER_TIME = (keras.layers.RNN, keras.layers.TimeDistributed)
# Whatever the format of their inputs, these say nothing of channels.
_LAST_AXIS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Permute, keras.layers.Reshape)


class LayerCalls:
    """The calls of layers on one thread. A model that no layer calls is left out, since its last layer has its output.

    Args:
        on_output: Gets a layer or the name of a tap, its output and its arguments, and returns the output to use.
        on_unused: Gets the name of a tap that a Functional model does not run.
        is_inside: Whether a layer has been entered already.
        around: Gives a context for the call of a layer.
    """

    def __init__(
        self,
        on_output: Callable[[keras.Layer | str, Tree, Tree], Tree],
        on_unused: Callable[[str], None],
        is_inside: bool = False,
        around: Callable[[keras.Layer], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._on_output, self._on_unused, self._around = on_output, on_unused, around
        self._open: list[object] = [None] if is_inside else []

    @property
    def is_inside(self) -> bool:
        return bool(self._open)

    @property
    def is_over_time(self) -> bool:
        return any(isinstance(layer, _OVER_TIME) for layer in self._open)

    def hooks(self) -> Iterator[Hook]:
        # Below `Layer.__call__`, which goes on to set masks on the output and to give it to a regularizer.
        yield Hook(keras.Operation, "__call__", self._call)
        yield Hook(keras.Layer, "stateless_call", self._stateless_call)

    def _call(self, call: Call, layer: keras.Operation, /, *args: Tree, **kwargs: Tree) -> Tree:
        if not isinstance(layer, keras.Layer) or _internals.is_inferring_shapes():
            return call()
        return self._output(layer, self._run(layer, call), (args, kwargs))

    def _stateless_call(self, call: Call, layer: keras.Layer, /, *args: Tree, **kwargs: Tree) -> Tree:
        outputs, *rest = self._run(layer, call)
        return self._output(layer, outputs, (args[2:], kwargs)), *rest

    def _run(self, layer: keras.Layer, call: Call) -> Tree:
        for name in unused_taps(layer):
            self._on_unused(name)
        is_left_out = self.is_over_time or (isinstance(layer, keras.Model) and not self._open) or tap_name(layer)
        self._open.append(layer)
        try:
            with contextlib.nullcontext() if is_left_out else self._around(layer):
                return call()
        finally:
            self._open.pop()

    def _output(self, layer: keras.Layer, outputs: Tree, arguments: Tree) -> Tree:
        if (name := tap_name(layer)) is not None:
            return self._on_output(name, outputs, arguments)
        if self.is_over_time or (isinstance(layer, keras.Model) and not self._open):
            return outputs
        return self._on_output(layer, outputs, arguments)


class LayerPaths:
    """Distinct paths for layers. A repeat of "dense" is "dense.2", just as its weights' is."""

    def __init__(self, weights: Paths) -> None:
        self._weights = weights
        self._taken = {path.rpartition("/")[0] for path in weights.named}
        self._known: dict[int, tuple[str, keras.Layer]] = {}

    def of(self, layer: keras.Layer) -> str:
        if id(layer) not in self._known:
            own = _internals.layer_path(layer)
            named = (self._weights.find(x) for x in layer.weights if x.path.rpartition("/")[0] == own)
            path, number = next(filter(None, named), "").rpartition("/")[0], 1
            if not path:
                path = own
                while path in self._taken:
                    path = f"{own}.{(number := number + 1)}"
            self._taken.add(path)
            self._known[id(layer)] = path, layer
        return self._known[id(layer)][0]


class UnitAxes:
    """Tells the axis of each output's units, if it is asked in forward order.

    A layer such as `ReLU` or `Add` has no `data_format`, and nor has a tap. Its channels are first if the last layer
    that had a format, and an output with the same sizes after the second, had them first.
    """

    def __init__(self) -> None:
        self._is_first: dict[tuple[int | None, ...], bool] = {}

    def of(self, source: keras.Layer | str, shape: tuple[int | None, ...]) -> int:
        if len(shape) < 3:
            return -1
        if isinstance(source, _LAST_AXIS):
            self._is_first[shape[2:]] = False
        elif (data_format := getattr(source, "data_format", None)) is not None:
            self._is_first[shape[2:]] = data_format == "channels_first"
        elif isinstance(source, keras.layers.BatchNormalization):
            self._is_first[shape[2:]] = source.axis % len(shape) == 1
        return 1 - len(shape) if self._is_first.get(shape[2:]) else -1
