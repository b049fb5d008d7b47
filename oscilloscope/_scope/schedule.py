"""Decides which measurements run on which step."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from oscilloscope._scope.call_queue import CallQueue
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.plan import Plan, Selection
from oscilloscope._triggers.trigger import Event, Moment
from oscilloscope._util.checks import did_you_mean
from oscilloscope._values.steps import MAX_STEP

# Entries with one schedule, of which only the first is asked.
_Group = tuple[Entry, ...]
# A group that runs, whether it is due, and whether it is judged.
_Answer = tuple[_Group, bool, bool]


class Schedule:
    """The entries of a scope, and the range of steps on which all of them are idle, or all do as on the last step.

    Attributes:
        entries: By name. Any thread may put another mapping in its place and call `changed`; none alters it.
        version: Grows when a plan is the first to follow a change, so never in the middle of a step.
        wants_last: Whether some entry has `at_last_step()` in its trigger.

    Args:
        on_failure: Is told of a trigger's error.
        on_start: Is told the first step that is planned after each change.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        on_failure: Callable[[Entry, int, Exception], None],
        on_start: Callable[[int], None],
    ) -> None:
        self.clock = clock
        self.entries: Mapping[str, Entry] = {}
        self.version = 0
        self.idle_from = 0
        self.idle_until: float = 0
        self._steady_from, self._steady_until, self._steady = 0, 0.0, Selection()
        self.calls = CallQueue(self._wake)
        self._on_failure, self._on_start = on_failure, on_start
        self._started_version: int | None = None
        self._stale = True
        self.refresh()

    def _wake(self) -> None:
        self.idle_until = self._steady_until = 0

    def changed(self) -> None:
        self._stale = True
        self._wake()

    def refresh(self) -> None:
        """Takes up the changes to the entries. The caller holds `calls.lock`."""
        if not self._stale:
            return
        self._stale = False
        entries = list(self.entries.values())
        groups: dict[Hashable, list[Entry]] = {}
        for entry in entries:
            entry.forget_next_step()
            groups.setdefault(entry.schedule_key, []).append(entry)
        self._groups = list(map(tuple, groups.values()))
        self._select = functools.lru_cache(256)(functools.partial(_selection, entries))
        self.wants_last = any(entry.fires_on_last_step for entry in entries)
        self.version += 1

    def restart(self) -> None:
        self._wake()
        for entry in self.entries.values():
            entry.restart()

    def find(self, name: str) -> Entry:
        entries = self.entries
        if not isinstance(name, str) or name not in entries:
            raise UnknownMeasurement(f"There is no measurement {name!r}. {did_you_mean(name, entries)}")
        return entries[name]

    def find_all(self, names: Iterable[str]) -> list[Entry]:
        if isinstance(names, str | bytes):
            raise TypeError(f"measurement_list must be a list of names, not a string: write [{names!r}].")
        return list(dict.fromkeys(map(self.find, names)))

    def plan(self, step: int, since: int | None = None, now: float | None = None) -> Plan | None:
        """Returns what the loop is to run at `step`, or None. No trigger changes until the plan is committed.

        With `since`, the steps after it and before `step` were skipped, and what was due on them is due now.
        """
        first = step if since is None else min(since + 1, step)
        calls = self.calls
        calls.in_step = True
        if self.idle_from <= first and step < self.idle_until:
            return None
        if self._steady_from <= first == step < self._steady_until:
            plan = calls.open_plan = Plan(step, self._steady)
            return plan
        with calls.lock:
            if calls.loop_id != threading.get_ident():
                calls.note_loop()
            moment = Moment(step, "step", self.clock() if now is None else now)
            try:
                if self._stale or self._started_version != self.version:
                    self.refresh()
                    self._started_version = self.version
                    self._on_start(first)
                selection = self._select(self._ask_those_awake(moment, first))
                if selection.entries and not selection.to_notify and first == step:
                    until = min(group[0].next_change(step) for group in self._groups)
                    self._steady_from, self._steady_until, self._steady = step + 1, until, selection
            except BaseException:
                calls.end_step()
                raise
            # Another thread may have ended either range just before this one set it.
            if self._stale or calls.waiting:
                self._wake()
            if not selection.entries and not calls.waiting:
                return None
            plan = calls.open_plan = Plan(step, selection, moment, serves_calls=bool(calls.waiting))
            return plan

    def plan_event(self, step: int, event: Event, peek: bool = False) -> Plan | None:
        """Returns what to run on an event, or for a look at a step. The loop's own planning is not affected."""
        moment, entries = Moment(step, event, self.clock()), list(self.entries.values())
        answers = [answer for entry in entries if (answer := self._ask((entry,), moment, step))]
        return Plan(step, _selection(entries, answers), moment, peek=peek) if answers else None

    def plan_forced(self, step: int, entries: list[Entry], peek: bool) -> Plan | None:
        return Plan(step, Selection.all_due(entries), peek=peek) if entries else None

    def plan_last_step(self, step: int) -> Plan | None:
        """Returns what `at_last_step()` selects, less what the end selects anyway. None if no step was taken."""
        moment = Moment(step, "end", self.clock())
        entries = [
            entry
            for entry in self.entries.values()
            if self._started_version is not None and entry.fires_on_last_step
            if entry.trigger._fires_last(moment) and not entry.trigger._fires(moment)
        ]
        return Plan(step, Selection.all_due(entries), moment) if entries else None

    def next_busy(self, step: int) -> float:
        """Returns a step, `step` or later, before which no plan need be asked for."""
        return self.idle_until if self.idle_from <= step < self.idle_until else step

    def _ask_those_awake(self, moment: Moment, first: int) -> tuple[_Answer, ...]:
        answers, idle_until = [], float(MAX_STEP)
        for group in self._groups:
            wakes = group[0].next_step(first)
            if wakes <= moment.step and (answer := self._ask(group, moment, first)):
                answers.append(answer)
            if wakes < idle_until:
                idle_until = wakes
        if idle_until > moment.step:
            self.idle_from, self.idle_until = first, idle_until
        return tuple(answers)

    def _ask(self, group: _Group, moment: Moment, first: int) -> _Answer | None:
        """Asks a group's triggers about the steps from `first` to the moment's. None if it does not run."""
        entry, missed = group[0], None
        alarm = entry.alarm_trigger
        try:
            due = entry.trigger._fires(moment)
            for step in range(first, moment.step):
                past = moment._replace(step=step)
                due = due or entry.trigger._fires(past)
                if missed is None and (entry.wants(step) or (alarm is not None and alarm._fires(past))):
                    missed = step
            judged = alarm is not None and (due or alarm._fires(moment))
            runs = due or judged or (moment.event == "step" and (entry.needs_first_sample or entry.wants(moment.step)))
        except Exception as error:  # Built-in triggers do not fail, so this entry is alone in its group.
            self._on_failure(entry, moment.step, error)
            return None
        if missed is not None:
            count = moment.step - first + 1
            raise ValueError(
                f"Measurement {entry.name!r}, or an alarm on it, must sample step {missed}, but this loop shows "
                f"only one step in {count}. Show it every step: in Keras, steps_per_execution=1. An alarm can instead "
                f"be given sample=osc.every({count}), if each epoch is a multiple of {count} steps."
            )
        return (group, due, judged) if runs else None


def _selection(entries: list[Entry], answers: Sequence[_Answer]) -> Selection:
    running = {entry for group, _, _ in answers for entry in group}
    return Selection.of(
        filter(running.__contains__, entries),
        (entry for group, due, _ in answers if due for entry in group),
        (entry for group, _, judged in answers if judged for entry in group),
    )


class UnknownMeasurement(KeyError, ValueError):
    """No measurement has that name."""

    def __str__(self) -> str:
        return str(self.args[0])
