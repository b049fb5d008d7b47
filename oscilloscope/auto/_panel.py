"""The measurements and the alarm that `auto` adds."""

import math
from collections.abc import Callable, Mapping
from typing import cast

from measurements import (
    dead_units,
    device_memory,
    norm,
    process_cpu,
    process_memory,
    steps_per_second,
    update_ratio,
)
from oscilloscope import alarms, arrays
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.measurement import Memory, Stateful
from oscilloscope._scope.state import MissingState, State
from oscilloscope._triggers.builtin import OnSteps, at_last_step, between, every
from oscilloscope._triggers.trigger import Trigger
from oscilloscope._util.logging import logging
from oscilloscope.alarms._alarm import Alarm, define_alarm
from oscilloscope.arrays import Array, Tree
from oscilloscope.auto._spacing import thinning

Measurement = Callable[[State], Tree]
# How many samples from before a fault are stored, and the most steps between two looks of the alarm.
_BEFORE, _ALARM_EVERY = 20, 100
_CAPTURED = ("loss", "learning_rate", "outputs", "layer_grad_norm")


class _Gaps:
    """Names what a loop cannot supply, once for each cause, in place of an error that would end training."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._worked: set[str] = set()

    def optional(
        self, name: str, measurement: Measurement, tell: Callable[[bool], str] = lambda works: ""
    ) -> Measurement:
        """Returns a measurement that records nothing where this one fails.

        `tell` hears whether it has ever worked, and returns what to add to the warning.
        """

        def measure(state: State) -> Tree:
            try:
                result = measurement(state)
            except Exception as error:
                cause = error.cause if isinstance(error, MissingState) else str(error)
                has_worked = name in self._worked
                more = tell(has_worked)
                # An entry that was there before is missing from a step that was not kept whole, such as the last.
                if cause not in self._said and not (isinstance(error, MissingState) and has_worked):
                    self._said.add(cause)
                    logging.warning(
                        "auto does not record %r, or anything else with this cause: %s%s", name, cause, more
                    )
                return {}
            self._worked.add(name)
            tell(True)
            return result

        vars(measure).update(compiled=True, _is_own=True)
        return measure


class _NonfiniteAlarm:
    """Watches the loss, or for as long as the loop has given none, the gradients."""

    def __init__(self, scope: MetricCallback, sample: Trigger) -> None:
        self._scope, self._sample = scope, sample
        self._armed: Alarm | None = None

    def arm(self, has_loss: bool) -> str:
        name, registry = "loss" if has_loss else "layer_grad_norm", self._scope._engine.registry
        if (self._armed is None or self._armed.measurement != name) and name in self._scope.measurements:
            if self._armed is not None:
                registry.remove_alarm(self._armed)
            capture = [x for x in _CAPTURED if x != name and x in self._scope.measurements]
            self._armed = define_alarm(name, alarms.nonfinite(), _BEFORE, None, capture, "warn", self._sample)
            registry.add_alarm(self._armed)
        return "" if has_loss else " The alarm watches the gradients instead."


class _System(Stateful):
    """The process's CPU and memory, and the accelerators' memory.

    It asks the system in `update`, which runs on the host, so that no step has to hand over its state for it.
    """

    compiled = True
    timed = True

    def __init__(self) -> None:
        self._cpu, self._memory, self._devices = process_cpu(), process_memory(), device_memory("loss")

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return False

    def sample(self, state: State) -> Array | None:
        """Returns a scalar that shows which devices are in use."""
        try:
            return loss if arrays.is_numeric(loss := state["loss"]) else None
        except (MissingState, ValueError):  # The measurement "loss" says why.
            return None

    def update(self, memory: Memory, step: int, sample: Array | None) -> Memory:
        state = State(step, {"loss": sample})
        values = {"memory_bytes": self._memory(state), "devices": {} if sample is None else self._devices(state)}
        return self._cpu.update(memory and memory[0], step, self._cpu.sample(state)), values

    def read(self, memory: Memory) -> tuple[Tree, Memory]:
        percent, cpu = self._cpu.read(memory[0])
        return {"cpu_percent": percent, **memory[1]}, (cpu, memory[1])


def _loss(state: State) -> Tree:
    """Returns the loss, or where a model has several and no total, each of them."""
    return several if "loss" not in state and (several := state.get("batch_logs")) else state["loss"]


def _learning_rate(state: State) -> Tree:
    rates = state.get("learning_rates", {})
    return rates if len(rates) > 1 else state["learning_rate"]


def _scalar_outputs(state: State) -> dict[str, Array]:
    """Returns the scalars in the mappings that the step returned, such as its metrics, other than the loss."""
    outputs = state.get("outputs")
    parts = outputs if type(outputs) in (tuple, list) else [outputs]
    flat = [part for part in parts if isinstance(part, Mapping) and all(map(_is_scalar, arrays.leaves(part).values()))]
    return {
        path: x for part in flat for path, x in arrays.leaves(part).items() if path != "loss" and arrays.is_numeric(x)
    }


class _Activations:
    """Measures those activations that can be had, and names the others once."""

    def __init__(self) -> None:
        self._lost: dict[str, str] = {}

    def can_have(self, path: str) -> bool:
        return path not in self._lost

    def measuring(self, measurement: Measurement) -> Measurement:
        def measure(state: State) -> Tree:
            taps = state["activations"]
            if not taps:
                raise ValueError("the step runs no Keras layer or Flax module. Mark values with osc.tap(name, x).")
            lost = taps._layout.lost if isinstance(taps, arrays.Taps) else {}
            if new := [path for path in lost if path not in self._lost]:
                self._lost |= lost
                logging.warning("auto does not record the activations %s: the first is %s", new[:12], lost[new[0]])
            return {} if self._lost.keys() >= taps.keys() else measurement(state)

        return measure


def _is_scalar(x: Array) -> bool:
    return bool(x.shape == ())


def add_panel(scope: MetricCallback, sees_each_step: Callable[[], bool] = lambda: True) -> None:
    """Adds the standard measurements, and an alarm on the loss.

    Args:
        sees_each_step: For a loop that may skip steps, whether it does not. If it does, only due steps are looked at.
    """
    gaps, often = _Gaps(), thinning(25)
    # A pass over the layers can cost a deep model two steps, so a young run has far fewer of them than of losses.
    seldom = between(1, 11) | thinning(2) | (thinning(10) & every(200))
    for_norms, looks = seldom | (often & every(_ALARM_EVERY)), seldom | every(_ALARM_EVERY)
    alarm = _NonfiniteAlarm(scope, looks & OnSteps("seen", lambda step: step if sees_each_step() else math.inf))
    inside = _Activations()
    rms = norm("activations", kind="rms", per_layer=True, paths=inside.can_have)
    dead = cast(Measurement, dead_units(per_layer=True, paths=inside.can_have))
    panel: dict[str, tuple[Trigger, Measurement]] = {
        "learning_rate": (often, _learning_rate),
        "outputs": (often, _scalar_outputs),
        "grad_norm": (for_norms, norm("grads")),
        "param_norm": (for_norms, norm("params")),
        "update_ratio": (for_norms, update_ratio()),
        "layer_grad_norm": (seldom, norm("grads", per_layer=True)),
        "layer_param_norm": (seldom, norm("params", per_layer=True)),
        "layer_update_ratio": (seldom, update_ratio(per_layer=True)),
        "layer_activation_rms": (seldom, inside.measuring(rms)),
        "layer_dead_units": (seldom, inside.measuring(dead)),
    }
    scope.add_measurement("loss", often | at_last_step(), gaps.optional("loss", _loss, alarm.arm))
    for name, (trigger, measurement) in panel.items():
        scope.add_measurement(name, trigger | at_last_step(), gaps.optional(name, measurement))
    scope.add_measurement("steps_per_second", seldom, steps_per_second())
    scope.add_measurement("system", seldom, _System())
    alarm.arm(has_loss=True)
