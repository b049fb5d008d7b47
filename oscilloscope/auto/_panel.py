"""The measurements and the alarm that `auto` adds."""

from collections.abc import Callable, Mapping

from measurements import (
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
from oscilloscope._triggers.builtin import at_last_step, every
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array, Tree
from oscilloscope.auto._spacing import thinning

Measurement = Callable[[State], Tree]
# How many samples from before a non-finite loss are stored.
_BEFORE = 20


class Gaps:
    """Names what a loop cannot supply, once for each cause, in place of an error that would end training.

    Attributes:
        weights_replaced: Whether the weights are no longer the last step's, and so must not end its curves.
    """

    def __init__(self) -> None:
        self.weights_replaced = False
        self._said: set[str] = set()
        self._worked: set[str] = set()

    def optional(self, name: str, measurement: Measurement) -> Measurement:
        """Returns a measurement that records nothing where this one fails."""

        def measure(state: State) -> Tree:
            if self.weights_replaced and name.endswith(("param_norm", "update_ratio")):
                return {}
            try:
                result = measurement(state)
            except Exception as error:
                cause = error.cause if isinstance(error, MissingState) else str(error)
                # An entry that was there before is missing from a step that was not kept whole, such as the last.
                if cause not in self._said and not (isinstance(error, MissingState) and name in self._worked):
                    self._said.add(cause)
                    logging.warning("auto does not record %r, or anything else with this cause: %s", name, cause)
                return {}
            self._worked.add(name)
            return result

        measure.compiled = True  # type: ignore[attr-defined]
        return measure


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
    return several if (several := state.get("batch_logs")) and "loss" not in state else state["loss"]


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


def add_panel(scope: MetricCallback, alarm_every: int, sees_step: Callable[[int], bool] | None = None) -> Gaps:
    """Adds the standard measurements, and an alarm on the loss.

    Args:
        alarm_every: The most steps between two looks of the alarm.
        sees_step: For a loop that may skip steps, whether it does not. If it does, only due steps are looked at.
    """
    gaps, often, seldom = Gaps(), thinning(50), thinning(10)
    scalars: dict[str, Measurement] = {
        "loss": _loss,
        "learning_rate": _learning_rate,
        "grad_norm": norm("grads"),
        "param_norm": norm("params"),
        "update_ratio": update_ratio(),
        "outputs": _scalar_outputs,
    }
    by_layer = {
        "layer_grad_norm": norm("grads", per_layer=True),
        "layer_param_norm": norm("params", per_layer=True),
        "layer_update_ratio": update_ratio(per_layer=True),
    }
    for trigger, panel in ((often, scalars), (seldom, by_layer)):
        for name, measurement in panel.items():
            scope.add_measurement(name, trigger | at_last_step(), gaps.optional(name, measurement))
    scope.add_measurement("steps_per_second", seldom, steps_per_second())
    scope.add_measurement("system", seldom, _System())
    looks = often | every(alarm_every)
    sample = looks if sees_step is None else looks & sees_step
    scope.add_alarm("loss", alarms.nonfinite(), before=_BEFORE, capture=["layer_grad_norm"], sample=sample)
    return gaps
