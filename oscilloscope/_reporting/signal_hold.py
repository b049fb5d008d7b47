"""Makes Ctrl-C and SIGTERM wait until a step that changes the weights in place has been counted and recorded.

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
# A reminder that is this late has waited for native code. A step may need that to compile, and then to run.
_SLACK_SECONDS, _MAX_EXTENSIONS = 0.05, 2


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
    """A context for one call of a step, at whose end the signals that came during it are handled."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, _StandIn] = {}
        self._held: dict[int, tuple[Handler, FrameType | None]] = {}
        self._deadline: float | None = None
        self._extensions = 0
        self._process: int | None = os.getpid()  # A child may be forked in the step.

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _NUMBERS:
                if _can_stand_in_for(handler := _signal.getsignal(number), number):
                    self._stand_ins[number] = stand_in = _StandIn(self, handler)
                    _signal.signal(number, stand_in)
        except BaseException:
            self._release()
            raise

    def __exit__(self, *error: object) -> None:
        self._release()

    def take(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        """Notes a signal, and handles it now if the step has had its time."""
        self._held[number] = handler, frame
        if self._process != os.getpid():
            self._release()
        elif self._deadline is None:
            self._wait(number)
        elif (late := time.monotonic() - self._deadline) > _SLACK_SECONDS and self._extensions < _MAX_EXTENSIONS:
            self._extensions += 1  # Native code has just returned, which may be the step itself.
            self._wait(number)
        elif late >= 0:
            self._release()

    def _wait(self, number: int) -> None:
        self._deadline = time.monotonic() + _MAX_SECONDS
        # `threading` takes a lock that the interrupted code may hold.
        _thread.start_new_thread(self._remind, (number, threading.get_ident()))

    def _remind(self, number: int, main_thread: int) -> None:
        time.sleep(_MAX_SECONDS)
        if not self._held or _signal.getsignal(number) is not self._stand_ins.get(number):
            return
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main_thread, number)
        else:
            _thread.interrupt_main(signal.Signals(number))

    def _release(self) -> None:
        """A signal may make this begin again at any point."""
        self._process = None
        try:
            for number, stand_in in reversed(self._stand_ins.items()):
                if _signal.getsignal(number) is stand_in:
                    _signal.signal(number, stand_in.handler)
        finally:
            held, self._held, self._stand_ins = self._held, {}, {}
            if held:
                with contextlib.ExitStack() as calls:  # One handler's exception does not cost the next its call.
                    for number, (handler, frame) in reversed(held.items()):
                        calls.callback(handler, number, frame)


def _can_stand_in_for(handler: object, number: int) -> bool:
    # An event loop acts between steps anyway, and would take a reminder for a second signal.
    if not callable(handler) or getattr(handler, "__module__", None) == "asyncio.unix_events":
        return False
    # To set a handler would also replace one that native code has put in front of Python's.
    return native_handler(number) == pythons_native_handler()
