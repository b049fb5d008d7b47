"""Gives each weight a distinct path."""

from collections.abc import Callable, Sequence

import keras

from oscilloscope.adapters.keras import _internals


def _path(variable: keras.Variable) -> str:
    """Keras 2 and TensorFlow have no paths, but names such as "dense/kernel:0"."""
    return str(variable.path if hasattr(variable, "path") else variable.name.removesuffix(":0"))


class Paths:
    """Distinct paths for weights, which keep theirs as others are added.

    A path is Keras's own. Nested models can repeat one; the second "dense/kernel" is then "dense.2/kernel".

    Attributes:
        named: The weights so far, by path.
    """

    def __init__(self, own_path: Callable[[keras.Variable], str] = _path) -> None:
        self.named: dict[str, keras.Variable] = {}
        self._own_path = own_path
        self._by_id: dict[int, str] = {}

    def add(self, weights: Sequence[keras.Variable]) -> list[str]:
        """Returns the paths of the weights, and names those that are new."""
        new = {id(weight): weight for weight in weights if id(weight) not in self._by_id}
        own = set(map(self._own_path, new.values()))
        for key, weight in new.items():
            path, number = self._own_path(weight), 1
            layer, _, name = path.rpartition("/")
            while path in self.named or (number > 1 and path in own):
                number += 1
                path = f"{layer}.{number}/{name}" if layer else f"{name}.{number}"
            self.named[path], self._by_id[key] = weight, path
        return [self._by_id[id(weight)] for weight in weights]

    def find(self, weight: keras.Variable) -> str | None:
        return self._by_id.get(id(weight))


def of_model(model: keras.Model) -> Paths:
    paths = Paths()
    paths.add(model.weights)
    return paths


def trainable(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns the trainable variables by path, in Keras's order."""
    if _internals.keras2_awaits_build(model):
        return {}
    variables = model.trainable_variables
    return dict(zip(of_model(model).add(variables), variables, strict=True))
