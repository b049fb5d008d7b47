"""What this adapter assumes of Keras beyond its documented API. A probe gives None once Keras has changed."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

_ABSENT = object()
_JAX_SHARDINGS = (
    "_trainable_variable_shardings",
    "_non_trainable_variable_shardings",
    "_optimizer_variable_shardings",
    "_metrics_variable_shardings",
)
_JAX_STATE = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")

VERSION = tuple(int(part) for part in re.findall(r"\d+", keras.__version__)[:2])
# With several steps an execution, `fit` on JAX draws them from its iterator as one item. It used to draw each.
JAX_STACKS_BATCHES = VERSION >= (3, 16)
# With one step an execution, `fit` on TensorFlow draws the batch eagerly. It used to do so in a `tf.function`.
TENSORFLOW_DRAWS_EAGERLY = VERSION >= (3, 16)


@contextlib.contextmanager
def shadowed(target: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, out of sight of Keras's tracking, which would save them with the model."""
    own = vars(target)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    try:
        own.update(attributes)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value


def made_by_keras(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("keras.")


def train_function(model: Any, **attributes: Any) -> Any:
    """A new train function, as Keras would make it if the model had these attributes."""
    with shadowed(model, train_function=None, **attributes):
        model.make_train_function()
        return model.train_function


def kept(function: Any) -> dict[str, Any]:
    """A cache that lasts as long as a model's train function: until the next `compile`."""
    cache: dict[str, Any] = getattr(function, "__dict__", {}).setdefault("_oscilloscope", {})
    return cache


def running_callbacks() -> list[Any] | None:
    """The very list of callbacks that `fit` is going through. Keras gives a callback no handle on it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name.startswith("on_"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.callbacks.CallbackList) and isinstance(caller.callbacks, list):
                return caller.callbacks
        frame = frame.f_back
    return None


def called_by(name: str, within: int = 1) -> bool:
    """Whether the nearest function of that name above the caller, at most `within` calls up, is Keras's own."""
    frame = sys._getframe(1).f_back
    while frame is not None and within:
        if frame.f_code.co_name == name:
            return bool(frame.f_globals.get("__name__", "").startswith("keras."))
        frame, within = frame.f_back, within - 1
    return False


def inner_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def applications(model: Any) -> int:
    """How often the optimizer was applied. Unlike `iterations`, it counts each micro-batch. Waits for the device."""
    optimizer = inner_optimizer(model)
    counter = getattr(optimizer, "_iterations", None)
    if counter is None:
        counter = getattr(optimizer, "iterations", 0) * (getattr(optimizer, "gradient_accumulation_steps", None) or 1)
    return int(keras.ops.convert_to_numpy(counter))


def optimized_variables(optimizer: Any) -> Sequence[Any] | None:
    """The variables that gradients stand for when the optimizer is handed none."""
    return getattr(optimizer, "_trainable_variables", None)


def mask_of(output: Any) -> Any:
    """The mask that came through the model with an output, if any."""
    read = getattr(sys.modules.get("keras.src.backend.common"), "get_keras_mask", None)
    return getattr(output, "_keras_mask", None) if read is None else read(output)


def sync(model: Any) -> None:
    """Puts the weights back into the variables, which Keras empties during an epoch on JAX."""
    if method := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        method()


def shardings_kept(model: Any) -> contextlib.AbstractContextManager[None]:
    """In Keras 3.10 on JAX, `evaluate` and `predict` forget the shardings, without which `fit` cannot compile again."""
    own = vars(model)
    return shadowed(model, **{name: own[name] for name in _JAX_SHARDINGS if name in own})


def new_jax_ref(value: Any) -> Any:
    """A mutable array, by whichever name this version of JAX has for one."""
    import jax

    return (getattr(jax, "new_ref", None) or jax._src.core.mutable_array)(value)


def jax_trace_state() -> Any:
    """Compares equal only within one trace."""
    import jax.extend

    return (getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state)("nnx")


def publish_jax_state(model: Any, state: Sequence[Any]) -> None:
    """Does at once what `fit` does after a step, so that an exception cannot leave the model with donated arrays."""
    vars(model)["_jax_state"] = dict(zip(_JAX_STATE, state, strict=True))


def lend_jax_state(model: Any, variables: Sequence[Sequence[Any]], state: Sequence[Sequence[Any]]) -> None:
    """Makes the variables readable until the next step, far more cheaply than `sync`."""
    with_nnx = VERSION >= (3, 11) and keras.config.is_nnx_enabled()
    if with_nnx or not all(hasattr(group[0], "_value") for group in variables if group):
        sync(model)
        return
    for group, values in zip(variables, state, strict=False):
        for variable, value in zip(group, values, strict=False):
            variable._value = value


def unstacked_batches(execution: Any) -> list[Any] | None:
    """The batches of an execution on JAX if they come as a list, or None if they are stacked."""
    return list(execution) if isinstance(execution, list) and type(execution) is not list else None


def has_seeded_trace(function: Callable[..., Any]) -> bool:
    """Whether a TensorFlow train function is part-way through a seeded `tf.random` stream."""
    step = inspect.getclosurevars(function).nonlocals.get("one_step_on_data")
    step = inspect.unwrap(step or function, stop=lambda inner: hasattr(inner, "get_concrete_function"))
    traces: list[Any] = getattr(step, "_list_all_concrete_functions", list)()
    for trace in traces:
        graph = trace.graph.as_graph_def()
        for nodes in (graph.node, *(inner.node_def for inner in graph.library.function)):
            if any("seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i) for node in nodes):
                return True
    return False
