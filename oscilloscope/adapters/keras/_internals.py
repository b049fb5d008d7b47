"""What this adapter assumes of Keras beyond its documented API. A look-up gives None once Keras has changed."""

import inspect
import pathlib
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import keras
import orjson

from oscilloscope import arrays
from oscilloscope._util.closures import closure_of
from oscilloscope._util.patches import shadowed
from oscilloscope.adapters.keras import _tensorflow_internals
from oscilloscope.arrays import Array, Tree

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
# Keras's functions that give a batch's loss to its running mean, and the one that gives every mean the predictions.
LOSS_UPDATES = ("train_step", "test_step", "_update_metrics_variables")
LEGACY_METRICS_UPDATE = "_compiled_metrics_update_state"
_KERAS = ("keras.", "tf_keras.")


def made_by_keras(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_KERAS)


def is_keras2(model: keras.Model) -> bool:
    return "tf_keras" in sys.modules and isinstance(model, sys.modules["tf_keras"].Model)


def callback_types(*names: str) -> tuple[type[Any], ...]:
    """Returns the classes of these names in `keras.callbacks`, and in `tf_keras.callbacks` if that is in use."""
    packages = [sys.modules[name] for name in ("keras", "tf_keras") if sys.modules.get(name)]
    return tuple(getattr(package.callbacks, name) for package in packages for name in names)


def loss_module() -> types.ModuleType | None:
    """Returns the module where every `keras.losses.Loss` finds `apply_mask` and `reduce_values`."""
    return sys.modules.get(keras.losses.Loss.__module__)


def train_function(model: keras.Model, **attributes: object) -> Any:
    """Returns a new train function, as Keras would make it if the model had these attributes."""
    with shadowed(model, train_function=None, **attributes):
        model.make_train_function()
        return model.train_function


def compile_cache(function: object) -> dict[str, Any]:
    """Returns a cache that lasts as long as a model's train function: until the next `compile`."""
    cache: dict[str, Any] = getattr(function, "__dict__", {}).setdefault("_oscilloscope", {})
    return cache


def running_callbacks() -> list[keras.callbacks.Callback] | None:
    """Returns the very list of callbacks that `fit` is going through. Keras gives a callback no handle on it."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name.startswith("on_"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, callback_types("CallbackList")) and isinstance(caller.callbacks, list):
                return caller.callbacks
        frame = frame.f_back
    return None


def has_swapped_weights(callback: object) -> bool:
    """Returns whether this is a `SwapEMAWeights` that has put the optimizer's averages into the model."""
    return bool(getattr(callback, "_ema_weights_in_model", False))


_FIT_SETTINGS = (
    *("batch_size", "epochs", "initial_epoch", "shuffle"),
    *("class_weight", "validation_split", "validation_freq"),
)


def fit_arguments(names: Sequence[str] = _FIT_SETTINGS) -> dict[str, object]:
    """Returns what the running `fit` was called with: by default its settings, of which Keras tells callbacks few."""
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name == "fit" and "validation_freq" in frame.f_code.co_varnames):
        frame = frame.f_back
    found = {} if frame is None else {name: frame.f_locals.get(name) for name in names}
    # A model's own `fit`, such as keras-hub's, may have used some up in making a data set.
    while frame is not None and (frame := frame.f_back) is not None:
        if frame.f_code.co_name == "fit" and isinstance(frame.f_locals.get("self"), keras.Model):
            for name in found.keys() & {"batch_size", "validation_split"}:
                found[name] = found[name] or frame.f_locals.get(name, found[name])
    return found


def backup_progress(backup: Any) -> tuple[int, int, int] | None:
    """Returns the epoch of a `BackupAndRestore`'s backup, its batches into that, and when it was written."""
    if not (path := pathlib.Path(getattr(backup, "_training_metadata_path", ""))).is_file():
        return None
    progress = orjson.loads(path.read_bytes())
    return progress["epoch"], 0 if backup.save_freq == "epoch" else progress["batch"] + 1, path.stat().st_mtime_ns


def keras_caller() -> str | None:
    """Returns the name of the function that called into this package, if it is one of Keras's own."""
    frame: types.FrameType | None = sys._getframe(1)
    # TensorFlow's frames are those of AutoGraph's wrappers.
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("oscilloscope.", "tensorflow.")):
        frame = frame.f_back
    return frame.f_code.co_name if frame and frame.f_globals.get("__name__", "").startswith(_KERAS) else None


def optimizer_classes(method: str) -> list[type]:
    """Returns the optimizer classes of Keras that define a method, which all others inherit."""
    wrappers = [getattr(keras.optimizers, name, object) for name in ("LossScaleOptimizer", "MultiOptimizer")]
    return [owner for owner in (*keras.Optimizer.__mro__, *wrappers) if method in vars(owner)]


