"""A first panel of measurements."""

import functools
from collections.abc import Callable
from typing import Any

import oscilloscope as osc
from measurements._define import Measurement, compiled
from measurements._health import norm, update_ratio, value
from measurements._rates import examples_per_second, steps_per_second
from oscilloscope import logging


def _if_supplied(name: str, measurement: Measurement, keys: list[str]) -> Measurement:
    """Records nothing, and says so once, when the loop does not supply the entries."""
    was_supplied = False

    @functools.cache
    def warn(key: str) -> None:
        logging.warning("The starter set records no %r while the state lacks %r.", name, key)

    @compiled
    def measure(state: osc.State) -> Any:
        nonlocal was_supplied
        lacking = next((key for key in keys if key not in state), None)
        # One gap is usual: few loops still have all of the last step's state when they finish.
        if lacking is not None and not was_supplied:
            warn(lacking)
        was_supplied = lacking is None
        return measurement(state) if was_supplied else {}

    return measure


def add_starter_set(
    scope: osc.MetricCallback,
    trigger: Callable[[int], bool] | None = None,
    *,
    per_layer: bool = False,
    batch_size: int | None = None,
) -> None:
    """Adds "loss", "learning_rate", "grad_norm", "param_norm", "update_ratio" and "steps_per_second" to a scope.

    Formula: those of `value`, `norm`, `update_ratio` and `steps_per_second`.
    Reads: "loss", "learning_rate", "grads", "params" and "updates". What the loop lacks is skipped, with one warning.
    Cost: a pass or two over each tree, on due steps only.

    Args:
        scope: Where to add them. If it has one of the names already, nothing is added.
        trigger: When to measure; by default, on step 1, every 100 steps and, but for the rates, on the last step.
        per_layer: Whether the norms and the ratio are given for each array.
        batch_size: If given, "examples_per_second" is added too.
    """
    optional = [
        ("loss", value("loss"), ["loss"]),
        ("learning_rate", value("learning_rate"), ["learning_rate"]),
        ("grad_norm", norm("grads", per_layer), ["grads"]),
        ("param_norm", norm("params", per_layer), ["params"]),
        ("update_ratio", update_ratio(per_layer=per_layer), ["updates", "params"]),
    ]
    panel: dict[str, Any] = {name: _if_supplied(name, function, keys) for name, function, keys in optional}
    panel["steps_per_second"] = steps_per_second()
    if batch_size is not None:
        panel["examples_per_second"] = examples_per_second(batch_size)
    if taken := [name for name in panel if name in scope.measurements]:
        raise ValueError(f"The scope has {taken} already. Add the starter set first, then replace what you wish.")
    for_rates = osc.at(1) | osc.every(100) if trigger is None else trigger
    # A last rate would count the time between the last step and `finish`, over what may be a single step.
    for_others = osc.at_last_step() | for_rates if trigger is None else trigger
    for name, measurement in panel.items():
        scope.add_measurement(name, for_rates if isinstance(measurement, osc.Stateful) else for_others, measurement)
