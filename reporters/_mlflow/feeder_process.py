"""The training process's handle on one feeder."""

import contextlib
import os
import re
from collections.abc import Iterator

import orjson

from reporters._common.processes import start_python
from reporters._mlflow.messages import Job, Message, Order

_FEEDER = "reporters._mlflow.feeder"
_NICENESS = 10
_CREDENTIAL_VARIABLES = re.compile(
    r"MLFLOW_(TRACKING_(?!URI)|S3_|ALLOW_|ARTIFACTS_DESTINATION)|AWS_|AZURE_|DATABRICKS_|GOOGLE_APPLICATION_|PG[A-Z]+$"
)
_CREDENTIAL_FILES = ("~/.mlflow/credentials", "~/.databrickscfg", "~/.aws/credentials", "~/.pgpass")


def _credentials_state() -> object:
    """Returns a value that changes when the credentials of MLflow or its artifact stores do."""
    found: dict[str, object] = {name: os.environ.get(name) for name in os.environ if _CREDENTIAL_VARIABLES.match(name)}
    for file in _CREDENTIAL_FILES:
        with contextlib.suppress(OSError):
            found[file] = os.stat(os.path.expanduser(file)).st_mtime_ns
    return found


class FeederProcess:
    """Starts a feeder with the present environment, and exchanges messages with it."""

    def __init__(self, job: Job, cwd: str, workspace: str | None) -> None:
        self._credentials_state = _credentials_state()
        variables = {"MPLBACKEND": "agg", "MLFLOW_WORKSPACE": workspace or None}
        self._process = start_python(_FEEDER, variables=variables, piped=True, cwd=cwd if os.path.isdir(cwd) else None)
        self.send(job)  # Through the pipe, since anyone can read a command line.

    def has_old_credentials(self) -> bool:
        return _credentials_state() != self._credentials_state

    def send(self, order: Order) -> None:
        """Sends an order, unless the process has ended."""
        assert self._process.stdin is not None
        # A program that has restored the default for SIGPIPE would die of writing to it.
        if self._process.poll() is None:
            with contextlib.suppress(OSError, ValueError):
                self._process.stdin.write(orjson.dumps(order, option=orjson.OPT_APPEND_NEWLINE))

    def messages(self) -> Iterator[Message]:
        """Yields its messages until it ends."""
        assert self._process.stdout is not None
        unread = b""
        while chunk := self._process.stdout.read(2**16):
            *lines, unread = (unread + chunk).split(b"\n")
            # Any other line was printed while Python started.
            yield from (orjson.loads(line) for line in lines if line.startswith(b'{"'))

    def detach(self) -> None:
        """Closes its input, and so leaves it to finish by itself."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def wait(self) -> int:
        with self._process as process:
            return process.wait()

    def set_priority(self, *, low: bool) -> bool:
        """Sets its CPU priority. Returns False where that is not allowed: few users may raise one again."""
        try:
            ours = os.getpriority(os.PRIO_PROCESS, 0)
            if self._process.poll() is None:
                os.setpriority(os.PRIO_PROCESS, self._process.pid, ours + _NICENESS * low)
        except (OSError, AttributeError):
            return False
        return True

    def is_starved(self) -> bool:
        """Returns whether it waits for a CPU. On a busy machine, low priority would slow `close` tenfold."""
        import psutil

        try:
            process = psutil.Process(self._process.pid)
            return process.cpu_percent(0.3) < 25 and process.status() == psutil.STATUS_RUNNING
        except psutil.Error:
            return False
