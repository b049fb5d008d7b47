"""Runs scripts as real processes, and waits for things without fixed sleeps."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

_PRELUDE = "import os, signal, sys, time\nimport oscilloscope as osc, reporters\n"


@contextlib.contextmanager
def script(source, *arguments, env=None):
    """A running script with piped text streams. It and its forked children are killed at the end of the block."""
    prelude = _PRELUDE + "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=os.environ | (env or {}), process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_script(source, *arguments, env=None):
    """The exit status, the output and the errors of a script."""
    with script(source, *arguments, env=env) as process:
        output, errors = process.communicate(timeout=300)
    return process.returncode, output, errors


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result
