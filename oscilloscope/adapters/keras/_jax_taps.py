"""Gets the activations of a Keras step on JAX, from a second program that runs before it on the same state and batch.

The step is pure, dropout's seeds included, so the values are its own. That program returns nothing else, and so the
compiler drops the update from it, and the backward pass too unless gradients are read. Training cannot be affected.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import keras

from oscilloscope._scope.state import Entries
from oscilloscope._util.logging import logging
from oscilloscope.adapters._tap_readers import Readers, as_entries, refused, rehearse
from oscilloscope.adapters.keras import _internals, _paths
from oscilloscope.adapters.keras._hooks import TAPS, Call, Hook, hooked, refusing_draws
from oscilloscope.adapters.keras._layers import LayerCalls, LayerPaths, UnitAxes
from oscilloscope.arrays import Tree
from oscilloscope.arrays.backends._contract import MAX_PROGRAMS
from oscilloscope.arrays.backends._jax import BACKEND
from oscilloscope.arrays.backends._jax_capture import call_with_taps, mark_weight_gradients
from oscilloscope.arrays.backends._jax_marks import Root, in_layer, mark
from oscilloscope.arrays.backends._jax_tap import current_marking
from oscilloscope.arrays.backends._jax_trees import pack

_CALLS_HOST = "the step calls back to the host, as jax.debug.print does, and to capture them would repeat that call."


class Replay:
    """The programs of one compiled model, one for each set of readers."""

    def __init__(self, model: keras.Model, step: Callable[[Tree, Tree], Tree]) -> None:
        self._model, self._step = model, step
        self._programs: dict[Readers, Callable[..., Tree] | str] = {}

    def entries(self, readers: Readers, state: Tree, data: Tree) -> list[Entries]:
        try:
            if readers not in self._programs:
                if len(self._programs) >= MAX_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
                new = jax.jit(functools.partial(self._capture, readers))
                effects = [type(effect).__name__ for effect in new.trace(state, data).jaxpr.effects]
                self._programs[readers] = _CALLS_HOST if any("IO" in x or "Debug" in x for x in effects) else new
            program = self._programs[readers]
            return refused(program) if isinstance(program, str) else [program(state, data).unpack()]
        except Exception as error:  # If the fault is the model's own, the step itself raises it next.
            logging.debug("The activations are not captured.", exc_info=error)
            reason = self._programs[readers] = f"tracing the model's train_step for them failed with {error!r}."
            return refused(reason)

    def _capture(self, readers: Readers, state: Tree, data: Tree) -> Tree:
        def step(state: Tree, data: Tree) -> None:
            with layers_marked(self._model):
                self._step(state, data)

        def read(_: None, recordings: Entries) -> None:
            rehearse(readers, recordings, jnp.zeros((), int), lambda: {"batch": data})

        return pack(as_entries(readers, call_with_taps(step, (state, data), read)[1]))


def layers_marked(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return hooked(_hooks(LayerPaths(_paths.of_model(model))), TAPS)


def _hooks(paths: LayerPaths) -> Iterator[Hook]:
    root, axes = Root(""), UnitAxes()

    def on_output(source: keras.Layer | str, outputs: Tree, *_: Tree) -> Tree:
        path, own = (source, None) if isinstance(source, str) else (paths.of(source), root)
        marked = mark(path, outputs, own, unit_axis=functools.partial(axes.of, source))
        for old, new in zip(keras.tree.flatten(outputs), keras.tree.flatten(marked), strict=True):
            _internals.copy_mask(old, new)
        return marked

    def on_unused(name: str) -> None:
        if (marking := current_marking()) is not None:
            marking.tapped[name, ""] = (), jnp.dtype("float32")

    yield from refusing_draws()
    yield from LayerCalls(on_output, on_unused, around=lambda layer: in_layer(root, paths.of(layer))).hooks()
    yield Hook(BACKEND, "tap", lambda _, name, x: x if _internals.is_inferring_shapes() else on_output(name, x))
    yield from (Hook(owner, "apply", _apply) for owner in _internals.optimizer_classes("apply"))
    yield from (Hook(x, "stateless_apply", _stateless_apply) for x in _internals.optimizer_classes("stateless_apply"))


def _mark(optimizer: keras.Optimizer, grads: Tree) -> None:
    """Shows what the gradients count for in the update: the activations' are multiplied by the same."""
    scale, parts = optimizer.scale_loss(1.0), _internals.accumulation_of(optimizer) or 1
    mark_weight_gradients([grad / scale / parts for grad in grads if isinstance(grad, jax.Array)])


def _apply(call: Call, optimizer: keras.Optimizer, grads: Tree, trainable_variables: Tree = None) -> Tree:
    _mark(optimizer, grads)
    return call()


def _stateless_apply(
    call: Call, optimizer: keras.Optimizer, optimizer_variables: Tree, grads: Tree, trainable_variables: Tree
) -> Tree:
    with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=False))):
        _mark(optimizer, grads)
    return call()
