"""Names a model's weights."""

from typing import Any


def paths(model: Any) -> dict[int, str]:
    """A distinct path for each weight, by `id`.

    It is Keras's own path. Nested models can repeat one; the second "dense/kernel" is then "dense.2/kernel".
    """
    weights = model.weights
    own = {weight.path for weight in weights}
    found: dict[int, str] = {}
    used = set()
    for weight in weights:
        path, number = weight.path, 1
        layer, _, name = path.rpartition("/")
        while path in used or (number > 1 and path in own):
            number += 1
            path = f"{layer}.{number}/{name}" if layer else f"{name}.{number}"
        used.add(path)
        found[id(weight)] = path
    return found


def trainable(model: Any) -> dict[str, Any]:
    """The trainable variables by path, in Keras's order."""
    names = paths(model)
    return {names.get(id(variable), variable.path): variable for variable in model.trainable_variables}
