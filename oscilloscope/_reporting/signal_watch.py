"""Notices a signal while the main thread is in native code, where a handler written in Python cannot run.

A job that hangs in a collective must still end on SIGTERM. `faulthandler` has a native handler that writes to a file,
and that file can wake a thread. Unlike `signal.set_wakeup_fd`, it is free for use beside asyncio, and it falls silent
as soon as anyone sets another handler.
"""

import faulthandler
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

from oscilloscope._util.files import reserve_standard_streams
from oscilloscope._util.logging import THREAD_PREFIX

# The main thread's own handler gets this long to start.
_HEAD_START = 0.5
_CREDENTIALS = struct.Struct("iII")


class SignalWatch:
    """Calls `handle(number)` on a thread of its own when this process gets the signal."""

    @staticmethod
    def is_supported() -> bool:
        return hasattr(faulthandler, "register") and hasattr(socket, "SO_PASSCRED")

    def __init__(self, number: int, handle: Callable[[int], None]) -> None:
        self._number, self._handle = number, handle
        reserve_standard_streams()  # Or printing to a closed stream would pass for a signal.
        self._reader, self._writer = socket.socketpair()
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._reader.settimeout(None)
        self._writer.setblocking(False)
        self._pid, self._registered = os.getpid(), True
        self._thread = threading.Thread(target=self._watch, name=f"{THREAD_PREFIX}signal", daemon=True)
        self._thread.start()
        faulthandler.register(number, self._writer.fileno(), all_threads=False, chain=True)

    def unregister(self) -> None:
        """Puts back the native handler that was there before, over whichever is there now."""
        if self._registered:
            self._registered = False
            faulthandler.unregister(self._number)
            self._writer.close()

    def stop(self) -> None:
        """Ends the thread."""
        if self._pid == os.getpid() and self._thread.is_alive():
            self._reader.shutdown(socket.SHUT_RD)
            self._thread.join(_HEAD_START)
        self._reader.close()

    def _watch(self) -> None:
        while True:
            data, ancillary, _, _ = self._reader.recvmsg(2**16, socket.CMSG_SPACE(_CREDENTIALS.size))
            if not data:
                return
            # A child that native code has forked shares the socket.
            if any(_CREDENTIALS.unpack(credentials)[0] == self._pid for _, _, credentials in ancillary):
                time.sleep(_HEAD_START)
                self._handle(self._number)
