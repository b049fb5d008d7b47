"""The measurements that `auto` adds."""

import math
from collections.abc import Callable, Mapping

from measurements import (
    device_memory,
    norm,
    process_cpu,
    process_memory,
    steps_per_second,
    update_ratio,
)
from oscilloscope import arrays
from oscilloscope._scope.entry import Promise
from oscilloscope._scope.measurement import Memory, Stateful
from oscilloscope._scope.state import MissingState, State
from oscilloscope._triggers.builtin import OnSteps, at_last_step, every
from oscilloscope._triggers.trigger import Trigger
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array, Tree
from oscilloscope.auto._activations import Activations
from oscilloscope.auto._alarms import NonfiniteAlarms
from oscilloscope.auto._rates import OverEnoughTime
from oscilloscope.auto._session import Session
from oscilloscope.auto._spacing import DENSE, Spacing

Measurement = Callable[[State], Tree]
# The most steps between two looks of the alarm.
_ALARM_EVERY = 100


class _Gaps:
    """Names what a loop cannot supply, once for each cause, in place of an error that would end training."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._worked: set[str] = set()
        self._failed: set[str] = set()

    def optional(
        self, name: str, measurement: Measurement, tell: Callable[[bool], str], promise: Promise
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
                # A step that was not kept whole, such as the last, lacks entries for a reason that is no news.
                is_gap = isinstance(error, MissingState) and (has_worked or name in self._failed)
                self._failed.add(name)
                if cause not in self._said and not is_gap:
                    self._said.add(cause)
                    logging.warning(
                        "auto does not record %r, nor what fails for the same reason: %s%s", name, cause, more
                    )
                return {}
            self._worked.add(name)
            tell(True)
            return result

        vars(measure).update(compiled=True, _is_own=True, _promise=promise)
        return measure


class _System(Stateful):
    """The process's CPU and memory, and the accelerators' memory.

    It asks the system in `update`, which runs on the host, so that no step has to hand over its state for it.
    """

    compiled = True
    timed = True
    _promise = "seldom"

    def __init__(self) -> None:
        self._cpu, self._memory, self._devices = OverEnoughTime(process_cpu()), process_memory(), device_memory("loss")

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
        return self._cpu.update(memory[0] if memory else self._cpu.initial(), step, self._cpu.sample(state)), values

    def read(self, memory: Memory) -> tuple[Tree, Memory]:
        percent, cpu = self._cpu.read(memory[0])
        return {"cpu_percent": percent, **memory[1]}, (cpu, memory[1])


def _nothing_to_add(works: bool) -> str:
    return ""


def _loss(state: State) -> Tree:
    """Returns the loss, or where a model has several and no total, each of them."""
    several = None if "loss" in state else state.get("batch_logs")
    # Asking again leaves "loss" as the key that an alarm's warning names.
    return several if "loss" not in state and several else state["loss"]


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


def _is_scalar(x: Array) -> bool:
    return bool(x.shape == ())


def add_panel(session: Session, spacing: Spacing = DENSE, sees_each_step: Callable[[], bool] = lambda: True) -> None:
    """Adds the standard measurements, and the alarms on values that are not finite.

    Args:
        sees_each_step: For a loop that may skip steps, whether it does not. If it does, only due steps are looked at.
    """
    scope, gaps, (often, seldom) = session.scope, _Gaps(), spacing
    for_norms, looks = seldom | (often & every(_ALARM_EVERY)), seldom | every(_ALARM_EVERY)
    alarm = NonfiniteAlarms(scope, looks & OnSteps("seen", lambda step: step if sees_each_step() else math.inf))
    inside = Activations(session.setup)
    panel: dict[str, tuple[Trigger, Measurement]] = {
        "learning_rate": (often, _learning_rate),
        "outputs": (often, _scalar_outputs),
        "grad_norm": (for_norms, norm("grads")),
        "param_norm": (for_norms, norm("params")),
        "update_ratio": (for_norms, update_ratio()),
        "layer_grad_norm": (seldom, norm("grads", per_layer=True)),
        "layer_param_norm": (seldom, norm("params", per_layer=True)),
        "layer_update_ratio": (seldom, update_ratio(per_layer=True)),
        "layer_activation_rms": (seldom, inside.rms),
        "layer_dead_units": (seldom, inside.dead_units),
        "layer_saturation": (seldom, inside.saturation),
        "last_activation": (seldom, inside.last_range),
    }
    scope.add_measurement("loss", often | at_last_step(), gaps.optional("loss", _loss, alarm.arm, "scalars"))
    for name, (trigger, measurement) in panel.items():
        tell = alarm.arm_weights if name == "param_norm" else _nothing_to_add
        promise: Promise = "scalars" if trigger is often else "seldom"
        scope.add_measurement(name, trigger | at_last_step(), gaps.optional(name, measurement, tell, promise))
    scope.add_measurement("steps_per_second", seldom, OverEnoughTime(steps_per_second()))
    scope.add_measurement("system", seldom, _System())
    alarm.arm(has_loss=True)
    alarm.arm_weights(has_weights=True)