def keras2_optimizer_classes() -> list[type]:
    """Returns the classes that define `apply_gradients` for the optimizers of Keras 2, if that is in use."""
    if (package := sys.modules.get("tf_keras")) is None:
        return []
    bases = (package.optimizers.Optimizer, package.optimizers.legacy.Optimizer)
    scalers = package.mixed_precision.LossScaleOptimizer.__subclasses__()
    return [owner for owner in (*bases, *scalers) if "apply_gradients" in vars(owner)]


def loss_scalers() -> list[tuple[type, str]]:
    """Returns the methods with which optimizers scale a loss, each with its class."""
    old = [(owner, "get_scaled_loss") for owner in keras2_optimizer_classes() if "get_scaled_loss" in vars(owner)]
    return [*((owner, "scale_loss") for owner in optimizer_classes("scale_loss")), *old]


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the optimizer inside a `LossScaleOptimizer`, and any other as it is."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def inner_optimizer(model: keras.Model) -> keras.Optimizer:
    return unscaled(getattr(model, "optimizer", None))


def sub_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns those that a `MultiOptimizer` deals the weights out to."""
    is_multiple = isinstance(unscaled(optimizer), getattr(keras.optimizers, "MultiOptimizer", ()))
    return list(unscaled(optimizer).optimizers) if is_multiple else []


def held_optimizers(holder: object) -> list[keras.Optimizer]:
    """Returns the optimizers in the attributes of a model, and in theirs."""
    values = [list(x.values()) if isinstance(x, dict) else x for x in vars(holder).values()]
    leaves = [leaf for x in values for leaf in (x if isinstance(x, list | tuple) else [x])]
    own = [x for x in leaves if isinstance(x, keras.Optimizer)]
    return [*own, *(inner for x in own if not made_by_keras(type(x)) for inner in held_optimizers(x))]


def optimizer_name(optimizer: keras.Optimizer) -> str:
    return str(getattr(optimizer, "name", None) or getattr(optimizer, "_name", type(optimizer).__name__))


def optimizer_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def learning_rate(optimizer: keras.Optimizer) -> Array:
    """Returns the rate of the update that an optimizer is about to make."""
    if isinstance(optimizer, keras.Optimizer):
        return keras.ops.multiply(optimizer.learning_rate, 1.0)
    optimizer = unscaled(optimizer)
    if hasattr(optimizer, "_decayed_lr"):
        return optimizer._decayed_lr("float32")
    rate = optimizer._learning_rate
    return rate(optimizer.iterations) if callable(rate) else rate * 1.0


def accumulation_of(optimizer: keras.Optimizer) -> int | None:
    """Returns the batches in an update, if the optimizer accumulates."""
    return getattr(unscaled(optimizer), "gradient_accumulation_steps", None)


def accumulation_steps(model: keras.Model) -> int | None:
    return accumulation_of(getattr(model, "optimizer", None))


def apply_counter(optimizer: keras.Optimizer) -> Array:
    """Returns how often an optimizer was applied, counting each micro-batch."""
    counter = getattr(unscaled(optimizer), "_iterations", None)
    if counter is None:
        return getattr(unscaled(optimizer), "iterations", 0) * (accumulation_of(optimizer) or 1)
    return counter


def times_applied(optimizer: keras.Optimizer) -> int:
    """Returns the value of `apply_counter`. Waits for the device."""
    return int(arrays.to_numpy(apply_counter(optimizer)))


def apply_count(model: keras.Model) -> int:
    return times_applied(getattr(model, "optimizer", None))


def keras2_awaits_build(model: keras.Model) -> bool:
    """Returns whether Keras 2 would raise if it were asked for the model's weights."""
    return is_keras2(model) and not model.built and "build" in vars(type(model))


def keras2_batches(model: keras.Model) -> int:
    """Returns how many batches the train function of Keras 2 has run in this `fit`. Waits for the device."""
    return int(model._train_counter.numpy())


def keras2_learning_rate(model: keras.Model, iteration: int) -> Array:
    """Returns the rate of the update that an optimizer of Keras 2 has just made, as number `iteration` from 0."""
    import tensorflow as tf

    optimizer = inner_optimizer(model)
    # A current optimizer shows a schedule's last value, and a legacy one the schedule.
    rate = getattr(optimizer, "learning_rate", None)
    if rate is None:
        return None
    rate = tf.convert_to_tensor(rate(tf.constant(float(iteration))) if callable(rate) else rate)
    return rate / (1 + getattr(optimizer, "_initial_decay", 0.0) * iteration)


def optimized_variables(optimizer: keras.Optimizer) -> Sequence[keras.Variable] | None:
    """Returns the variables that gradients stand for when the optimizer is handed none."""
    return getattr(unscaled(optimizer), "_trainable_variables", None)


def mean_terms(values: Array, sample_weight: Array) -> Array:
    """Returns a vector of what `Mean.update_state` adds to its total and to its count."""
    ops = keras.ops
    reduce = getattr(sys.modules[keras.metrics.Mean.__module__], "reduce_to_samplewise_values", None)
    if reduce is None:
        return None
    values, weights = reduce(values, sample_weight, reduce_fn=ops.mean, dtype="float32")
    count = ops.sum(weights) if weights is not None else ops.shape(values)[0] if len(values.shape) else 1
    return ops.stack([ops.sum(values), ops.cast(count, "float32")])


