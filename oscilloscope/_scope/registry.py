"""Adds and removes a scope's measurements and alarms. Any thread may, and the next plan takes the change up."""

import functools
import operator
import threading

from oscilloscope._reporting.processes import current_process
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.evaluate import Evaluator
from oscilloscope._scope.schedule import Schedule
from oscilloscope._triggers.builtin import every, never
from oscilloscope._triggers.trigger import Trigger
from oscilloscope.alarms._alarm import Alarm
from oscilloscope.alarms._monitor import Monitor

_DEADLOCK = "the processes of this job would run different collectives and wait for each other for ever"


class Registry:
    """Keeps the schedule, the evaluator and the monitor in agreement on what is registered."""

    def __init__(self, schedule: Schedule, evaluator: Evaluator, monitor: Monitor) -> None:
        self._schedule, self._evaluator, self._monitor = schedule, evaluator, monitor
        self._lock = threading.RLock()

    def add_entry(self, entry: Entry, replace: bool) -> None:
        _check_trigger(entry.name, entry.trigger)
        with self._lock:
            entries = self._schedule.entries
            if entry.name in entries and not replace:
                raise ValueError(f"There is a measurement {entry.name!r} already. Pass replace=True to replace it.")
            self._evaluator.forget(entry.name)
            entry.alarm_trigger = _alarm_trigger(entry, self._monitor.alarms)
            self._schedule.entries = {**entries, entry.name: entry}
            self._schedule.changed()

    def remove_entry(self, name: str) -> None:
        """Removes a measurement, and the alarms on it."""
        with self._lock:
            gone = self._schedule.find(name)
            self._schedule.entries = {key: entry for key, entry in self._schedule.entries.items() if entry is not gone}
            self._evaluator.forget(name)
            self._set_alarms([alarm.without(name) for alarm in self._monitor.alarms if alarm.measurement != name])

    def add_alarm(self, alarm: Alarm) -> None:
        _check_alarm(alarm)
        with self._lock:
            self._schedule.find_all(alarm.names)
            self._set_alarms([*self._monitor.alarms, alarm])

    def remove_alarm(self, alarm: Alarm) -> None:
        """Removes the alarm with this very condition. It may since have lost a measurement that it captured."""
        with self._lock:
            self._set_alarms([other for other in self._monitor.alarms if other.condition is not alarm.condition])

    def restart(self) -> None:
        """Resets every trigger, memory and alarm."""
        with self._lock:
            self._schedule.restart()
            self._monitor.set_alarms(self._monitor.alarms, keep_memory=False)

    def check_processes(self) -> None:
        """Refuses what would let the processes of a job run different measurements, and so wait for ever."""
        if self._evaluator.warn and current_process().world_size > 1:
            raise ValueError(f'on_error="warn" is refused: after a failure on one of them, {_DEADLOCK}.')
        for entry in self._schedule.entries.values():
            _check_trigger(entry.name, entry.trigger)
        for alarm in self._monitor.alarms:
            _check_alarm(alarm)

    def _set_alarms(self, alarms: list[Alarm]) -> None:
        self._monitor.set_alarms(alarms)
        for entry in self._schedule.entries.values():
            entry.alarm_trigger = _alarm_trigger(entry, alarms)
        self._schedule.changed()


def _alarm_trigger(entry: Entry, alarms: list[Alarm]) -> Trigger | None:
    """Returns the steps on which the alarms judge a measurement, besides those on which it is due."""
    samples = [alarm.sample for alarm in alarms if entry.name in alarm.names]
    if not samples:
        return None
    if entry.is_rate:
        return never()  # A rate over a step or two is noise, and under scan is not known at all.
    triggers = [sample for sample in samples if sample is not None]
    return every(1) if len(triggers) < len(samples) else functools.reduce(operator.or_, triggers)._fresh()


def _check_trigger(name: str, trigger: Trigger) -> None:
    if trigger.uses_clock and current_process().world_size > 1:
        raise ValueError(
            f"Measurement {name!r}: the trigger {trigger!r} reads the clock. Clocks differ, so {_DEADLOCK}. "
            "Use a trigger on steps, such as every(n)."
        )


def _check_alarm(alarm: Alarm) -> None:
    if alarm.sample is not None:
        _check_trigger(alarm.measurement, alarm.sample)
    if "stop" in alarm.actions and current_process().world_size > 1:
        raise ValueError(
            f'The alarm on {alarm.measurement!r} cannot "stop": each process would notice on a different step, so '
            f'{_DEADLOCK}. Use "warn", or stop on a replicated value in the loop itself.'
        )
