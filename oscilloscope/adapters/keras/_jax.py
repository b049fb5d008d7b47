"""On JAX, a captured step is a second compilation that returns more.

A step with nothing due is Keras's own, or for the sake of `at_last_step()` one that also returns its loss and rates.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import keras
import numpy as np
from absl import logging

from oscilloscope import arrays
from oscilloscope._replay.tape import Tape
from oscilloscope._scope.state import Entries, MissingState
from oscilloscope._util.patches import shadowed
from oscilloscope.adapters._tap_readers import Readers
from oscilloscope.adapters.jax._recorder import CarryRecorder, Recorder
from oscilloscope.adapters.jax._replayed import Incident, JaxStep, Traced
from oscilloscope.adapters.keras import _internals, _paths
from oscilloscope.adapters.keras._hooks import TAPS, hooked, refusing_draws
from oscilloscope.adapters.keras._jax_light import Joined, LightStep, NotInStep
from oscilloscope.adapters.keras._observe import observe
from oscilloscope.adapters.keras._runner import EXTRAS, Capture, Runner, named_batch
from oscilloscope.adapters.keras._trace import APPLIED, GRADS, INNER_MEANS, LOSS_WEIGHTS, TRACKED, Observed, scalars_of
from oscilloscope.adapters.keras._trackers import is_plain_mean
from oscilloscope.adapters.keras._update import MicroBatch
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._jax_tap import current_marking

_DONATED = "Keras gave the weights to a step that was interrupted, and so has lost them. Load a checkpoint."
# The batch of a light step, and the gradients and updates that it kept.
_NO_LIGHT_STEP: tuple[MicroBatch, tuple[Joined, Joined] | None] = (MicroBatch(), None)


class _Trace:
    """A `Trace` whose inner traces write to mutable arrays, made in advance with the shapes in `like`."""

    def __init__(self, model: keras.Model, state: Tree, like: Observed) -> None:
        self._model, self._state = model, state
        self._level = _internals.jax_trace_state()
        self._refs = {key: _internals.new_jax_ref(jnp.zeros_like(value)) for key, value in like.items()}
        self._written: dict[str, None] = {}

    def is_nested(self) -> bool:
        return _internals.jax_trace_state() != self._level

    def can_return(self, value: Array) -> bool:
        # Under `grad`, what does not depend on the weights still belongs to the step's trace.
        owners = (None, *(getattr(leaf, "_trace", None) for leaf in jax.tree.leaves(self._state)[:1]))
        return any(getattr(value, "_trace", None) is owner for owner in owners)

    def write(self, values: Observed, counter: str) -> bool:
        if not values.keys() <= self._refs.keys():
            return False
        for key, value in {**values, counter: self._refs[counter][...] + 1}.items():
            self._refs[key][...] = jax.lax.stop_gradient(value).astype(self._refs[key].dtype)
            self._written[key] = None
        return True

    def add(self, key: str, value: Array) -> bool:
        if key in self._refs:
            self._refs[key][...] += jax.lax.stop_gradient(value)
            self._written[key] = None
        return key in self._refs

    def read(self) -> Observed:
        return {key: self._refs[key][...] for key in self._written}

    def is_of_this_batch(self, value: Array, result: Tree, losses: Sequence[Tree]) -> bool:
        # A running mean needs a number that the step changes and passes on, and all of those are in its state.
        model, (_, weights, _, metrics), (_, new_weights, _, new_metrics) = self._model, self._state, result[1]
        # These compare labels with predictions, and so are not given a loss.
        scores = [metric for metric in model.metrics if "y_pred" in inspect.signature(metric.update_state).parameters]
        exempt = {id(variable) for metric in scores for variable in metric.variables}
        variables = [*model.non_trainable_variables, *model.metrics_variables]
        return not any(
            new is not old and not old.ndim and jnp.issubdtype(old.dtype, jnp.floating) and id(variable) not in exempt
            for variable, old, new in zip(variables, [*weights, *metrics], [*new_weights, *new_metrics], strict=True)
        )


@arrays.jit
def _split_off_last(stacked: Tree) -> tuple[Tree, Tree]:
    return jax.tree.map(lambda x: x[:-1], stacked), jax.tree.map(lambda x: x[-1], stacked)


@arrays.jit
def _unstack(stacked: Tree) -> list[Tree]:
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(jax.tree.leaves(stacked)[0]))]


class JaxRunner(Runner):
    can_keep_scalars = True
    _taps_need_shares = False

    def __init__(self, model: keras.Model, function: Callable[..., Tree], reason: str | None) -> None:
        super().__init__(model, function, reason)
        self._per_execution = model.steps_per_execution
        self._stacked = _internals.JAX_STACKS_BATCHES and self._per_execution > 1
        self._state: Tree = None
        self._variables: list[Tree] = []
        self._shardings: dict[str, Tree] = {}
        self._step = model.train_step
        self._light = LightStep(model, self._observed_step, self._entries_in_step)
        self._last_light = _NO_LIGHT_STEP
        self._replay: Callable[[Readers, Tree, Tree], list[Entries]] | None = None
        if reason is None:
            self._capturing = _internals.train_function(model, train_step=self._observed_step, steps_per_execution=1)
            self._with_scalars = _internals.train_function(model, train_step=self._scalar_step)
            if self._stacked and self._per_execution > 2:
                self._all_but_last = _internals.train_function(model, steps_per_execution=self._per_execution - 1)

    @staticmethod
    def step_array(step: int) -> Array:
        return np.asarray(step)  # A program that does not read it never sends it to the device.

    def prepare(self) -> None:
        super().prepare()
        model = self.model
        self._shardings = _internals.jax_shardings(model)
        optimizer = getattr(model.optimizer, "variables", [])
        self._variables = [model.trainable_variables, model.non_trainable_variables, optimizer, model.metrics_variables]

    def _observe(self, state: Tree, data: Tree) -> tuple[Tree, Observed]:
        weights = dict(zip(self.trainable, state[0], strict=True))
        # The step may change the lists that it is given.
        trace = _Trace(self.model, [list(group) for group in state], self._written_by_inner_traces(weights))
        with shadowed(self.model, **self._shardings):
            step = functools.partial(self._step, state, data)
            return observe(self.model, step, data, trace, self.optimizers, self.reasons)

    def _observed_step(self, state: Tree, data: Tree) -> tuple[Tree, Tree]:
        before = list(state[0])
        (logs, state), observed = self._observe(state, data)
        updates = {path: new - old for path, old, new in zip(self.trainable, before, state[0], strict=True)}
        return {"logs": logs, EXTRAS: (observed, updates)}, state

    def _scalar_step(self, state: Tree, data: Tree) -> tuple[Tree, Tree]:
        (logs, state), observed = self._observe(state, data)
        return {"logs": logs, EXTRAS: (scalars_of(observed),)}, state

    def _entries_in_step(self, data: Tree, extras: Tree, state: Tree) -> Entries:
        observed, updates = extras
        entries = self._replayed_entries(data, self._in_order(observed, GRADS), updates)
        return {**entries, "params": dict(zip(self.trainable, state[0], strict=True))}

    def entries(self) -> Entries:
        batches, (light, kept) = self.counter.last.batches, self._last_light
        if kept is not None and batches and batches[-1] is light:
            batches[-1] = self._captured(light.data[0], light.observed[0] | kept[0].split(), kept[1].split, ())
        return super().entries()

    def _captured(
        self, data: Tree, observed: Observed, updates: Callable[[], Observed], taps: Sequence[Entries]
    ) -> MicroBatch:
        return MicroBatch([data], [self._in_order(observed, GRADS)], lambda: self._in_order(updates()), taps)

    def _written_by_inner_traces(self, weights: dict[str, Array]) -> Observed:
        """Returns an example of each value that a `cond`, a loop or `grad` inside the step may have to give out."""
        model, optimizers = self.model, self.optimizers
        is_custom = not _internals.made_by_keras(self._step)
        # Keras's own step updates the mean of each output's loss under `grad`.
        means = [x for x in model.metrics if is_plain_mean(x) and (is_custom or x.name.endswith("_loss"))]
        like: Observed = {INNER_MEANS + mean.name: jnp.zeros(2, "float32") for mean in means}
        if not is_custom:
            return like
        like |= dict.fromkeys(("loss", TRACKED), 0.0) | {LOSS_WEIGHTS: jnp.zeros(1)}
        optimizers.paths.add(model.weights)
        for optimizer in _internals.held_optimizers(model):
            variables = _internals.optimized_variables(optimizer) or []
            prefix = optimizers.group(optimizer, variables, nested=True)
            paths = weights if optimizer is optimizers.main else optimizers.paths.add(variables)
            like |= {prefix + GRADS + path: weights[path] for path in paths if path in weights}
            like |= {prefix + key: 0.0 for key in (*optimizers.rate_keys(optimizer), "scale", APPLIED)}
        return like

    def run_batch(self, args: Sequence[Tree], capture: Capture) -> Tree:
        self._state, iterator = args
        self._run_batch(next(iterator), bool(capture), may_be_light=True)
        return self.logs, self._state

    def run(self, args: Sequence[Tree], capture: Capture, known_left: int) -> Tree:
        self._state, iterator = args
        captures = bool(capture) and "all" not in self.reasons
        if self._per_execution == 1:
            self._run_batch(next(iterator), captures, may_be_light=True)
        elif self._stacked:
            self._run_stacked(next(iterator), captures)
        else:
            self._run_in_turn(iterator, captures)
        return self.logs, self._state

    def _run_in_turn(self, iterator: Iterator[Tree], captures: bool) -> None:
        """Runs an execution whose batches are drawn one by one, and may run out before it is full."""
        if (self.recorders or self.counter.keeps_scalars) and not captures:
            for data in itertools.chain([next(iterator)], itertools.islice(iterator, self._per_execution - 1)):
                self._run_batch(data, False)
            return
        if not captures:
            drawn = itertools.count()
            self._call(self.function, (data for data, _ in zip(iterator, drawn, strict=False)))
            self.counter.skip(next(drawn))
            return
        data = next(iterator)
        for upcoming in itertools.islice(iterator, self._per_execution - 1):
            self._run_batch(data, self.counter.per_update > 1)
            data = upcoming
        self._run_batch(data, True)

    def _run_stacked(self, execution: Tree, captures: bool) -> None:
        """Runs an execution whose batches are drawn as one item."""
        batches = _internals.unstacked_batches(execution)
        count = len(jax.tree.leaves(execution)[0]) if batches is None else len(batches)
        if not captures and (batches is None or not self.recorders):
            self._keep_stacked(execution, count)
            scalars = self._run_uncaptured(execution)
            self.counter.skip(count - bool(scalars))
            if scalars:
                self.counter.add(MicroBatch((), scalars, counts_gradients=False), False)
            return
        if batches is None and count > 2 and self.counter.per_update == 1:
            head, last = _split_off_last(execution)
            self._keep_stacked(head, count - 1)
            self._call(self._all_but_last, [head])
            self.counter.skip(count - 1)
            batches = [last]
        for data in _unstack(execution) if batches is None else batches:
            self._run_batch(data, captures)

    def _keep_stacked(self, execution: Tree, count: int) -> None:
        for recorder, offset in self.recorders:
            rows = [(offset + self._step_of(index), (index,)) for index in range(count)]
            recorder.before_rows(self._state, (execution,), rows, may_borrow=False)

    def _run_batch(self, data: Tree, captures: bool, may_be_light: bool = False) -> None:
        self._last_light, self.results = _NO_LIGHT_STEP, None
        for recorder, offset in self.recorders:
            recorder.before(offset + self._step_of(0), (self._state, (data,)), {})
        if not captures or "all" in self.reasons:
            scalars = self._run_uncaptured(jax.tree.map(lambda x: x[None], data) if self._stacked else data)
            self.counter.add(MicroBatch([data], scalars, counts_gradients=False), "all" in self.reasons)
            return
        taps = self._taps(data) if self.wanted.due else []
        wanted = self.every_step if may_be_light and not self.wanted.due and self.counter.per_update == 1 else None
        light = None if wanted is None else self._light.function_for(wanted)
        try:
            self._call(light or self._capturing, [data])
        except NotInStep as why:
            self._light.leave_to_host(why)
            self._run_batch(data, True)
            return
        except Exception as error:
            self._fall_back(error, lambda: self._run_batch(data, False))
            return
        self.logs, extras = self._split_output(self.logs)
        batch = MicroBatch([data])
        if extras and light is not None:
            batch = MicroBatch([data], [extras[0]], counts_gradients=False)
            self._last_light, self.results = (batch, extras[2]), extras[1].computed()
        elif extras:
            batch = self._captured(data, extras[0], lambda: extras[1], taps)
        self.counter.add(batch, True)

    def _run_uncaptured(self, item: Tree) -> Sequence[Observed]:
        """Runs what Keras's train function would draw. Returns the last batch's scalars, if they are kept."""
        if not self.counter.keeps_scalars or "all" in self.reasons:
            self._call(self.function, [item])
            return ()
        try:
            self._call(self._with_scalars, [item])
        except Exception as error:
            self._fall_back(error, lambda: self._call(self.function, [item]))
            return ()
        self.logs, scalars = self._split_output(self.logs)
        return scalars

    def _fall_back(self, error: Exception, run_plain: Callable[[], None]) -> None:
        """Gives up capturing after a step that failed."""
        if any(x.is_deleted() for x in jax.tree.leaves(self._state)):
            raise error
        with shadowed(self.counter, keeps_scalars=False):
            run_plain()  # If the fault is the model's own, this raises it as Keras would have.
        self.reasons["all"] = f"capturing the model's train_step failed with {error!r}."
        logging.warning("Training goes on, but %s", self.reasons["all"], exc_info=error)

    def _taps(self, data: Tree) -> list[Entries]:
        if self._replay is None:
            # Only now, since it leans on JAX's internals.
            from oscilloscope.adapters.keras._jax_taps import Replay

            self._replay = Replay(self.model, self._step).entries
        with shadowed(self.model, **self._shardings):
            return self._replay(self.wanted.due, self._state, data)

    def _call(self, function: Callable[..., Tree], batches: Iterable[Tree]) -> None:
        self.logs, self._state = function(self._state, iter(batches))
        _internals.publish_jax_state(self.model, self._state)
        for recorder, _ in self.recorders:
            recorder.after(self._state)

    def recorder(self, tape: Tape) -> Recorder:
        if not hasattr(self, "_capturing"):
            return super().recorder(tape)  # type: ignore[no-any-return]

        def trace(args: Tree, _: object) -> Traced:
            from oscilloscope.adapters.keras._jax_taps import layers_marked

            state, [data] = args
            with layers_marked(self.model) if current_marking() else hooked(refusing_draws(), TAPS):
                output, state = self._observed_step(state, data)
            observed, updates = output[EXTRAS]
            params = dict(zip(self.trainable, state[0], strict=True))
            return Traced(state, observed.get("loss"), data, (params, data, observed, updates))

        def entries(rest: Tree) -> Entries:
            return {**self._replayed_entries(*rest[1:]), "params": rest[0]}

        return CarryRecorder(tape, JaxStep(trace, self._named, entries, self._incident), may_donate=True)

    def _named(self, args: Tree, _: object) -> dict[str, Tree]:
        state, [data] = args
        paths = _paths.of_model(self.model)
        pairs = (zip(paths.add(own), values, strict=False) for own, values in zip(self._variables, state, strict=False))
        return named_batch(data) | {path: x for group in pairs for path, x in group}

    def _incident(self, named: dict[str, Tree]) -> Incident:
        paths = _paths.of_model(self.model)
        for group in self._variables:
            paths.add(group)
        variables = [*self.model.variables, *self._variables[2]]
        saved = [(x.path, named[path]) for x in variables if (path := paths.find(x)) in named and path]
        return {name: x for name, x in named.items() if name not in paths.named}, saved

    def _in_order(self, values: Observed, prefix: str = "") -> Observed:
        """Returns the values in the order of the model's weights, since JAX has sorted their keys."""
        return {key: values[key] for path in self.trainable if (key := prefix + path) in values} | values

    def after_call_from_fit(self, args: Sequence[Tree]) -> None:
        # `fit` has just emptied the variables, and after an exception would fill them with an older state, or none.
        if args[0] is not self._state:
            _internals.publish_jax_state(self.model, args[0])

    def before_return_to_fit(self) -> None:
        _internals.skip_tracking_jax_state(self.model)

    def expose_variables(self) -> None:
        _internals.expose_jax_state(self.model, self._variables, self._state)

    def params(self, lasting: bool) -> dict[str, Tree]:
        if not lasting:
            return dict(zip(self.trainable, self._state[0], strict=True))
        params = {path: variable.value for path, variable in self.trainable.items()}
        if any(x.is_deleted() for x in params.values() if isinstance(x, jax.Array)):
            raise MissingState(f"The entry 'params' is not available: {_DONATED}", _DONATED)
        # `predict` and `evaluate` donate the weights.
        return dict(arrays.snapshot(params))
