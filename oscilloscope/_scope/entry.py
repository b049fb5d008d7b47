"""A measurement as one scope holds it."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

from oscilloscope._scope.measurement import Stateful
from oscilloscope._scope.state import State
from oscilloscope._triggers.builtin import every, never
from oscilloscope._triggers.trigger import Trigger, as_trigger

# How many steps ahead a `Stateful` is asked which it wants.
_LOOKAHEAD = 1024
_NO_STEPS = (0, -1)
_EVERY_STEP, _NEVER = every(1)._builtin_schedule, never()._builtin_schedule
Promise = Literal["scalars", "seldom"]


class Entry:
    """A measurement's definition, and all about it that changes as training runs.

    Attributes:
        sample: Its function of the state, or a `Stateful`'s `sample`.
        compiled: Whether `sample` may be traced.
        is_own: Whether it is the library's own, and so is known to give the same whether or not it is traced.
        is_pure: Whether it is that, or a built-in that calls none of the user's code.
        promise: What the library may know of its own: that it reads only a step's scalars, or is seldom due.
        alarm_trigger: The steps on which alarms judge it, besides the due ones. None if no alarm names it.
        memory: A `Stateful`'s memory, under None or under each member of a population.
    """

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        self.compiled: bool = spec["compiled"]
        function = spec["function"]
        self.is_own = getattr(function, "_is_own", False) is True
        self.is_pure = self.compiled and (self.is_own or getattr(function, "_pure", None) is function)
        self.stateful = function if isinstance(function, Stateful) else None
        self.sample: Callable[[State], object] = function if self.stateful is None else self.stateful.sample
        self.is_rate = self.stateful is not None and self.stateful.timed
        self.times_each_step = getattr(function, "_times_each_step", False) is True
        self.promise: Promise | None = getattr(function, "_promise", None)
        self.alarm_trigger: Trigger | None = None
        self.restart()

    def restart(self) -> None:
        """Resets its triggers and its memory."""
        self.trigger = as_trigger(self.spec["trigger"])._fresh()
        self.alarm_trigger = None if (alarm := self.alarm_trigger) is None else alarm._fresh()
        self.memory: dict[str | None, object] = {}
        self.sampled_step: int | None = None
        self.needs_first_sample = self.is_rate or (self.stateful is not None and self.stateful.samples_first)
        self.forget_next_step()

    def forget_next_step(self) -> None:
        # A step, and the next step as seen from there.
        self._asleep: tuple[int, float] = _NO_STEPS

    def next_step(self, step: int) -> float:
        """Returns a step, `step` or later, before which it has nothing to do."""
        if self.needs_first_sample:
            return step
        if not self._asleep[0] <= step <= self._asleep[1]:
            read = self.next_read(step)
            asks = self.stateful is not None and not self.stateful._wants_none
            self._asleep = (step, self._next_wanted(step, read) if asks else read)
        return self._asleep[1]

    def next_read(self, step: int) -> float:
        """Returns a step, `step` or later, before which it is neither due nor judged."""
        due, alarm = self.trigger._earliest(step), self.alarm_trigger
        return due if alarm is None else min(due, alarm._earliest(step))

    def next_change(self, step: int) -> float:
        """Returns a step after `step` before which it is due, and judged, exactly if it is on `step`."""
        if self.stateful is not None:
            return step + 1 if self.next_step(step) <= step else self.next_step(step)
        changes = math.inf
        for trigger in (self.trigger, self.alarm_trigger):
            if trigger is not None and trigger._builtin_schedule != _EVERY_STEP:
                changes = min(changes, max(step + 1, trigger._earliest(step)))
        return changes

    def wants(self, step: int) -> bool:
        """Whether a `Stateful` asks to sample this step."""
        return self.stateful is not None and self.stateful.wants(step, self._may_be_read)

    def _may_be_read(self, step: int) -> bool:
        alarm = self.alarm_trigger
        return self.trigger._may_fire(step) or (alarm is not None and alarm._may_fire(step))

    def _next_wanted(self, first: int, read: float) -> int:
        assert self.stateful is not None
        step, wants, may_be_read = first, self.stateful.wants, self._may_be_read
        try:
            for step in range(first, int(min(read, first + _LOOKAHEAD)) + 1):
                if wants(step, may_be_read):
                    break
        except Exception:  # It is asked again on that step, where its error belongs.
            return step
        return step

    @property
    def schedule_key(self) -> Hashable:
        """Equal for entries that are certainly due, and judged, on the same steps."""
        alarm = self.alarm_trigger
        keys = (self.trigger._builtin_schedule, "" if alarm is None else alarm._builtin_schedule)
        return self if self.stateful is not None or None in keys else keys

    @property
    def runs_on_every_step(self) -> bool:
        """Whether it has no memory, and is certainly due or judged on every step."""
        triggers = [x for x in (self.trigger, self.alarm_trigger) if x is not None]
        return self.stateful is None and any(x._builtin_schedule == _EVERY_STEP for x in triggers)

    @property
    def run_key(self) -> Hashable:
        """Equal for entries that certainly run on the same steps, whatever for."""
        trigger, alarm = self.trigger, self.alarm_trigger
        if self.runs_on_every_step:
            return _EVERY_STEP
        if self.stateful is None and (alarm is None or alarm._builtin_schedule == _NEVER):
            if trigger._builtin_schedule is not None:
                return trigger._builtin_schedule, ""
            if not trigger.uses_clock:
                return id(self.spec["trigger"])
        return self.schedule_key

    def changes_by_running(self, due: bool, judged: bool) -> bool:
        """Whether it has memory, or a trigger that fires and keeps state."""
        firing = [self.trigger] * due + [self.alarm_trigger] * judged
        return self.stateful is not None or any(
            x is not None and (x._builtin_schedule is None or x._wants_last) for x in firing
        )

    @property
    def can_run_in_step(self) -> bool:
        """Whether it is worth tracing into a compiled step. One under `budget()` must run alone, to be timed."""
        runs_on_steps = "step" in self.trigger.events or self.stateful is not None or self.alarm_trigger is not None
        return self.compiled and runs_on_steps and not self.trigger._timed

    @property
    def fires_on_events(self) -> bool:
        """Whether it may be asked for after a step on which it was not due, as at the end of an epoch."""
        return self.trigger.events != {"step"}

    @property
    def fires_on_last_step(self) -> bool:
        return self.trigger._wants_last
