"""Starts and watches the process that feeds MLflow from a log.

MLflow runs in a process of its own because importing it beside the user's code is unsafe on another thread, its
retry settings are process-wide, and only a process can be ended in the middle of a call that hangs.
"""

import contextlib
import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from oscilloscope import logging
from reporters._credentials import public_uri

if TYPE_CHECKING:
    import subprocess

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from reporters._feeder import main; main()"
_NICENESS = 10
_MAX_STARTS = 4
_POLL = 0.02
_PROGRESS_EVERY = 3.0
_MAX_BOOT_SECONDS = 120.0


class Replica:
    """One thread calls `idle`, `finish` and `close`; any may call `wait_for_id`.

    Attributes:
        store: The tracking URI, without credentials.
        run_id: The MLflow run, once it is known.
    """

    _process: "subprocess.Popen[bytes]"
    _unread: bytes

    def __init__(self, log: Path, uri: str, timeout: float, *, catching_up: bool = False) -> None:
        self.store = public_uri(uri)
        self.run_id: str | None = None
        self._log = log
        self._timeout = timeout
        self._job = {"log": str(log), "uri": uri, "timeout": timeout, "parent": os.getpid(), "sync": catching_up}
        self._cwd = os.getcwd()
        self._environment = dict(os.environ)
        self._seen = 0
        self._waiting: int | None = None
        self._problem: str | None = None
        self._said: set[str] = set()
        self._done = self._over = False
        self._finishing = self._urgent = catching_up
        self._starts = 0
        self._start()

    def idle(self) -> None:
        """Takes in the feeder's messages, and replaces a feeder that has died."""
        if self._over:
            return
        code = self._process.poll()
        while chunk := self._read():
            *messages, self._unread = (self._unread + chunk).split(b"\n")
            for message in messages:
                if message.startswith(b'{"'):  # Anything else was printed while Python started.
                    self._hear(orjson.loads(message))
        if code is not None and not self._over:
            self._stop()
            if self._starts < _MAX_STARTS:
                self._start()
            else:
                self._hear({"refused": f"the process that feeds it keeps ending, with status {code}"})

    def wait_for_id(self, offset: int) -> str | None:
        """The MLflow run that agrees with the log up to `offset`, or None if MLflow does not answer in time."""
        if self._seen < offset and not self._over:
            began = time.monotonic()
            self._set_niceness(0)
            self._send({"wake": True})
            while self._seen < offset and not self._over and not self._stalled(began):
                time.sleep(_POLL)
            if not self._finishing:
                self._set_niceness(_NICENESS)
        if self._seen < offset:
            logging.warning("The MLflow run is not known, since %s has not answered.", self.store)
            return None
        return self.run_id

    def finish(self) -> str | None:
        """Delivers the rest for as long as that makes progress. If some is left, says how much and why."""
        self._finishing = True
        began = shown = time.monotonic()
        try:
            if not self._over:
                self._send({"finish": True})
                self._urgent = self._urgent or self._set_niceness(0)
            while not self._over and not self._stalled(began):
                time.sleep(_POLL)
                self.idle()
                if time.monotonic() - shown > max(_PROGRESS_EVERY, (shown - began) / 10) and not self._over:
                    shown = time.monotonic()
                    self._show_progress()
                    self._replace_if_starved()
        finally:
            self._over = True
            self._stop()
        if self._done:
            return None
        amount = f"{self._waiting:,} points are" if self._waiting else "The rest of the run is"
        problem = self._problem or f"no progress for {self._timeout:g} s"
        return f"{amount} waiting for MLflow at {self.store} ({problem})."

    def close(self) -> None:
        if left := self.finish():
            logging.warning("%s Nothing is lost; to deliver it, run: %s", left, self._sync_command())

    def _sync_command(self) -> str:
        return f"oscilloscope sync {shlex.quote(str(self._log.parent))}"

    def _start(self) -> None:
        import subprocess  # It would be half of this package's import time.

        self._starts += 1
        self._unread = b""
        self._booted = False
        self._progressed = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # MLflow's own messages repeat the URI, credentials and all.
            bufsize=0,
            cwd=self._cwd if os.path.isdir(self._cwd) else None,
            env=self._environment | {"OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"},
            process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the training process.
        )
        assert self._process.stdout is not None
        os.set_blocking(self._process.stdout.fileno(), False)
        if not self._urgent:
            self._set_niceness(_NICENESS)
        # Through the pipe, since anyone can read a command line.
        self._send(self._job | {"finish": self._finishing})

    def _stop(self) -> None:
        with self._process as process:
            process.kill()

    def _read(self) -> bytes | None:
        assert self._process.stdout is not None
        return self._process.stdout.read(2**16)

    def _send(self, message: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # `idle` deals with a feeder that has died.
            self._process.stdin.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))

    def _set_niceness(self, above_ours: int) -> bool:
        """False where that is not allowed: few users may give a process its priority back."""
        try:
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.getpriority(os.PRIO_PROCESS, 0) + above_ours)
        except (OSError, AttributeError):
            return False
        return True

    def _replace_if_starved(self) -> None:
        """On a machine that others keep busy, a feeder of low priority would hold up `close` tenfold."""
        import psutil

        if self._urgent:
            return
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            if process.cpu_percent(0.3) < 25 and process.status() == psutil.STATUS_RUNNING:
                self._urgent = True
                self._stop()
                self._start()

    def _stalled(self, since: float) -> bool:
        allowed = self._timeout if self._booted else max(self._timeout, _MAX_BOOT_SECONDS)
        return time.monotonic() - max(since, self._progressed) > allowed

    def _show_progress(self) -> None:
        doing = f"{self._waiting:,} points to go" if self._waiting else "finishing" if self.run_id else "connecting"
        # absl hides information by default, and a silent wait looks like a hang.
        print(f"Delivering to MLflow at {self.store}: {doing}.", file=sys.stderr, flush=True)

    def _hear(self, message: dict[str, Any]) -> None:
        self._booted = True
        if message.get("progress"):
            self._progressed = time.monotonic()
        self._waiting = message.get("waiting", self._waiting)
        if "run_id" in message:
            self.run_id, self._seen = message["run_id"], message["seen"]
        if "warning" in message and message["warning"] not in self._said:
            self._said.add(message["warning"])
            logging.warning("%s", message["warning"])
        if "trouble" in message:
            if message["trouble"] and not self._problem and not self._finishing:
                logging.warning(
                    "MLflow at %s is not accepting (%s). Training goes on, and it will catch up from the log.",
                    self.store,
                    message["trouble"],
                )
            self._problem = message["trouble"]
        if "refused" in message:
            self._problem, self._over = message["refused"], True
            if not self._finishing:
                logging.warning(
                    "MLflow at %s refuses this run (%s), and is not asked again. The log goes on.",
                    self.store,
                    self._problem,
                )
                self._problem = "it refused the run"
        if message.get("done"):
            self._done = self._over = True
