"""What every framework's `watch` shares: the entries `outputs`, `args`, `loss` and `batch`, and use as a method."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.state import Unavailable
from oscilloscope._util.checks import did_you_mean
from oscilloscope.arrays import Array, Tree, is_array
from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays.backends._wrappers import unwrap

Step = Callable[..., Tree]
LossOption = str | int | Callable[[Tree], Array] | None
BatchOption = str | Sequence[str] | Callable[[dict[str, Tree]], Tree] | None

# Words in the name of a scalar that is surely no loss, unless "loss" is there too.
_NO_LOSS = re.compile(
    r"(?<![a-z])(acc|accuracy|top_?\d|precision|recall|auc|f1|iou|perplexity|ppl|lr|learning_rate|norm)(?![a-z])", re.I
)


class Arguments:
    """Names the arguments of a step's calls, and picks the batch among them."""

    def __init__(self, step: Step | inspect.Signature, batch: BatchOption) -> None:
        try:
            parameters = list((inspect.signature(step) if callable(step) else step).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._positional = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self._defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        self._batch = batch
        if batch is None or isinstance(batch, str):
            self._batch_names = ["batch" if batch is None else batch]
        elif callable(batch) or (isinstance(batch, Sequence) and batch and all(isinstance(x, str) for x in batch)):
            self._batch_names = [] if callable(batch) else list(batch)
        else:
            raise TypeError(f"batch must name one or several arguments, or be a function of them, not {batch!r}.")
        known = [x.name for x in parameters]
        if batch is not None and not any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters):
            for name in (name for name in self._batch_names if name not in known):
                raise ValueError(f"batch names {name!r}, which is no argument of the step. {did_you_mean(name, known)}")

    def given(self, args: Sequence[Tree], kwargs: dict[str, Tree]) -> dict[str, Tree]:
        """Returns a call's arguments by name. One that has no name goes by its position."""
        names = self._positional
        return {names[index] if index < len(names) else str(index): x for index, x in enumerate(args)} | kwargs

    def by_name(self, args: Sequence[Tree], kwargs: dict[str, Tree]) -> dict[str, Tree]:
        """Returns those, and the defaults of the others."""
        named = self.given(args, kwargs)
        return named | {name: x for name, x in self._defaults.items() if name not in named}

    def batch_in(self, named: dict[str, Tree]) -> Tree:
        if callable(self._batch):
            return self._batch(named)
        if any(name not in named for name in self._batch_names):
            return Unavailable(
                f"the step has no argument called {', '.join(map(repr, self._batch_names))}. Name one or several of "
                f"{list(named)} with batch=."
            )
        parts = tuple(named[name] for name in self._batch_names)
        return parts[0] if self._batch is None or isinstance(self._batch, str) else parts


def check_loss_option(loss: object) -> None:
    if not (loss is None or callable(loss) or type(loss) in (str, int)):
        raise TypeError(f"loss must be a key or an index of the step's outputs, or a function of them, not {loss!r}.")


def as_returned(outputs: Tree) -> Tree:
    """Copies the dicts that a step returned, since the loop may go on to change its metrics, or take some out."""
    if type(outputs) is tuple:
        return tuple([x.copy() if type(x) is dict else x for x in outputs])
    return outputs.copy() if type(outputs) is dict else outputs


def is_below(path: str, roots: Collection[str]) -> bool:
    return any(path == root or path.startswith(f"{root}/") for root in roots)


def is_floating_scalar(x: Array) -> bool:
    return isinstance(x, float) or (is_array(x) and x.shape == () and "float" in x.dtype.name)


def _returned(node: Tree, path: str, state_roots: Collection[str]) -> Iterator[tuple[str, Tree]]:
    """Yields the parts of the outputs, outermost first, without the training state."""
    level = [(path, node)]
    while level:
        below = []
        for path, node in level:
            # An object that holds weights, such as a TrainState, may hold any other scalar too.
            holds_state = not isinstance(node, tuple | list | dict) and any(is_below(x, [path]) for x in state_roots)
            if path not in state_roots and not holds_state:
                yield path, unwrap(node)
                if opened := open_container(node):
                    below += [(f"{path}/{key}", child) for key, child in zip(opened[0], opened[1], strict=True)]
        level = below


def find_loss(outputs: Tree, option: LossOption, state_roots: Collection[str] = ()) -> Array | Unavailable:
    """Returns the loss among a step's outputs. `state_roots` are paths below "outputs" that hold training state."""
    if callable(option):
        return option(outputs)
    if option is None and not state_roots and is_floating_scalar(outputs):
        return unwrap(outputs)
    parts = {path.removeprefix("outputs").lstrip("/"): x for path, x in _returned(outputs, "outputs", state_roots)}
    if option is not None:
        is_from_end = isinstance(option, int) and option < 0 and isinstance(outputs, tuple | list)
        name = str(int(option) + len(outputs) if is_from_end else option)
        named = [name] if name in parts else [path for path in parts if path.endswith(f"/{name}")]
        if len(named) == 1 and not (isinstance(option, int) and named != [name]):
            return parts[named[0]]
        hint = f"It could be any of {named}." if len(named) > 1 else did_you_mean(name, [x for x in parts if x])
        return Unavailable(f"loss={option!r} does not name one of the step's outputs. {hint}")
    named = [path for path, x in parts.items() if path.rpartition("/")[2] == "loss" and open_container(x) is None]
    named = [path for path in named if path.count("/") == named[0].count("/") and parts[path] is not None]
    found = named or [path for path, x in parts.items() if is_floating_scalar(x)]
    if len(found) == 1 and "loss" not in found[0].lower() and _NO_LOSS.search(found[0].rpartition("/")[2]):
        return Unavailable(
            f"the step's only floating scalar is {found[0]!r}, which by its name is no loss. Return the loss too, or "
            f"if this is it, pass loss={found[0]!r}."
        )
    if len(found) == 1:
        return parts[found[0]]
    if not found:
        return Unavailable(
            "the step returns no floating scalar. Return the loss, or pass loss=, a function of the outputs."
        )
    return Unavailable(f"the step returns several candidates, {found}. Name one, as in loss={found[0]!r}.")


class FunctionOrMethod:
    """Called, it is one step. Looked up on an instance, it gives that instance a step of its own.

    Args:
        scope: A scope, or a function from the instance to its scope.
        build: Makes the step from a function, bound or not, and a scope.
    """

    def __init__(self, function: Step, scope: Any, build: Callable[[Step, MetricCallback], Step]) -> None:
        if not callable(function):
            raise TypeError(f"The train step must be callable, not {function!r}.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._scope, self._build = function, scope, build
        self._name = f"_instrumented_{id(self)}"
        self._step = None if callable(scope) else build(function, scope)

    def __call__(self, /, *args: Tree, **kwargs: Tree) -> Tree:
        if self._step is None:
            raise TypeError("The scope is a function of an instance, so the step must be called as a method.")
        return self._step(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        if self._name not in vars(instance):
            scope = self._scope(instance) if callable(self._scope) else self._scope
            vars(instance)[self._name] = self._build(self._function.__get__(instance, owner), scope)
        return vars(instance)[self._name]