def logs_of(result: Tree) -> Tree:
    """Returns the logs in what a `train_step` or `test_step` returned."""
    return result[0] if keras.config.backend() == "jax" else result


def mask_of(output: Array) -> Array:
    """Returns the mask that came through the model with an output, if any."""
    read = getattr(sys.modules.get("keras.src.backend.common.masking"), "get_keras_mask", None)
    return getattr(output, "_keras_mask", None) if read is None else read(output)


def copy_mask(old: Array, new: Array) -> Array:
    """Returns `new`, which stands in for `old` and now has its mask."""
    if new is not old and (mask := mask_of(old)) is not None:
        sys.modules["keras.src.backend.common.masking"].set_keras_mask(new, mask)
    return new


def layer_path(layer: keras.Layer) -> str:
    """Returns `layer.path`, or what it would be for a layer that needs no building, and so has none."""
    return str(layer.path or "/".join(filter(None, (layer._parent_path, layer.name))))


def is_inferring_shapes() -> bool:
    """Returns whether layers are being called only to build them."""
    return bool(sys.modules["keras.src.backend.common.symbolic_scope"].in_symbolic_scope())


def backend_variable(x: object) -> object:
    """Returns the variable inside one of Keras, which inside a layer `value` may cast; and anything else as it is."""
    return x._value if isinstance(x, keras.Variable) else x


def sync(model: keras.Model) -> None:
    """Puts the weights back into the variables, which Keras empties during an epoch on JAX."""
    if method := getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None):
        method()


def jax_shardings(model: keras.Model) -> dict[str, object]:
    """Returns the attributes that Keras 3.10 needs to trace a step on JAX, which `evaluate` and `predict` clear."""
    own = vars(model)
    shardings = {name: own[name] for name in _JAX_SHARDINGS if name in own}
    if None in shardings.values():
        with shadowed(model, **shardings):
            sync(model)
            model._record_training_state_sharding_spec()
            return {name: own[name] for name in shardings}
    return shardings


def new_jax_ref(value: Array) -> Array:
    """Returns a mutable array, by whichever name this version of JAX has for one."""
    import jax

    return (getattr(jax, "new_ref", None) or jax._src.core.mutable_array)(value)


def jax_trace_state() -> object:
    """Returns a token that compares equal only within one trace."""
    import jax.extend

    return (getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state)("nnx")


def publish_jax_state(model: keras.Model, state: Tree) -> None:
    """Does at once what `fit` does after a step, so that an exception cannot leave the model with donated arrays."""
    vars(model)["_jax_state"] = dict(zip(_JAX_STATE, state, strict=True))


def skip_tracking_jax_state(model: keras.Model) -> None:
    """Keeps Keras from searching every array for layers when `fit` next stores a step's state on the model."""
    if _has_nnx() or not hasattr(tracker := vars(model).get("_tracker"), "track"):
        return

    def track(value: object) -> object:
        vars(tracker).pop("track", None)  # A callback on another thread may have come first.
        return value if type(value) is dict and tuple(value) == _JAX_STATE else tracker.track(value)

    tracker.track = track


def _has_nnx() -> bool:
    return VERSION >= (3, 11) and keras.config.is_nnx_enabled()


def expose_jax_state(model: keras.Model, variables: Sequence[Sequence[keras.Variable]], state: Tree) -> None:
    """Makes the variables readable until the next step, far more cheaply than `sync`."""
    if _has_nnx() or not all(hasattr(group[0], "_value") for group in variables if group):
        sync(model)
        return
    for group, values in zip(variables, state, strict=False):
        for variable, value in zip(group, values, strict=False):
            variable._value = value


def unstacked_batches(execution: Tree) -> list[Tree] | None:
    """Returns the batches of an execution on JAX if they come as a list, or None if they are stacked."""
    return list(execution) if isinstance(execution, list) and type(execution) is not list else None


def compiled_step(function: Callable[..., Tree]) -> Any:
    """Returns the `tf.function` of one batch inside a TensorFlow train function, or None if there is none."""
    step = closure_of(function).get("one_step_on_data")
    step = inspect.unwrap(step, stop=lambda inner: hasattr(inner, "get_concrete_function")) if step else None
    return step if hasattr(step, "get_concrete_function") else None


def has_seeded_trace(function: Callable[..., Tree]) -> bool:
    """Returns whether a TensorFlow train function is part-way through a seeded `tf.random` stream."""
    return _tensorflow_internals.is_seeded(compiled_step(function) or function)


def tensorflow_losses() -> types.ModuleType | None:
    """Returns the module where the cross-entropies of the TensorFlow backend find `_get_logits`."""
    return sys.modules.get("keras.src.backend.tensorflow.ops.nn") or sys.modules.get("keras.src.backend.tensorflow.nn")
