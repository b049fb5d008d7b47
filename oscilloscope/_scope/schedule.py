"""Decides which measurements run on which step."""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oscilloscope._scope.measurement import Stateful
from oscilloscope._scope.turns import Turns
from oscilloscope._triggers.builtin import never
from oscilloscope._triggers.trigger import Event, Moment, Trigger, as_trigger
from oscilloscope._util.checks import did_you_mean

_MAX_KNOWN = 256
# How many steps ahead a `Stateful` is asked which it wants.
_LOOKAHEAD = 256
# No range of steps is known to be idle.
_UNKNOWN = (0, -1)


class Entry:
    """One measurement as registered with one scope: its definition, and all that changes as training runs."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        function = spec["function"]
        self.stateful = function if isinstance(function, Stateful) else None
        self.sample: Callable[[Any], Any] = function if self.stateful is None else self.stateful.sample
        self.is_rate = self.stateful is not None and self.stateful.timed
        self.watch: Trigger | None = None
        self.restart()
        # A measurement under budget() must run on its own to be timed.
        self.inline: bool = spec["compiled"] and not self.trigger._timed

    def restart(self) -> None:
        self.trigger = as_trigger(self.spec["trigger"])._fresh()
        self.watch = None if (watch := self.watch) is None else watch._fresh()
        self.memory: dict[str | None, Any] = {}
        self.sampled_step: int | None = None
        self.needs_first_sample = self.is_rate or (self.stateful is not None and self.stateful.samples_first)
        self.idle: tuple[int, float] = _UNKNOWN

    @property
    def is_simple(self) -> bool:
        """Whether it has no memory, and runs on exactly the steps that `earliest` gives."""
        watch = self.watch
        return self.trigger._exact and self.stateful is None and (watch is None or watch._exact)

    def wants(self, step: int) -> bool:
        return self.stateful is not None and self.stateful.wants(step, self._may_be_read)

    def _may_be_read(self, step: int) -> bool:
        watch = self.watch
        return self.trigger._may_fire(step) or (watch is not None and watch._may_fire(step))

    def earliest(self, step: int) -> float:
        """A step, `step` or later, before which it has nothing to do."""
        if self.needs_first_sample:
            return step
        if not self.idle[0] <= step <= self.idle[1]:
            read = self.earliest_read(step)
            self.idle = (step, read if self.stateful is None else self._earliest_wanted(self.stateful, step, read))
        return self.idle[1]

    def _earliest_wanted(self, stateful: Stateful, first: int, read: float) -> int:
        step, wants, may_be_read = first, stateful.wants, self._may_be_read
        try:
            for step in range(first, int(min(read, first + _LOOKAHEAD)) + 1):
                if wants(step, may_be_read):
                    break
        except Exception:  # It is asked again on that step, where its error belongs.
            return step
        return step

    def earliest_read(self, step: int) -> float:
        """A step, `step` or later, before which it is neither due nor watched."""
        first, watch = self.trigger._earliest(step), self.watch
        return first if watch is None else min(first, watch._earliest(step))


# It is last in the plan of a step after which the loop makes other threads' calls. To an adapter it is one more host
# measurement, so the step runs alone and hands over its whole state.
PAUSE = Entry({"name": "", "trigger": never(), "function": lambda state: {}, "compiled": False})


@dataclasses.dataclass(slots=True)
class Plan:
    """What runs at one moment.

    Attributes:
        entries: All that must be evaluated, in order of registration.
        due: Those of them whose values are stored.
        watched: Those whose values go to the alarms.
        peek: Whether the caller only looks, so that no trigger, memory or alarm may be affected.
        simple: Whether all its entries are known to be simple. Such plans share their lists and sets.
    """

    moment: Moment
    entries: list[Entry]
    due: set[Entry]
    watched: set[Entry]
    committed: bool = False
    peek: bool = False
    simple: bool = False

    @property
    def step(self) -> int:
        return self.moment.step

    def commit(self) -> None:
        """Tells the triggers that they fired. Needed only to plan further ahead before this plan is run."""
        if not self.committed and not self.peek:
            self.committed = True
            for entry in self.entries:
                entry.needs_first_sample = False
                if entry in self.due:
                    entry.trigger.fired(self.moment)
                if (watch := entry.watch) is not None and entry in self.watched:
                    watch.fired(self.moment)


class Schedule:
    """The entries of a scope, and the range of steps on which none of them can have anything to do.

    Attributes:
        entries: By name. Any thread may put another mapping in its place and call `changed`; none alters it.
        version: Grows when a plan is the first to follow a change, so never in the middle of a step.
        wants_last: Whether some entry has `at_last_step()` in its trigger.

    Args:
        on_failure: Hears of a trigger's error.
        on_start: Hears the first step that is planned after each change.
    """

    def __init__(
        self,
        clock: Callable[[], float],
        on_failure: Callable[[Entry, int, Exception], None],
        on_start: Callable[[int], None],
    ) -> None:
        self.clock = clock
        self.entries: Mapping[str, Entry] = {}
        self.fired: set[Entry] = set()
        self.version = 0
        self.quiet_from = 0
        self.quiet_until: float = 0
        self.turns = Turns(self._wake)
        self._on_failure, self._on_start = on_failure, on_start
        self._started_version: int | None = None
        self._stale = True
        self.refresh()

    def _wake(self) -> None:
        self.quiet_until = 0

    def changed(self) -> None:
        self._stale = True
        self._wake()

    def refresh(self) -> None:
        """Takes up the changes to the entries and their watches. Only for the thread whose turn it is."""
        if not self._stale:
            return
        self._stale = False
        self._current = list(self.entries.values())
        self.version += 1
        self.fired &= set(self._current)
        self.wants_last = any(entry.trigger._wants_last for entry in self._current)
        self._triggers = self._distinct_triggers()
        self._known: dict[tuple[bool, ...], tuple[list[Entry], set[Entry], set[Entry]]] = {}
        for entry in self._current:
            entry.idle = _UNKNOWN

    def restart(self) -> None:
        self.quiet_until = 0
        for entry in self.entries.values():
            entry.restart()

    def find(self, name: str) -> Entry:
        entries = self.entries
        if not isinstance(name, str) or name not in entries:
            raise UnknownMeasurement(f"There is no measurement {name!r}. {did_you_mean(name, entries)}")
        return entries[name]

    def named(self, names: Iterable[str]) -> list[Entry]:
        if isinstance(names, str | bytes):
            raise TypeError(f"measurement_list must be a list of names, not a string: write [{names!r}].")
        return list(dict.fromkeys(map(self.find, names)))

    def forced(self, step: int, entries: list[Entry], peek: bool) -> Plan | None:
        moment = Moment(step, "step", self.clock())
        return Plan(moment, entries, set(entries), _watched(entries), committed=True, peek=peek) if entries else None

    def plan(self, step: int, since: int | None = None, now: float | None = None) -> Plan | None:
        """What the loop is to run at `step`, or None. No trigger's state changes until the plan is committed.

        With `since`, the steps after it and before `step` were passed over, and what was due on them is due now.
        """
        first = step if since is None else min(since + 1, step)
        turns = self.turns
        turns.in_step = True
        if self.quiet_from <= first and step < self.quiet_until:
            return None
        with turns.lock:
            if turns.loop_id != threading.get_ident():
                turns.note_loop()
            moment = Moment(step, "step", self.clock() if now is None else now)
            try:
                if self._stale or self._started_version != self.version:
                    self.refresh()
                    self._started_version = self.version
                    self._on_start(first)
                if self._triggers and first == step:
                    plan = self._simple_plan(moment, self._triggers)
                else:
                    plan = self._general_plan(moment, first)
            except BaseException:
                turns.end_step()
                raise
            # Another thread may have ended the quiet range just before this one set it.
            if self._stale or turns.waiting:
                self._wake()
                if turns.waiting:
                    plan = plan or Plan(moment, [], set(), set())
                    plan.entries = [*plan.entries, PAUSE]
            if plan is not None:
                turns.open_plan = plan
            return plan

    def plan_aside(self, step: int, event: Event) -> Plan | None:
        """What to run on an event, or for a look at a step. It leaves the loop's planning as it is."""
        plan = Plan(Moment(step, event, self.clock()), [], set(), set())
        for entry in self.entries.values():
            self._consider(entry, step, plan)
        return plan if plan.entries else None

    def plan_last_step(self, step: int) -> Plan | None:
        """What `at_last_step()` selects, less what the end selects anyway. None if no step was taken."""
        moment = Moment(step, "end", self.clock())
        if self._started_version is None:
            return None
        entries = [
            entry
            for entry in self.entries.values()
            if entry.trigger._wants_last and entry.trigger._fires_last(moment) and not entry.trigger._fires(moment)
        ]
        return Plan(moment, entries, set(entries), _watched(entries)) if entries else None

    def _general_plan(self, moment: Moment, first: int) -> Plan | None:
        plan = Plan(moment, [], set(), set())
        quiet_until = math.inf
        for entry in self._current:
            earliest = entry.earliest(first)
            if earliest <= moment.step:
                self._consider(entry, first, plan)
            if earliest < quiet_until:
                quiet_until = earliest
        if quiet_until > moment.step:
            self.quiet_from, self.quiet_until = first, quiet_until
        return plan if plan.entries else None

    def _distinct_triggers(self) -> list[Trigger]:
        """Each trigger once, if all entries are simple; else none."""
        if not all(entry.is_simple for entry in self._current):
            return []
        triggers = [one for entry in self._current for one in (entry.trigger, entry.watch) if one is not None]
        return list({repr(trigger): trigger for trigger in triggers}.values())

    def _simple_plan(self, moment: Moment, triggers: list[Trigger]) -> Plan | None:
        """The triggers' answers select a plan that was made before."""
        step = moment.step
        coming = [trigger._earliest(step) for trigger in triggers]
        if step not in coming:
            self.quiet_from, self.quiet_until = step, min(coming)
            return None
        answers = tuple([first == step for first in coming])
        if answers not in self._known:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            plan = Plan(moment, [], set(), set())
            for entry in self._current:
                self._consider(entry, step, plan)
            self._known[answers] = (plan.entries, plan.due, plan.watched)
        return Plan(moment, *self._known[answers], committed=True, simple=True)

    def next_busy(self, step: int) -> float:
        """A step, `step` or later, before which no plan need be asked for."""
        return self.quiet_until if self.quiet_from <= step < self.quiet_until else step

    def _consider(self, entry: Entry, first: int, plan: Plan) -> None:
        moment, watch = plan.moment, entry.watch
        missed = None
        try:
            due = entry.trigger._fires(moment)
            for step in range(first, moment.step):
                past = moment._replace(step=step)
                due = due or entry.trigger._fires(past)
                if missed is None and (entry.wants(step) or (watch is not None and watch._fires(past))):
                    missed = step
            watched = watch is not None and (due or watch._fires(moment))
            runs = due or watched or (moment.event == "step" and (entry.needs_first_sample or entry.wants(moment.step)))
        except Exception as error:
            self._on_failure(entry, moment.step, error)
            return
        if missed is not None:
            raise ValueError(
                f"Measurement {entry.name!r}, or an alarm on it, must sample step {missed}, but this loop shows "
                f"only one step in {moment.step - first + 1}. Show it every step: in Keras, steps_per_execution=1."
            )
        if runs:
            plan.entries.append(entry)
            if due:
                plan.due.add(entry)
            if watched:
                plan.watched.add(entry)


def _watched(entries: list[Entry]) -> set[Entry]:
    return {entry for entry in entries if entry.watch is not None}


class UnknownMeasurement(KeyError, ValueError):
    """No measurement has that name."""

    def __str__(self) -> str:
        return str(self.args[0])
