"""The trigger contract, and how triggers combine."""

import abc
import copy
import math
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, Self

Event = Literal["step", "epoch_end", "end"]


class Moment(NamedTuple):
    """What a trigger is asked about.

    Attributes:
        step: The training step.
        event: "step", "epoch_end" or "end".
        time: The scope's clock, in seconds.
    """

    step: int
    event: Event
    time: float


class Trigger(abc.ABC):
    """Decides when a measurement runs. Combine triggers, and plain `step -> bool` functions, with `|`, `&`, `~`.

    A subclass writes `due`. It may be asked ahead of time and more than once, so it changes nothing; state is set
    up in `start` and changed in `fired`. Each registration works on its own shallow copy.

    Attributes:
        events: The events on which it fires. Under `&` with an event trigger, it is asked on that event too.
        uses_clock: Whether the answer depends on anything but step and event. Such a trigger cannot be foreseen,
            and is refused in a job of several processes, which would disagree.
    """

    events: frozenset[Event] = frozenset({"step"})
    uses_clock: bool = True
    # Whether the scope should time the measurement on the device, and tell `_spent`.
    _timed = False
    # Equal for built-in triggers that fire on the same steps, whatever the clock says; None for all others.
    _builtin_schedule: Hashable = None
    # Whether `at_last_step()` is a part of it.
    _wants_last = False

    @abc.abstractmethod
    def due(self, moment: Moment) -> bool:
        """Whether the measurement should run."""

    def start(self) -> None:  # noqa: B027
        """Sets up the state of one registration. Called again when training goes back."""

    def fired(self, moment: Moment) -> None:  # noqa: B027
        """Notes that the measurement's whole trigger was due."""

    def __call__(self, step: int) -> bool:
        """Whether a new registration would fire on this step."""
        return self._fresh()._fires(Moment(int(step), "step", 0.0))

    def __or__(self, other: Callable[[int], bool]) -> "Trigger":
        return _Or(self, as_trigger(other))

    def __ror__(self, other: Callable[[int], bool]) -> "Trigger":
        return _Or(as_trigger(other), self)

    def __and__(self, other: Callable[[int], bool]) -> "Trigger":
        return _And(self, as_trigger(other))

    def __rand__(self, other: Callable[[int], bool]) -> "Trigger":
        return _And(as_trigger(other), self)

    def __invert__(self) -> "Trigger":
        return _Not(self)

    def __bool__(self) -> bool:
        raise TypeError("Combine triggers with |, & and ~. Python's `or`, `and` and `not` would drop one.")

    def _fresh(self) -> Self:
        fresh = copy.copy(self)
        fresh.start()
        return fresh

    def _fires(self, moment: Moment) -> bool:
        return moment.event in self.events and bool(self.due(moment))

    def _fires_last(self, moment: Moment) -> bool:
        """Whether it fires on a step that has turned out to be the last."""
        return False

    def _may_fire(self, step: int) -> bool:
        """Whether it could fire on this step, whatever the clock says."""
        return "step" in self.events and (self.uses_clock or self._fires(Moment(step, "step", 0.0)))

    def _earliest(self, step: int) -> float:
        """A step, `step` or later, before which it cannot fire. Until then it need not be asked."""
        return step if "step" in self.events else math.inf

    def _spent(self, seconds: float, now: float) -> None:  # noqa: B027
        """Notes what the measurement cost."""


class _Function(Trigger):
    uses_clock = False

    def __init__(self, function: Callable[[int], bool]) -> None:
        self._function = function

    def due(self, moment: Moment) -> bool:
        answer = self._function(moment.step)
        if answer is None or isinstance(answer, Trigger):
            raise TypeError(f"A trigger must return True or False, but {self!r} returned {answer!r}.")
        return bool(answer)

    def __repr__(self) -> str:
        return getattr(self._function, "__name__", repr(self._function))


def as_trigger(trigger: Any) -> Trigger:
    if isinstance(trigger, Trigger):
        return trigger
    if not callable(trigger):
        hint = f" For every {trigger} steps, use every({trigger})." if type(trigger) is int else ""
        raise TypeError(f"A trigger must be callable, as step -> bool, not {trigger!r}.{hint}")
    if getattr(trigger, "__module__", None) == "oscilloscope._triggers.builtin":
        raise TypeError(f"The trigger {trigger.__name__} must be called: write {trigger.__name__}(...).")
    return _Function(trigger)


class _Combined(Trigger):
    def __init__(self, *triggers: Trigger) -> None:
        self._triggers = triggers
        self.events = frozenset().union(*(trigger.events for trigger in triggers))
        self.uses_clock = any(trigger.uses_clock for trigger in triggers)
        self._timed = any(trigger._timed for trigger in triggers)
        self._wants_last = any(trigger._wants_last for trigger in triggers)
        keys = [trigger._builtin_schedule for trigger in triggers]
        self._builtin_schedule = None if None in keys else (type(self), *keys)

    def start(self) -> None:
        self._triggers = tuple(trigger._fresh() for trigger in self._triggers)

    def fired(self, moment: Moment) -> None:
        if self._builtin_schedule is None or self._wants_last:  # No other part keeps state.
            for trigger in self._triggers:
                trigger.fired(moment)

    def _spent(self, seconds: float, now: float) -> None:
        for trigger in self._triggers:
            trigger._spent(seconds, now)


class _Or(_Combined):
    def due(self, moment: Moment) -> bool:
        return any(trigger.due(moment) for trigger in self._triggers)

    def _fires(self, moment: Moment) -> bool:
        # Each part keeps to its own events: every(10) | at_end() is not due at the end of an epoch.
        return any(trigger._fires(moment) for trigger in self._triggers)

    def _fires_last(self, moment: Moment) -> bool:
        return any(trigger._fires_last(moment) for trigger in self._triggers)

    def _may_fire(self, step: int) -> bool:
        return any(trigger._may_fire(step) for trigger in self._triggers)

    def _earliest(self, step: int) -> float:
        return min(trigger._earliest(step) for trigger in self._triggers)

    def __repr__(self) -> str:
        return "({!r} | {!r})".format(*self._triggers)


class _And(_Combined):
    def __init__(self, *triggers: Trigger) -> None:
        super().__init__(*triggers)
        if not all("step" in trigger.events for trigger in triggers):
            self.events -= {"step"}

    def due(self, moment: Moment) -> bool:
        return all(trigger.due(moment) for trigger in self._triggers)

    def _fires_last(self, moment: Moment) -> bool:
        parts = (part._fires_last(moment) if part._wants_last else part.due(moment) for part in self._triggers)
        return self._wants_last and all(parts)

    def _may_fire(self, step: int) -> bool:
        return all(trigger._may_fire(step) for trigger in self._triggers)

    def _earliest(self, step: int) -> float:
        return max(trigger._earliest(step) for trigger in self._triggers)

    def __repr__(self) -> str:
        return "({!r} & {!r})".format(*self._triggers)


class _Not(_Combined):
    def __init__(self, trigger: Trigger) -> None:
        super().__init__(trigger)
        self.events = Trigger.events

    def due(self, moment: Moment) -> bool:
        return not self._triggers[0].due(moment)

    def __repr__(self) -> str:
        return f"~{self._triggers[0]!r}"
