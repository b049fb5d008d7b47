"""Sends the steps whose values differ from an earlier step's only in the vectors that hold them."""

from collections.abc import Sequence

from oscilloscope._reporting.scope_reporter import ScopeReporter
from oscilloscope._scope.evaluate import Outcome
from oscilloscope._values.block import Block
from oscilloscope.alarms._monitor import Monitor
from oscilloscope.arrays import Array


class Repeats:
    """Reports and judges such steps. Once two in a row are alike, the following ones go in blocks."""

    def __init__(self, reporter: ScopeReporter, monitor: Monitor) -> None:
        self._reporter, self._monitor = reporter, monitor
        self._outcome: Outcome | None = None
        self._step = 0
        self._noted: tuple[object, Outcome] | None = None
        self._to_store: Block | None = None
        self._to_judge: Block | None = None

    def note(self, form: object, outcome: Outcome) -> None:
        """Hears of a step that went the usual way. A later one of the same form, unless that is None, repeats it."""
        self._noted = None if form is None else (form, outcome)

    def forget(self) -> None:
        self._noted = None

    def send_if_alike(self, step: int, form: object, vectors: Sequence[Array]) -> bool:
        if (noted := self._noted) is None or noted[0] != form:
            return False
        self.send(step, noted[1], vectors)
        return True

    def send(self, step: int, outcome: Outcome, vectors: Sequence[Array]) -> None:
        follows = outcome is self._outcome and step == self._step + 1
        self._outcome, self._step = outcome, step
        if not follows:
            self._to_store = self._to_judge = None
        stored, names, judged = outcome
        if stored is not None and not (self._to_store and self._to_store.add(step, vectors)):
            self._reporter.report_snapshot(step, stored.with_vectors(vectors))
            if follows:
                self._to_store = self._reporter.open_block(stored, step)
        if judged is not None and not (self._to_judge and self._to_judge.add(step, vectors)):
            self._monitor.submit(step, judged.with_vectors(vectors), names)
            if follows and not judged.is_empty:
                self._to_judge = self._monitor.open_block(judged, step, names)

    def send_following(self, step: int, outcome: Outcome, rows: Sequence[Sequence[Array]]) -> None:
        """Sends the steps after one that was just sent, given the vectors of each."""
        _, names, judged = outcome
        whole = None if judged is None or judged.is_empty else judged
        singly = outcome if whole is None else outcome._replace(judged=None)
        if singly.stored is not None or singly.judged is not None:
            for later, vectors in enumerate(rows, step + 1):
                self.send(later, singly, vectors)
        if whole is not None:  # Only now, so that an alarm's action finds its step reported.
            self._monitor.open_block(whole, step, names, rows)
