"""The built-in triggers."""

import bisect
import math
from collections.abc import Callable

from oscilloscope._triggers.trigger import Event, Moment, Trigger
from oscilloscope._util.checks import as_real
from oscilloscope._values.steps import MAX_STEP, as_count, as_step


class OnSteps(Trigger):
    """Fires on a fixed set of steps, given as a function from a step to the first of them at or after it."""

    uses_clock = False

    def __init__(self, label: str, next_from: Callable[[int], float]) -> None:
        self._label = self._builtin_schedule = label
        self._next_from = next_from

    def due(self, moment: Moment) -> bool:
        return self._next_from(moment.step) == moment.step

    def _fires(self, moment: Moment) -> bool:
        return moment.event == "step" and self._next_from(moment.step) == moment.step

    def _earliest(self, step: int) -> float:
        return self._next_from(step)

    def __repr__(self) -> str:
        return self._label


def every(n: int, offset: int = 0) -> Trigger:
    """Fires on steps `offset`, `offset + n`, `offset + 2n` and so on.

    Examples:
        >>> trigger = osc.every(4) | osc.at(1)
        >>> [step for step in range(1, 10) if trigger(step)]
        [1, 4, 8]
    """
    n, offset = as_count(n, "interval of every()"), as_step(offset, "offset of every()")
    label = f"every({n}, offset={offset})" if offset else f"every({n})"
    return OnSteps(label, lambda step: offset if step <= offset else step + (offset - step) % n)


def _among(label: str, steps: list[int]) -> Trigger:
    bounds = [*sorted(steps), math.inf]
    return OnSteps(label, lambda step: bounds[bisect.bisect_left(bounds, step)])


def at(*steps: int) -> Trigger:
    """Fires on exactly these steps."""
    if not steps:
        raise ValueError("at() needs at least one step. For a measurement that is only forced, use never().")
    checked = [as_step(step, "step given to at()") for step in steps]
    return _among(f"at({', '.join(map(str, checked))})", checked)


def between(start: int, stop: int | None = None) -> Trigger:
    """Fires on each step from `start` up to but not including `stop`, like `range`. None is no end."""
    start = as_step(start, "start of between()")
    end = math.inf if stop is None else as_step(stop, "stop of between()")
    if end <= start:
        raise ValueError(f"between({start}, {stop}) holds no step: stop is excluded, and must exceed start.")
    return OnSteps(f"between({start}, {stop})", lambda step: max(step, start) if step < end else math.inf)


def log_spaced(per_decade: int = 10, *, start: int = 1) -> Trigger:
    """Fires on steps `round(start * 10 ** (k / per_decade))` for k = 0, 1, 2 and so on: evenly on a log axis."""
    per_decade, start = (
        as_count(per_decade, "per_decade of log_spaced()"),
        as_count(start, "start of log_spaced()"),
    )

    def point(k: int) -> int:
        return round(start * math.pow(10, k / per_decade))

    indices = range(per_decade * (len(str(MAX_STEP)) + 1))
    return OnSteps(
        f"log_spaced({per_decade}, start={start})",
        lambda step: point(bisect.bisect_left(indices, step, key=point)),
    )


class _OnEvent(Trigger):
    uses_clock = False

    def __init__(self, label: str, *events: Event) -> None:
        self._label = self._builtin_schedule = label
        self.events = frozenset(events)

    def due(self, moment: Moment) -> bool:
        return moment.event in self.events

    def __repr__(self) -> str:
        return self._label


def never() -> Trigger:
    """Never fires: the measurement runs only when forced by name, or sampled for an alarm."""
    return _OnEvent("never()")


def epoch_end() -> Trigger:
    """Fires in `MetricCallback.end_epoch`."""
    return _OnEvent("epoch_end()", "epoch_end")


def at_end() -> Trigger:
    """Fires in `MetricCallback.finish`."""
    return _OnEvent("at_end()", "end")


class _LastStep(Trigger):
    # It has no event, so that no adapter keeps state on every step for its sake.
    events = frozenset()
    uses_clock = False
    _wants_last = True
    _builtin_schedule = "at_last_step()"

    def start(self) -> None:
        self._recorded: int | None = None

    def due(self, moment: Moment) -> bool:
        return False

    def fired(self, moment: Moment) -> None:
        self._recorded = moment.step

    def _fires_last(self, moment: Moment) -> bool:
        return moment.step != self._recorded

    def __repr__(self) -> str:
        return "at_last_step()"


def at_last_step() -> Trigger:
    """Completes a curve: fires in `MetricCallback.finish`, unless the measurement was due on the last step anyway.

    Unlike `at_end`, it adds to a trigger such as `every` without making a loop keep more than scalars. The measurement
    gets what is left of the last step. If it fails for that or any other reason, `finish` warns and does not raise.
    """
    return _LastStep()


class _EverySeconds(Trigger):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def start(self) -> None:
        self._last = -math.inf

    def due(self, moment: Moment) -> bool:
        return moment.time - self._last >= self._seconds

    def fired(self, moment: Moment) -> None:
        self._last = moment.time

    def __repr__(self) -> str:
        return f"every_seconds({self._seconds:g})"


def every_seconds(seconds: float) -> Trigger:
    """Fires on the first step, and then on the first step that comes `seconds` after the measurement last ran."""
    return _EverySeconds(as_real(seconds, "interval of every_seconds()", above=0))


class _Budget(Trigger):
    _timed = True

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction

    def start(self) -> None:
        self._not_before = -math.inf
        self._warm = False

    def due(self, moment: Moment) -> bool:
        return moment.time >= self._not_before

    def _spent(self, seconds: float, now: float) -> None:
        # The first run may compile in ways that cannot be seen from here, so it is free.
        if self._warm:
            self._not_before = now + seconds * (1 / self._fraction - 1)
        self._warm = True

    def __repr__(self) -> str:
        return f"budget({self._fraction:g})"


def budget(fraction: float) -> Trigger:
    """Fires as often as lets the measurement take `fraction` of the wall time.

    A run that took t seconds is followed by a pause of t * (1 / fraction - 1). To learn t, the training thread
    waits for the device before and after that run. The first run, and compilation, are not counted.
    """
    if as_real(fraction, "fraction of budget()", above=0) >= 1:
        raise ValueError(f"budget() takes a share of the time below 1, such as 0.02 for 2%, not {fraction}.")
    return _Budget(float(fraction))
