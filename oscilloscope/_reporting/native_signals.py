"""Tells whether Python or native code handles a signal."""

import functools
import os
import signal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ctypes


@functools.cache
def c_api() -> "ctypes.PyDLL":
    """Loads CPython's own signal calls. `signal` neither sees native handlers nor works off the main thread."""
    import ctypes

    api = ctypes.PyDLL(None, handle=ctypes.pythonapi._handle) if os.name == "posix" else ctypes.pythonapi
    api.PyOS_getsig.restype, api.PyOS_getsig.argtypes = ctypes.c_size_t, [ctypes.c_int]
    api.PyOS_setsig.restype, api.PyOS_setsig.argtypes = ctypes.c_size_t, [ctypes.c_int, ctypes.c_size_t]
    return api


def native_handler(number: int) -> int:
    """Returns the address of the handler that the system would call. The default action is 0."""
    return int(c_api().PyOS_getsig(number))


@functools.cache
def pythons_native_handler() -> int | None:
    """Returns the address behind every handler written in Python, found by setting one on a free signal."""
    for name in ("SIGURG", "SIGWINCH", "SIGCONT", "SIGBREAK"):
        if (number := getattr(signal, name, None)) is not None and not native_handler(number):
            signal.signal(number, lambda *_: None)
            address = native_handler(number)
            signal.signal(number, signal.SIG_DFL)
            return address
    return None
