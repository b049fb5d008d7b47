"""The alarms that `auto` adds."""

import dataclasses
import math

from oscilloscope import alarms
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._triggers.builtin import never
from oscilloscope._triggers.trigger import Trigger
from oscilloscope.alarms._alarm import Alarm, define_alarm

# How many samples from before a fault are stored.
_BEFORE = 20
_CAPTURED = ("loss", "learning_rate", "outputs", "layer_grad_norm")


class NonfiniteAlarms:
    """Watches the loss, or for as long as the loop has given none, the gradients; and the weights.

    Some ReLU kernels turn a NaN into zero, and the loss of a model with ruined weights then stays finite.
    """

    def __init__(self, scope: MetricCallback, sample: Trigger) -> None:
        self._scope, self._sample = scope, sample
        self._armed: Alarm | None = None
        self._on_weights: Alarm | None = None
        self._has_fired = False

    def arm(self, has_loss: bool) -> str:
        """Puts the alarm on the loss, or else on the gradients. Returns what to add to a warning of that."""
        name, registry = "loss" if has_loss else "layer_grad_norm", self._scope._engine.registry
        if (self._armed is None or self._armed.measurement != name) and name in self._scope.measurements:
            if self._armed is not None:
                registry.remove_alarm(self._armed)
            capture = [x for x in _CAPTURED if x != name and x in self._scope.measurements]
            actions = ("warn", self._note_fired)
            alarm = define_alarm(name, alarms.nonfinite(), _BEFORE, None, capture, actions, self._sample)
            self._armed = dataclasses.replace(alarm, is_fallback=True)
            registry.add_alarm(self._armed)
            if self._on_weights is not None:  # It is to be judged second.
                self.arm_weights(False)
                self.arm_weights(True)
        return "" if has_loss else " The alarm watches the gradients instead."

    def arm_weights(self, has_weights: bool) -> str:
        """Adds or removes the alarm on the weights' norm. It has nothing to add to a warning."""

        def nonfinite(norm: object) -> bool:
            is_nan = isinstance(norm, float) and math.isnan(norm)  # A weight that serves as a mask may be infinite.
            # One fault needs only one alarm, but once the weights are sound, as after a rewind, the next is another.
            self._has_fired &= is_nan
            return is_nan and not self._has_fired

        registry = self._scope._engine.registry
        if has_weights and self._on_weights is None and "param_norm" in self._scope.measurements:
            self._on_weights = define_alarm("param_norm", nonfinite, 0, None, (), "warn", never())
            registry.add_alarm(self._on_weights)
        elif not has_weights and self._on_weights is not None:
            registry.remove_alarm(self._on_weights)
            self._on_weights = None
        return ""

    def _note_fired(self, event: object) -> None:
        self._has_fired = True
