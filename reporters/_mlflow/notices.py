"""Tells the user how the delivery to MLflow is going."""

import collections
import contextlib
import shlex
import sys
import threading
import time
from pathlib import Path

from oscilloscope import logging
from reporters._common.text import duration, escaped
from reporters._mlflow.messages import Message
from reporters._mlflow.receipt import link_to

_PROGRESS_SECONDS = 3.0
# The time left follows from the pace of this many batches.
_PACE_OF_LAST = 200


def _print(line: str) -> None:
    """Prints to stderr: absl hides information by default, and a silent wait looks like a hang."""
    # Ctrl-C also ends a `tee` that was reading this, and the delivery matters more than the line.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)


class Notices:
    """Turns the feeder's messages into warnings and progress lines.

    Attributes:
        problem: Why nothing is being delivered, if that is known.
        sync_command: What to type to deliver the rest.
    """

    def __init__(self, log: Path, store: str) -> None:
        self.problem: str | None = None
        self.sync_command = f"oscilloscope sync {shlex.quote(str(log.parent))}"
        self._store = store
        self._ui_command = f"oscilloscope ui {shlex.quote(str(log.parent))}"
        self._page: str | None = None
        self._waiting = 0
        self._history: collections.deque[tuple[float, int]] = collections.deque(maxlen=_PACE_OF_LAST)
        self._uploading: str | None = None
        self._warned: set[str] = set()
        self._printer: threading.Thread | None = None
        self._printed_at = time.monotonic()

    def update(self, message: Message, finishing: bool) -> None:
        self._waiting = message.get("waiting", self._waiting)
        if finishing and "waiting" in message:
            self._history.append((time.monotonic(), self._waiting))
        self._uploading = message.get("uploading", self._uploading)
        self._page = message.get("page", self._page)
        if "topic_warning" in message:
            self._warn_once(*message["topic_warning"])
        if "warning" in message:
            self._warn_once(message["warning"], message["warning"])
        if "outage" in message:
            if (cause := message["outage"]) and not self.problem and not finishing:
                advice = "Training goes on, and it will catch up from the log."
                logging.warning("MLflow at %s is not accepting (%s). %s", self._store, cause, advice)
            self.problem = cause

    def item_refused(self, topic: str, text: str) -> None:
        advice = f"The rest is delivered, and the log has it all. To try again, run: {self.sync_command}"
        self._warn_once(topic, f"{text} {advice}")

    def run_refused(self, cause: str, finishing: bool) -> None:
        if not finishing:
            self._warn_once(cause, f"MLflow at {self._store} refuses this run ({cause}). The log goes on.")
        self.problem = "it refused the run" if cause in self._warned else cause

    def undelivered(self, timeout: float, interrupted: bool) -> str:
        """Returns a sentence that says how much is left, and why."""
        amount = f"{self._waiting:,} points are" if self._waiting else "The rest of the run is"
        stalled = f"no progress for {timeout:g} s" + (f" in uploading {self._uploading!r}" if self._uploading else "")
        problem = self.problem or ("the wait was interrupted" if interrupted else stalled)
        return f"{amount} waiting for MLflow at {self._store} ({problem})."

    def show_progress(self, began: float, connected: bool) -> bool:
        """Prints a line now and then, more rarely as the wait grows. Returns whether one was due."""
        last = max(self._printed_at, began)
        if time.monotonic() - last <= max(_PROGRESS_SECONDS, (last - began) / 10):
            return False
        self._printed_at = time.monotonic()
        doing = f"{self._waiting:,} points to go" if self._waiting else "finishing" if connected else "connecting"
        if self._waiting and self._history and (done := self._history[0][1] - self._waiting) > 0:
            doing += f", about {duration(self._waiting * (time.monotonic() - self._history[0][0]) / done)} left"
        self._say(f"Delivering to MLflow at {self._store}: {doing}.")
        return True

    def show_link(self) -> None:
        """Prints the link to the run's charts, or for a store that is no server, the command that gives it."""
        if self._page is not None and not self._store.startswith("databricks"):
            self._say(escaped(f"The run's charts: {link_to(self._store, self._page) or self._ui_command}"))
            self.flush()

    def _say(self, line: str) -> None:
        # Not on this thread, which must go on while a signal handler's caller holds the stream.
        if self._printer is None or not self._printer.is_alive():
            printer = threading.Thread(target=_print, args=(line,), name="oscilloscope-progress", daemon=True)
            with contextlib.suppress(RuntimeError):  # Early releases of Python 3.12 start no thread during exit.
                printer.start()
                self._printer = printer

    def flush(self) -> None:
        if self._printer is not None:
            self._printer.join(1)

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logging.warning("%s", text)
