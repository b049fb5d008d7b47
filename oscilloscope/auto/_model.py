"""Describes a model, its loss and its optimizer, without running any of them."""

import functools
import inspect
import math
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oscilloscope import arrays
from oscilloscope._util.closures import closure_of
from oscilloscope.arrays import Array, Tree
from oscilloscope.auto._data import Facts

# The most entries that are fetched of one weight, and of all.
_MOST_OF_ONE, _MOST_OF_ALL = 2**20, 2**22
_MOST_FUNCTIONS = 30
_HOLDS_WEIGHTS = re.compile(r"^(\w*(params|weights|variables|model|net)|(train_?)?state|w\d*|theta)$", re.IGNORECASE)
_IS_NO_WEIGHT = re.compile(r"opt|(^|/)(mu|nu|trace|ema\w*|batch_stats|cache)(/|$)")
_LOSS_NAME = re.compile(
    r"cross_?entropy|^(l2_loss|huber(_loss)?|(mean_)?(squared|absolute)_error|hinge(_loss)?|mse|mae)$|^log_softmax$"
)
_SETTINGS = ("momentum", "beta_1", "beta_2", "epsilon", "weight_decay", "clipnorm", "global_clipnorm", "clipvalue")
# For optax's transformations, the optimizer that each makes, and its arguments by Keras's names.
_OPTAX = {
    "trace": (None, {"decay": "momentum"}),
    "scale_by_adam": ("Adam", {"b1": "beta_1", "b2": "beta_2", "eps": "epsilon"}),
    "scale_by_rms": ("RMSprop", {"eps": "epsilon"}),
    "scale_by_rss": ("Adagrad", {"eps": "epsilon"}),
    "scale_by_adadelta": ("Adadelta", {"eps": "epsilon"}),
    "add_decayed_weights": (None, {"weight_decay": "weight_decay"}),
    "clip_by_global_norm": (None, {"max_norm": "global_clipnorm"}),
    "clip": (None, {"max_delta": "clipvalue"}),
}
_PLUMBING = ("chain", "with_extra_args_support", "identity", "scale", "scale_by_schedule", "init_empty_state")
_LIBRARIES = ("keras", "tf_keras", "tensorflow", "jax", "optax", "flax", "equinox", "numpy", "oscilloscope")


def _is_keras(x: object, kind: str) -> bool:
    return any(base.__name__ == kind and "keras" in base.__module__ for base in type(x).__mro__)


def _name(x: object) -> str:
    return x if isinstance(x, str) else str(getattr(x, "__name__", type(x).__name__))


