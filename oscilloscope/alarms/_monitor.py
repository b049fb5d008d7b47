"""Judges sampled values against the alarms, and stores what surrounded a fault. It runs off the training thread."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from oscilloscope._reporting.reporter import Reporter
from oscilloscope._reporting.shutdown import register_worker
from oscilloscope._util.failures import Failures
from oscilloscope._util.logging import logging
from oscilloscope._util.worker import Worker
from oscilloscope._values.block import Block, Row
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.points import Point
from oscilloscope._values.snapshot import Snapshot
from oscilloscope.alarms._alarm import MAX_ENTRIES, Alarm, Detector, entries_of
from oscilloscope.alarms._blame import first_wrong
from oscilloscope.alarms._checks import AlarmChecks
from oscilloscope.arrays import Array

# How many samples may wait to be judged, which bounds how late an alarm acts.
MAX_LAG = 128
# A series that was wrong cannot fire until this many samples in a row were healthy, or `before` if that is more.
_MIN_CALM = 50
_MAX_LISTED = 20


@dataclasses.dataclass(slots=True)
class _Sample:
    """The points of one step, and the measurements among them that are in the store."""

    step: int
    time: float
    points: list[Point]
    stored: frozenset[str]


class _History:
    """What one alarm remembers of its samples."""

    def __init__(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self.recent: collections.deque[_Sample] = collections.deque(maxlen=alarm.before + 1)
        self.detectors: dict[str, Detector] = collections.defaultdict(alarm.condition.start)
        self.samples = 0
        self.quiet_until = 0
        self.last_wrong: dict[str, int] = {}
        self.still_to_store = 0

    def save(self) -> dict[str, Value]:
        return {
            "recent": [(x.step, x.time, x.points, sorted(x.stored)) for x in self.recent],
            "detectors": {name: detector.save() for name, detector in self.detectors.items()},
            "counts": (self.samples, self.quiet_until, self.still_to_store, self.last_wrong),
        }

    def load(self, saved: dict[str, Value]) -> None:
        self.recent.extend(_Sample(step, at, points, frozenset(stored)) for step, at, points, stored in saved["recent"])
        for name, memory in saved["detectors"].items():
            self.detectors[name].load(memory)
        self.samples, self.quiet_until, self.still_to_store, self.last_wrong = saved["counts"]


class Replays(Protocol):
    def arm(self, alarms: Sequence[Alarm]) -> None: ...

    def note_sample(self, alarm: Alarm, step: int, points: list[Point], wrong: Mapping[str, Value]) -> None: ...


class Monitor:
    """Queues samples and judges them.

    Args:
        stop: Is called when an alarm asks training to stop.
        replays: Is told of the alarms, and of the samples of those that want a replay.
    """

    def __init__(self, reporter: Reporter, stop: Callable[[], None], replays: Replays) -> None:
        self.checks = AlarmChecks(reporter)
        self._replays = replays
        self._worker = Worker(MAX_LAG, register_worker)
        self._failures = Failures()
        self._histories: list[_History] = []
        self._reporter = reporter
        self._stop = stop
        self._judging_thread: int | None = None

    def is_judging_here(self) -> bool:
        """Whether the caller is an alarm's condition or action."""
        return self._judging_thread == threading.get_ident()

    @property
    def alarms(self) -> list[Alarm]:
        return [history.alarm for history in self._histories]

    def set_alarms(self, alarms: list[Alarm], keep_memory: bool = True) -> None:
        """Arms exactly these alarms, for the samples that are submitted from now on."""
        self.checks.set_alarms(alarms)
        self._replays.arm(alarms)
        kept = {history.alarm: history for history in self._histories if keep_memory}
        self._histories = [kept.get(alarm) or _History(alarm) for alarm in alarms]

    def save(self) -> dict[str, Value]:
        """Returns what each alarm remembers, by a name that another process will give it too."""
        return {name: history.save() for name, history in self._by_name().items()}

    def load(self, saved: dict[str, Value]) -> set[str]:
        """Gives fresh alarms what `save` returned, and returns the names of all that are armed."""
        histories = self._by_name()
        for name in histories.keys() & saved.keys():
            histories[name].load(saved[name])
        return set(histories)

    def _by_name(self) -> dict[str, _History]:
        named: dict[str, _History] = {}
        for history in self._histories:
            name = history.alarm.event
            while name in named:
                name += "'"
            named[name] = history
        return named

    def rearm(self) -> None:
        """Lets a fault that has not ended fire again."""
        for history in self._histories:
            history.quiet_until, history.last_wrong = 0, {}

    def submit(self, step: int, snapshot: Snapshot, stored: frozenset[str]) -> None:
        """Queues a step's values. `stored` names the measurements among them that were reported."""
        self._worker.submit(functools.partial(self._judge_snapshot, self._histories, step, stored), snapshot)

    def open_block(
        self, like: Snapshot, step: int, stored: frozenset[str], following: Sequence[Sequence[Array]] = ()
    ) -> Block:
        """Returns a block for the steps after one that was just submitted. It begins with those `following`."""
        histories, keys = self._histories, {name: keys for name, keys, _ in like.contents.points}

        def judge(rows: list[Row]) -> None:
            samples = [_Sample(step, at, [(x, keys[x], flat[x]) for x in flat], stored) for step, at, flat in rows]
            self._judge_all(histories, samples)

        return Block(like, step, self._worker, judge, following)

    def drain(self) -> None:
        """Waits until all that was submitted is judged."""
        self._worker.drain()

    def finish(self) -> None:
        """Ends the thread, and logs the alarms that judged nothing or kept failing."""
        self._worker.stop()
        self.checks.summarize()
        self._failures.summarize()

    def _judge_snapshot(self, histories: list[_History], step: int, stored: frozenset[str], values: Snapshot) -> None:
        self._judge_all(histories, [_Sample(step, values.time, values.host_points(), stored)])

    def _judge_all(self, histories: list[_History], samples: list[_Sample]) -> None:
        self._judging_thread = threading.get_ident()
        try:
            for sample, history in itertools.product(samples, histories):
                try:
                    self._judge(history, sample)
                except Exception as error:
                    self._failures.add(history.alarm.label, error)
        finally:
            self._judging_thread = None

    def _judge(self, history: _History, sample: _Sample) -> None:
        alarm = history.alarm
        own = [point for point in sample.points if point[1][0] == alarm.measurement]
        if not own:
            return
        # A step comes again when it is forced or finished, which must not push out an earlier one.
        if history.recent and history.recent[-1].step == sample.step:
            earlier = history.recent.pop()
            names = {keys[0] for _, keys, _ in sample.points}
            sample.points = sample.points + [point for point in earlier.points if point[1][0] not in names]
            sample.stored |= earlier.stored
        elif history.still_to_store:
            history.still_to_store -= 1
            self._store(alarm, sample)
        history.recent.append(sample)
        wrong = self._faults(history, sample.step, own)
        history.samples += 1
        fired: dict[str, Value] = {}
        if wrong:
            now, calm = history.samples, max(_MIN_CALM, alarm.before)
            fresh = {name: value for name, value in wrong.items() if now - history.last_wrong.get(name, -calm) > calm}
            history.last_wrong |= dict.fromkeys(wrong, now)
            # A fault that spreads from layer to layer is still one fault.
            if fresh and now > history.quiet_until:
                history.quiet_until, fired = now + calm, fresh
                self._fire(history, sample.step, fresh)
        if alarm.replay_memory:
            self._replays.note_sample(alarm, sample.step, own, fired)

    def _faults(self, history: _History, step: int, points: list[Point]) -> dict[str, Value]:
        """Returns the wrong values by name. A series that cannot be judged keeps no other from it."""
        alarm, wrong, judged = history.alarm, {}, False
        for name, _, value in points:
            try:
                for ending, found in history.detectors[name].detect(step, value).items():
                    wrong[name + ending] = found
                judged = True
            except Exception as error:
                if (why := alarm.condition.why_never(value)) is None:
                    why = f"its condition failed with {error!r}."
                    self._failures.add(alarm.label, error)
                self.checks.cannot_fire(alarm, step, why, series=name if len(points) > 1 else None)
        if judged:
            self.checks.note_judged(alarm)
        return wrong

    def _store(self, alarm: Alarm, sample: _Sample) -> None:
        names = set(alarm.names) - sample.stored
        if points := [point for point in sample.points if point[1][0] in names]:
            sample.stored |= {keys[0] for _, keys, _ in points}
            self._reporter.report_all(sample.step, Snapshot(points, at=sample.time))

    def _fire(self, history: _History, step: int, wrong: dict[str, Value]) -> None:
        alarm = history.alarm
        if "stop" in alarm.actions:
            self._stop()
        for sample in history.recent:
            self._store(alarm, sample)
        history.still_to_store = alarm.after
        details, name = _details(history, wrong), alarm.event
        others = [other for other in self.alarms if alarm.is_fallback and not other.is_fallback and other.event == name]
        if not others:
            self._reporter.report_event(step, name, details)
        if _warns(alarm) and not any(map(_warns, others)):
            layers = f" First wrong, at step {details['first_step']}: {details['layers']}." if details["layers"] else ""
            ending = " Training will stop." if "stop" in alarm.actions else ""
            logging.warning("%r at step %d: %s.%s%s", name, step, details["values"], layers, ending)
        for action in filter(callable, alarm.actions):
            try:
                action({"step": step, "name": name, "details": details})
            except Exception as error:
                self._failures.add(f"The action {action!r} of {name!r}", error)


def _warns(alarm: Alarm) -> bool:
    return "warn" in alarm.actions or "stop" in alarm.actions


def _details(history: _History, wrong: dict[str, Value]) -> dict[str, Value]:
    alarm, step = history.alarm, history.recent[-1].step
    layers = collections.defaultdict(list)
    for sample in history.recent:
        for name, keys, value in sample.points:
            if keys[0] not in alarm.names:
                continue
            if isinstance(value, np.ndarray) and value.size <= MAX_ENTRIES:
                for ending, entry in entries_of(value).items():
                    layers[name + ending].append((sample.step, float(entry)))
            elif len(keys) > 1 and isinstance(value, int | float):
                layers[name].append((sample.step, float(value)))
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
        "captured_from": history.recent[0].step,
        "captures_after": alarm.after,
    }
