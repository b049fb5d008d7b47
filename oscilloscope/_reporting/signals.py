"""Saves records when a signal arrives, and then lets the signal do what it would have done."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

from oscilloscope._reporting.native_signals import c_api, native_handler, pythons_native_handler
from oscilloscope._reporting.signal_hold import current_handler

if TYPE_CHECKING:
    from oscilloscope._reporting.signal_watch import SignalWatch

_NUMBERS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Supervisors often signal both a process and its group. A signal later than this means "hurry".
_REPEAT_SECONDS = 1.0


class _Handler:
    """Replaces `previous`, and compares equal to it, for libraries that set a handler only where there is none."""

    def __init__(self, signals: "Signals", previous: "signal._HANDLER") -> None:
        self._signals = signals
        self.previous = previous

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.previous

    __hash__ = object.__hash__

    def __call__(self, number: int, frame: FrameType | None) -> None:
        signals = self._signals
        # A handler that replaced this one may call it, and then decides itself whether the process ends.
        if not callable(self.previous) and current_handler(number) is self:
            signals.terminate(number)
            return
        signals.flush()
        if callable(self.previous):
            self.previous(number, frame)


class Signals:
    """Handles SIGTERM and SIGHUP, unless they are ignored or native code handles them, as `jax.distributed` does.

    Args:
        flush: Called before a handler of the user's.
        close: Called before the signal's default action ends the process.
    """

    def __init__(self, flush: Callable[[], None], close: Callable[[], None]) -> None:
        self.flush = flush
        self._close = close
        self._watches: dict[int, SignalWatch] = {}
        self._watch_handler = -1
        # The thread that is ending the process comes first, with the time at which it began.
        self._terminating: list[tuple[int, float]] = []
        self._masks: dict[int, set[int | signal.Signals]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child)

    def install(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        from oscilloscope._reporting.signal_watch import SignalWatch

        for number in _NUMBERS:
            previous, native = current_handler(number), native_handler(number)
            if isinstance(previous, _Handler) and native == pythons_native_handler():
                previous = previous.previous  # Someone set a handler for a while, which ended the watch.
                native = native if callable(previous) else 0
            # For the first process of a container, the default action is to ignore the signal.
            is_fatal = previous is signal.SIG_DFL and not native and os.getpid() != 1
            is_users = callable(previous) and not isinstance(previous, _Handler) and native == pythons_native_handler()
            if is_fatal or is_users:
                signal.signal(number, _Handler(self, previous))
                self._stop_watching(number)
            if is_fatal and SignalWatch.is_supported():
                self._watches[number] = SignalWatch(number, self.terminate)
                self._watch_handler = native_handler(number)

    def uninstall(self) -> None:
        """Puts back the handlers that were there, unless others have been set since."""
        if threading.current_thread() is not threading.main_thread() or self._terminating:
            return
        for number, handler in self._handlers():
            if native_handler(number) in (pythons_native_handler(), self._watch_handler):
                self._stop_watching(number)
                signal.signal(number, handler.previous)
        for number, watch in self._watches.items():
            if native_handler(number) == pythons_native_handler():
                watch.unregister()
            watch.stop()

    def terminate(self, number: int) -> None:
        """Closes the reporters, and ends the process by this signal."""
        entry = (threading.get_ident(), time.monotonic())
        self._terminating.append(entry)
        if (first := self._terminating[0]) is not entry:
            self.halt_if_terminating()
            if entry[1] - first[1] > _REPEAT_SECONDS:
                raise KeyboardInterrupt
            return
        try:
            self._close()
        finally:
            c_api().PyOS_setsig(number, 0)
            os.kill(os.getpid(), number)
            time.sleep(1)
            os._exit(128 + number)  # Every thread blocks the signal.

    def halt_if_terminating(self) -> None:
        """Blocks for ever if another thread is ending the process."""
        while self._terminating and self._terminating[0][0] != threading.get_ident():
            with contextlib.suppress(KeyboardInterrupt):
                time.sleep(1)

    def _handlers(self) -> Iterator[tuple[int, _Handler]]:
        for number in _NUMBERS:
            if isinstance(handler := current_handler(number), _Handler):
                yield number, handler

    def _stop_watching(self, number: int) -> None:
        if (watch := self._watches.pop(number, None)) is not None:
            watch.unregister()
            watch.stop()

    def _block(self) -> None:
        """Blocks the signals across a fork, since Python forgets one that reaches a child before it has started up."""
        if numbers := [number for number, _ in self._handlers()]:
            self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def _unblock(self) -> None:
        if (mask := self._masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_child(self) -> None:
        self._terminating.clear()
        self.uninstall()
        self._unblock()
