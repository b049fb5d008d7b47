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
        chosen, due, judged = tuple(entries), frozenset(due), frozenset(judged)
        to_notify = tuple(entry for entry in chosen if entry.changes_by_running(entry in due, entry in judged))
        return Selection(chosen, due, judged, to_notify, frozenset(entry.name for entry in due))

    @staticmethod
    def all_due(entries: list[Entry]) -> "Selection":
        return Selection.of(entries, entries, (entry for entry in entries if entry.alarm_trigger is not None))


@dataclasses.dataclass(slots=True, eq=False)
class Plan:
    """A selection, and the step on which it runs.

    Attributes:
        moment: What to tell the triggers that fired, or None if there are none to tell.
        peek: Whether the caller only looks, so that no trigger, memory or alarm may be affected.
        serves_calls: Whether other threads' calls are made after this step, and may read all of its state.
    """

    step: int
    selection: Selection
    moment: Moment | None = None
    committed: bool = False
    peek: bool = False
    serves_calls: bool = False

    @property
    def reads_clock(self) -> bool:
        """Whether a rate is read on this step, or is still to get its first sample."""
        entries, due = self.selection.entries, self.selection.due
        return any(x.is_rate and (x in due or x.sampled_step is None or x.times_each_step) for x in entries)

    def commit(self) -> None:
        """Tells the triggers that they fired."""
        is_new, self.committed = not self.committed, True
        if not is_new or self.peek or self.moment is None:
            return
        _, due, judged, to_notify, _ = self.selection
        for entry in to_notify:
            entry.needs_first_sample = False
            if entry in due:
                entry.trigger.fired(self.moment)
            if entry in judged and (alarm := entry.alarm_trigger) is not None:
                alarm.fired(self.moment)
