"""On JAX, a step with nothing due is Keras's own; a captured one is a second compilation that returns more."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging

from oscilloscope import arrays
from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._runner import SEEN, Capture, Runner
from oscilloscope.adapters.keras._seen import APPLIED, GRADS, TRACKED, WEIGHTS, Seen
from oscilloscope.adapters.keras._spy import Spy
from oscilloscope.adapters.keras._update import Batch


class _Trace:
    """Inner traces write to mutable arrays, which must be made before they start."""

    def __init__(self, model: Any, state: Any, like: Seen) -> None:
        self._model = model
        self._state = state
        self._level = _internals.jax_trace_state()
        self._refs = {key: _internals.new_jax_ref(jnp.zeros_like(value)) for key, value in like.items()}
        self._written: dict[str, None] = {}

    def is_nested(self) -> bool:
        return bool(_internals.jax_trace_state() != self._level)

    def can_return(self, value: Any) -> bool:
        # Under `grad`, what does not depend on the weights still belongs to the step's trace.
        owners = (None, *(getattr(leaf, "_trace", None) for leaf in jax.tree.leaves(self._state)[:1]))
        return any(getattr(value, "_trace", None) is owner for owner in owners)

    def write(self, values: Seen, counter: str) -> bool:
        if not values.keys() <= self._refs.keys():
            return False
        for key, value in {**values, counter: self._refs[counter][...] + 1}.items():
            self._refs[key][...] = jax.lax.stop_gradient(value).astype(self._refs[key].dtype)
            self._written[key] = None
        return True

    def read(self) -> Seen:
        return {key: self._refs[key][...] for key in self._written}

    def logs_of(self, result: Any) -> Any:
        return result[0]

    def is_of_this_batch(self, value: Any, result: Any, losses: Sequence[Any]) -> bool:
        """A running mean needs a number that the step changes and passes on, and all of those are in its state."""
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
def _split_off_last(stacked: Any) -> tuple[Any, Any]:
    return jax.tree.map(lambda x: x[:-1], stacked), jax.tree.map(lambda x: x[-1], stacked)


@arrays.jit
def _unstack(stacked: Any) -> list[Any]:
    return [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(jax.tree.leaves(stacked)[0]))]


class JaxRunner(Runner):
    def __init__(self, model: Any, function: Any, reason: str | None) -> None:
        super().__init__(model, function, reason)
        self._per_execution = model.steps_per_execution
        self._stacked = _internals.JAX_STACKS_BATCHES and self._per_execution > 1
        self._state: Any = None
        self._variables: list[Any] = []
        self._shardings: dict[str, Any] = {}
        self._step = model.train_step
        self._spy = Spy(model)
        if reason is None:
            self.why = self._spy.why
            self._capturing = _internals.train_function(model, train_step=self._watched_step, steps_per_execution=1)
        if reason is None and self._stacked and self._per_execution > 2:
            self._all_but_last = _internals.train_function(model, steps_per_execution=self._per_execution - 1)

    def prepare(self) -> None:
        super().prepare()
        model = self.model
        self._shardings = _internals.jax_shardings(model)
        optimizer_variables = getattr(model.optimizer, "variables", [])
        self._variables = [
            model.trainable_variables,
            model.non_trainable_variables,
            optimizer_variables,
            model.metrics_variables,
        ]

    def _watched_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        before = dict(zip(self.trainable, state[0], strict=True))
        like: Seen = {}
        if not _internals.made_by_keras(self._step):
            like = {GRADS + path: weight for path, weight in before.items()}
            like |= dict.fromkeys(("loss", "learning_rate", "scale", APPLIED, TRACKED), 0.0) | {WEIGHTS: jnp.zeros(1)}
        # The step may change the lists that it is given.
        trace = _Trace(self.model, [list(group) for group in state], like)
        with _internals.shadowed(self.model, **self._shardings):
            (logs, state), seen = self._spy.watch(lambda: self._step(state, data), data, trace)
        updates = {path: new - old for (path, old), new in zip(before.items(), state[0], strict=True)}
        return {"logs": logs, SEEN: (seen, updates)}, state

    def run(self, args: Sequence[Any], capture: Capture, certain: int) -> Any:
        state, iterator = args
        if self._per_execution == 1:
            self._single(state, next(iterator), bool(capture))
        elif self._stacked:
            self._run_stacked(state, next(iterator), capture)
        else:
            self._run_in_turn(state, iterator, capture)
        return self.logs, self._state

    def _run_in_turn(self, state: Any, iterator: Iterator[Any], capture: Capture) -> None:
        """Runs an execution whose batches are drawn one by one, and may run out before it is full."""
        if not capture or "all" in self.why:
            drawn = itertools.count()
            self._note(*self.function(state, (data for data, _ in zip(iterator, drawn, strict=False))))
            self.window.pass_over(next(drawn))
            return
        self._state, data = state, next(iterator)
        for upcoming in itertools.islice(iterator, self._per_execution - 1):
            self._single(self._state, data, self.window.size > 1)
            data = upcoming
        self._single(self._state, data, True)

    def _run_stacked(self, state: Any, execution: Any, capture: Capture) -> None:
        batches = _internals.unstacked_batches(execution)
        count = len(jax.tree.leaves(execution)[0]) if batches is None else len(batches)
        if not capture or "all" in self.why:
            self._note(*self.function(state, iter([execution])))
            self.window.pass_over(count)
            return
        self._state = state
        if batches is None and count > 2 and self.window.size == 1:
            head, last = _split_off_last(execution)
            self._note(*self._all_but_last(state, iter([head])))
            self.window.pass_over(count - 1)
            batches = [last]
        for data in _unstack(execution) if batches is None else batches:
            self._single(self._state, data, True)

    def _single(self, state: Any, data: Any, capture: bool) -> None:
        if capture and "all" not in self.why:
            try:
                output, state = self._capturing(state, iter([data]))
            except Exception as error:
                if any(x.is_deleted() for x in jax.tree.leaves(state)):
                    raise
                # If the fault is the model's own, this raises it as Keras would have.
                self._plain(state, data)
                self.why["all"] = f"capturing the model's train_step failed with {error!r}."
                logging.warning("Training goes on, but %s", self.why["all"], exc_info=error)
                return
            if isinstance(output, dict) and SEEN in output:
                self._note(output["logs"], state)
                seen, updates = output[SEEN]
                self.window.add(Batch([data], [self._in_order(seen, GRADS)], lambda: self._in_order(updates)), True)
            else:
                self.why["all"] = "Keras did not build its train function from model.train_step."
                self._note(output, state)
                self.window.add(Batch([data]), True)
        else:
            self._plain(state, data)

    def _plain(self, state: Any, data: Any) -> None:
        self._note(*self.function(state, iter([jax.tree.map(lambda x: x[None], data) if self._stacked else data])))
        self.window.add(Batch([data]), "all" in self.why)

    def _in_order(self, values: Seen, prefix: str = "") -> Seen:
        """JAX sorts keys, but layers should come in the model's order."""
        return {key: values[key] for path in self.trainable if (key := prefix + path) in values} | values

    def _note(self, logs: Any, state: Any) -> None:
        _internals.publish_jax_state(self.model, state)
        self.logs, self._state = logs, state

    def lend(self) -> None:
        _internals.lend_jax_state(self.model, self._variables, self._state)

    def params(self, lasting: bool) -> dict[str, Any]:
        params = {path: variable.value for path, variable in self.trainable.items()}
        # `predict` and `evaluate` donate the weights.
        return arrays.snapshot(params) if lasting else params
