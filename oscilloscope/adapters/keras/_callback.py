"""`KerasCallback`: the hooks of `fit`, and the step that it starts from."""

import functools
import weakref
from collections.abc import Callable, Sequence

import keras

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Entries
from oscilloscope._values.steps import as_count, as_step
from oscilloscope.adapters._tracing_driver import step_reached
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._backup import BackupPositions, Position
from oscilloscope.adapters.keras._choose import runner_of
from oscilloscope.adapters.keras._counter import UpdateCounter
from oscilloscope.adapters.keras._fit import Execution, Fit
from oscilloscope.adapters.keras._runner import Runner
from oscilloscope.adapters.keras._update import Update

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_NEVER_STOP = (
    *("History", "ProgbarLogger", "CSVLogger", "TensorBoard", "ModelCheckpoint", "BackupAndRestore"),
    *("LearningRateScheduler", "ReduceLROnPlateau"),
)
# How far into an update a model that accumulates by itself was left. A new `compile` does not reset that.
_PHASES: weakref.WeakKeyDictionary[keras.Model, int] = weakref.WeakKeyDictionary()


class KerasCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs a scope's measurements during `model.fit`.

    They can read `loss`, `grads`, `params`, `updates`, `batch`, `learning_rate`, `learning_rates`, `epoch`, `logs`,
    `batch_logs`, `activations`, `activation_grads`, `model`, `loss_fun` and `acc_fun`. A step is one optimizer update,
    or with several optimizers one batch. A model of Keras 2 (`tf_keras`) gives its weights, updates, rate and logs.

    Args:
        scope: The measurements, and where they go.
        start_step: The number of steps taken before the first `fit` with this callback. By default it is the
            scope's last step; for a new scope, the reporter's or the optimizer's, whichever is later.
        accumulation_steps: The batches in an update, if the model's own `train_step` accumulates gradients. An
            optimizer's `gradient_accumulation_steps` need not be given.

    Examples:
        >>> import keras
        >>> model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        >>> model.compile(keras.optimizers.SGD(0.25), "mse")
        >>> memory = reporters.MemoryReporter()
        >>> scope = osc.MetricCallback(reporter=memory)
        >>> scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
        >>> _ = model.fit(np.ones((3, 1)), np.full(3, 4.0), batch_size=1, verbose=0, callbacks=[KerasCallback(scope)])
        >>> memory.store["loss"]
        [16.0, 4.0, 1.0]
    """

    def __init__(
        self, scope: MetricCallback, *, start_step: int | None = None, accumulation_steps: int | None = None
    ) -> None:
        super().__init__()
        if not isinstance(scope, MetricCallback):
            raise TypeError(f"KerasCallback takes an oscilloscope.MetricCallback, not {scope!r}.")
        self._scope = scope
        self._start_step = None if start_step is None else as_step(start_step, "start_step")
        self._per_update = None if accumulation_steps is None else as_count(accumulation_steps, "accumulation_steps")
        self._fit: Fit | None = None
        self._per_update_of_fit = self._per_update
        self._peers: Sequence[keras.callbacks.Callback] = ()
        self._runs_all_epochs = False
        self._positions = BackupPositions((), 0)
        self._applied_before: int | None = None

    # Keras 2 asks every callback these. Without the first, it would fetch the logs from the device on every batch.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    _implements_predict_batch_hooks = _implements_test_batch_hooks

    def set_model(self, model: keras.Model) -> None:
        """Is called by Keras before `fit`."""
        super().set_model(model)
        # This comes before any on_train_begin, in which another callback may restore a backup.
        self._applied_before = _internals.apply_count(self.model)

    def on_train_begin(self, logs: Entries | None = None) -> None:
        model = self.model
        if isinstance(model.train_function, Execution):
            model.train_function.withdraw()
        if self._applied_before is None:
            self._applied_before = _internals.apply_count(model)
        self._fit = None
        self._peers = list(_internals.running_callbacks() or ())
        ours = [peer for peer in self._peers if isinstance(peer, KerasCallback)]
        if sum(peer._scope is self._scope for peer in ours) > 1:
            raise ValueError("Two KerasCallbacks share one scope, which would record each step twice. Use one.")
        given = {peer._per_update for peer in ours} - {None}
        if len(given) > 1:
            raise ValueError(f"The KerasCallbacks of one model disagree on accumulation_steps: {given}.")
        self._per_update_of_fit = self._per_update or next(iter(given), None)
        self._positions = BackupPositions(self._peers, ours.index(self) if self in ours else 0)
        # Another scope's alarm may stop training, and data that is cut into epochs may run out.
        self._runs_all_epochs = (
            ours == [self]
            and all(type(peer) is KerasCallback or _never_stops(peer) for peer in self._peers)
            and _internals.fit_arguments(("steps_per_epoch",)) == {"steps_per_epoch": None}
        )

    def on_epoch_begin(self, epoch: int, logs: Entries | None = None) -> None:
        may_be_last = not self._runs_all_epochs or epoch + 1 >= ((self.params or {}).get("epochs") or 0)
        self._started(epoch).begin_epoch(epoch, may_be_last)

    def on_train_batch_begin(self, batch: int, logs: Entries | None = None) -> None:
        # Not self.model, which on JAX would copy the state into the variables on every batch.
        fit = self._fit or self._started()
        model = fit.runner.model
        function = model.train_function
        if type(function) is not Execution:
            if function is not fit.runner.function:
                model.make_train_function()
                fit.switch(self._runner(self.model, None))
            function = vars(model)["train_function"] = Execution(fit.runner)
        elif fit in function.fits:
            function.withdraw()
            raise RuntimeError(
                f"In Keras {keras.__version__}, fit does not call model.train_function, so steps cannot be counted."
            )
        elif function.runner is not fit.runner:
            fit.switch(function.runner)
        fit.left = fit.batches - batch if fit.batches else 0
        function.fits.append(fit)

    def on_epoch_end(self, epoch: int, logs: Entries | None = None) -> None:
        fit = self._started()
        fit.logs = dict(logs or {})
        self._save_position(fit, epoch + 1)
        with fit.measuring():
            self._scope.end_epoch(fit.step)
        if self._scope.should_stop:
            self.model.stop_training = True
        _after_the_others("on_epoch_end", functools.partial(self._after_epoch, fit, epoch))

    def _after_epoch(self, fit: Fit, epoch: int) -> None:
        # Next, `EarlyStopping` may restore other weights, or the optimizer put its averages in their place.
        if fit.runner.model.stop_training or epoch + 1 == (self.params or {}).get("epochs"):
            fit.record_last_step(any(map(_internals.has_swapped_weights, self._peers)))

    def on_train_end(self, logs: Entries | None = None) -> None:
        fit = self._started()
        self._fit, self._peers = None, ()
        # Callbacks further down the list, such as EarlyStopping, may yet change the weights.
        _after_the_others("on_train_end", functools.partial(self._finish, fit))

    def _finish(self, fit: Fit) -> None:
        with fit.measuring():
            self._scope.finish(fit.step)

    def _started(self, epoch: int = 0) -> Fit:
        """Returns the fit, starting it on first use, which comes after every on_train_begin."""
        if self._fit is None:
            model, scope = self.model, self._scope
            applied = _internals.apply_count(model)
            iterations = applied // (_internals.accumulation_steps(model) or 1)
            restored = self._positions.restored(iterations) if self._applied_before not in (None, applied) else None
            batches = (self.params or {}).get("steps")
            if not applied:
                restored = self._positions.restored_by_epoch(batches or 0, self._per_update_of_fit or 1) or restored
            runner = self._runner(model, restored)
            if self._start_step is not None:
                step = self._start_step
            elif restored is not None:
                step = restored.step
            elif (reached := step_reached(scope)) is not None:
                step = reached
            else:
                step = max(scope.last_step or 0, iterations)
            if restored is not None and (scope.last_step or 0) > step:
                scope.rewind(step)
            self._fit = Fit(scope, runner, step, batches, any(map(_may_stop_on_a_batch, self._peers)))
            self._start_step = self._applied_before = None
            self._save_position(self._fit, epoch, restored.restored_from if restored else 0)
        return self._fit

    def _runner(self, model: keras.Model, restored: Position | None) -> Runner:
        """Returns the model's runner, with a counter that is as far into an update as the model is."""
        runner = runner_of(model)
        runner.prepare()
        given, optimizers = self._per_update_of_fit, _internals.accumulation_steps(model)
        if given and optimizers and given != optimizers:
            raise ValueError(
                f"accumulation_steps={given} contradicts the optimizer's gradient_accumulation_steps={optimizers}. "
                "Give it only for a train_step that accumulates by itself."
            )
        old, size, applied = runner.counter, optimizers or given or 1, _internals.apply_count(model)
        may_withhold = optimizers and model.optimizer is not _internals.inner_optimizer(model)
        counter = runner.counter = UpdateCounter(size, bool(optimizers), runner.apply_count if may_withhold else None)
        if optimizers:
            phase = applied % size
        elif restored is not None:
            phase = restored.phase
        else:
            phase = old.current.count if old.per_update == size else _PHASES.get(model, 0) % size
        # An update that the previous fit left open goes on, unless the model has trained since.
        goes_on = restored is None and (old.per_update, old.current.count, old.applied) == (size, phase, applied)
        counter.current = old.current if goes_on else Update(phase)
        counter.applied = applied
        return runner

    def _save_position(self, fit: Fit, epoch: int = 0, restored_from: int = 0) -> None:
        """Notes where training stands, for the next `fit` and for a backup."""
        model, counter = self.model, fit.runner.counter
        if counter.per_update > 1 or self._positions.is_written:
            counter.align(_internals.apply_count(model))
        _PHASES[model] = counter.current.count
        if self._positions.is_written:
            iterations = counter.applied // (_internals.accumulation_steps(model) or 1)
            self._positions.add(Position(iterations, fit.step, counter.current.count, epoch, restored_from))


