"""Makes Ctrl-C and SIGTERM wait until a step that changes the weights in place has been counted.

A signal that arrives during a compiled step is handled just as that returns. The new weights would then pass for those
of the step before.
"""

import _signal  # type: ignore[import-not-found]  # The wrappers in `signal` take ten times as long.
import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from oscilloscope._reporting.native_signals import native_handler, pythons_native_handler

Handler = Callable[[int, FrameType | None], object]
_NUMBERS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# A step may be stuck, as in a data loader, or be tracing for minutes.
_MAX_SECONDS = 2.0


class _StandIn:
    """Takes the place of Python's handler, or the user's."""

    def __init__(self, hold: "SignalHold", handler: Handler) -> None:
        self.hold, self.handler = hold, handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.hold.take(self.handler, number, frame)


def current_handler(number: int) -> "signal._HANDLER":
    """Returns the handler of a signal, as it will be once the step under way has ended."""
    handler = signal.getsignal(number)
    while isinstance(handler, _StandIn):
        handler = handler.handler
    return handler


class SignalHold:
    """A context for one call of a step. A signal that comes before the step is counted is handled at its end.

    Args:
        read_count: Gives the number of steps that have been counted.
    """

    def __init__(self, read_count: Callable[[], object]) -> None:
        self._read_count, self._count = read_count, read_count()
        self._stand_ins: list[tuple[int, _StandIn]] = []
        self._held: dict[int, tuple[Handler, FrameType | None]] = {}
        self._deadline: float | None = None
        self._process: int | None = os.getpid()  # A child may be forked in the step.

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _NUMBERS:
                handler = _signal.getsignal(number)
                # To set a handler would also replace one that native code has put in front of Python's.
                if callable(handler) and native_handler(number) == pythons_native_handler():
                    self._stand_ins.append((number, stand_in := _StandIn(self, handler)))
                    _signal.signal(number, stand_in)
        except BaseException:
            self._release()
            raise

    def __exit__(self, *error: object) -> None:
        self._release()

    def take(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        """Notes a signal. It is handled now if the step has been counted, or has had its time."""
        self._held[number] = handler, frame
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        if is_late or self._process != os.getpid() or self._read_count() != self._count:
            self._release()
        elif self._deadline is None:
            self._deadline = time.monotonic() + _MAX_SECONDS
            # `threading` takes a lock that the interrupted code may hold.
            _thread.start_new_thread(self._remind, (number, threading.get_ident()))

    def _remind(self, number: int, main_thread: int) -> None:
        time.sleep(_MAX_SECONDS)
        if self._held and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main_thread, number)
        elif self._held:
            _thread.interrupt_main(signal.Signals(number))

    def _release(self) -> None:
        while self._stand_ins:
            number, stand_in = self._stand_ins.pop()
            if _signal.getsignal(number) is stand_in:
                _signal.signal(number, stand_in.handler)
        self._process = None  # Someone may have kept a stand-in, to call it or to put it back.
        if held := self._held:
            self._held = {}
            with contextlib.ExitStack() as calls:  # One handler's exception does not cost the next its call.
                for number, (handler, frame) in reversed(held.items()):
                    calls.callback(handler, number, frame)
