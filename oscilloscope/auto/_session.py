"""The run behind `auto`: the enclosing one, or one that is opened when it is needed and again after it is closed."""

import importlib.util
import inspect
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from oscilloscope._reporting.background import BackgroundReporter
from oscilloscope._reporting.processes import current_process
from oscilloscope._reporting.reporter import ForwardingReporter, Reporter
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._util.checks import did_you_mean
from oscilloscope._util.logging import logging
from oscilloscope.auto._environment import describe_environment
from oscilloscope.auto._setup import Setup
from reporters import Run, open_runs, read_run, start_run

# The runs that `auto` has opened. They enclose nothing: the next trial of a sweep gets a run of its own.
_own_runs: weakref.WeakSet[Run] = weakref.WeakSet()
# The session that records to an enclosing run under the plain names.
_first_in: "weakref.WeakKeyDictionary[Run, weakref.ref[Session]]" = weakref.WeakKeyDictionary()
_ticks = itertools.count()


class _OpeningReporter(ForwardingReporter):
    """Forwards to a session's run, and has that opened before anything is reported."""

    def __init__(self, open_run: Callable[[], object]) -> None:
        super().__init__()
        self._open_run = open_run
        self.per_worker = True  # The run itself knows whether this process writes.

    def forward_to(self, reporter: Reporter | None) -> None:
        self._reporters = () if reporter is None else (reporter,)
        for upstream in self._upstreams():
            self._add_upstream(upstream)

    def rewind(self, step: int) -> None:
        self._open_run()
        super().rewind(step)

    def _each_here(self, call: Callable[[Reporter], object]) -> None:
        if not self._reporters:
            self._open_run()
        self._each(call)


