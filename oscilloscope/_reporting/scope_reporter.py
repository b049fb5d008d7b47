"""The reporter that stands between a scope and the user's."""

import threading
from collections.abc import Callable

from oscilloscope._reporting.background import BackgroundReporter
from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.reporter import ForwardingReporter, Reporter, send_snapshot
from oscilloscope._values.block import Block
from oscilloscope._values.snapshot import Snapshot


class ScopeReporter(ForwardingReporter):
    """Passes on one call at a time. Alarms report from their own thread, and a user's reporter need not be ready.

    Attributes:
        holder: The thread that is in a call.
    """

    def __init__(self, *reporters: Reporter) -> None:
        super().__init__(*reporters)
        self._lock = threading.RLock()
        self.holder: int | None = None
        self._is_for_here: bool | None = None

    def forget_process(self) -> None:
        """Has it ask again which process this is. To ask on every step would cost as much as the report."""
        self._is_for_here = None

    def report_snapshot(self, step: int, snapshot: Snapshot) -> None:
        """Is `report_all` without the checks, which the scope has made."""
        self._each_here(lambda reporter: send_snapshot(reporter, step, snapshot))

    def open_block(self, like: Snapshot, step: int) -> Block | None:
        """Returns a block for the steps after one that was just reported, if the reporter takes many at once."""
        only = self._reporters[0] if self._reporters and self._is_for_here else None
        return only._open_block(like, step) if isinstance(only, BackgroundReporter) else None

    def _each_here(self, call: Callable[[Reporter], object]) -> None:
        if (is_for_here := self._is_for_here) is None:
            is_for_here = self._is_for_here = not self._reporters or self.per_worker or current_process().is_chief
        if is_for_here:
            with self._lock:
                outer, self.holder = self.holder, threading.get_ident()
                try:
                    self._each(call)
                finally:
                    self.holder = outer
