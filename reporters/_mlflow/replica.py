"""Starts and supervises the feeder: the process that copies a log to MLflow.

MLflow runs in a process of its own because importing it beside the user's code is unsafe on another thread, its
retry settings are process-wide, and only a process can be ended in the middle of a call that hangs.
"""

import math
import os
import threading
import time
import weakref
from pathlib import Path

from oscilloscope import logging
from reporters._common.credentials import public_uri
from reporters._mlflow.feeder_process import FeederProcess
from reporters._mlflow.messages import Job, Message, Order
from reporters._mlflow.notices import Notices

_POLL = 0.02
_MAX_STARTUP_SECONDS = 120.0
# Feeders that end this often in a row, each before it has run for `_STABLE_SECONDS`, count as a refusal.
_MAX_STARTS = 4
_STABLE_SECONDS = 60.0
# A store that has refused the run is asked again after this long, and then after twice as long.
_RETRY_SECONDS = 300.0
# One Ctrl-C stops the wait for every run that is closed this soon after it.
_INTERRUPT_SECONDS = 10.0

_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()


class Replica:
    """A run's copy in MLflow. A thread reads the feeder's messages, and restarts a feeder that has ended.

    Attributes:
        store: The tracking URI, without credentials.
        run_id: The MLflow run, once it is known.
    """

    def __init__(self, log: Path, uri: str, timeout: float, workspace: str | None, *, sync: bool = False) -> None:
        self.store = public_uri(uri)
        self.run_id: str | None = None
        self._log, self._uri, self._timeout, self._workspace, self._sync = log, uri, timeout, workspace, sync
        self._pid, self._cwd = os.getpid(), os.getcwd()
        self._notices = Notices(log, self.store)
        self._id_request, self._id_answered = 1, 0
        self._refusals: list[str] | None = None  # Known once the feeder has finished.
        self._stopped = self._closed = False
        self._finishing = self._full_priority = sync
        self._interrupted_at = -math.inf
        self._finishing_since = time.monotonic()
        self._start_feeder()
        self._thread = threading.Thread(target=self._supervise, name="oscilloscope-mlflow", daemon=True)
        self._thread.start()
        _replicas.add(self)

    def forget_id(self) -> None:
        """Has the id asked for again. Call it once a rewind is in the log, which may start a new MLflow run."""
        self._id_request += 1

    def wait_for_id(self) -> str | None:
        """Returns the id of the MLflow run that agrees with the log, or None if MLflow does not answer in time."""
        request, began = self._id_request, time.monotonic()
        if self._id_answered < request and self._is_active():
            self._feeder.set_priority(low=False)
            self._feeder.send(self._order())
            while self._id_answered < request and self._is_active() and not self._is_stalled(began):
                time.sleep(_POLL)
            if not self._finishing:
                self._feeder.set_priority(low=True)
        if self._id_answered < request:
            logging.warning("The MLflow run is not known, since %s has not answered.", self.store)
            return None
        return self.run_id

    def begin_finishing(self) -> None:
        """Tells the feeder to deliver the rest, and does not wait for it."""
        self._finishing_since = time.monotonic()
        self._finishing = True
        self._feeder.send(self._order())
        self._full_priority = self._full_priority or self._feeder.set_priority(low=False)

    def finish(self) -> str | None:
        """Waits for as long as the delivery makes progress. Returns how much is left and why, or else None."""
        try:
            while not self._stopped and not self._is_stalled(self._finishing_since) and not self._is_interrupted():
                time.sleep(_POLL)
        finally:
            self._stop()
        return self._undelivered() if self._refusals is None else " ".join(self._refusals) or None

    def close(self) -> None:
        """Like `finish`, but logs what is left. Until the log is complete, it leaves the feeder running."""
        if self._pid != os.getpid() or self._closed or not self._finishing:
            return
        try:
            self.finish()
        except KeyboardInterrupt:
            interrupt_all()
            raise
        finally:
            if not self._closed and self._refusals is None:  # Refusals have been logged already.
                command = self._notices.sync_command
                logging.warning("%s Nothing is lost; to deliver it, run: %s", self._undelivered(), command)
            elif not self._closed:
                self._notices.show_link()
            self._closed = True

    def abandon(self) -> None:
        """Stops feeding at once and for good, since the MLflow run is now another writer's."""
        self._closed = True
        self._stop()

    def _undelivered(self) -> str:
        return self._notices.undelivered(self._timeout, self._is_interrupted())

    def _is_active(self) -> bool:
        waits_to_retry = self._refused and not self._feeder.has_old_credentials()
        return not self._stopped and not waits_to_retry and self._pid == os.getpid()

    def _is_interrupted(self) -> bool:
        return time.monotonic() - self._interrupted_at < _INTERRUPT_SECONDS

    def _is_stalled(self, since: float) -> bool:
        allowed = max(self._timeout, _MAX_STARTUP_SECONDS) if self._starting else self._timeout
        return time.monotonic() - max(since, self._progress_at) > allowed

    def _order(self) -> Order:
        return {"finish": self._finishing, "id_request": self._id_request}

    def _start_feeder(self) -> None:
        self._starting, self._progress_at = True, time.monotonic()
        self._refused = self._restarting = self._creating_schema = False
        log, order = str(self._log), self._order()
        job = Job(**order, log=log, uri=self._uri, timeout=self._timeout, parent=self._pid, sync=self._sync)
        self._feeder = FeederProcess(job, self._cwd, self._workspace)
        self._feeder.send(self._order())  # Another thread may just have given a new one to the old process.
        if not self._full_priority:
            self._feeder.set_priority(low=True)

    def _restart_feeder(self) -> None:
        self._restarting = True
        self._feeder.kill()

    def _stop(self) -> None:
        self._stopped = True
        if self._creating_schema:
            self._feeder.detach()
        else:
            self._feeder.kill()
            self._thread.join(1)
        self._notices.flush()

    def _supervise(self) -> None:
        starts, delay = 0, _RETRY_SECONDS
        try:
            while True:
                started = time.monotonic()
                for message in self._feeder.messages():
                    self._handle(message)
                status = self._feeder.wait()
                was_stable = time.monotonic() - started > _STABLE_SECONDS and not self._finishing
                starts = 1 if was_stable else starts + 1
                if starts >= _MAX_STARTS and not self._refused and not self._stopped:
                    self._handle({"run_refused": f"the process that feeds it keeps ending, with status {status}"})
                if self._refused:
                    if (starts >= _MAX_STARTS and self._finishing) or not self._wait_to_retry(delay):
                        return
                    starts, delay = starts if self._finishing else 0, 2 * delay
                if self._stopped:
                    return
                self._start_feeder()
                if self._stopped:
                    self._feeder.kill()
        except Exception as error:
            self._notices.problem = f"its feeding process could not be run: {error!r}"
            logging.exception("MLflow at %s is no longer fed. The log goes on.", self.store)
            self._feeder.kill()
        finally:
            self._stopped = True

    def _wait_to_retry(self, delay: float) -> bool:
        """Waits after a refusal until the credentials change or `delay` has passed. False if the run ends first."""
        began = time.monotonic()
        while not self._stopped:
            finishing, waited = self._finishing, time.monotonic() - began
            if self._feeder.has_old_credentials() or waited > (_STABLE_SECONDS if finishing else delay):
                self._notices.problem = None
                return True
            if finishing:
                return False
            time.sleep(10 * _POLL)
        return False

    def _handle(self, message: Message) -> None:
        self._starting = False
        if self._restarting:
            return
        if message.get("progress"):
            self._progress_at = time.monotonic()
        self._creating_schema = message.get("creating_schema", self._creating_schema)
        self.run_id, self._id_answered = message.get("run_id", (self.run_id, self._id_answered))
        self._notices.update(message, self._finishing)
        if ("item_refused" in message or "run_refused" in message) and self._feeder.has_old_credentials():
            self._restart_feeder()
        elif "item_refused" in message and not self._sync:  # `sync` raises instead.
            self._notices.item_refused(*message["item_refused"])
        elif "run_refused" in message:
            self._refused = True
            self._notices.run_refused(message["run_refused"], self._finishing)
        if "done" in message or "stalled" in message:
            self._refusals, self._stopped = message.get("done", self._refusals), True
        elif self._finishing and not self._stopped:
            is_slow = self._notices.show_progress(self._finishing_since, connected=bool(self.run_id))
            if is_slow and not self._full_priority and not self._creating_schema and self._feeder.is_starved():
                self._full_priority = True
                self._restart_feeder()


def interrupt_all() -> None:
    """Notes a Ctrl-C during a close, so that the runs which are closed next do not wait for MLflow either."""
    for replica in list(_replicas):
        replica._interrupted_at = time.monotonic()
