"""Keys the lists of variables in a step's state, and the lists that go with them, by the variables' paths."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from oscilloscope._scope.state import Entries, Lazy
from oscilloscope.adapters._loop import as_state
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._wrappers import unwrap

# These hold one item for each of "params", in its order.
_LIKE_PARAMS = ("grads", "updates")


def naming_weights(train_step: Callable[..., Tree]) -> Callable[..., Tree]:
    def step(*args: Tree, **kwargs: Tree) -> Tree:
        return _named(train_step(*args, **kwargs))

    return step


@tf.autograph.experimental.do_not_convert
def _named(result: Tree) -> Entries:
    # Only now, since `instrument` otherwise does without Keras.
    from oscilloscope.adapters.keras._paths import Paths

    state, paths = as_state(result), Paths()
    if not _are_variables(state.get("params")):
        raise ValueError('name_weights=True needs the step to return its list of variables as "params".')
    names = paths.add(state["params"])

    def named(key: str, entry: Tree) -> Tree:
        if type(entry) is Lazy:
            return Lazy(lambda: named(key, entry.compute()))
        if key in _LIKE_PARAMS and isinstance(entry, list | tuple):
            if not _matches(entry, state["params"]):
                raise ValueError(f'{key!r} cannot be named, since it does not have the shapes of "params", in order.')
            return {name: x for name, x in zip(names, entry, strict=True) if x is not None}
        return dict(zip(paths.add(entry), entry, strict=True)) if _are_variables(entry) else entry

    return {key: named(key, entry) for key, entry in state.items()}


def _are_variables(entry: Tree) -> bool:
    return isinstance(entry, list | tuple) and bool(entry) and all(isinstance(unwrap(x), tf.Variable) for x in entry)


def _matches(items: Sequence[Tree], variables: Sequence[Tree]) -> bool:
    return len(items) == len(variables) and all(
        x is None or tf.TensorShape(variable.shape).is_compatible_with(x.shape)
        for x, variable in zip(items, variables, strict=True)
    )
