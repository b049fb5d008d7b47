"""Measuring a JAX step as it is."""

import functools
import types
from collections.abc import Callable
from typing import Any

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import NO_STATE, Entries
from oscilloscope.adapters._tracing_driver import Computed, Plan, SignalHold, TracingDriver
from oscilloscope.adapters._watching import BatchOption, FunctionOrMethod, LossOption, Step, check_loss_option
from oscilloscope.adapters._weighting import Size, check_size
from oscilloscope.adapters.jax._call import Call, Layout
from oscilloscope.adapters.jax._jitted import Args, Kwargs
from oscilloscope.adapters.jax._multi_steps import MultiSteps
from oscilloscope.adapters.jax._program import step_array
from oscilloscope.adapters.jax._watched_call import WatchedStep
from oscilloscope.arrays import Tree
from oscilloscope.arrays._compile_clock import first_call
from oscilloscope.arrays.backends._jax_internals import is_tracing


def watch(
    step: Step,
    scope: MetricCallback | Callable[[Any], MetricCallback],
    *,
    loss: LossOption = None,
    batch: BatchOption = None,
    start_step: int | None = None,
    size: Size = None,
) -> Step:
    """Returns a training step that also records what is due. It takes, returns and changes what `step` does.

    Measurements can read `grads`, `updates`, `params`, `opt_state`, `learning_rate` and `learning_rates`, which come
    from the optax optimizers that the step calls, and `outputs`, `args`, `loss`, `batch`, `flops`,
    `activations` and `activation_grads`. If a measurement
    raises, the exception's `outputs` is what the call would have returned.

    Args:
        step: A function or a method, plain or under `jax.jit`, `nnx.jit` or `eqx.filter_jit`.
        scope: The measurements. For a method it may be a function from the instance to its scope.
        loss: The key or index of the loss in what the step returns, or a function of that. By default it is the
            entry "loss" of a returned mapping, or else the only floating scalar.
        batch: The name of the argument that is the batch, a list of names, or a function of the arguments by name.
            By default it is the argument called `batch`.
        start_step: How many steps were already taken. By default, the scope's or the run's last step.
        size: Under `optax.MultiSteps`, gives the weight of a batch in the update's loss and gradient, such as its
            number of real tokens. By default it counts examples.

    Examples:
        >>> import jax, optax
        >>> optimizer = optax.sgd(0.25)
        >>> @jax.jit
        ... def train_step(w, opt_state):
        ...     loss, grads = jax.value_and_grad(lambda w: w**2)(w)
        ...     updates, opt_state = optimizer.update(grads, opt_state, w)
        ...     return {"w": w + updates, "opt_state": opt_state, "loss": loss}
        >>> memory = reporters.MemoryReporter()
        >>> scope = osc.MetricCallback(reporter=memory)
        >>> scope.add_measurement("grad_norm", osc.every(1), measurements.norm("grads"))
        >>> train_step = watch(train_step, scope)
        >>> outputs = train_step(3.0, optimizer.init(3.0))
        >>> memory.store["grad_norm"]
        [6.0]
    """
    if not callable(step):
        raise TypeError(f"The train step must be callable, not {step!r}.")
    check_loss_option(loss)
    check_size(size)

    def build(function: Step, own_scope: MetricCallback) -> Step:
        driver = TracingDriver(own_scope, start_step, step_array=step_array)
        return _Watcher(function, driver, WatchedStep(function, driver, loss, batch), size)

    return FunctionOrMethod(step, scope, build) if callable(scope) else build(step, scope)


