"""The callback that `auto.keras_callback` returns."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries
from oscilloscope._util.logging import logging
from oscilloscope._values.plain import plain_data
from oscilloscope.adapters.keras import KerasCallback
from oscilloscope.adapters.keras._fit import Fit
from oscilloscope.adapters.keras._internals import fit_arguments
from oscilloscope.arrays import to_numpy
from oscilloscope.auto._panel import add_panel
from oscilloscope.auto._session import Session
from reporters import Run

# Autolog uses these names for series by epoch. The tag has them reach MLflow as "step/<name>".
_BESIDE_AUTOLOG = {"oscilloscope.by_step": "loss,learning_rate"}


def _autolog_is_on() -> bool:
    utils = sys.modules.get("mlflow.utils.autologging_utils")
    return utils is not None and not all(map(utils.autologging_is_disabled, ("keras", "tensorflow")))


class AutoCallback(KerasCallback):
    """Records the standard panel during `fit`, with Keras's own metrics, the settings and the model's summary."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.scope)
        self._session = session
        self._sees_each_step = True
        self._has_summary = False
        self._optimizers: dict[str, tuple[keras.Optimizer, object]] = {}
        add_panel(session.scope, lambda: self._sees_each_step)

    @property
    def scope(self) -> MetricCallback:
        """The measurements, to which more can be added."""
        return self._session.scope

    @property
    def run(self) -> Run:
        # Autolog starts its MLflow run only in `fit`.
        return self._session.run(without_mlflow=_autolog_is_on() and sys.modules["mlflow"].active_run() is None)

    def on_train_begin(self, logs: Entries | None = None) -> None:
        session, model = self._session, self.model
        if _autolog_is_on():
            session.options["tags"] = {**(session.options.get("tags") or {}), **_BESIDE_AUTOLOG}
        run = session.open()
        per_execution = int(to_numpy(model.steps_per_execution))
        self._sees_each_step, self._has_summary = per_execution == 1, False
        settings = {
            **fit_arguments(),
            "steps_per_epoch": self.params.get("steps"),
            "steps_per_execution": per_execution,
        }
        _attempt("the settings", lambda: run.report_params({"fit": settings}))
        _attempt("the optimizer", lambda: self._note_optimizers(run))
        super().on_train_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Entries | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        # Not a measurement, since one that waits for the end of an epoch may make every step keep its state.
        values, run = {"number": epoch + 1, **(logs or {})}, self._session.open()
        for name, value in values.items():
            _attempt(repr(name), lambda: run.report(self.scope.last_step or 0, "epoch", {name: value}))  # noqa: B023
        if not self._has_summary:  # Only now is a model that builds on its first batch complete.
            self._has_summary = True
            _attempt("the model's summary", lambda: self._log_summary(run))
            # Of several optimizers, one may be the default that `compile` made and nothing applies.
            if used := {name: config for name, (one, config) in self._optimizers.items() if to_numpy(one.iterations)}:
                run.report_params({"optimizers": used})

    def _finish(self, fit: Fit) -> None:
        self._session.note_finished()
        try:
            super()._finish(fit)
        finally:
            self._session.close()

    def _note_optimizers(self, run: Run) -> None:
        """Reports the only optimizer's settings, or keeps those of several until it is known which are applied."""
        held = {name: x for name, x in vars(self.model).items() if isinstance(x, keras.Optimizer)}
        is_only = all(x is self.model.optimizer for x in held.values())
        self._optimizers = {} if is_only else {name: (x, plain_data({name: x})[name]) for name, x in held.items()}
        if is_only:
            run.report_params({"optimizer": self.model.optimizer})

    def _log_summary(self, run: Run) -> None:
        lines: list[str] = []
        self.model.summary(print_fn=lambda line, **_: lines.append(line))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model_summary.txt")
            path.write_text("\n".join(lines), encoding="utf-8")
            run.log_artifact(path)


def _attempt(what: str, record: Callable[[], None]) -> None:
    """Training must not end over something that the user did not ask for."""
    try:
        record()
    except Exception as error:
        logging.log_first_n(logging.WARNING, "auto does not record %s: %r.", 5, what, error)