def _layers(layer: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the innermost layers, in the order in which they were made or connected. An RNN counts as one."""
    inner = [] if hasattr(layer, "cell") else list(layer._flatten_layers(include_self=False, recursive=False))
    for child in getattr(layer, "layers", inner):
        if id(child) not in seen:
            seen.add(id(child))
            yield from _layers(child, seen)
    if not inner and not _is_keras(layer, "InputLayer"):
        yield layer


def _layer(layer: Any) -> Facts:
    kind = type(layer).__name__
    activation = getattr(layer, "activation", None)
    facts = {
        "path": getattr(layer, "path", None)
        or "/".join(filter(None, (getattr(layer, "_parent_path", ""), layer.name))),
        "kind": kind,
        "activation": _name(activation) if activation is not None else {"Softmax": "softmax"}.get(kind),
        "units": getattr(layer, "units", None) or getattr(layer, "filters", None),
        "dropout": float(layer.rate) if "Dropout" in kind and hasattr(layer, "rate") else None,
        "is_frozen": True if layer.weights and not layer.trainable else None,
    }
    if kind == "ReLU" and not layer.negative_slope:
        facts["activation"] = "relu"
    return {key: x for key, x in facts.items() if x is not None}


def describe_layers(model: Any) -> Facts:
    """Describes a Keras model. Its output is known only if it is one, and the model is a graph of layers."""
    layers = list(_layers(model, set()))
    facts: Facts = {"layers": list(map(_layer, layers))}
    last = model
    while _is_keras(last, "Sequential") or (_is_keras(last, "Functional") and len(last.outputs) == 1):
        last = last.layers[-1] if _is_keras(last, "Sequential") else last.outputs[0]._keras_history[0]
    if any(last is layer for layer in layers):
        facts["output"] = _layer(last)
    return facts


def describe_loss(loss: Any) -> Facts:
    if isinstance(loss, list | tuple | dict):
        each = list(loss.values() if isinstance(loss, dict) else loss)
        return describe_loss(each[0]) if len(each) == 1 else {"loss": {"name": "several"}}
    if loss is None:
        return {}
    is_function = isinstance(loss, str) or inspect.isfunction(loss)
    is_stock = isinstance(loss, str) or "keras" in (loss if is_function else type(loss)).__module__
    facts = {"name": _name(loss), "is_custom": not is_stock}
    if is_stock and "crossentropy" in _name(loss).lower():
        facts["from_logits"] = not is_function and bool(loss.get_config().get("from_logits"))
    if isinstance(reduction := getattr(loss, "reduction", None), str):
        facts["reduction"] = reduction
    return {"loss": facts}


def describe_optimizer(optimizer: Any) -> Facts:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    settings = {name: x for name in _SETTINGS if isinstance(x := getattr(optimizer, name, None), int | float)}
    return {} if optimizer is None else {"optimizer": {"name": type(optimizer).__name__, **settings}}


def _is_optax(x: object) -> bool:
    return type(x).__name__.startswith("GradientTransformation") and isinstance(x, tuple)


def _describe_optax(transformation: Any) -> Facts:
    """An optax optimizer is a chain of functions, which hold their settings in their closures."""
    facts: Facts = {}
    pending, kinds = [transformation.update], set()
    for x in pending:
        if isinstance(x, tuple | list):
            pending += [item for item in x if inspect.isfunction(item) or _is_optax(item)]
        elif inspect.isfunction(x) and (x.__module__ or "").startswith("optax"):
            kind, held = x.__qualname__.partition(".")[0], closure_of(x)
            name, settings = _OPTAX.get(kind, (None, {}))
            kinds.add(kind)
            facts |= {"name": name} if name else {}
            facts |= {ours: held[key] for key, ours in settings.items() if isinstance(held.get(key), int | float)}
            inner = (item for item in held.values() if inspect.isfunction(item) or isinstance(item, tuple | list))
            pending += [item for item in inner if not any(item is known for known in pending)]
    is_plain = "chain" in kinds and kinds <= {*_PLUMBING, *_OPTAX}
    return {"optimizer": {"name": "SGD" if is_plain else "optax"} | facts}


def describe_weights(weights: Mapping[str, Array]) -> Facts:
    """Describes the matrices and kernels, and any weight with a penalty, as far as they are quick to fetch."""
    found, room = {}, _MOST_OF_ALL
    for path, x in weights.items():
        size, regularizer = math.prod(x.shape), getattr(x, "regularizer", None)
        if "float" in str(x.dtype) and 0 < size <= min(room, _MOST_OF_ONE) and (len(x.shape) > 1 or regularizer):
            with arrays.transfers_allowed():
                w, room = arrays.to_numpy(x).astype(np.float64), room - size
            with np.errstate(all="ignore"):
                found[path] = {"shape": list(w.shape), "mean": float(w.mean()), "std": float(w.std())}
                if regularizer is not None:
                    l1, l2 = (float(getattr(regularizer, name, 0)) for name in ("l1", "l2"))
                    found[path]["penalty"] = float(l1 * np.abs(w).sum() + l2 * np.square(w).sum())
    return {"weights": found} if found else {}


def weights_of(model: Any) -> dict[str, Array]:
    return {getattr(x, "path", x.name): x for x in model.trainable_weights} if model.built else {}


def weights_among(named: Mapping[str, Tree]) -> dict[str, Array]:
    """Returns the arrays of those arguments of a step whose names say that they hold the weights."""
    held = {name: x for name, x in named.items() if _HOLDS_WEIGHTS.match(name) and not _is_keras(x, "Model")}
    held = {name: _without_optax_state(x) for name, x in held.items()}
    return {path: x for path, x in arrays.leaves(held).items() if not _IS_NO_WEIGHT.search(path)}


def _without_optax_state(x: Tree) -> Tree:
    """An argument that is called `state` may be the optimizer's, or a tuple with that in it."""
    if type(x) in (tuple, list):
        return [_without_optax_state(part) for part in x]
    return None if type(x).__module__.startswith("optax.") and type(x).__name__.endswith("State") else x


class Mentioned:
    """What a step's code refers to, and the code of the user's functions that it calls. None of it is run."""

    def __init__(self, step: object, arguments: Mapping[str, Tree]) -> None:
        self._names: set[str] = set()
        self._of_keras: set[str] = set()
        self._objects: dict[int, Any] = {}
        pending, functions = [step, *arguments.values()], 0
        for x in pending:
            if id(x) in self._objects:
                continue
            self._objects[id(x)] = x
            if isinstance(x, functools.partial):
                self._names |= x.keywords.keys()
                pending += [x.func, *x.args, *x.keywords.values()]
            elif isinstance(x, types.MethodType):
                pending += [x.__func__, x.__self__]
                owner = x.__self__
                used = _names_in(x.__func__.__code__) if inspect.isfunction(x.__func__) else ()
                pending += [inspect.getattr_static(owner, name, None) for name in used]
            elif callable(x) and (inner := _wrapped(x)) is not None:
                pending.append(inner)
            elif inspect.isfunction(x) and (x.__module__ or "").partition(".")[0] in _LIBRARIES:
                self._names.add(x.__name__)
                self._of_keras |= {x.__name__} if "keras" in x.__module__ else set()
            elif inspect.isfunction(x) and (functions := functions + 1) <= _MOST_FUNCTIONS:
                names = _names_in(x.__code__)
                self._names |= names - x.__globals__.keys()
                pending += [x.__globals__[name] for name in sorted(names) if name in x.__globals__]
                pending += closure_of(x).values()

    def only(self, kind: str) -> Any:
        """Returns the Keras object of a kind, unless there are none or several."""
        found = [x for x in self._objects.values() if _is_keras(x, kind)]
        return found[0] if len(found) == 1 else None

    def optimizer(self) -> Facts:
        """Describes the optimizer, if there is just one. A `TrainState` and an `nnx.Optimizer` keep theirs as `tx`."""
        held = (inspect.getattr_static(x, "tx", x) for x in self._objects.values())
        found = {id(x): x for x in held if _is_optax(x)}
        return _describe_optax(*found.values()) if len(found) == 1 else describe_optimizer(self.only("BaseOptimizer"))

    def loss(self) -> Facts:
        """Describes the loss, if the code names just one. What else the step does with it is not known."""
        names = {name for name in self._names if _LOSS_NAME.search(name)}
        names = names - {"log_softmax"} or names
        if (loss := self.only("Loss")) is not None and not names:
            return describe_loss(loss)
        if len(names) != 1 or loss is not None:
            return {}
        [name] = names
        facts: Facts = {"name": name, "is_custom": False}
        if "softmax" in name or "sigmoid" in name:
            facts["from_logits"] = True
        elif name in self._of_keras and "crossentropy" in name and "from_logits" not in self._names:
            facts["from_logits"] = False
        return {"loss": facts}


def _wrapped(x: object) -> object:
    if "tensorflow" in type(x).__module__ and hasattr(type(x), "python_function"):
        return x.python_function  # type: ignore[attr-defined]
    is_wrapper = inspect.isfunction(x) or type(x).__module__.startswith(("jax", "flax.nnx.transforms", "equinox._jit"))
    return getattr(x, "__wrapped__", None) if is_wrapper else None


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    keywords = (name for x in code.co_consts if isinstance(x, tuple) for name in x if name == "from_logits")
    return set(code.co_names).union(keywords, *inner)
