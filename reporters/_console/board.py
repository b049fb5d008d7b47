"""Keeps the latest values of a run, and lays them out as a plain line or a panel."""

import bisect
import collections
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from reporters._common.text import duration, escaped, short_text, sparkline

if TYPE_CHECKING:
    from rich.console import Console

RECENT = 40
_MAX_ON_A_LINE = 12
_MAX_ROWS = 16
# The rate is taken over this many timings, so over the last half minute or more.
_TIMINGS, _TIMING_SECONDS = 60, 0.5


def _most_important(names: Iterable[str], count: int) -> list[str]:
    """Returns at most `count` names, in order. It first leaves out those with many siblings, as per-layer ones."""
    names = list(names)
    siblings = collections.Counter(name.partition("/")[0] for name in names)
    kept = set(sorted(names, key=lambda name: (siblings[name.partition("/")[0]], name.count("/")))[:count])
    return [name for name in names if name in kept]


class Board:
    """The last few points of each name, and the pace of the steps. Its memory does not grow with the run."""

    def __init__(self, total_steps: int | None) -> None:
        self.step: int | None = None
        self._total = total_steps
        self._points: dict[str, list[tuple[int, object]]] = {}
        self._new_names: set[str] = set()
        self._timings: collections.deque[tuple[float, int]] = collections.deque(maxlen=_TIMINGS)
        self._began: float | None = None
        self._time = 0.0

    def add(self, step: int, time: float, values: Mapping[str, object]) -> None:
        if self._began is None:
            self._began = time
        if self.step is None or step > self.step:
            self.step, self._time = step, time
            if not self._timings or time - self._timings[-1][0] >= _TIMING_SECONDS:
                self._timings.append((time, step))
        for name, value in values.items():
            points = self._points.setdefault(name, [])
            if not points or step > points[-1][0]:
                points.append((step, value))
            else:  # An alarm stores earlier steps late, and a final measurement repeats a step.
                place = bisect.bisect_left(points, step, key=lambda point: point[0])
                points[place : place + (points[place][0] == step)] = [(step, value)]
            del points[: -RECENT if isinstance(points[-1][1], int | float) else -1]
            if points[-1][0] == step:
                self._new_names.add(name)

    def rewind(self, step: int) -> None:
        kept = {name: [point for point in points if point[0] <= step] for name, points in self._points.items()}
        self._points = {name: points for name, points in kept.items() if points}
        self._new_names &= self._points.keys()
        self._timings.clear()
        self.step = step

    def _position(self) -> str:
        if self._total is None:
            return f"step {self.step:,}"
        return f"step {self.step:,}/{self._total:,} ({100 * (self.step or 0) // self._total}%)"

    def _pace(self) -> str:
        if not self._timings or self.step is None or self._began is None or self._time <= self._timings[0][0]:
            return ""
        rate = (self.step - self._timings[0][1]) / (self._time - self._timings[0][0])
        speed = f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s" if rate >= 1 else ""
        parts = [speed or f"{1 / rate:,.1f} s/step", f"{duration(self._time - self._began)} elapsed"]
        if self._total is not None and self.step < self._total:
            parts.append(f"{duration((self._total - self.step) / rate)} left")
        return ", ".join(parts)

    def _age(self, name: str) -> str:
        step = self._points[name][-1][0]
        return "" if step == self.step else f"(step {step:,})"

    def line(self) -> str:
        """Returns the progress, and the values that are new since the line before."""
        new = [name for name in self._points if name in self._new_names]
        self._new_names.clear()
        parts = [
            f"{escaped(name)}={short_text(self._points[name][-1][1])} {self._age(name)}".rstrip()
            for name in _most_important(new, _MAX_ON_A_LINE)
        ]
        if len(new) > len(parts):
            parts.append(f"and {len(new) - len(parts):,} more")
        return " | ".join(filter(None, [self._position(), self._pace(), "  ".join(parts)]))

    def panel(self, console: "Console") -> list[str]:
        """Returns the lines of the live view, coloured and cut to fit by a rich console."""
        from rich.cells import cell_len
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        width, ascii_only = console.width - 1, console.options.ascii_only

        def grid(*columns: int) -> Table:
            table = Table.grid()
            for column in columns:
                table.add_column(width=column, no_wrap=True, overflow="crop" if ascii_only else "ellipsis")
            return table

        def text(content: str, style: str = "") -> Text:
            return Text(content.encode(console.encoding, "backslashreplace").decode(console.encoding), style)

        position, pace = self._position(), self._pace()
        room = min(40, width - len(position) - len(pace) - 4)
        head: Text | Table = text(f"{position}  {pace}")
        if self._total is not None and room >= 5:
            head = grid(len(position) + 2, room + 2, len(pace))
            head.add_row(text(position), ProgressBar(self._total, self.step or 0, room), text(pace))

        names = _most_important(self._points, max(1, min(_MAX_ROWS, console.height - 5)))
        rows = [(text(escaped(name)), text(short_text(self._points[name][-1][1])), name) for name in names]
        name_width = min(max((cell_len(row[0].plain) for row in rows), default=1), width // 2)
        numeric = {name for name in names if isinstance(self._points[name][-1][1], int | float)}
        value_width = max([11, *(len(value) for _, value, name in rows if name in numeric)])
        age_width = len(f"(step {self.step:,})")
        spark_width = max(0, min(RECENT, width - name_width - value_width - age_width - 6))
        with console.capture() as captured:
            console.print(head, width=width, no_wrap=True, overflow="crop")
            for label, value, name in rows:
                label.truncate(name_width, overflow="crop" if ascii_only else "ellipsis", pad=True)
                if name in numeric:
                    numbers = [x for _, x in self._points[name] if isinstance(x, int | float)]
                    value.align("left", value_width)
                    value.stylize("" if math.isfinite(numbers[-1]) else "red")
                    spark = sparkline(numbers[-spark_width:], ascii_only) if spark_width else ""
                    value.append("  " + spark.ljust(spark_width), "cyan")
                row = Text("  ").join([label, value, text(self._age(name), "bright_black")])
                row.rstrip()
                console.print(row, width=width, no_wrap=True, overflow="crop")
            if hidden := len(self._points) - len(names):
                console.print(text(f"and {hidden:,} more", "bright_black"), width=width, no_wrap=True)
        return captured.get().splitlines()
