"""Notices that an alarm cannot fire, and says so with the reason."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Protocol

from oscilloscope._reporting.reporter import Reporter
from oscilloscope._triggers.trigger import Trigger
from oscilloscope._util.logging import logging
from oscilloscope._values.snapshot import Snapshot
from oscilloscope.alarms._alarm import Alarm

# A measurement with memory, such as a rate, may need this many samples for its first value.
_WARM_UP = 3
# One that has given values may skip some steps. After this many samples in a row, it has stopped.
_MAX_GAP = 50


class Scheduled(Protocol):
    """When a measurement runs: `trigger` says when it is due, and `alarm_trigger` when alarms sample it besides."""

    trigger: Trigger
    alarm_trigger: Trigger | None
    is_rate: bool

    def next_read(self, step: int) -> float: ...


@dataclasses.dataclass(slots=True)
class _Status:
    """What is known of one alarm. `logged` has the series that it was said not to cover, and None for all of them."""

    triggers_checked: bool = False
    had_value: bool = False
    judged: bool = False
    misses: int = 0
    logged: set[str | None] = dataclasses.field(default_factory=set)


class AlarmChecks:
    """Logs an error, once, for each alarm that cannot fire. If the alarm was to stop training, it stores an event too.

    It does not raise: the loop is sound, and the value may yet come.
    """

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._statuses: dict[Alarm, _Status] = {}

    def set_alarms(self, alarms: list[Alarm]) -> None:
        self._statuses = {alarm: self._statuses.get(alarm) or _Status() for alarm in alarms}

    def check_triggers(self, entries: Mapping[str, Scheduled], step: int) -> None:
        """Checks that each new alarm will get samples from `step` on."""
        for alarm, status in self._statuses.items():
            if (
                status.triggers_checked
                or (entry := entries.get(alarm.measurement)) is None
                or entry.alarm_trigger is None
            ):
                continue
            status.triggers_checked = True
            events = entry.trigger.events | entry.alarm_trigger.events
            at_end = "end" in events or entry.trigger._wants_last
            sample = "a rate is judged only when due" if entry.is_rate else f"it samples {entry.alarm_trigger!r}"
            if entry.next_read(step) < math.inf or "epoch_end" in events or (at_end and "stop" not in alarm.actions):
                if entry.is_rate and alarm.sample is not None and alarm.sample._earliest(step) < math.inf:
                    logging.warning("%s ignores sample=%r: %s.", alarm.label, alarm.sample, sample)
            else:
                why = f"{sample}, and the measurement is due {entry.trigger!r}, which leaves no step of training."
                self.cannot_fire(alarm, step, f"{why} Only values that are forced by name will be judged.")

    def note_value(self, name: str, step: int, snapshot: Snapshot) -> None:
        """Notes a sample of a measurement. The first is checked here, since it may be judged many steps later."""
        for alarm, status in self._statuses.items():
            if alarm.measurement == name:
                status.misses = 0
                if not status.had_value:
                    status.had_value = True
                    values = snapshot.only({name}).examples()
                    if all(reasons := [alarm.condition.why_never(value) for value in values]):
                        self.cannot_fire(alarm, step, str(reasons[0]))

    def note_no_value(self, name: str, step: int, why: str, may_be_warming_up: bool) -> None:
        """Notes that a measurement was sampled and gave nothing."""
        for alarm, status in self._statuses.items():
            if alarm.measurement == name:
                status.misses += 1
                if status.misses >= (_MAX_GAP if status.had_value else _WARM_UP if may_be_warming_up else 1):
                    self.cannot_fire(alarm, step, why)

    def note_judged(self, alarm: Alarm) -> None:
        if (status := self._statuses.get(alarm)) is not None:
            status.judged = True

    def cannot_fire(self, alarm: Alarm, step: int, why: str, series: str | None = None) -> None:
        """Logs that the alarm cannot judge one series of its measurement, or any."""
        status = self._statuses.get(alarm)
        if status is None or series in status.logged or None in status.logged:
            return
        status.logged.add(series)
        where = "" if series is None else f" on {series!r}"
        logging.error("%s cannot fire%s, as of step %d: %s", alarm.label, where, step, why)
        if "stop" in alarm.actions and series is None:
            self._reporter.report_event(step, f"cannot_fire/{alarm.measurement}/{alarm.condition.name}", {"why": why})

    def summarize(self) -> None:
        """Names the alarms that judged nothing, for whatever reason: no trigger can be asked if it will ever fire."""
        for alarm, status in self._statuses.items():
            if not status.judged:
                logging.warning("%s judged no value, so it could not have fired.", alarm.label)