class Session:
    """A scope and its run. Whoever closes the run, the scope is finished first.

    Args:
        options: For `start_run`.
        name: The prefix for its series, if another session records to the same run at the same time.

    Attributes:
        start_step: The step that it is to count from, if that is not the run's last.
        step: What must stay alive until the scope is finished, for it to know the last state.
        setup: What is recorded once for the diagnosis.
        echo: A reporter that gets the scope's values too, if it is set before the run is opened.
    """

    def __init__(self, options: dict[str, Any], name: str) -> None:
        known = inspect.signature(start_run).parameters
        for key in options.keys() - known.keys():
            raise TypeError(f"auto takes the arguments of start_run, which has no {key!r}. {did_you_mean(key, known)}")
        self.options, self._name = dict(options), name
        self.start_step: int | None = None
        self.step: object = None
        self.echo: Reporter | None = None
        self._lock = threading.RLock()
        self._run: Run | None = None
        self._is_open = self._is_closing = self._awaits_mlflow = False
        self._made_at, self._opened_at = next(_ticks), -1
        self._first_step = 0
        self._finished_at: int | None = None
        self._reporter = _OpeningReporter(self.open)
        self.scope = MetricCallback(reporter=self._reporter)
        self.setup = Setup(self.scope)
        self._diagnosed_at = 0
        self._printed: set[str] = set()

    def run(self, without_mlflow: bool = False) -> Run:
        """Returns the latest run, and opens one if there has been none."""
        return self.open(without_mlflow) if self._run is None else self._run

    def open(self, without_mlflow: bool = False) -> Run:
        """Returns the open run. `without_mlflow` is for a run whose MLflow run someone else is still to start."""
        with self._lock:
            if self._run is not None and self._is_open and self._awaits_mlflow and not without_mlflow:
                self._run.close()
            if self._run is None or not self._is_open:
                run = self._enclosing_run() or self._own_run(without_mlflow)
                run._before_closing(self._leave)
                target = run if self.start_step is None else run.with_prefix(self._name)
                self._reporter.forward_to(target if self.echo is None else target.plus(self.echo))
                self._run, self._is_open = run, True
            return self._run

    def close(self) -> None:
        """Finishes the scope, and closes the run if it is not the user's."""
        if self._is_open and self._run is not None:
            if self._run not in _own_runs:
                self._leave()
                return
            self._is_closing = True
            try:
                self._run.close()
            finally:
                self._is_closing = False
            self._print_findings()

    def note_finished(self) -> None:
        self._finished_at = self.scope.last_step

    def _leave(self) -> None:
        try:
            if self._is_open and (self.scope.last_step or 0) > max(self._first_step, self._finished_at or 0):
                self.note_finished()
                self.scope.finish()
            if self._is_open:
                self.setup.store()
            if self._is_open and not self._is_closing:
                self._print_findings()
        finally:
            self._is_open = False
            self._reporter.forward_to(None)

    def _print_findings(self) -> None:
        """Says what is wrong, once. A loop of many short fits is read again only as it grows by a quarter."""
        run, steps = self._run, (self.scope.last_step or 0) - self._first_step
        if run is None or steps <= 1.25 * self._diagnosed_at or not (run.per_worker or current_process().is_chief):
            return
        self._diagnosed_at = steps
        try:
            if self._is_open:
                BackgroundReporter.flush(run)  # The run's own would wait for its bucket too.
            findings = read_run(run.directory).diagnose()
            # To stop early is no bad end, and another fit may follow.
            findings.unchecked.pop("stopped_early", None)
            if symptoms := {x["symptom"] for x in findings if x["causes"][0] != "too_few_steps"} - self._printed:
                self._printed |= symptoms
                print(f"Oscilloscope's diagnosis of {run.directory}:\n\n{findings}", file=sys.stderr, flush=True)
        except Exception as error:
            logging.warning("auto could not diagnose the run: %r.", error)

    def _enclosing_run(self) -> Run | None:
        run = next((run for run in open_runs() if run not in _own_runs), None)
        if run is None or "directory" in self.options or self._run in _own_runs:
            return None
        if run is self._run:
            return run
        if ignored := sorted(self.options.keys() - {"params"}):
            logging.warning("auto records to the enclosing run, and so ignores %s.", ignored)
        other = _first_in[run]() if run in _first_in else None
        if other is not None and other._is_open and other._opened_at > self._made_at:
            logging.warning("Two steps record to one run, so the series of the second are under %r.", self._name)
            self.start_step = other._first_step
        else:
            _first_in[run] = weakref.ref(self)
        return self._introduce(run)

    def _own_run(self, without_mlflow: bool) -> Run:
        options = {key: x for key, x in self.options.items() if key != "params"}
        options.setdefault("mlflow_thinning", True)
        before = self._run if self._run in _own_runs else None
        if before is not None:
            directory = before.directory.parent if options.get("per_worker") else before.directory
            options |= {"directory": options["directory"] if before.url else directory, "resume_from": "last"}
        if "mlflow" not in options and "mlflow" not in sys.modules and importlib.util.find_spec("mlflow") is None:
            logging.log_first_n(logging.WARNING, "MLflow is not installed, so auto keeps only the local log.", 1)
            options["mlflow"] = False
        if without_mlflow:
            options["mlflow"] = False
        elif before is None or self._awaits_mlflow:
            options |= _active_mlflow_run(options)
        self._awaits_mlflow = without_mlflow
        run = start_run(**options)
        _own_runs.add(run)
        return self._introduce(run) if before is None else run

    def _introduce(self, run: Run) -> Run:
        self._opened_at, self._first_step = next(_ticks), run.last_step or 0
        run.report_params({"environment": describe_environment()})
        if (params := self.options.get("params")) is not None:
            run.report_params(params)
        return run


def _active_mlflow_run(options: dict[str, Any]) -> dict[str, str]:
    """Returns the option that feeds MLflow's active run, the user's or autolog's, unless another place is named."""
    active = getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()
    is_placed = any(options.get(key) for key in ("tracking_uri", "parent", "mlflow_run_id", "per_worker"))
    return (
        {} if active is None or is_placed or not options.get("mlflow", True) else {"mlflow_run_id": active.info.run_id}
    )
