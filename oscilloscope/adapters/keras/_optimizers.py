"""Observes what a step hands to Keras optimizers, and changes none of it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
from keras import ops

from oscilloscope.adapters.keras import _internals
from oscilloscope.adapters.keras._hooks import Call, Hook, hooked
from oscilloscope.adapters.keras._paths import Paths
from oscilloscope.adapters.keras._trace import APPLIED, GRADS, RATES, Observed, Trace, by_group, new_group
from oscilloscope.arrays import Array, Tree

BeforeApply = Callable[[keras.Optimizer, Sequence[keras.Variable]], None]


class Optimizers:
    """Names the optimizers of a step and their weights, alike in all of its traces.

    Attributes:
        main: The one that the model was compiled with, if the step is a model's.
    """

    def __init__(self, main: keras.Optimizer | None = None) -> None:
        self.main = main
        self.paths = Paths()
        self._names = Paths(_internals.optimizer_name)
        self._groups: dict[tuple[object, ...], str] = {}

    def name(self, optimizer: keras.Optimizer) -> str:
        """Returns its own name, or that of the optimizer that it scales the loss for. A repeat gets a number."""
        return self._names.add([_internals.unscaled(optimizer)])[0]

    @property
    def are_several(self) -> bool:
        return len(self._names.named) > 1

    def group(self, optimizer: keras.Optimizer, variables: Sequence[keras.Variable], nested: bool) -> str:
        """Returns the prefix of what is observed when the optimizer is applied to these variables."""
        if optimizer is self.main:
            return ""
        key = (self.name(optimizer), nested, *self.paths.add(variables))
        if key not in self._groups:
            self._groups[key] = new_group(_internals.accumulation_of(optimizer) or 1)
        return self._groups[key]

    def rate_keys(self, optimizer: keras.Optimizer) -> dict[str, keras.Optimizer]:
        """Returns the keys of its learning rates, each with the optimizer that has that rate."""
        parts = _internals.sub_optimizers(optimizer)
        if optimizer is self.main and not parts:
            return {"learning_rate": optimizer}
        return {RATES + self.name(part): part for part in parts or [optimizer]}


class GradientFinder:
    """Notes the gradients, learning rates and loss scales whenever one run of a step applies an optimizer.

    Of a weight that is updated several times, it keeps the last gradient.

    Attributes:
        refusal: Why the gradients cannot be had, as what the step does.
        repeats: Whether one optimizer was applied more than once outside inner traces, which count for themselves.
    """

    def __init__(self, optimizers: Optimizers, trace: Trace, before_apply: BeforeApply | None = None) -> None:
        self.observed: Observed = {}
        self.refusal: str | None = None
        self.repeats = False
        self._optimizers, self._trace, self._before_apply = optimizers, trace, before_apply
        self._applied: set[int] = set()
        self._repeats_a_weight = False

    def hooks(self) -> Iterator[Hook]:
        for owner in _internals.optimizer_classes("apply"):
            yield Hook(owner, "apply", self._apply)
        if keras.config.backend() != "tensorflow":
            for owner in _internals.optimizer_classes("stateless_apply"):
                yield Hook(owner, "stateless_apply", self._stateless_apply)
        if isinstance(main := self._optimizers.main, keras.Optimizer):
            # Its class may be the user's, with methods of its own.
            yield Hook(main, "apply", lambda call, *args, **kwargs: self._apply(call, main, *args, **kwargs))
            yield Hook(
                main,
                "stateless_apply",
                lambda call, *args, **kwargs: self._stateless_apply(call, main, *args, **kwargs),
            )

    def tape_hooks(self) -> Iterator[Hook]:
        """Returns the hooks for a hand-written step, whose optimizers may also be of Keras 2."""
        yield from self.hooks()
        for owner in _internals.keras2_optimizer_classes():
            yield Hook(owner, "apply_gradients", self._apply_gradients)

    def find(self, written: Observed) -> Observed:
        """Returns what was observed, with what came out of inner traces, and without gradients after a refusal."""
        if self._repeats_a_weight and not by_group(written | self.observed).keys() - {""}:
            self.refusal = "applies the optimizer to one weight more than once a batch."
        if APPLIED in written and "" in by_group(self.observed):
            self.refusal = "applies the optimizer both under a condition and outside it."
        groups = by_group(written | self.observed)
        return {
            prefix + key: x
            for prefix, group in groups.items()
            for key, x in group.items()
            if not (self.refusal and key.startswith(GRADS))
        }

    def _apply(self, call: Call, optimizer: keras.Optimizer, grads: Tree, trainable_variables: Tree = None) -> Tree:
        with hooked():
            self._note(optimizer, grads, trainable_variables)
            return call()

    def _stateless_apply(
        self, call: Call, optimizer: keras.Optimizer, optimizer_variables: Tree, grads: Tree, trainable_variables: Tree
    ) -> Tree:
        with hooked():
            with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=False))):
                self._note(optimizer, grads, None)
            return call()

    def _apply_gradients(
        self, call: Call, optimizer: keras.Optimizer, grads_and_vars: Iterable[Tree], *args: object, **kwargs: object
    ) -> Tree:
        pairs = list(grads_and_vars)
        with hooked():
            if kwargs.get("skip_gradients_aggregation") or not kwargs.get("experimental_aggregate_gradients", True):
                self.refusal = "combines the gradients of its replicas by itself."
            self._note(optimizer, [grad for grad, _ in pairs], [variable for _, variable in pairs])
            return call(optimizer, pairs, *args, **kwargs)

    def _note(self, optimizer: keras.Optimizer, grads: Tree, variables: Tree) -> None:
        optimizers, nested = self._optimizers, self._trace.is_nested()
        variables = _internals.optimized_variables(optimizer) if variables is None else variables
        if not isinstance(variables, list | tuple) or len(variables) != len(grads):
            self.refusal = "hands over gradients that cannot be matched with variables."
            grads = variables = ()
        if self._before_apply is not None:
            self._before_apply(optimizer, variables)
        found = {key: _internals.learning_rate(part) for key, part in optimizers.rate_keys(optimizer).items()}
        scale = optimizer.scale_loss(1.0) if isinstance(optimizer, keras.Optimizer) else 1.0
        if not (isinstance(scale, float) and scale == 1.0):
            found["scale"] = ops.convert_to_tensor(scale, "float32")
        for grad, variable, path in zip(grads, variables, optimizers.paths.add(variables), strict=True):
            # In float8 training some "gradients" are new values of scales.
            if grad is not None and not getattr(variable, "overwrite_with_gradient", False):
                found[GRADS + path] = _value_of(grad)
        prefix = optimizers.group(optimizer, variables, nested)
        if not nested:
            self.repeats |= id(optimizer) in self._applied
            self._applied.add(id(optimizer))
            self._forget(found, prefix)
            self.observed.update({prefix + key: x for key, x in found.items()})
        elif not self._trace.write({prefix + key: x for key, x in found.items()}, prefix + APPLIED):
            self.refusal = "applies the optimizer in control flow that cannot be seen into."

    def _forget(self, found: Observed, own_prefix: str) -> None:
        """Drops the earlier gradients and rates that these replace."""
        for prefix, group in by_group(self.observed).items():
            for key in group.keys() & found.keys():
                self._repeats_a_weight |= key.startswith(GRADS) and prefix == own_prefix == ""
                if key.startswith((GRADS, RATES)):
                    del self.observed[prefix + key]


def _value_of(grad: Array) -> Array:
    """An accumulator is a variable, which the step goes on to clear."""
    return grad + 0 if hasattr(grad, "assign") else grad
