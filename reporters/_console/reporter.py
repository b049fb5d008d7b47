"""Shows a run as it goes: a live panel on a terminal, and plain lines anywhere else."""

import functools
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TextIO

import oscilloscope as osc
from reporters._common.patterns import as_patterns, selects
from reporters._common.text import event_line
from reporters._console.board import Board
from reporters._console.screen import screen_of

_REDRAW_SECONDS = 0.25
_EVENTS_PER_INTERVAL = 20


class _Display(osc.Reporter):
    """Draws the board now and then, and prints events, on the console's background thread."""

    def __init__(
        self, board: Board, patterns: list[str], file: TextIO | None, interval: float, clock: Callable[[], float]
    ) -> None:
        self._board = board
        self._is_shown = functools.cache(lambda name: any(selects(pattern, name) for pattern in patterns))
        self._file = file
        self._interval, self._clock = interval, clock
        self._screen = screen_of(self._stream)
        self._panel: list[str] = []
        self._changed = self._started = False
        self._last: dict[str, float] = {}
        self._events = 0
        if self._screen:
            import rich.progress_bar  # Here, since a first import may fail on another thread or during exit.
            import rich.table  # noqa: F401

    @property
    def _stream(self) -> TextIO:
        return self._file or sys.stderr

    def _is_time_for(self, what: str, period: float) -> bool:
        now = self._clock()
        due = now - self._last.get(what, -math.inf) >= period
        if due:
            self._last[what] = now
        return due

    def _print(self, line: str) -> None:
        stream = self._stream
        encoding = getattr(stream, "encoding", None) or "utf-8"
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        if self._screen:
            self._screen.print_lines(stream, [line])
        else:
            stream.write(line + "\n")
            stream.flush()

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        if osc.current_process().is_chief:
            values = osc.Values.of(values)
            self._board.add(step, values.time, {name: x for name, x in values.flat().items() if self._is_shown(name)})
            self._changed = self._started = True

    def report_event(self, step: int, name: str, details: Mapping[str, object] | None = None) -> None:
        if osc.current_process().is_chief:
            if self._is_time_for("events", self._interval):
                self._print_skipped_events()
            self._events += 1
            if self._events <= _EVENTS_PER_INTERVAL:
                self._print(event_line(step, name, details))

    def _print_skipped_events(self) -> None:
        skipped, self._events = self._events - _EVENTS_PER_INTERVAL, 0
        if skipped > 0:
            self._print(f"and {skipped:,} more events")

    def rewind(self, step: int) -> None:
        self._board.rewind(step)
        self._changed = self._started

    def _update(self, last: bool = False) -> None:
        changed, self._changed = self._changed, False
        if self._screen is None:
            if changed:
                self._print(self._board.line())
        elif self._started:
            from rich.console import Console

            # A new one each time, since the window may have been resized. It honours NO_COLOR.
            console = Console(file=self._stream, force_jupyter=False)
            if changed:
                self._panel = self._board.panel(console)
            if last:
                self._screen.remove_panel(self._stream, self, self._panel)
            else:
                self._screen.draw_panel(self._stream, self, self._panel, console.height)

    def idle(self) -> None:
        period = _REDRAW_SECONDS if self._screen else self._interval
        if (self._changed or self._panel) and self._is_time_for("update", period):
            self._update()

    def flush(self) -> None:
        # A loop that flushes on every step must not get a line on every step.
        if self._changed and (self._screen or self._is_time_for("flush", self._interval)):
            self._update()

    def close(self) -> None:
        self._print_skipped_events()
        self._update(last=True)
        self._closed = True

    def __exit__(self, *exception: object) -> None:
        self.close()


class ConsoleReporter(osc.BackgroundReporter):
    """Shows progress, the latest values and events, in the background. Only the chief process shows anything.

    On a terminal it keeps a panel with sparklines below the program's own output, without colour if `NO_COLOR` is
    set. In a pipe, a batch job or a notebook it writes plain lines.

    Args:
        total_steps: The step at which training will end, for a progress bar and the time left.
        names: What to show: names, prefixes such as "grad_norm", or globs. By default, all that fits.
        file: Where to write. By default, `sys.stderr`.
        interval: The seconds between plain lines.
        clock: The seconds by which output is paced.
    """

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        names: str | Iterable[str] = "*",
        file: TextIO | None = None,
        interval: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if total_steps is not None and (total_steps := osc.as_step(total_steps, "total_steps")) == 0:
            raise ValueError("total_steps must be positive, or None if it is not known.")
        if not isinstance(interval, int | float) or not interval >= 0:
            raise ValueError(f"interval must be a number of seconds that is not negative, not {interval!r}.")
        if file is not None and not hasattr(file, "write"):
            raise TypeError(f"file must be an open text stream, not {file!r}.")
        super().__init__(_Display(Board(total_steps), as_patterns(names), file, interval, clock))
