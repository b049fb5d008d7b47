"""What runs on one step."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from oscilloscope._scope.entry import Entry
from oscilloscope._triggers.trigger import Moment


class Selection(NamedTuple):
    """Measurements that run together. It is hashable, so what follows from one can be cached.

    Attributes:
        entries: All that must be evaluated, in order.
        due: Those of them whose values are stored.
        judged: Those whose values go to the alarms.
    """

    entries: tuple[Entry, ...] = ()
    due: frozenset[Entry] = frozenset()
    judged: frozenset[Entry] = frozenset()

    @staticmethod
    def all_due(entries: Iterable[Entry]) -> "Selection":
        chosen = tuple(entries)
        return Selection(chosen, frozenset(chosen), frozenset(x for x in chosen if x.alarm_trigger is not None))


@dataclasses.dataclass(slots=True, eq=False)
class Plan:
    """A selection, and the moment at which it runs.

    Attributes:
        forced: Whether the entries were asked for by name, so that their triggers did not fire.
        peek: Whether the caller only looks, so that no trigger, memory or alarm may be affected.
        serves_calls: Whether other threads' calls are made after this step, and may read all of its state.
    """

    moment: Moment
    selection: Selection
    forced: bool = False
    committed: bool = False
    peek: bool = False
    serves_calls: bool = False

    @property
    def step(self) -> int:
        return self.moment.step

    @property
    def reads_clock(self) -> bool:
        """Whether a rate is read on this step, or is still to get its first sample."""
        entries, due, _ = self.selection
        return any(entry.is_rate and (entry in due or entry.sampled_step is None) for entry in entries)

    def commit(self) -> None:
        """Tells the triggers that they fired."""
        if self.committed:
            return
        self.committed = True
        entries, due, judged = self.selection
        for entry in due:
            entry.has_fired = True
        if self.forced or self.peek:
            return
        for entry in entries:
            entry.needs_first_sample = False
            if entry in due:
                entry.trigger.fired(self.moment)
            if entry in judged and (alarm := entry.alarm_trigger) is not None:
                alarm.fired(self.moment)
