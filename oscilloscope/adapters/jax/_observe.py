"""Taps what goes into an optax optimizer and what comes out."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from oscilloscope import arrays
from oscilloscope._util.patches import Patch, patched
from oscilloscope.adapters.jax._stages import (
    LearningRate,
    Rates,
    Stage,
    UpdateFunction,
    Wrapper,
    calls_per_update,
    is_optimizer,
    rates_from_state,
    rates_of,
    stages_of,
)
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._jax_internals import not_intercepted
from oscilloscope.arrays.backends._jax_marks import mark_weight_gradients
from oscilloscope.arrays.backends._jax_tap import collecting, is_collecting, tap

Transformation = TypeVar("Transformation")
# Each update under a scan keeps a copy of its gradients until the step ends.
MAX_UPDATES = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """The label of the tap on one call of a transformation's `update`.

    Attributes:
        function: The identity of the update function.
        is_optimizer: False if it only prepares gradients, or averages weights.
        calls_per_update: How many calls `MultiSteps` takes for one update, or None if that varies.
        rates_from_state: Gives the rates of the update from the state that it leaves, if they follow from that.
    """

    function: int
    is_optimizer: bool
    calls_per_update: int | None
    rates_from_state: Callable[[Tree], Rates] | None


class _Tapping(Wrapper):
    """An update function that is tapped while a step is measured, unless it is part of one that is."""

    def __init__(self, update: UpdateFunction, learning_rate: LearningRate = None, is_chosen: bool = False) -> None:
        super().__init__(update, learning_rate)
        self._is_chosen = is_chosen

    def __call__(self, *args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        if not is_collecting():
            return self.__wrapped__(*args, **kwargs)
        given = dict(zip(("updates", "state", "params"), args, strict=False)) | kwargs
        with collecting(False), not_intercepted():
            updates, state = result = self.__wrapped__(*args, **kwargs)
            if "updates" not in given or "state" not in given:
                return result
            whole = Stage(self, given["state"], state)
            rates = rates_of(whole)
            is_traced = any(isinstance(x, jax.core.Tracer) for x in rates.values())
            label = Update(
                id(self.__wrapped__),
                self._is_chosen or is_optimizer(whole),
                calls_per_update(whole),
                rates_from_state(whole) if is_traced else None,
            )
            trees = {
                "grads": given["updates"],
                "updates": updates,
                "old_params": given.get("params"),
                "params": _added(given.get("params"), updates),
                "old_state": given["state"],
                "opt_state": state,
                "rates": rates,
            }
            averages_weights = all(stage.maker == "ema" for stage in stages_of(whole))
        tap(label, trees, MAX_UPDATES)
        if not averages_weights:
            mark_weight_gradients(given["updates"])
        return result


def _added(params: Tree, updates: Tree) -> Tree:
    """Returns the weights plus their updates, or None if the two do not match."""
    old, changes = arrays.leaves(params), arrays.leaves(updates)
    if not all(path in old and old[path].shape == x.shape for path, x in changes.items()):
        return None
    return arrays.with_leaves(updates, {path: (old[path] + x).astype(old[path].dtype) for path, x in changes.items()})


def observe(optimizer: Transformation, *, learning_rate: LearningRate = None) -> Transformation:
    """Returns an optax transformation that shows `watch` its gradients, updates and learning rate.

    Its updates and its state are those of `optimizer`, so checkpoints stay valid. It is needed only where `watch` says
    that it cannot find the optimizer or the rate.

    Args:
        optimizer: An optax transformation, or an `optax.MultiSteps`.
        learning_rate: The number or the schedule that it was made with.
    """
    update = getattr(optimizer, "update", None)
    if not callable(update) or not callable(getattr(optimizer, "init", None)):
        raise TypeError(f"observe takes an optax transformation, such as optax.adam(1e-3), not {optimizer!r}.")
    is_number = isinstance(learning_rate, int | float) or getattr(learning_rate, "shape", None) == ()
    if not (learning_rate is None or is_number or callable(learning_rate)):
        raise TypeError(f"learning_rate must be a number or a schedule, not {learning_rate!r}.")
    tapping = _Tapping(update, learning_rate, is_chosen=True)
    if hasattr(optimizer, "_replace"):
        return optimizer._replace(update=tapping)  # type: ignore[no-any-return]
    observed = copy.copy(optimizer)
    vars(observed)["update"] = tapping
    return observed


class _UpdateAttribute:
    """Takes the place of `update` in a class of optax. Only a thread that is measuring a step notices."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, instance: object, owner: type | None = None) -> object:
        update = self.original.__get__(instance, owner)
        if instance is None or not is_collecting() or isinstance(update, _Tapping):
            return update
        # Optax itself asks only for the parts of an optimizer, whose input is not the gradient.
        is_part = sys._getframe(1).f_globals.get("__name__", "").startswith("optax.")
        return update if is_part else _Tapping(update)


def _outside_interception(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        with not_intercepted():
            return function(*args, **kwargs)

    return call


def _patches() -> Iterator[Patch]:
    if (optax := sys.modules.get("optax")) is not None:
        yield optax.GradientTransformation, "update", _UpdateAttribute
        yield optax.MultiSteps, "update", _UpdateAttribute
    # It would take the interception for a `jit`, and refuse.
    if isinstance(set_mesh := getattr(jax, "set_mesh", None), type):
        yield set_mesh, "__init__", _outside_interception


def optimizers_observed() -> contextlib.AbstractContextManager[None]:
    """Inside it, every `optimizer.update` is tapped, wherever it is kept. No object of the user's is changed."""
    return patched(_patches())