def _after_the_others(hook: str, call: Callable[[], None]) -> None:
    """Makes a call once every callback has had the present hook, by joining the list while Keras goes through it."""
    if (callbacks := _internals.running_callbacks()) is None:
        call()
    else:
        callbacks.append(_RunLast(hook, call, callbacks))


class _RunLast(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, hook: str, call: Callable[[], None], callbacks: list[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._call: Callable[[], None] | None = call
        self._callbacks = callbacks
        setattr(self, hook, self._run)

    def on_train_begin(self, logs: Entries | None = None) -> None:
        self._call = None  # An exception left it in a CallbackList that is now used again.

    def _run(self, *args: object, **kwargs: object) -> None:
        call, self._call = self._call, None
        if self._callbacks[-1] is self:
            self._callbacks[:] = [callback for callback in self._callbacks if not isinstance(callback, _RunLast)]
        if call is not None:
            call()


def _never_stops(callback: object) -> bool:
    return type(callback) in _internals.callback_types(*_NEVER_STOP) or "_never_stops" in vars(type(callback))


def _may_stop_on_a_batch(callback: object) -> bool:
    if _never_stops(callback):
        return False
    bases = (*_internals.callback_types("Callback"), KerasCallback)
    defaults = [getattr(base, hook) for base in bases for hook in _BATCH_HOOKS]
    return any(getattr(getattr(callback, hook, None), "__func__", None) not in defaults for hook in _BATCH_HOOKS)
