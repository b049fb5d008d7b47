"""Ends a process that a measurement has crashed, so that the rest of its job is not left waiting."""

import atexit
import faulthandler
import os
import sys

from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.shutdown import close_at_exit

_GRACE_SECONDS = 5


def abandon_job_if_fatal() -> None:
    """Makes the exit prompt if an exception ends a process of a job. Call it before raising a measurement's error.

    At exit JAX waits for the other processes, which are waiting for this one in their next collective. Once it is
    really gone, the engine tells them.
    """
    if current_process().world_size > 1:
        atexit.unregister(_exit_soon_if_failed)
        atexit.register(_exit_soon_if_failed)


def _exit_soon_if_failed() -> None:
    if getattr(sys, "last_value", None) is not None:
        close_at_exit()
        sys.stdout.flush()
        # The other exit hooks get their turn. This timer needs no Python thread, so it works whatever they hold.
        faulthandler.dump_traceback_later(_GRACE_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))
