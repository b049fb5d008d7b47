"""The three ways to attach."""

import functools
import importlib
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Unavailable
from oscilloscope.adapters._watching import Arguments
from oscilloscope.auto import _model
from oscilloscope.auto._data import batch_among
from oscilloscope.auto._panel import add_panel
from oscilloscope.auto._session import Session
from reporters import Run

Step = Callable[..., Any]
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class WatchedStep:
    """A training step that records the standard panel. It is called as the step was, and returns what that returns."""

    def __init__(self, step: Step, framework: str, for_watch: dict[str, Any], options: dict[str, Any]) -> None:
        if not callable(step):
            raise TypeError(f"The train step must be callable, not {step!r}.")
        if getattr(step, "__name__", None) == "train_on_batch" and hasattr(getattr(step, "__self__", None), "compile"):
            framework, for_watch = "keras", {name: x for name, x in for_watch.items() if x is not None}
        watch = importlib.import_module(f"oscilloscope.adapters.{framework}").watch
        functools.update_wrapper(self, step, updated=())
        self._step = step
        self._session = Session(options, getattr(step, "__name__", "step"))
        self._watch = functools.partial(watch, step, self.scope, **for_watch)
        self._watched: Step | None = None
        self._batch = for_watch.get("batch")
        self._calls = 0
        add_panel(self._session)
        # A new step is usually the next trial of a sweep. An earlier one that is called again opens its run again.
        for earlier in list(_sessions):
            earlier.close()
        self._session.step = self

    @property
    def scope(self) -> MetricCallback:
        """The measurements, to which more can be added."""
        return self._session.scope

    @property
    def run(self) -> Run:
        return self._session.run()

    def close(self) -> None:
        """Records the last step and closes the run, as the end of the process would. An enclosing run stays open."""
        self._session.close()

    def __getattr__(self, name: str) -> Any:
        """Gives what a compiled function has, such as `lower`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._step, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        watched = self._watched or self._start()
        if self._session.setup.is_open:
            return self._call_and_describe(watched, self._step, *args, **kwargs)
        return watched(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        watched = (self._watched or self._start()).__get__(instance, owner)
        if not self._session.setup.is_open:
            return watched
        method = types.MethodType(getattr(self._step, "python_function", None) or inspect.unwrap(self._step), instance)
        return functools.partial(self._call_and_describe, watched, method)

    def _call_and_describe(self, watched: Step, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        """Makes one of the first calls. The arguments are looked at before it, since it may donate them."""
        setup = self._session.setup
        if setup.wants_batches:
            setup.note("the data", lambda: self._describe(step, args, kwargs))
        outputs = watched(*args, **kwargs)
        if not setup.wants_batches:
            setup.store()
        return outputs

    def _describe(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        setup, arguments = self._session.setup, Arguments(step, self._batch)
        named = arguments.by_name(args, kwargs)
        self._calls += 1
        if self._calls == 1:
            setup.note("the model", lambda: self._describe_model(step, named))
        batch = arguments.batch_in(named)
        setup.add_batch(lambda: batch_among(named) if isinstance(batch, Unavailable) else batch)

    def _describe_model(self, step: Step, named: dict[str, Any]) -> dict[str, Any]:
        mentioned = _model.Mentioned(step, named)
        facts = mentioned.loss() | mentioned.optimizer()
        if (model := mentioned.only("Model")) is None:
            return facts | _model.describe_weights(_model.weights_among(named))
        self._session.setup.note_model(model)
        if getattr(step, "__name__", None) == "train_on_batch":
            return _model.describe_loss(model.loss) | _model.describe_optimizer(model.optimizer)
        return facts

    def _start(self) -> Step:
        """Opens the run only now, by when a job of several processes knows its ranks."""
        self._session.open()
        _sessions.add(self._session)
        watched: Step = self._watch(start_step=self._session.start_step)
        self._watched = watched
        start = self._session.start_step
        self._session.setup.begin((self.scope.last_step or 0) if start is None else start)
        return watched


def jax_step(step: Step, *, loss: Any = None, batch: Any = None, **options: Any) -> WatchedStep:
    """Returns a JAX training step that also records the standard panel.

    Args:
        step: Any step that `oscilloscope.adapters.jax.watch` takes.
        loss: As for `watch`.
        batch: As for `watch`.
        **options: Those of `reporters.start_run`.
    """
    return WatchedStep(step, "jax", {"loss": loss, "batch": batch}, options)


def tensorflow_step(step: Step, *, loss: Any = None, batch: Any = None, **options: Any) -> WatchedStep:
    """Returns a TensorFlow training step that also records the standard panel. The arguments are as in `jax_step`."""
    return WatchedStep(step, "tensorflow", {"loss": loss, "batch": batch}, options)


def keras_callback(**options: Any) -> Any:
    """Returns a callback for `model.fit` that records the standard panel. It takes the options of `start_run`."""
    from oscilloscope.auto._keras import AutoCallback

    return AutoCallback(Session(options, "fit"))
