"""Decides which measurements run on which step."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from oscilloscope._checks import suggestion
from oscilloscope._measurement import Stateful
from oscilloscope._trigger import Event, Moment, Trigger, as_trigger

_MAX_KNOWN = 256


class Entry:
    """One measurement as registered with one scope: its definition, and all that changes as training runs."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.spec = spec
        self.name: str = spec["name"]
        function = spec["function"]
        self.stateful = function if isinstance(function, Stateful) else None
        self.sample: Callable[[Any], Any] = function if self.stateful is None else self.stateful.sample
        self.watch: Trigger | None = None
        self.restart()
        # A measurement under budget() must run on its own to be timed.
        self.inline: bool = spec["compiled"] and not self.trigger._timed

    def restart(self) -> None:
        self.trigger = as_trigger(self.spec["trigger"])._fresh()
        self.watch = None if self.watch is None else self.watch._fresh()
        self.memory: dict[str | None, Any] = {}
        self.sampled_step: int | None = None
        self.needs_first_sample = self.stateful is not None and self.stateful.timed

    @property
    def is_simple(self) -> bool:
        """Whether it has no memory, and runs on exactly the steps that `earliest` gives."""
        return self.trigger._exact and self.stateful is None and (self.watch is None or self.watch._exact)

    def wants(self, step: int) -> bool:
        return self.stateful is not None and self.stateful.wants(step, self.trigger._may_fire)

    def earliest(self, step: int) -> float:
        if self.stateful is not None:
            return step
        first = self.trigger._earliest(step)
        return first if self.watch is None else min(first, self.watch._earliest(step))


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
                if entry.watch is not None and entry in self.watched:
                    entry.watch.fired(self.moment)


class Schedule:
    """The entries of a scope, and the range of steps on which none of them can have anything to do."""

    def __init__(self, clock: Callable[[], float], on_failure: Callable[[Entry, int, Exception], None]) -> None:
        self.clock = clock
        self.entries: dict[str, Entry] = {}
        self.fired: set[Entry] = set()
        self.version = 0
        self.quiet_from = 0
        self.quiet_until: float = 0
        self._on_failure = on_failure
        self.changed()

    def changed(self) -> None:
        self.version += 1
        self.quiet_until = 0
        self.fired = {entry for entry in self.fired if self.entries.get(entry.name) is entry}
        self._triggers: list[Trigger] | None = None
        self._known: dict[tuple[bool, ...], tuple[list[Entry], set[Entry], set[Entry]]] = {}

    def restart(self) -> None:
        self.quiet_until = 0
        for entry in self.entries.values():
            entry.restart()

    def find(self, name: str) -> Entry:
        if not isinstance(name, str) or name not in self.entries:
            raise UnknownMeasurement(f"There is no measurement {name!r}. {suggestion(name, self.entries)}")
        return self.entries[name]

    def forced(self, step: int, names: Iterable[str]) -> Plan | None:
        if isinstance(names, str | bytes):
            raise TypeError(f"measurement_list must be a list of names, not a string: write [{names!r}].")
        entries = list(dict.fromkeys(map(self.find, names)))
        watched = {entry for entry in entries if entry.watch is not None}
        return Plan(Moment(step, "step", self.clock()), entries, set(entries), watched, True) if entries else None

    def plan(self, step: int, event: Event = "step", since: int | None = None, now: float | None = None) -> Plan | None:
        """What to run at `step`, or None. No trigger's state changes until the plan is committed.

        With `since`, the steps after it and before `step` were passed over, and what was due on them is due now.
        """
        first = step if since is None else min(since + 1, step)
        on_step = event == "step"
        if on_step and self.quiet_from <= first and step < self.quiet_until:
            return None
        moment = Moment(step, event, self.clock() if now is None else now)
        if self._triggers is None:
            self._triggers = self._distinct_triggers()
        if self._triggers and on_step and first == step:
            return self._simple_plan(moment, self._triggers)
        plan = Plan(moment, [], set(), set())
        quiet_until = math.inf
        for entry in self.entries.values():
            earliest = entry.earliest(first) if on_step else step
            if earliest <= step:
                self._consider(entry, first, plan)
            if earliest < quiet_until:
                quiet_until = earliest
        if on_step and quiet_until > step:
            self.quiet_from, self.quiet_until = first, quiet_until
        return plan if plan.entries else None

    def _distinct_triggers(self) -> list[Trigger]:
        """Each trigger once, if all entries are simple; else none."""
        entries = self.entries.values()
        if not all(entry.is_simple for entry in entries):
            return []
        triggers = [one for entry in entries for one in (entry.trigger, entry.watch) if one is not None]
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
            for entry in self.entries.values():
                self._consider(entry, step, plan)
            self._known[answers] = (plan.entries, plan.due, plan.watched)
        return Plan(moment, *self._known[answers], committed=True, simple=True)

    def next_busy(self, step: int) -> float:
        """A step, `step` or later, before which no plan need be asked for."""
        return self.quiet_until if self.quiet_from <= step < self.quiet_until else step

    def _consider(self, entry: Entry, first: int, plan: Plan) -> None:
        moment = plan.moment
        missed = None
        try:
            due = entry.trigger._fires(moment)
            for step in range(first, moment.step):
                past = moment._replace(step=step)
                due = due or entry.trigger._fires(past)
                if missed is None and (entry.wants(step) or (entry.watch is not None and entry.watch._fires(past))):
                    missed = step
            watched = entry.watch is not None and (due or entry.watch._fires(moment))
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


class UnknownMeasurement(KeyError, ValueError):
    """No measurement has that name."""

    def __str__(self) -> str:
        return str(self.args[0])
