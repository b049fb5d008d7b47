"""The callback that `auto.keras_callback` returns."""

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from oscilloscope._reporting.processes import current_process
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries
from oscilloscope._util.logging import logging
from oscilloscope._values.plain import plain_data
from oscilloscope.adapters.keras import KerasCallback
from oscilloscope.adapters.keras._fit import Fit
from oscilloscope.adapters.keras._internals import fit_arguments
from oscilloscope.arrays import to_numpy
from oscilloscope.auto import _model
from oscilloscope.auto._panel import add_panel
from oscilloscope.auto._session import Session
from oscilloscope.auto._spacing import SPARSE
from reporters import Run, read_run

# Autolog uses these names for series by epoch. The tag has them reach MLflow as "step/<name>".
_BESIDE_AUTOLOG = {"oscilloscope.by_step": "loss,learning_rate"}


def _autolog_is_on() -> bool:
    utils = sys.modules.get("mlflow.utils.autologging_utils")
    return utils is not None and not all(map(utils.autologging_is_disabled, ("keras", "tensorflow")))


class AutoCallback(KerasCallback):
    """Records the standard panel during `fit`, with Keras's own metrics, the settings and the model's summary."""

    _never_stops = True

    def __init__(self, session: Session) -> None:
        super().__init__(session.scope)
        self._session = session
        self._sees_each_step = True
        self._has_summary = self._counts_on = False
        self._epoch_number = 0
        self._optimizers: dict[str, tuple[keras.Optimizer, object]] = {}
        self._seen_step = 0
        self._described: tuple[object, ...] = ()
        self._is_new_fit, self._setup_at = False, 0
        add_panel(session, SPARSE, lambda: self._sees_each_step)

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
        self._counts_on = not settings.get("initial_epoch")
        if self._counts_on and not self._epoch_number and run.last_step and current_process().is_chief:
            _attempt("the count of earlier epochs", lambda: self._read_epoch_number(run))
        _attempt("the settings", lambda: run.report_params({"fit": settings}))
        _attempt("the optimizer", lambda: self._note_optimizers(run))
        self._is_new_fit = True
        super().on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Entries | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        if self._is_new_fit:  # Only now have other callbacks restored their weights, and is the step known.
            self._is_new_fit = False
            self._session.note_finished()  # A fit that ends before its first step has no last one to record.
            _attempt("the setup", self._begin_setup)
            if all(layer.built for layer in (self.model, *self.model.layers)):
                self._log_summary()  # Now, since a first epoch may take days or never end.

    def on_train_batch_begin(self, batch: int, logs: Entries | None = None) -> None:
        if self._session.setup.is_open:
            self._look_at_last_batch()
        super().on_train_batch_begin(batch, logs)

    def _begin_setup(self) -> None:
        """Describes a fit, unless it goes on with the model, the loss and the kind of data of the one before."""
        setup, model, data = self._session.setup, self.model, fit_arguments(("x", "y"))
        batch = data.get("x"), data.get("y")
        parts = [x for x in keras.tree.flatten(batch) if x is not None]
        are_arrays = bool(parts) and all(isinstance(x, np.ndarray) for x in parts)
        # A few entries tell other data from the same, even where Keras has split it anew.
        marks = [(x.shape, str(x.flat[:4])) if are_arrays else type(x) for x in parts]
        described = id(model), id(model.optimizer), marks
        step = self._started().step
        is_same = described == self._described or (described[:2] == self._described[:2] and step < 2 * self._setup_at)
        if is_same and step > self._setup_at:
            return
        self._described, self._setup_at, self._seen_step = described, step, step
        setup.begin(step)
        setup.note_model(model)
        setup.note("the loss", lambda: _model.describe_loss(getattr(model, "loss", None)))
        setup.note("the optimizer", lambda: _model.describe_optimizer(model.optimizer))
        if are_arrays:
            setup.add_batch(lambda: batch, is_all=True)

    def _look_at_last_batch(self) -> None:
        """A data set is never drawn from. What can be seen of it are the batches that have been trained on."""
        setup, fit = self._session.setup, self._started()
        if setup.wants_batches and fit.step > self._seen_step:
            self._add_last_batch(fit)
        if not setup.wants_batches:
            setup.store()

    def _add_last_batch(self, fit: Fit) -> None:
        self._seen_step = fit.step
        for data in (data for batch in fit.runner.counter.last.batches for data in batch.data):
            self._session.setup.add_batch(lambda: data if isinstance(data, tuple) else (data,))  # noqa: B023

    def on_epoch_end(self, epoch: int, logs: Entries | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._epoch_number = max(epoch, self._epoch_number if self._counts_on else 0) + 1
        # Not a measurement, since one that waits for the end of an epoch may make every step keep its state.
        values, run = {"number": self._epoch_number, **(logs or {})}, self._session.open()
        for name, value in values.items():
            _attempt(repr(name), lambda: run.report(self.scope.last_step or 0, "epoch", {name: value}))  # noqa: B023
        if not self._has_summary:  # Only now is a model that builds on its first batch complete.
            self._log_summary()
        held, self._optimizers = self._optimizers, {}
        # Of several optimizers, one may be the default that `compile` made and nothing applies.
        if used := {name: config for name, (one, config) in held.items() if to_numpy(one.iterations)}:
            run.report_params({"optimizers": used})

    def _finish(self, fit: Fit) -> None:
        if self._session.setup.wants_batches and self._seen_step < fit.step:
            self._add_last_batch(fit)
        self._session.note_finished()
        try:
            super()._finish(fit)
        finally:
            self._session.close()

    def _read_epoch_number(self, run: Run) -> None:
        """A run that is resumed, or that encloses several callbacks, may have epochs that this one has not seen."""
        run.flush()
        if "epoch/number" in (log := read_run(run.directory)).names:
            self._epoch_number = int(log.series("epoch/number")[1][-1])

    def _note_optimizers(self, run: Run) -> None:
        """Reports the only optimizer's settings, or keeps those of several until it is known which are applied."""
        held = {name: x for name, x in vars(self.model).items() if isinstance(x, keras.Optimizer)}
        is_only = all(x is self.model.optimizer for x in held.values())
        self._optimizers = {} if is_only else {name: (x, _settings_of(x)) for name, x in held.items()}
        if is_only:
            run.report_params({"optimizer": _settings_of(self.model.optimizer)})

    def _log_summary(self) -> None:
        self._has_summary = True
        _attempt("the model's summary", lambda: _store_summary(self.model, self._session.open()))


def _store_summary(model: keras.Model, run: Run) -> None:
    lines: list[str] = []
    model.summary(print_fn=lambda line, **_: lines.append(line))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model_summary.txt")
        path.write_text("\n".join(lines), encoding="utf-8")
        run.log_artifact(path)


def _settings_of(optimizer: keras.Optimizer) -> object:
    """Keras numbers the optimizers of a process, as in "adam_5", which would set the runs of a sweep apart."""
    settings = plain_data({"optimizer": optimizer})["optimizer"]
    if isinstance(settings, dict) and isinstance(settings.get("name"), str):
        settings["name"] = re.sub(r"_\d+$", "", settings["name"])
    return settings


def _attempt(what: str, record: Callable[[], None]) -> None:
    """Training must not end over something that the user did not ask for."""
    try:
        record()
    except Exception as error:
        logging.log_first_n(logging.WARNING, "auto does not record %s: %r.", 5, what, error)
