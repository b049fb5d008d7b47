"""Keeps panels at the foot of a terminal, below whatever else the program prints.

rich's `Live` would do so by printing the program's output again itself, which wraps it, reads it as markup and moves
it from stdout to stderr. Here that output passes through unchanged. The cursor rests above the panels, so that output
which bypasses Python is not erased either.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

_ERASE_BELOW = "\x1b[J"
_screens: dict[int, "Screen"] = {}


def _terminal_of(stream: TextIO) -> int | None:
    """Returns the device behind a stream, if it is a terminal that can move its cursor."""
    try:
        capable = stream.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
        return os.fstat(stream.fileno()).st_rdev if capable else None
    except (AttributeError, OSError, ValueError):
        return None


def screen_of(stream: TextIO) -> "Screen | None":
    """Returns the one screen that all reporters on this stream's terminal share."""
    device = _terminal_of(stream)
    return None if device is None else _screens.setdefault(device, Screen(device))


class _ErasingStream:
    """Wraps a stream, and erases the panels before each write."""

    def __init__(self, stream: TextIO, screen: "Screen") -> None:
        self._stream, self._screen = stream, screen

    def write(self, text: str) -> int:
        return self._screen.write(self._stream, text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream"), name)


def _replace_stream(old: object, new: object) -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is old:
            setattr(sys, name, new)
    for handler in logging.root.handlers:
        if vars(handler).get("stream") is old:
            vars(handler)["stream"] = new


class Screen:
    def __init__(self, device: int) -> None:
        self._device = device
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._panels: dict[object, list[str]] = {}
        self._wrappers: list[_ErasingStream] = []
        self._drawn: list[str] = []
        self._mid_line = False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # Not for ever: a signal handler may be waiting for this thread, having interrupted the holder.
        held = self._lock.acquire(timeout=1)
        try:
            yield
        finally:
            if held:
                self._lock.release()

    def write(self, stream: TextIO, text: str) -> int:
        if not text or os.getpid() != self._pid:
            return stream.write(text)
        with self._locked():
            if self._drawn:
                self._drawn = []
                stream.write(_ERASE_BELOW)
            self._mid_line = not text.endswith("\n")
            return stream.write(text)

    def print_lines(self, stream: TextIO, lines: list[str]) -> None:
        """Prints lines that stay."""
        with self._locked():
            # The return goes back over the "^C" that a terminal echoes.
            start = "\n" if self._mid_line else "\r" if self._drawn else ""
            self.write(_unwrapped(stream), start + "".join(f"{line}\n" for line in lines))
            stream.flush()

    def draw_panel(self, stream: TextIO, owner: object, panel: list[str], height: int) -> None:
        """Draws an owner's panel among the others, unless a line, such as another progress bar, is unfinished."""
        with self._locked():
            if not self._panels:
                for standard in dict.fromkeys((sys.stdout, sys.stderr)):
                    if _terminal_of(standard) == self._device:
                        self._wrappers.append(_ErasingStream(standard, self))
                        _replace_stream(standard, self._wrappers[-1])
            self._panels[owner] = panel
            lines = [line for shown in self._panels.values() for line in shown][-max(1, height - 2) :]
            if lines != self._drawn and not self._mid_line:
                self._drawn = lines
                for wrapper in self._wrappers:
                    wrapper.flush()
                # Each line is overwritten in place, since erasing first would flicker.
                body = "".join(f"\n{line}\x1b[K" for line in lines)
                _unwrapped(stream).write(f"\x1b[K{body}{_ERASE_BELOW}\x1b[{len(lines)}A\r")
                stream.flush()

    def remove_panel(self, stream: TextIO, owner: object, panel: list[str]) -> None:
        """Prints an owner's panel for good, and unwraps the streams if it was the last."""
        with self._locked():
            self._panels.pop(owner, None)
            try:
                self.print_lines(stream, panel)
            finally:
                while self._wrappers and not self._panels:
                    wrapper = self._wrappers.pop()
                    _replace_stream(wrapper, wrapper._stream)


def _unwrapped(stream: "TextIO | _ErasingStream") -> TextIO:
    return stream._stream if isinstance(stream, _ErasingStream) else stream


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_screens.clear)
