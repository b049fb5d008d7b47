"""Gives each of a model's weights a distinct path."""

import keras

from oscilloscope.adapters.keras import _internals


def by_id(model: keras.Model) -> dict[int, str]:
    """Returns the path of each weight, by its `id`.

    It is Keras's own path. Nested models can repeat one; the second "dense/kernel" is then "dense.2/kernel".
    """
    weights = model.weights
    own = {_path(weight) for weight in weights}
    found: dict[int, str] = {}
    used = set()
    for weight in weights:
        path, number = _path(weight), 1
        layer, _, name = path.rpartition("/")
        while path in used or (number > 1 and path in own):
            number += 1
            path = f"{layer}.{number}/{name}" if layer else f"{name}.{number}"
        used.add(path)
        found[id(weight)] = path
    return found


def trainable(model: keras.Model) -> dict[str, keras.Variable]:
    """Returns the trainable variables by path, in Keras's order."""
    if _internals.keras2_awaits_build(model):
        return {}
    paths = by_id(model)
    return {paths.get(id(variable), _path(variable)): variable for variable in model.trainable_variables}


def _path(variable: keras.Variable) -> str:
    """Keras 2 has no paths, but names such as "dense/kernel:0"."""
    return str(variable.path if hasattr(variable, "path") else variable.name.removesuffix(":0"))
