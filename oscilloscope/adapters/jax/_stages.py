"""Takes an optax transformation apart, to find its learning rate and whether it accumulates gradients.

A transformation is a closure, and is known here by the function that made it. What is not known gives no answer.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from oscilloscope._util.closures import closure_of
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._jax_trees import Packed, pack

UpdateFunction = Callable[..., tuple[Tree, Tree]]
LearningRate = float | Array | Callable[[Array], Array] | None
# The rates of one optimizer: under "" if it has one, else under each label of its `multi_transform`. None is unknown.
Rates = dict[str, Array | None]

# These leave the size of a step as it is, so they may follow the learning rate.
_KEEP_SIZE = ("identity", "trace", "ema", "zero_nans", "set_to_zero", "keep_params_nonnegative")
# These, and most that are named scale_by_*, give a direction uphill, which is still to be given a rate.
_KEEP_SIGN = (*_KEEP_SIZE, "clip", "adaptive_grad_clip", "add_decayed_weights", "add_noise", "centralize", "scale_by_")
_CHOOSE_RATE = ("linesearch", "polyak", "scale_by_schedule", "distance_over_gradients")


class Wrapper:
    """An update function that stands for another.

    Attributes:
        learning_rate: As the user gave it, or None.
    """

    def __init__(self, update: UpdateFunction, learning_rate: LearningRate = None) -> None:
        self.__wrapped__, self.learning_rate = update, learning_rate


class Stage(NamedTuple):
    """One link of a chain, with its state before and after an update."""

    update: Any
    before: Tree
    after: Tree

    @property
    def maker(self) -> str:
        return _maker(self.update)

    def inner(self, update: UpdateFunction, pick: Callable[[Tree], Tree]) -> "Stage":
        return Stage(update, pick(self.before), pick(self.after))


def _maker(function: object) -> str:
    """Returns the name of the optax function or class that made this one, or ""."""
    is_own = inspect.isroutine(function) and (function.__module__ or "").startswith("optax.")
    return function.__qualname__.partition(".")[0] if is_own else ""  # type: ignore[attr-defined]


def stages_of(stage: Stage) -> Iterator[Stage]:
    """Yields the links of nested chains. `MultiSteps` is followed by those that it wraps."""
    update, maker = stage.update, stage.maker
    if isinstance(update, Wrapper) and update.learning_rate is None:
        yield from stages_of(stage._replace(update=update.__wrapped__))
        return
    held = closure_of(update) if maker else {}
    if maker == "with_extra_args_support" and "tx" in held:
        yield from stages_of(stage._replace(update=held["tx"].update))
    elif maker == "chain" and "update_fns" in held:
        for parts in zip(held["update_fns"], stage.before, stage.after, strict=True):
            yield from stages_of(Stage(*parts))
    elif maker == "named_chain" and "transforms" in held:
        for name, transformation in held["transforms"]:
            yield from stages_of(Stage(transformation.update, stage.before[name], stage.after[name]))
    elif maker == "apply_if_finite" and "inner" in held:
        yield from stages_of(stage.inner(held["inner"].update, lambda state: state.inner_state))
    elif maker == "MultiSteps":
        yield stage
        yield from stages_of(stage.inner(update.__self__.inner_opt.update, lambda state: state.inner_opt_state))
    else:
        yield stage


def _masked(stage: Stage) -> Stage | None:
    inner = closure_of(stage.update).get("inner") if stage.maker == "masked" else None
    return None if inner is None else stage.inner(inner.update, lambda state: state.inner_state)


def _is_among(stage: Stage, makers: tuple[str, ...]) -> bool:
    if (inner := _masked(stage)) is not None:
        return all(_is_among(x, makers) for x in stages_of(inner))
    maker = stage.maker
    return maker == "MultiSteps" or (maker.startswith(makers) and not any(word in maker for word in _CHOOSE_RATE))


def is_optimizer(whole: Stage) -> bool:
    """Returns False for what only prepares gradients, as clipping does, or averages weights."""
    return not all(_is_among(stage, _KEEP_SIGN) for stage in stages_of(whole))


class _Factor(NamedTuple):
    """What a stage multiplies by, and the sign of that if it is certain."""

    value: Array
    sign: int | None


def _factor(stage: Stage) -> _Factor | None:
    held = closure_of(stage.update) if stage.maker in ("scale", "scale_by_schedule") else {}
    if "step_size_fn" in held:
        schedule = held["step_size_fn"]
        sign = closure_of(schedule).get("m") if _maker(schedule) == "scale_by_learning_rate" else None
        return _Factor(schedule(stage.before.count), sign)
    if "step_size" not in held or np.ndim(size := held["step_size"]):
        return None
    if isinstance(size, jax.Array):
        return _Factor(size, None)
    return _Factor(float(size), 1 if size > 0 else -1)


def rates_of(whole: Stage) -> Rates:
    """Returns the learning rates of the update that led from one state to the other."""
    stages = list(stages_of(whole))
    factors = [_factor(stage) for stage in stages]
    flips = [i for i, x in enumerate(factors) if x is not None and type(x.value) is float and abs(x.value) == 1]
    found = {i: _own_rates(stage) for i, stage in enumerate(stages) if factors[i] is None}
    setting = [i for i in range(len(stages)) if i not in flips and (factors[i] is not None or found[i] is not None)]
    if not setting and not flips:
        return {} if all(_is_among(stage, _KEEP_SIGN) for stage in stages) else {"": None}
    setting = setting or flips[:1]
    index = setting[0]
    if len(setting) > 1 or not all(i in flips or _is_among(x, _KEEP_SIZE) for i, x in enumerate(stages) if i > index):
        return {"": None}
    if (factor := factors[index]) is None:
        return found[index] or {}
    # A factor that does not turn the gradient round may only adjust the rate of an optimizer that is not known here.
    sign = math.prod(x.sign or 1 for x in factors if x is not None)
    is_plain = all(i in flips or _is_among(x, _KEEP_SIGN) for i, x in enumerate(stages[:index]))
    return {"": abs(factor.value) if sign < 0 or is_plain else None}


def rates_from_state(whole: Stage) -> Callable[[Tree], Rates] | None:
    """Returns a function from the state that an update leaves to its rates, if nothing else goes into them."""
    if states_in(whole.after, "ApplyIfFiniteState".__eq__):  # It may have skipped the update, and not counted it.
        return None

    def rewound(state: Tree) -> Tree:
        def back(part: Tree) -> Tree:
            inside = type(part)(*map(rewound, part))
            return inside._replace(count=part.count - 1)

        def has_count(x: Tree) -> bool:
            return isinstance(x, tuple) and "count" in getattr(x, "_fields", ())

        return jax.tree.map(lambda x: back(x) if has_count(x) else x, state, is_leaf=has_count)

    def rates(after: Tree) -> Packed:
        return pack(rates_of(Stage(whole.update, rewound(after), after)), lambda x: isinstance(x, jax.Array))

    traced, shape = jax.make_jaxpr(rates, return_shape=True)(whole.after)
    if any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        return None
    return lambda state: shape.skeleton.fill(jaxpr_as_fun(traced)(*jax.tree.leaves(state)))


def _own_rates(stage: Stage) -> Rates | None:
    """Returns the rates of a stage that is a whole optimizer, or None if it is not known to be one."""
    if isinstance(stage.update, Wrapper):
        return {"": _given_rate(stage.update.learning_rate, stage.before)}
    if (inner := _masked(stage)) is not None:
        return rates_of(inner) or None
    if stage.maker in ("partition", "multi_transform") and (parts := closure_of(stage.update).get("transforms")):
        rates: Rates = {}
        for label, part in parts.items():
            own = Stage(part.update, *(x.inner_states[label].inner_state for x in (stage.before, stage.after)))
            rates |= {f"{label}/{name}".rstrip("/"): rate for name, rate in rates_of(own).items()}
        return rates or None
    if type(stage.after).__name__ in ("InjectHyperparamsState", "InjectStatefulHyperparamsState"):
        rate = stage.after.hyperparams.get("learning_rate")
        return None if rate is None else {"": rate}
    return None


def states_in(state: Tree, is_wanted: Callable[[str], bool]) -> list[Tree]:
    """Returns the outermost parts of an optimizer's state whose class has a wanted name."""
    parts = jax.tree.leaves(state, is_leaf=lambda x: is_wanted(type(x).__name__))
    return [x for x in parts if is_wanted(type(x).__name__)]


def _given_rate(rate: LearningRate, state: Tree) -> Array | None:
    if not callable(rate):
        return rate
    for start in ("ScaleBySchedule", "Inject", "ScaleBy"):
        for part in states_in(state, lambda name: name.startswith(start)):  # noqa: B023
            if "count" in getattr(part, "_fields", ()):
                return rate(part.count)
    return None


def calls_per_update(whole: Stage) -> int | None:
    """Returns how many calls make an update: 1 without `MultiSteps`, and None if only its state can tell."""
    if not states_in(whole.after, "MultiStepsState".__eq__):
        return 1
    stages = list(stages_of(whole))
    accumulators = [stage.update.__self__ for stage in stages if stage.maker == "MultiSteps"]
    if len(accumulators) != 1 or states_in(whole.after, "ApplyIfFiniteState".__eq__):
        return None
    schedule, skip = (getattr(accumulators[0], name, None) for name in ("_every_k_schedule", "_should_skip_update_fn"))
    return int(schedule(0)) if schedule and _maker(schedule) == _maker(skip) == "MultiSteps" else None
