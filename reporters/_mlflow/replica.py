"""Starts and watches the process that feeds MLflow from a log.

MLflow runs in a process of its own because importing it beside the user's code is unsafe on another thread, its
retry settings are process-wide, and only a process can be ended in the middle of a call that hangs.
"""

import contextlib
import math
import os
import shlex
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from oscilloscope import logging
from reporters._common.credentials import public_uri
from reporters._mlflow.feeder_process import FeederProcess

_MAX_STARTS = 4
_POLL = 0.02
_PROGRESS_EVERY = 3.0
_MAX_BOOT_SECONDS = 120.0
# A feeder that lasted this long did not die of starting.
_LASTING_SECONDS = 60.0
# A store that has refused the run is asked again after this long, and then after twice as long.
_REST_SECONDS = 300.0
# One Ctrl-C stops the wait for every run that is closed this soon after it.
_INTERRUPT_SECONDS = 10.0

_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()


class Replica:
    """A run's copy in MLflow. A thread of its own hears the feeding process, and replaces one that has ended.

    Attributes:
        store: The tracking URI, without credentials.
        run_id: The MLflow run, once it is known.
    """

    def __init__(
        self, log: Path, uri: str, timeout: float, workspace: str | None = None, *, catching_up: bool = False
    ) -> None:
        self.store = public_uri(uri)
        self.run_id: str | None = None
        self._log, self._timeout, self._workspace = log, timeout, workspace
        self._pid, self._cwd = os.getpid(), os.getcwd()
        self._job = {"log": str(log), "uri": uri, "timeout": timeout, "parent": self._pid, "sync": catching_up}
        self._question, self._answer = 1, 0
        self._waiting: int | None = None
        self._uploading: str | None = None
        self._problem: str | None = None
        self._left: list[str] | None = None
        self._said: set[str] = set()
        self._printer: threading.Thread | None = None
        self._over = self._closed = self._fragile = self._replacing = False
        self._finishing = self._urgent = self._catching_up = catching_up
        self._refused_at: float | None = None
        self._interrupted_at = -math.inf
        self._began = self._shown = time.monotonic()
        self._start()
        self._thread = threading.Thread(target=self._supervise, name="oscilloscope-mlflow", daemon=True)
        self._thread.start()
        _replicas.add(self)

    def forget_id(self) -> None:
        """Call once a rewind is in the log, since the replica may then move to a new MLflow run."""
        self._question += 1

    def wait_for_id(self) -> str | None:
        """The MLflow run that agrees with the log, or None if MLflow does not answer in time."""
        question, began = self._question, time.monotonic()
        if self._answer < question and self._is_working():
            self._feeder.set_priority(low=False)
            self._feeder.send(self._orders())
            while self._answer < question and self._is_working() and not self._is_stalled(began):
                time.sleep(_POLL)
            if not self._finishing:
                self._feeder.set_priority(low=True)
        if self._answer < question:
            logging.warning("The MLflow run is not known, since %s has not answered.", self.store)
            return None
        return self.run_id

    def begin_finishing(self) -> None:
        """Has the rest delivered, without waiting for it."""
        self._began = self._shown = time.monotonic()
        self._finishing = True
        self._feeder.send(self._orders())
        self._urgent = self._urgent or self._feeder.set_priority(low=False)

    def finish(self) -> str | None:
        """Waits for as long as delivering makes progress. If some is left, says how much and why."""
        try:
            while not self._over and not self._is_stalled(self._began) and not self._is_interrupted():
                time.sleep(_POLL)
        finally:
            self._stop()
        return self._undelivered() if self._left is None else " ".join(self._left) or None

    def close(self) -> None:
        """Like `finish`, and logs what is left. Until the log is complete, it leaves the feeder to go on."""
        if self._pid != os.getpid() or self._closed or not self._finishing:
            return
        try:
            self.finish()
        except KeyboardInterrupt:
            interrupt_all()
            raise
        finally:
            # What was refused has been said already.
            if not self._closed and self._left is None:
                logging.warning("%s Nothing is lost; to deliver it, run: %s", self._undelivered(), self._sync_command())
            self._closed = True

    def _undelivered(self) -> str:
        amount = f"{self._waiting:,} points are" if self._waiting else "The rest of the run is"
        stalled = f"no progress for {self._timeout:g} s"
        stalled += f" in uploading {self._uploading!r}" if self._uploading else ""
        problem = self._problem or ("the wait was interrupted" if self._is_interrupted() else stalled)
        return f"{amount} waiting for MLflow at {self.store} ({problem})."

    def _sync_command(self) -> str:
        return f"oscilloscope sync {shlex.quote(str(self._log.parent))}"

    def _is_working(self) -> bool:
        resting = self._refused_at is not None and not self._feeder.has_old_credentials()
        return not self._over and not resting and self._pid == os.getpid()

    def _is_interrupted(self) -> bool:
        return time.monotonic() - self._interrupted_at < _INTERRUPT_SECONDS

    def _is_stalled(self, since: float) -> bool:
        allowed = self._timeout if self._booted else max(self._timeout, _MAX_BOOT_SECONDS)
        return time.monotonic() - max(since, self._progressed) > allowed

    def _start(self) -> None:
        self._booted, self._progressed, self._refused_at = False, time.monotonic(), None
        self._feeder = FeederProcess(self._job | self._orders(), self._cwd, self._workspace)
        self._feeder.send(self._orders())  # Another thread may just have given new ones to the old process.
        if not self._urgent:
            self._feeder.set_priority(low=True)

    def _orders(self) -> dict[str, Any]:
        return {"finish": self._finishing, "question": self._question}

    def _stop(self) -> None:
        self._over = True
        if self._fragile:
            self._feeder.hang_up()  # It is building a database's schema, and will go on alone.
        else:
            self._feeder.kill()
            self._thread.join(1)
        if self._printer is not None:
            self._printer.join(1)

    def _supervise(self) -> None:
        starts, rest = 0, _REST_SECONDS
        try:
            while True:
                started = time.monotonic()
                for message in self._feeder.messages():
                    self._hear(message)
                status = self._feeder.wait()
                lasted = time.monotonic() - started > _LASTING_SECONDS and not self._finishing
                starts = 1 if lasted else starts + 1
                if starts >= _MAX_STARTS and self._refused_at is None and not self._over:
                    self._hear({"refused": f"the process that feeds it keeps ending, with status {status}"})
                if self._refused_at is not None:
                    if starts >= _MAX_STARTS and self._finishing:
                        return
                    if not self._rest(rest):
                        return
                    starts, rest = starts if self._finishing else 0, 2 * rest
                if self._over:
                    return
                self._replacing = self._fragile = False
                self._start()
                if self._over:
                    self._feeder.kill()
        except Exception as error:
            self._problem = f"its feeding process could not be run: {error!r}"
            logging.exception("MLflow at %s is no longer fed. The log goes on.", self.store)
            self._feeder.kill()
        finally:
            self._over = True

    def _rest(self, seconds: float) -> bool:
        """After a refusal, waits for a reason to ask again. False if the run ends first."""
        began = time.monotonic()
        while not self._over:
            finishing, waited = self._finishing, time.monotonic() - began
            if self._feeder.has_old_credentials() or waited > (_LASTING_SECONDS if finishing else seconds):
                self._problem = None
                return True
            if finishing:
                return False
            time.sleep(10 * _POLL)
        return False

    def _hear(self, message: dict[str, Any]) -> None:
        self._booted = True
        if self._replacing:
            return
        if message.get("progress"):
            self._progressed = time.monotonic()
        self._waiting = message.get("waiting", self._waiting)
        self._uploading = message.get("uploading", self._uploading)
        self._fragile = message.get("fragile", self._fragile)
        if "run_id" in message:
            self.run_id, self._answer = message["run_id"], message["answer"]
        if "warning" in message:
            self._say_once(message["warning"], message["warning"])
        if "trouble" in message:
            self._hear_trouble(message["trouble"])
        if "missing" in message or "refused" in message:
            self._hear_refusal(message)
        if message.get("done"):
            self._left, self._over = message["left"], True
        self._over = self._over or "stalled" in message
        if self._finishing and not self._over:
            self._show_progress()

    def _hear_trouble(self, cause: str | None) -> None:
        if cause and not self._problem and not self._finishing:
            logging.warning(
                "MLflow at %s is not accepting (%s). Training goes on, and it will catch up from the log.",
                self.store,
                cause,
            )
        self._problem = cause

    def _hear_refusal(self, message: dict[str, Any]) -> None:
        if self._feeder.has_old_credentials():
            self._replace()
        elif "missing" in message:
            if not self._catching_up:  # `sync` raises instead.
                advice = f"The rest is delivered, and the log has it all. To try again, run: {self._sync_command()}"
                self._say_once(message["topic"], f"{message['missing']} {advice}")
        else:
            cause, self._refused_at = message["refused"], time.monotonic()
            if not self._finishing:
                self._say_once(cause, f"MLflow at {self.store} refuses this run ({cause}). The log goes on.")
            self._problem = "it refused the run" if cause in self._said else cause

    def _replace(self) -> None:
        self._replacing = True
        self._feeder.kill()

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logging.warning("%s", text)

    def _show_progress(self) -> None:
        if time.monotonic() - self._shown <= max(_PROGRESS_EVERY, (self._shown - self._began) / 10):
            return
        self._shown = time.monotonic()
        doing = f"{self._waiting:,} points to go" if self._waiting else "finishing" if self.run_id else "connecting"
        # Not on this thread, which must go on hearing progress while a signal handler's caller holds the stream.
        if self._printer is None or not self._printer.is_alive():
            line = f"Delivering to MLflow at {self.store}: {doing}."
            printer = threading.Thread(target=_print, args=(line,), name="oscilloscope-progress", daemon=True)
            with contextlib.suppress(RuntimeError):  # Early releases of Python 3.12 start no thread during exit.
                printer.start()
                self._printer = printer
        if not self._urgent and not self._fragile and self._feeder.is_starved():
            self._urgent = True
            self._replace()


def _print(line: str) -> None:
    """absl hides information by default, and a silent wait looks like a hang."""
    # Ctrl-C also ends a `tee` that was reading this, and the delivery matters more than the line.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)


def interrupt_all() -> None:
    """Notes a Ctrl-C during a close, so that the runs which are closed next do not wait for MLflow either."""
    for replica in list(_replicas):
        replica._interrupted_at = time.monotonic()
