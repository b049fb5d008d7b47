"""Intercepts the output of each layer that a step calls, and gives the layer the path that its weights have."""

from collections.abc import Callable, Iterator

import keras

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import Call, Hook
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._keras_symbolic import tap_name, unused_taps

# What these call runs once for each time step, and on most backends in a loop.
_OVER_TIME = (keras.layers.RNN, keras.layers.TimeDistributed)


class LayerCalls:
    """The calls of layers on one thread. A model that no layer calls is left out, since its last layer has its output.

    Args:
        on_output: Gets a layer or the name of a tap, its output and its arguments, and returns the output to use.
        on_unused: Gets the name of a tap that a Functional model does not run.
        is_inside: Whether a layer has been entered already.
    """

    def __init__(
        self,
        on_output: Callable[[keras.Layer | str, Tree, Tree], Tree],
        on_unused: Callable[[str], None],
        is_inside: bool = False,
    ) -> None:
        self._on_output, self._on_unused = on_output, on_unused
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
        self._open.append(layer)
        try:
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
