"""Starts the library's own processes."""

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from reporters._common.files import reserve_standard_streams

if TYPE_CHECKING:
    import subprocess


def start_python(
    module: str, *, variables: Mapping[str, str | None], piped: bool = False, cwd: str | None = None
) -> "subprocess.Popen[bytes]":
    """Runs a module's `main` with this process's path and environment, out of reach of Ctrl-C.

    Args:
        variables: Changes to the environment. None removes a variable.
        piped: Whether its input and output are pipes. Its errors are never shown, since they may repeat credentials.
    """
    import subprocess  # It would be half of this package's import time.

    # Another thread may remove a variable meanwhile.
    environment = {**{name: os.environ.get(name) for name in os.environ}, "OPENBLAS_NUM_THREADS": "1", **variables}
    group: dict[str, Any] = {"process_group": 0}
    if sys.platform == "win32":
        group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    boot = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    stream = subprocess.PIPE if piped else subprocess.DEVNULL
    reserve_standard_streams()
    return subprocess.Popen(
        [sys.executable, "-c", boot, *map(os.path.abspath, sys.path)],
        stdin=stream,
        stdout=stream,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        cwd=cwd,
        env={name: value for name, value in environment.items() if value is not None},
        **group,
    )
