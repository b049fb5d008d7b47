"""Sees what a `train_step` hands to its optimizer and to its loss metric, and changes none of it."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import keras
from keras import ops

from oscilloscope.adapters.keras import _internals, _weights

# What one replica's step gave away. It is flat, so that it can leave a compiled function: "loss", "learning_rate",
# "scale" and GRADS + path; and, for what happened under a condition, how often: APPLIED and TRACKED.
Seen = dict[str, Any]
GRADS = "grads/"
APPLIED = "times_applied"
TRACKED = "times_tracked"

NOT_APPLIED = "the model's train_step did not hand gradients to model.optimizer."
_NO_LOSS = (
    "the model's train_step does not show its loss. Pass it once to a keras.metrics.Mean named 'loss', or return "
    "it as logs['loss'] and use no running mean."
)


class Outlet(Protocol):
    """Carries values out of a `cond`, a loop or an inner compiled function, whose own tensors cannot leave it."""

    def is_nested(self) -> bool: ...

    def write(self, values: Seen, counter: str) -> bool:
        """Stores the values and adds 1 to the counter, or returns False if it cannot."""

    def read(self) -> Seen: ...


@dataclasses.dataclass
class _Notes:
    outlet: Outlet
    seen: Seen = dataclasses.field(default_factory=dict)
    # The values that each running mean was given, and the results that metrics gave.
    tracked: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    results: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)
    # Losses whose meaning under a strategy is known: a replica's share of the total, or its own mean.
    shares: list[Any] = dataclasses.field(default_factory=list)
    means: list[Any] = dataclasses.field(default_factory=list)
    refusal: str | None = None
    applying: bool = False


class Spy:
    """Runs a model's `train_step` with a few methods shadowed.

    Attributes:
        why: For "loss" and "grads", the reason to give if a step shows none.
    """

    def __init__(self, model: Any, replicas: int = 1) -> None:
        self.why = {"loss": _NO_LOSS, "grads": NOT_APPLIED}
        self._model = model
        self._replicas = replicas
        self._local = threading.local()
        self._users = 0
        self._shadows = contextlib.ExitStack()
        self.before_apply: Callable[[], None] = lambda: None

    def watch(self, step: Callable[[], Any], logs_of: Callable[[Any], Any], outlet: Outlet) -> tuple[Any, Seen]:
        notes = self._local.notes = _Notes(outlet)
        try:
            with self._installed():
                result = step()
        finally:
            self._local.notes = None
        carried = outlet.read()
        if notes.seen and APPLIED in carried:
            notes.refusal = "the model's train_step applies the optimizer both under a condition and outside it."
        seen = {**carried, **notes.seen}
        if notes.refusal:
            self.why["grads"] = notes.refusal
            seen = {key: value for key, value in seen.items() if not key.startswith(GRADS)}
        if (loss := self._loss(notes, logs_of(result))) is not None and TRACKED not in carried:
            seen["loss"] = loss
        elif any(mean.name == "loss" for mean in notes.tracked):
            seen.pop("loss", None)
        return result, seen

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        # Replicas take turns on threads of their own, so the first one in installs and the last one out removes.
        self._users += 1
        try:
            if self._users == 1:
                self._install()
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._shadows.close()

    def _install(self) -> None:
        model = self._model
        # On the class, since a step may use a running mean that the model does not list.
        self._shadow(keras.metrics.Mean, "update_state", self._update_state)
        self._shadow(keras.metrics.Mean, "result", self._result)
        for metric in dict.fromkeys(model.metrics):
            if type(metric).result is not keras.metrics.Mean.result:
                self._shadow(metric, "result", self._result)
        self._shadow(model, "compute_loss", self._compute_loss)
        if isinstance(getattr(model, "optimizer", None), keras.Optimizer):
            self._shadow(model.optimizer, "apply", self._apply)
            self._shadow(model.optimizer, "stateless_apply", self._stateless_apply)

    def _shadow(self, target: Any, name: str, handler: Callable[..., Any]) -> None:
        """`handler` gets the notes, the call to make, the object, and the arguments."""
        if (original := getattr(target, name, None)) is None:
            return
        bound = () if isinstance(target, type) else (target,)

        def method(*args: Any, **kwargs: Any) -> Any:
            notes = getattr(self._local, "notes", None)
            if notes is None or notes.applying:
                return original(*args, **kwargs)
            return handler(notes, lambda: original(*args, **kwargs), *bound, *args, **kwargs)

        if bound:
            self._shadows.enter_context(_internals.shadowed(target, **{name: _unconverted(method)}))
        else:
            self._shadows.callback(setattr, target, name, original)
            setattr(target, name, _unconverted(method))

    def _update_state(self, notes: _Notes, call: Any, mean: Any, values: Any, sample_weight: Any = None) -> Any:
        plain = sample_weight is None or not len(getattr(sample_weight, "shape", ()))
        if not notes.outlet.is_nested():
            notes.tracked.setdefault(mean, []).append(values if plain else None)
            if _internals.called_by("train_step", within=4):
                notes.means.append(values)
        elif not (mean.name == "loss" and plain and notes.outlet.write({"loss": _scalar(values)}, TRACKED)):
            notes.tracked.setdefault(mean, []).append(None)
        return call()

    def _result(self, notes: _Notes, call: Any, mean: Any) -> Any:
        notes.results.append((mean, call()))
        return notes.results[-1][1]

    def _compute_loss(self, notes: _Notes, call: Any, model: Any, *_: Any, **__: Any) -> Any:
        notes.shares.append(call())
        return notes.shares[-1]

    def _loss(self, notes: _Notes, logs: Any) -> Any:
        shown = logs.get("loss") if isinstance(logs, Mapping) else None
        means = [mean for mean, result in notes.results if result is shown]
        if means or (means := [mean for mean in notes.tracked if mean.name == "loss"]):
            values = notes.tracked.get(means[0], []) if len(set(means)) == 1 else []
        else:
            # It may be made of running means. A step that is compiled on its own hides them once it is traced.
            in_doubt = hasattr(self._model.train_step, "get_concrete_function") or any(
                type(mean) is keras.metrics.Mean and mean in notes.tracked for mean, _ in notes.results
            )
            values = [shown] if not in_doubt or any(shown is share for share in notes.shares) else []
        if len(values) != 1 or values[0] is None:
            return None
        [value] = values
        if self._replicas == 1 or any(value is mean for mean in notes.means):
            return _scalar(value)
        if any(value is share for share in notes.shares):
            return _scalar(value) * self._replicas
        self.why["loss"] = (
            "it is unknown whether the loss of the model's train_step is already divided among the replicas. "
            "Track the result of self.compute_loss as it is."
        )
        return None

    def _apply(self, notes: _Notes, call: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        self.before_apply()
        self._note_gradients(notes, optimizer, grads, trainable_variables)
        return self._unwatched(notes, call)

    def _stateless_apply(
        self, notes: _Notes, call: Any, optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=False))):
            self._note_gradients(notes, optimizer, grads, None)
        return self._unwatched(notes, call)

    def _unwatched(self, notes: _Notes, call: Callable[[], Any]) -> Any:
        notes.applying = True
        try:
            return call()
        finally:
            notes.applying = False

    def _note_gradients(self, notes: _Notes, optimizer: Any, grads: Any, variables: Any) -> None:
        variables = _internals.optimized_variables(optimizer) if variables is None else variables
        seen = {"learning_rate": ops.multiply(optimizer.learning_rate, 1.0)}
        scale = optimizer.scale_loss(1.0)
        if not (isinstance(scale, float) and scale == 1.0):
            seen["scale"] = ops.convert_to_tensor(scale, "float32")
        names = _weights.paths(self._model)
        if not isinstance(variables, list | tuple) or len(variables) != len(grads):
            notes.refusal = "this version of Keras does not tell which variables the gradients belong to."
        elif any(id(variable) not in names for variable in variables):
            notes.refusal = "the model's train_step updates variables that are not among model.weights."
        else:
            for grad, variable in zip(grads, variables, strict=True):
                # In float8 training some "gradients" are new values of scales.
                if grad is not None and not getattr(variable, "overwrite_with_gradient", False):
                    # An accumulator is a variable, which the step goes on to clear.
                    seen[GRADS + names[id(variable)]] = grad + 0 if hasattr(grad, "assign") else grad
        if notes.outlet.is_nested():
            if not notes.outlet.write(seen, APPLIED):
                notes.refusal = "the model's train_step applies the optimizer in control flow that cannot be seen into."
        else:
            if any(key.startswith(GRADS) and key in notes.seen for key in seen):
                notes.refusal = "the model's train_step applies the optimizer to one weight more than once a batch."
            notes.seen.update(seen)


def _scalar(loss: Any) -> Any:
    loss = ops.convert_to_tensor(loss)
    return ops.mean(loss) if len(loss.shape) else loss


def _unconverted(function: Callable[..., Any]) -> Any:
    """Keeps AutoGraph, which a `train_step` under `tf.function` turns on, out of this module."""
    if keras.config.backend() != "tensorflow":
        return function
    import tensorflow as tf

    return tf.autograph.experimental.do_not_convert(function)
