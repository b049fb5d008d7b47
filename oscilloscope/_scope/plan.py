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
        to_notify: Those whose triggers keep state, or that await a first sample.
    """

    entries: tuple[Entry, ...] = ()
    due: frozenset[Entry] = frozenset()
    judged: frozenset[Entry] = frozenset()
    to_notify: tuple[Entry, ...] = ()
    due_names: frozenset[str] = frozenset()

    @staticmethod
    def of(entries: Iterable[Entry], due: Iterable[Entry], judged: Iterable[Entry]) -> "Selection":
        chosen, due = tuple(entries), frozenset(due)
        to_notify = tuple(entry for entry in chosen if entry.hears_of_firing)
        return Selection(chosen, due, frozenset(judged), to_notify, frozenset(entry.name for entry in due))

    @staticmethod
    def all_due(entries: list[Entry]) -> "Selection":
        return Selection.of(entries, entries, (entry for entry in entries if entry.alarm_trigger is not None))


@dataclasses.dataclass(slots=True, eq=False)
class Plan:
    """A selection, and the moment at which it runs.

    Attributes:
        peek: Whether the caller only looks, so that no trigger, memory or alarm may be affected.
        serves_calls: Whether other threads' calls are made after this step, and may read all of its state.
    """

    moment: Moment
    selection: Selection
    committed: bool = False
    peek: bool = False
    serves_calls: bool = False

    @property
    def step(self) -> int:
        return self.moment.step

    @property
    def reads_clock(self) -> bool:
        """Whether a rate is read on this step, or is still to get its first sample."""
        entries, due = self.selection.entries, self.selection.due
        return any(entry.is_rate and (entry in due or entry.sampled_step is None) for entry in entries)

    def commit(self) -> None:
        """Tells the triggers that they fired."""
        if self.committed or self.peek:
            return
        self.committed = True
        _, due, judged, to_notify, _ = self.selection
        for entry in to_notify:
            entry.needs_first_sample = False
            if entry in due:
                entry.trigger.fired(self.moment)
            if entry in judged and (alarm := entry.alarm_trigger) is not None:
                alarm.fired(self.moment)
