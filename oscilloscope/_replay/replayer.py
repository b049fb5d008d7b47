"""Arms the tape for a scope's alarms, and replays between two steps once one has fired."""

import collections
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from oscilloscope import arrays
from oscilloscope._replay.contract import CannotReplay
from oscilloscope._replay.examine import Examination
from oscilloscope._replay.extent import extent_of
from oscilloscope._replay.findings import Findings
from oscilloscope._replay.recurrence import Alert
from oscilloscope._replay.rerun import Read, Rerun
from oscilloscope._replay.tape import Call, Tape
from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.reporter import Reporter
from oscilloscope._util.logging import logging
from oscilloscope._values.kinds import summarize_value
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.points import Point
from oscilloscope._values.snapshot import Snapshot
from oscilloscope.alarms._alarm import Alarm
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._compile_clock import note_compilation

# An alarm may fire every 50 steps for days, and each replay stops training and saves the whole state.
MAX_REPLAYS = 3
_REMEMBERED = 32
_NO_ADAPTER = (
    "the loop calls the scope itself, which is then not shown the step. Use `watch`, `instrument`, `scan` or "
    "`KerasCallback`."
)
_SEVERAL_PROCESSES = "the job has several processes, which would all have to replay together."
_INTERRUPTED = "the replay was interrupted."
_NOT_KEPT = "that step was not kept, since the alarm was added after it or removed, or replay_memory was too small."
_NOT_EXAMINED = "The first bad step, the examples, the layer and the operation were not examined"


def _number(points: Sequence[Point], series: str) -> float | None:
    """Returns the number that an alarm knows by this name: a value, an entry of one, or a part of its summary."""
    for name, _, value in points:
        if series == name or series.startswith(f"{name}/"):
            ending = series[len(name) + 1 :]
            if isinstance(value, np.ndarray):
                index = tuple(map(int, ending.split("/"))) if ending else ()
                value = value[index] if len(index) == value.ndim and all(np.less(index, value.shape)) else None
            elif ending:
                value = getattr(value, ending, None) if ending == "nonfinite" else summarize_value(value).get(ending)
            return float(value) if isinstance(value, int | float | np.number) else None
    return None


def _identity(alarm: Alarm) -> object:
    """An alarm is made anew when it loses a measurement that it captured, and several may share a condition."""
    return alarm.measurement, alarm.condition


