"""Judges sampled values against the alarms, and stores what surrounded a fault. It runs off the training thread."""

import collections
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from oscilloscope._reporting.reporter import Reporter
from oscilloscope._reporting.shutdown import register_worker
from oscilloscope._util.failures import Failures
from oscilloscope._util.logging import logging
from oscilloscope._util.worker import Worker
from oscilloscope._values.snapshot import Snapshot
from oscilloscope._values.storable import Point
from oscilloscope.alarms._alarm import MAX_ENTRIES, Alarm, Detector, entries_of
from oscilloscope.alarms._blame import first_wrong
from oscilloscope.alarms._checks import AlarmChecks

# How many samples may wait to be judged, which bounds how late an alarm acts.
MAX_LAG = 128
# A series that was wrong cannot fire until this many samples in a row were healthy, or `before` if that is more.
_MIN_CALM = 50
_MAX_LISTED = 20


@dataclasses.dataclass(slots=True)
class _Row:
    """The samples of one step, and the measurements among them that are in the store."""

    step: int
    time: float
    points: list[Point]
    stored: set[str]


class _Watch:
    """One alarm's memory."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self.ring: collections.deque[_Row] = collections.deque(maxlen=alarm.before + 1)
        self.detectors: dict[str, Detector] = collections.defaultdict(alarm.condition.start)
        self.samples = 0
        self.quiet_until = 0
        self.last_wrong: dict[str, int] = {}
        self.still_to_store = 0


class Monitor:
    def __init__(self, reporter: Reporter, stop: Callable[[], None], checks: AlarmChecks) -> None:
        self.worker = Worker(MAX_LAG, register_worker)
        self.failures = Failures()
        self._watches: list[_Watch] = []
        self._reporter = reporter
        self._stop = stop
        self._checks = checks
        self._judging_thread: int | None = None

    def is_judging_here(self) -> bool:
        """Whether the caller is an alarm's condition or action."""
        return self._judging_thread == threading.get_ident()

    @property
    def alarms(self) -> list[Alarm]:
        return [watch.alarm for watch in self._watches]

    def set_alarms(self, alarms: list[Alarm], keep_memory: bool = True) -> None:
        """Holds for the samples that are submitted from now on."""
        kept = {watch.alarm: watch for watch in self._watches if keep_memory}
        self._watches = [kept.get(alarm) or _Watch(alarm) for alarm in alarms]

    def rearm(self) -> None:
        """Lets a fault that lasts fire again."""
        for watch in self._watches:
            watch.quiet_until, watch.last_wrong = 0, {}

    def submit(self, step: int, points: list[Point], stored: set[str]) -> None:
        watches = self._watches

        def see(values: Snapshot) -> None:
            self._see(watches, _Row(step, values.time, values.host_points(), stored))

        self.worker.submit(see, Snapshot(points))

    def _see(self, watches: list[_Watch], row: _Row) -> None:
        self._judging_thread = threading.get_ident()
        try:
            for watch in watches:
                try:
                    self._judge(watch, row)
                except Exception as error:
                    self.failures.add(watch.alarm.label, error)
        finally:
            self._judging_thread = None

    def _judge(self, watch: _Watch, row: _Row) -> None:
        alarm = watch.alarm
        own = [point for point in row.points if point[1][0] == alarm.measurement]
        if not own:
            return
        # A step comes again when it is forced or finished, which must not shorten the ring.
        if watch.ring and watch.ring[-1].step == row.step:
            earlier = watch.ring.pop()
            names = {keys[0] for _, keys, _ in row.points}
            row.points = row.points + [point for point in earlier.points if point[1][0] not in names]
            row.stored |= earlier.stored
        elif watch.still_to_store:
            watch.still_to_store -= 1
            self._store(alarm, row)
        watch.ring.append(row)
        wrong = self._faults(watch, row.step, own)
        watch.samples += 1
        if wrong:
            now, calm = watch.samples, max(_MIN_CALM, alarm.before)
            fresh = {name: value for name, value in wrong.items() if now - watch.last_wrong.get(name, -calm) > calm}
            watch.last_wrong |= dict.fromkeys(wrong, now)
            # A fault that spreads from layer to layer is still one fault.
            if fresh and now > watch.quiet_until:
                watch.quiet_until = now + calm
                self._fire(watch, row.step, fresh)

    def _faults(self, watch: _Watch, step: int, points: list[Point]) -> dict[str, Any]:
        """The wrong values by name. A series that cannot be judged keeps no other from it."""
        alarm, wrong, judged = watch.alarm, {}, False
        for name, _, value in points:
            try:
                for ending, found in watch.detectors[name](step, value).items():
                    wrong[name + ending] = found
                judged = True
            except Exception as error:
                if (why := alarm.condition.objection(value)) is None:
                    why = f"its condition failed with {error!r}."
                    self.failures.add(alarm.label, error)
                self._checks.cannot_fire(alarm, step, why, series=name if len(points) > 1 else None)
        if judged:
            self._checks.judged(alarm)
        return wrong

    def _store(self, alarm: Alarm, row: _Row) -> None:
        names = set(alarm.names) - row.stored
        if points := [point for point in row.points if point[1][0] in names]:
            row.stored |= {keys[0] for _, keys, _ in points}
            self._reporter.report_all(row.step, Snapshot(points, row.time))

    def _fire(self, watch: _Watch, step: int, wrong: dict[str, Any]) -> None:
        alarm = watch.alarm
        if "stop" in alarm.actions:
            self._stop()
        for row in watch.ring:
            self._store(alarm, row)
        watch.still_to_store = alarm.after
        details = _details(watch, wrong)
        name = f"alarm/{alarm.measurement}/{alarm.condition.name}"
        self._reporter.report_event(step, name, details)
        if "warn" in alarm.actions or "stop" in alarm.actions:
            layers = f" First wrong, at step {details['first_step']}: {details['layers']}." if details["layers"] else ""
            ending = " Training will stop." if "stop" in alarm.actions else ""
            logging.warning("%r at step %d: %s.%s%s", name, step, details["values"], layers, ending)
        for action in filter(callable, alarm.actions):
            try:
                action({"step": step, "name": name, "details": details})
            except Exception as error:
                self.failures.add(f"The action {action!r} of {name!r}", error)


def _details(watch: _Watch, wrong: dict[str, Any]) -> dict[str, Any]:
    alarm, step = watch.alarm, watch.ring[-1].step
    layers = collections.defaultdict(list)
    for row in watch.ring:
        for name, keys, value in row.points:
            if keys[0] not in alarm.names:
                continue
            if isinstance(value, np.ndarray) and value.size <= MAX_ENTRIES:
                for ending, entry in entries_of(value).items():
                    layers[name + ending].append((row.step, float(entry)))
            elif len(keys) > 1 and isinstance(value, int | float):
                layers[name].append((row.step, float(value)))
    first_step, first_layers = first_wrong(layers)
    first_layers = first_layers or [name for name in wrong if name != alarm.measurement]
    return {
        "measurement": alarm.measurement,
        "condition": alarm.condition.name,
        "values": {
            name: value if isinstance(value, int | float | str) else None
            for name, value in list(wrong.items())[:_MAX_LISTED]
        },
        "first_step": step if first_step is None else first_step,
        "layers": first_layers[:_MAX_LISTED],
        "captured_from": watch.ring[0].step,
    }
