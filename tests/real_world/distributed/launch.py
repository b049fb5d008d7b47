"""Runs the processes of a job on loopback, within a time limit, and ends whatever is left of them."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TIME_LIMIT = 240
# Runs a command in a network namespace of its own, after bringing that namespace's loopback up.
_LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_ISOLATED = ["unshare", "-rn", sys.executable, "-c", _LOOPBACK_UP]


@functools.cache
def _why_no_namespace():
    try:
        return subprocess.run([*_ISOLATED, sys.executable, "-c", ""], capture_output=True, text=True).stderr
    except FileNotFoundError as error:
        return str(error)


def run_job(module, directory, processes=1, isolated=True):
    """Runs `python -m module directory rank` for each rank. Returns their exit codes and all that they printed."""
    if isolated and (why := _why_no_namespace()):
        pytest.skip(f"These servers listen on all interfaces, and no network namespace can be made: {why}")
    command = [sys.executable, __file__, module, str(directory), str(processes)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    with open(directory / "output.txt", "w+") as output:
        job = subprocess.Popen(
            _ISOLATED * isolated + command,
            cwd=directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=output,
            start_new_session=True,
        )
        try:
            codes = job.communicate(timeout=TIME_LIMIT)[0]
        except subprocess.TimeoutExpired:
            codes = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
        output.seek(0)
        printed = output.read()
    assert codes is not None, f"The job hung:\n{printed[-6000:]}"
    return [int(code) for code in codes.split()], printed


if __name__ == "__main__":
    module, directory, count = sys.argv[1:]
    ranks = [[sys.executable, "-m", module, directory, str(rank)] for rank in range(int(count))]
    print(*[child.wait() for child in [subprocess.Popen(rank, stdout=sys.stderr) for rank in ranks]])
