"""The definition of an alarm, and of its condition."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from oscilloscope._triggers.trigger import Trigger, as_trigger
from oscilloscope._util.checks import as_real, did_you_mean
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.steps import as_step
from oscilloscope.arrays._types import HostArray

# What is wrong in a value, by the ending of its name: "" for the whole, "/2" for an entry, "/max" of a histogram.
Faults = dict[str, Value]
Action = str | Callable[[dict[str, Value]], object]

_ACTIONS = ("warn", "stop")
_DEFAULT_AFTER = 5
_DEFAULT_MEMORY = 4 * 2**30
# The most entries of an array that are told apart, each with a name and a memory of its own.
MAX_ENTRIES = 4096


class Detector:
    """Judges one series, sample by sample: `detect(step, value)` gives its faults. One with memory can save that."""

    def __init__(self, detect: Callable[[int, Value], Faults]) -> None:
        self.detect = detect

    def save(self) -> dict[str, Value]:
        return {}

    def load(self, saved: dict[str, Value]) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Condition:
    """When an alarm fires. `start` makes a detector for one series.

    Attributes:
        why_never: Why the condition can never hold for a value like this one, or None. The value may be on a device.
    """

    name: str
    start: Callable[[], Detector]
    why_never: Callable[[Value], str | None] = lambda value: None


def entries_of(array: HostArray, chosen: HostArray | bool = True) -> Faults:
    """Returns the first of the entries that a mask chooses, each under its index as the ending of a name."""
    places = np.flatnonzero(np.broadcast_to(chosen, array.shape))[:MAX_ENTRIES]
    indices = zip(*(axis.tolist() for axis in np.unravel_index(places, array.shape)), strict=True)
    return {"/" + "/".join(map(str, index)): x for index, x in zip(indices, array.flat[places].tolist(), strict=True)}


def faults_of(value: Value, holds: object) -> Faults:
    """Returns the wrong parts of a value. `holds` is one bool for the whole value, or one for each entry."""
    if not isinstance(holds, np.ndarray) or not holds.ndim:
        return {"": value} if holds else {}
    if not holds.any():
        return {}
    return entries_of(value, holds) if np.shape(value) == holds.shape else {"": value}


@dataclasses.dataclass(frozen=True, eq=False)
class Alarm:
    measurement: str
    condition: Condition
    before: int
    after: int
    capture: tuple[str, ...]
    actions: tuple[Action, ...]
    sample: Trigger | None
    # The bytes that it may keep for a replay, or 0 if it wants none.
    replay_memory: int = 0
    # Whether it leaves the event and the warning to any other alarm with the same event.
    is_fallback: bool = False

    @property
    def event(self) -> str:
        return f"alarm/{self.measurement}/{self.condition.name}"

    @property
    def names(self) -> tuple[str, ...]:
        return (self.measurement, *self.capture)

    @property
    def label(self) -> str:
        return f"The {self.condition.name} alarm on {self.measurement!r}"

    def without(self, name: str) -> "Alarm":
        """Returns the alarm without one of the measurements that it captures."""
        if name not in self.capture:
            return self
        return dataclasses.replace(self, capture=tuple(other for other in self.capture if other != name))


def define_alarm(
    name: str,
    condition: object,
    before: int,
    after: int | None,
    capture: Iterable[str],
    action: Action | Iterable[Action],
    sample: Callable[[int], bool] | None,
    replay: bool = False,
    replay_memory: float | None = None,
) -> Alarm:
    if isinstance(capture, str):
        raise TypeError(f"capture must be a list of names, not a string: write [{capture!r}].")
    actions = (action,) if isinstance(action, str) or callable(action) else tuple(action)
    for one in actions:
        if not callable(one) and one not in _ACTIONS:
            raise ValueError(f"The alarm on {name!r} has the unknown action {one!r}. {did_you_mean(one, _ACTIONS)}")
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
        None if sample is None else as_trigger(sample),
        _as_memory(condition, replay, replay_memory),
    )


def _as_memory(condition: object, replay: bool, memory: float | None) -> int:
    if not isinstance(replay, bool):
        raise TypeError(f"replay must be True or False, not {replay!r}. Its memory is given as replay_memory=.")
    if not replay:
        if memory is not None:
            raise ValueError("replay_memory has no effect without replay=True.")
        return 0
    if isinstance(condition, Condition) and condition.name == "plateau":
        raise ValueError("A plateau has no bad step to replay. Leave replay off for this alarm.")
    return _DEFAULT_MEMORY if memory is None else int(as_real(memory, "replay_memory, in bytes,", above=1))


def _as_condition(name: str, condition: object) -> Condition:
    if isinstance(condition, Condition):
        return condition
    if not callable(condition):
        raise TypeError(f"The alarm on {name!r} needs a condition or a function value -> bool, not {condition!r}.")
    label = getattr(condition, "__name__", "")
    if getattr(condition, "__module__", None) == "oscilloscope.alarms._conditions":
        raise TypeError(f"The condition {label} must be called: write {label}(...).")

    def detect(step: int, value: Value) -> Faults:
        return faults_of(value, condition(value))

    return Condition(label if label.isidentifier() else "condition", lambda: Detector(detect))