class _Watcher:
    """Counts the calls of a step, chooses how each is made, and records what is due."""

    def __init__(self, step: Step, driver: TracingDriver, watched: WatchedStep, size: Size) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._driver, self._watched, self._size = step, driver, watched, size
        self._layout: Layout | None = None
        self._multi_steps: MultiSteps | None = None
        # Whether every call is known to be one update, and whether its results are all that such a call changes.
        self._is_simple = self._is_functional = False
        self._last = Call(None, None)
        self._last_plan: Plan | None = None
        driver.offer_last_results(self._last_results)
        self._plain: Step = self._first_plain
        self._tape, self._recorder = driver.tape, watched.recorder()

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> object:
        """Gives what a jitted function has, such as `lower`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._step, name)

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        if is_tracing():
            raise TypeError(
                "A watched step decides on the host what is due, so it cannot run inside jit, scan or vmap. Watch the "
                "outermost function: `watch(jax.jit(step), scope)`. For a loop, use oscilloscope.adapters.jax.scan."
            )
        if self._is_functional:
            return self._update(args, kwargs)
        returned = []
        try:
            with SignalHold():
                returned.append((self._update if self._is_simple else self._first_or_micro_batch)(args, kwargs))
        except BaseException as error:
            if returned:  # A signal has waited for the call.
                self._attach(error, returned[0])
            raise
        return returned[0]

    def _update(self, args: Args, kwargs: Kwargs) -> Tree:
        driver = self._driver
        self._last.inputs = None  # Or three sets of weights would be alive during the step.
        is_due = driver.plan()
        if self._tape.memory:
            self._keep(args, kwargs)
        if is_due:
            return self._measure(args, kwargs)
        outputs = self._plain(*args, **kwargs)
        self._recorder.after(outputs)
        self._last = call = Call((args, kwargs), outputs)
        driver.advance(functools.partial(self._last_state, call))
        return outputs

    def _keep(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.before(self._driver.step + 1, *self._watched.callee.arguments(args, kwargs))

    def _first_plain(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        self._plain = self._step
        with first_call():
            return self._step(*args, **kwargs)

    def _measure(self, args: Args, kwargs: Kwargs) -> Tree:
        driver = self._driver
        self._last.forget_kept()
        outputs, seen = self._watched.run(args, kwargs, driver.step + 1, driver.planned, keep=False)
        self._recorder.after(outputs)
        self._layout = seen.layout
        self._complete(Call((args, kwargs), outputs, seen), outputs)
        return outputs

    def _complete(self, call: Call, outputs: Tree) -> None:
        """Counts a call that was a whole update, and records what is due."""
        self._last, self._last_plan = call, self._driver.planned
        plan = self._driver.advance(functools.partial(self._last_state, call))
        if plan is None or (seen := call.seen) is None:
            return
        try:
            if seen.results is None:
                self._driver.record(plan, self._watched.state(call, seen.layout))
            else:
                state = self._watched.state(call, seen.layout) if self._watched.reads_on_host(plan) else NO_STATE
                self._driver.record(plan, state, seen.results.computed())
        except BaseException as error:
            self._attach(error, outputs)
            raise

    def _attach(self, error: BaseException, outputs: Tree) -> None:
        """Puts the step's outputs on an exception, since the arguments that the loop holds may have been donated."""
        error.outputs = outputs  # type: ignore[attr-defined]
        error.add_note(f"What step {self._driver.step} returned is in this exception's `outputs` attribute.")

    def _first_or_micro_batch(self, args: Args, kwargs: Kwargs) -> Tree:
        driver, watched = self._driver, self._watched
        self._last.inputs = None
        if self._layout is None and (layout := watched.probe(args, kwargs)) is not None:
            self._learn(layout)
            if self._is_simple:
                return self._update(args, kwargs)
        multi_steps = self._multi_steps
        if multi_steps is None:  # Only by running a Python step can one tell what its optimizer is.
            driver.plan()
        else:
            multi_steps.begin_call()
        if self._tape.memory:
            self._keep(args, kwargs)
        if multi_steps is None or multi_steps.must_watch:
            outputs, seen = watched.run(args, kwargs, driver.step + 1, None, keep=True)
            call = Call((args, kwargs), outputs, seen)
            self._learn(seen.layout)
        else:
            outputs = self._step(*args, **kwargs)
            call = Call((args, kwargs), outputs)
        self._recorder.after(outputs)
        if (multi_steps := self._multi_steps) is None:
            self._complete(call, outputs)
            return outputs
        self._last = call
        try:
            assert self._layout is not None
            multi_steps.end_call(call, self._layout)
        except BaseException as error:
            self._attach(error, outputs)
            raise
        return outputs

    def _learn(self, layout: Layout) -> None:
        if self._layout is None:
            self._is_simple = layout.calls_per_update == 1
            self._is_functional = self._is_simple and not layout.is_in_place
            self._multi_steps = None if self._is_simple else MultiSteps(self._driver, self._watched, self._size)
        self._layout = layout

    def _last_state(self, call: Call) -> Entries:
        assert self._layout is not None
        return self._watched.last_state(call, self._layout)

    def _last_results(self, wanted: Plan | None) -> Computed:
        """Returns the last step's results: the wanted ones if it can be run again, or else those taken for an alarm."""
        if wanted is not None and self._is_simple and (again := self._watched.measure_again(self._last, wanted)):
            return again
        plan, seen = self._last_plan, self._last.seen
        if plan is None or plan.step != self._driver.step or seen is None or seen.results is None:
            return Computed()
        return seen.results.computed_for(plan.selection.entries)
