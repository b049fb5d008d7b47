"""The three ways to attach."""

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

from oscilloscope._scope.callback import MetricCallback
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
        add_panel(self.scope)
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
        return (self._watched or self._start())(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else (self._watched or self._start()).__get__(instance, owner)

    def _start(self) -> Step:
        """Opens the run only now, by when a job of several processes knows its ranks."""
        self._session.open()
        _sessions.add(self._session)
        watched: Step = self._watch(start_step=self._session.start_step)
        self._watched = watched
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