class Replayer:
    """Hears from the alarms on their thread, and replays on the loop's.

    Args:
        read: Gives the state for a step's entries.
        function_of: Gives the function of a measurement, if it is safe to call it again.
        wait: Returns once all samples are judged.
    """

    def __init__(
        self,
        reporter: Reporter,
        read: Read,
        function_of: Callable[[str], Callable[..., object] | None],
        wait: Callable[[], None],
    ) -> None:
        self.tape = Tape(self.settle)
        self._reporter, self._read, self._function_of, self._wait = reporter, read, function_of, wait
        self._alarms: list[Alarm] = []
        self._seen: dict[Alarm, collections.deque[tuple[int, list[Point]]]] = {}
        self._counts: collections.Counter[object] = collections.Counter()
        self._pending: collections.deque[tuple[Alarm, Alert]] = collections.deque()
        self._saved: dict[tuple[int, ...], str | None] = {}
        self._restarts = 0
        self._replayed: set[tuple[int, str, int]] = set()
        self._is_replaying = False

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def arm(self, alarms: Sequence[Alarm]) -> None:
        self._alarms = [x for x in alarms if x.replay_memory and self._counts[_identity(x)] < MAX_REPLAYS]
        self._seen = {x: self._seen.get(x) or collections.deque(maxlen=_REMEMBERED) for x in self._alarms}
        if self.tape.refusal is None:
            self.tape.memory = max((alarm.replay_memory for alarm in self._alarms), default=0)
        if not self.tape.memory:
            self.tape.clear()

    def restart(self) -> None:
        self._restarts += 1
        self.tape.clear()
        self.tape.judged = 0
        for seen in self._seen.values():
            seen.clear()

    # On the alarms' thread.

    def note_sample(self, alarm: Alarm, step: int, points: list[Point], wrong: Mapping[str, Value]) -> None:
        """`wrong` has the offending series, if the alarm has fired on this sample."""
        if (seen := self._seen.get(alarm)) is None:
            return
        seen.append((step, points))
        if not self.tape.was_used and self.tape.refusal is None and len(seen) > 2:
            self.tape.give_up(CannotReplay(_NO_ADAPTER))
        if wrong:
            series = next(iter(wrong))
            numbers = {at: x for at, own in seen if (x := _number(own, series)) is not None}
            self._pending.append((alarm, Alert(step, series, numbers)))
        self.tape.judged = min(own[-1][0] if own else 0 for own in self._seen.values())

    # Between two steps.

    def settle(self, waits: bool = False) -> None:
        """Replays for the alarms that have fired. With `waits`, those on every step so far count."""
        if waits:
            self._wait()
        if not self._pending or self._is_replaying:
            return
        self._is_replaying, start = True, time.perf_counter()
        try:
            while self._pending:
                alarm, alert = self._pending.popleft()
                # A NaN is also a spike, and two alarms on one measurement would tell the same story.
                sample = (self._restarts, alarm.measurement, alert.step)
                if sample not in self._replayed and self._counts[_identity(alarm)] < MAX_REPLAYS:
                    self._replayed.add(sample)
                    self._counts[_identity(alarm)] += 1
                    self._replay(alarm, alert)
            self.arm(self._alarms)
        finally:
            self._is_replaying = False
            note_compilation(time.perf_counter() - start)  # So that no rate counts it as training.

    def _replay(self, alarm: Alarm, alert: Alert) -> None:
        findings, calls = Findings(alert.step), [call for call in self.tape if call.step <= alert.step]
        if calls and current_process().is_chief:
            told = (
                "Replaying steps %d to %d, for the alarm on %r. That takes as long as a few compilations of the step."
            )
            logging.warning(told, calls[0].step, alert.step, alert.series)
        with arrays.transfers_allowed(), np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            try:
                self._examine(alarm, alert, calls, findings)
            except Exception as error:
                is_known = isinstance(error, CannotReplay)
                if not is_known:
                    logging.warning("The replay failed. Training is not affected.", exc_info=error)
                why = str(error) if is_known else f"the replay failed with {error!r}."
                findings.tell(f"{'The rest was not examined' if findings.story else _NOT_EXAMINED}: {why}")
                if calls and findings.incident is None:
                    self._save_unexamined(calls, findings)
            except BaseException:
                findings.tell(f"{'The rest was not examined' if findings.story else _NOT_EXAMINED}: {_INTERRUPTED}")
                self._report(alarm, findings)
                raise
        self._report(alarm, findings)

    def _report(self, alarm: Alarm, findings: Findings) -> None:
        findings.story.sort(key=lambda line: line.startswith("The incident"))
        if self._counts[_identity(alarm)] == MAX_REPLAYS:
            findings.tell(f"This alarm has been replayed {MAX_REPLAYS} times, and will not be again.")
        name = f"replay/{alarm.measurement}"
        self._reporter.report_event(findings.step, name, findings.details())
        if current_process().is_chief:
            logging.warning("%r at step %d:\n  %s", name, findings.step, "\n  ".join(findings.story))

    def _examine(self, alarm: Alarm, alert: Alert, calls: list[Call], findings: Findings) -> None:
        if not calls or calls[-1].step != alert.step:
            raise CannotReplay(self.tape.refusal or (_NOT_KEPT if self.tape.was_used else _NO_ADAPTER))
        if current_process().world_size > 1:
            raise CannotReplay(_SEVERAL_PROCESSES)
        arrays.wait(self.tape.results)  # Collectives of two programs at once can block each other.
        function = self._function_of(alarm.measurement)

        def measure(state: Mapping[str, Tree]) -> float | None:
            nonlocal function
            try:
                value = None if function is None else function(state)
                return None if value is None else _number(Snapshot.of({name: value}).host_points(), alert.series)
            except Exception as error:  # It reads what a replayed step does not have, such as the model.
                logging.debug("%r is not measured again.", name, exc_info=error)
                function = None
                return None

        def save(index: int, inputs: Sequence[Array], loss: float | None) -> None:
            own = rerun.calls_of_step(index)
            if folder := self._save(calls[index], (own.index(index),), inputs, findings, {"loss": loss}):
                step = f"step {findings.step:,}"
                held = f"micro-batch {own.index(index) + 1} of {step} and the state before it"
                held = held if len(own) > 1 else f"the state before {step} and its batch"
                findings.tell(f"The incident, with {held}, is {folder}.")

        name, rerun = alarm.measurement, Rerun(calls, self._read, measure)
        Examination(rerun, alert, findings, save).run()

    def _save_unexamined(self, calls: list[Call], findings: Findings) -> None:
        """Saves the last whole state that is finite, and all that was given to the step since."""
        try:
            whole = [index for index, call in enumerate(calls) if call.is_whole]
            finite = (i for i in reversed(whole) if all(extent_of(calls[i].given(x)).is_finite for x in calls[i].kept))
            first, *later = calls[next(finite, whole[0]) :]
            inputs = [first.given(index) for index in range(len(first.links))]
            paths = first.form.paths(inputs)
            given = [
                {paths[i]: x for i in call.kept if call.links[i] is None and arrays.is_array(x := call.given(i))}
                for call in later
                if len(call.links) == len(paths)
            ]
        except Exception as error:
            findings.tell(f"The incident could not be saved: {error!r}.")
            return
        for call, own in zip(later, given, strict=False):
            if bad := [path for path, x in own.items() if not extent_of(x).is_finite]:
                findings.tell(f"{bad[0]!r} was not finite when it was given to step {call.step:,}.")
                break
        if folder := self._save(first, (0, len(later)), inputs, findings, {"later": given}):
            part = " Of a sharded array it has this process's part." if current_process().world_size > 1 else ""
            findings.tell(
                f"The incident, with the state before step {first.step:,} and the inputs since, is {folder}.{part}"
            )

    def _save(
        self, call: Call, part: tuple[int, ...], inputs: Sequence[Array], findings: Findings, more: dict[str, Tree]
    ) -> str | None:
        """Alarms share an incident that has the same step and `part`: its micro-batch, and how many later calls."""
        key = (self._restarts, call.step, *part)
        try:
            if key not in self._saved:
                arguments, variables = call.form.incident(inputs)
                about = {"step": call.step, "variables": [list(pair) for pair in variables], **more}
                self._saved[key] = self._reporter._save_incident(call.step, about, arguments)
        except Exception as error:
            logging.debug("The incident is not saved.", exc_info=error)
            findings.tell(f"The incident could not be saved: {error!r}.")
            return None
        if self._saved[key] is None and current_process().is_chief:
            findings.tell("The incident is not saved, since the scope does not report to a run from start_run.")
        findings.incident = self._saved[key]
        return findings.incident
