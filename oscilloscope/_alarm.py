"""What an alarm is."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from oscilloscope._checks import as_step, suggestion
from oscilloscope._trigger import Trigger, as_trigger
from oscilloscope._triggers import every

# Judges one series, sample by sample: (step, value) -> whether the condition holds.
Detector = Callable[[int, Any], bool]
Action = str | Callable[[dict[str, Any]], object]

_ACTIONS = ("warn", "stop")
_DEFAULT_AFTER = 5


@dataclasses.dataclass(frozen=True)
class Condition:
    """A named way to make a fresh detector."""

    name: str
    start: Callable[[], Detector]


@dataclasses.dataclass(frozen=True, eq=False)
class Alarm:
    measurement: str
    condition: Condition
    before: int
    after: int
    capture: tuple[str, ...]
    actions: tuple[Action, ...]
    sample: Trigger

    @property
    def names(self) -> tuple[str, ...]:
        return (self.measurement, *self.capture)


def define_alarm(
    name: str,
    condition: Any,
    before: int,
    after: int | None,
    capture: Iterable[str],
    action: Action | Iterable[Action],
    sample: Callable[[int], bool] | None,
) -> Alarm:
    if isinstance(capture, str):
        raise TypeError(f"capture must be a list of names, not a string: write [{capture!r}].")
    actions = (action,) if isinstance(action, str) or callable(action) else tuple(action)
    for one in actions:
        if not callable(one) and one not in _ACTIONS:
            raise ValueError(f"The alarm on {name!r} has the unknown action {one!r}. {suggestion(one, _ACTIONS)}")
    before = as_step(before, "number of steps before")
    if after is None:
        after = _DEFAULT_AFTER if before else 0
    return Alarm(
        name,
        _as_condition(name, condition),
        before,
        as_step(after, "number of steps after"),
        tuple(capture),
        actions,
        every(1) if sample is None else as_trigger(sample),
    )


def _as_condition(name: str, condition: Any) -> Condition:
    if isinstance(condition, Condition):
        return condition
    if not callable(condition):
        raise TypeError(f"The alarm on {name!r} needs a condition or a function value -> bool, not {condition!r}.")
    label = getattr(condition, "__name__", "")
    if getattr(condition, "__module__", None) == "oscilloscope.alarms":
        raise TypeError(f"The condition {label} must be called: write {label}(...).")
    return Condition(label if label.isidentifier() else "condition", lambda: lambda step, value: bool(condition(value)))
