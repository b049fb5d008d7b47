"""Describes the data that a model is trained on, from a sample of it on the host."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree

Facts = dict[str, Any]
_Rows = NDArray[Any]
# A sample is complete at any of these.
_MOST_ROWS, _MOST_ENTRIES, _MOST_BATCHES = 1024, 2**20, 32
_MOST_ARRAYS, _MOST_SCANNED, _MOST_FEATURES = 4, 2**25, 256
_NEIGHBOURS = 8
_RANGES = {"relu": (0, math.inf), "sigmoid": (0, 1), "tanh": (-1, 1)}
_TARGETS = re.compile(r"(^|[_/])(y[sb]?|labels?|targets?|tgt)($|[_/\d])", re.IGNORECASE)
_INPUTS = re.compile(r"(^|[_/])(x[sb]?|inputs?|images?|imgs?|features?|tokens?|src|obs)($|[_/\d])", re.IGNORECASE)
_NEITHER = re.compile(r"mask|weight|length|pos|segment|type|rng|key", re.IGNORECASE)


def split_batch(batch: Tree) -> tuple[dict[str, Array], dict[str, Array]]:
    """Returns the inputs and the targets by name: the first two items of a tuple, or what a mapping's keys say."""
    if isinstance(batch, tuple | list) and not hasattr(batch, "_fields"):
        inputs, targets = (_with_rows(part) for part in [*batch, None, None][:2])
        return inputs, targets
    found = {name: x for name, x in _with_rows(batch).items() if not _NEITHER.search(name)}
    targets = {name: x for name, x in found.items() if _TARGETS.search(name)}
    return {name: x for name, x in found.items() if name not in targets}, targets


def batch_among(named: Mapping[str, Tree]) -> Tree:
    """Returns the batch of a step that has no argument called `batch`, going by the names of the others, or None."""
    found = {name: x for name, x in named.items() if _TARGETS.search(name) or _INPUTS.search(name)}
    whole = [named[name] for name in ("data", "examples", "sample", "minibatch") if name in named]
    return whole[0] if whole and not found else found


def _with_rows(tree: Tree) -> dict[str, Array]:
    found = [(name, x) for name, x in arrays.leaves(tree).items() if arrays.is_numeric(x) and arrays.example_arrays(x)]
    return {name: x for name, x in found[:_MOST_ARRAYS] if "complex" not in x.dtype.name and 0 not in tuple(x.shape)}


class Sample:
    """Some rows of the inputs and the targets."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], list[_Rows]] = {}
        self._facts: Facts = {}
        self._nonfinite: dict[tuple[str, str], int] = {}
        self._rows = self._entries = self._batches = 0

    @property
    def is_complete(self) -> bool:
        return self._rows >= _MOST_ROWS or self._entries >= _MOST_ENTRIES or self._batches >= _MOST_BATCHES

    def add(self, batch: Tree, is_all: bool = False) -> None:
        """Takes rows of a batch. With `is_all` it is the whole data set, and the rows are spread over it."""
        inputs, targets = split_batch(batch)
        found = {("inputs", name): x for name, x in inputs.items()} | {("targets", k): x for k, x in targets.items()}
        self._batches += _MOST_BATCHES if is_all or not found else 1
        if not found:
            return
        count = min(x.shape[0] for x in found.values())
        width = sum(math.prod(x.shape[1:]) for x in found.values())
        wanted = min(count, _MOST_ROWS, max(8, _MOST_ENTRIES // width))
        # At random, since evenly spaced rows could keep step with a pattern in the data.
        rows = np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))
        for key, x in found.items():
            with arrays.transfers_allowed():
                whole = x if type(x) is np.ndarray or isinstance(x, np.memmap) else arrays.to_numpy(x)
            part = arrays.to_numpy(whole[rows])
            if whole.dtype.kind == "f":
                scanned = whole if whole.size <= _MOST_SCANNED and type(whole) is np.ndarray else part
                self._nonfinite[key] = self._nonfinite.get(key, 0) + _count_nonfinite(scanned)
            self._parts.setdefault(key, []).append(part)
        self._facts.setdefault("examples" if is_all else "batch_size", int(count))
        self._rows, self._entries = self._rows + wanted, self._entries + wanted * width

    def describe(self) -> Facts:
        facts = dict(self._facts)
        tables: dict[str, list[_Rows]] = {"inputs": [], "targets": []}
        with np.errstate(all="ignore"):
            for (role, name), parts in self._parts.items():
                is_even = len({part.shape[1:] for part in parts}) == 1
                x = np.concatenate(parts if is_even else [part.reshape(-1, *part.shape[2:]) for part in parts])
                own = {"name": name, "dtype": x.dtype.name, "shape": list(parts[0].shape[1:]), "rows": len(x)}
                x = x.astype(np.float64)
                own |= _scale(x) | (_labels(x) if role == "targets" else {})
                facts.setdefault(role, []).append(own | {"nonfinite": self._nonfinite.get((role, name), 0)})
                tables[role].append(x.reshape(len(x), -1) if is_even else x[:0])
            if len(tables["inputs"]) == len(tables["targets"]) == 1:
                facts |= _relation(tables["inputs"][0], tables["targets"][0], facts["targets"][0])
        return facts


def _count_nonfinite(x: _Rows) -> int:
    return int(x.size - np.count_nonzero(np.isfinite(x)))


def _scale(x: _Rows) -> Facts:
    """Describes the finite entries. A feature is an index of the last axis."""
    is_finite = np.isfinite(x)
    if not (finite := x if is_finite.all() else x[is_finite]).size:
        return {}
    filled = x if finite is x else np.where(is_finite, x, np.median(finite))
    table = filled.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)
    sizes = np.sqrt(np.einsum("ij,ij->j", table, table) / len(table))
    return {
        **{name: float(getattr(finite, name)()) for name in ("mean", "std", "min", "max")},
        "is_whole": bool((finite == np.rint(finite)).all()),
        "variance": float(table.var(0).mean()),
        "largest_feature": float(sizes.max()),
        "its_ninth_decile": float(np.quantile(np.abs(table[:, sizes.argmax()]), 0.9)),
    }


def _entropy(shares: _Rows) -> float:
    return float(-np.sum(shares[shares > 0] * np.log(shares[shares > 0])))


def _labels(y: _Rows) -> Facts:
    """Gives the loss of the best constant guess, for each kind of loss that these targets allow."""
    table = y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1)
    if not len(table := table[np.isfinite(table).all(1)]):
        return {}
    facts: Facts = {"deviation": float(np.abs(table - np.median(table, 0)).mean())}
    # The squared error that is left to an output which a ReLU, a sigmoid or a tanh keeps in its range.
    facts["floors"] = {name: float(np.mean((table - table.clip(*ends)) ** 2)) for name, ends in _RANGES.items()}
    classes = None
    if table.min() >= 0 and table.max() <= 1:
        means = table.mean(0)
        facts["binary_entropy"] = _entropy(np.concatenate([means, 1 - means])) / len(means)
        if len(means) > 1 and np.allclose(table.sum(1), 1, atol=1e-3):
            facts |= {"is_one_hot": True, "classes": len(means), "entropy": _entropy(means)}
            classes = table.argmax(1)
    if classes is None and (table == np.rint(table)).all():
        counts = np.unique(table, return_counts=True)[1]
        facts |= {"classes": len(counts), "entropy": _entropy(counts / counts.sum())}
        classes = table[:, 0]
    if classes is not None and len(classes) == len(y) > 1:
        # How often a row has the class of the one before it, and how often it would in shuffled data.
        shares = np.unique(classes, return_counts=True)[1] / len(classes)
        facts |= {"repeats": float(np.mean(classes[1:] == classes[:-1])), "repeats_by_chance": float(shares @ shares)}
    return facts


def _relation(x: _Rows, y: _Rows, targets: Facts) -> Facts:
    """Gives the share of the targets' variance that two simple models explain, each row being left out of its fit."""
    if len(x) != len(y) or not (np.isfinite(x).all() and np.isfinite(y).all()):
        return {}
    # An example that came in several batches would be its own neighbour.
    rows = list({hash((a.tobytes(), b.tobytes())): row for row, (a, b) in enumerate(zip(x, y, strict=True))}.values())
    if len(rows) < 32 or x.shape[1] == y.shape[1] > 1:  # To restore its own input, a model is kept from copying it.
        return {}
    y = y[rows]
    if y.shape[1] == 1 and 2 < targets.get("classes", 0) <= 20:
        y = (y == np.unique(y)).astype(np.float64)
    x, y = (table[:, :: math.ceil(table.shape[1] / _MOST_FEATURES)] for table in (x, y))
    x = x[rows]
    x, y = x - x.mean(0), y - y.mean(0)
    deviations = x.std(0)
    x /= np.maximum(deviations, 0.1 * np.median(deviations) + 1e-30)
    if not (total := np.sum(y**2)) or not np.isfinite(x).all():
        return {}
    return {
        "linear_fit": 1 - _ridge_error(x, y) / float(total),
        "neighbour_fit": 1 - _neighbour_error(x, y) / float(total),
    }


def _neighbour_error(x: _Rows, y: _Rows) -> float:
    distances = -2 * x @ x.T
    distances += np.sum(x**2, 1)  # Each row lacks a constant, which changes no order.
    np.fill_diagonal(distances, np.inf)
    nearest = np.argpartition(distances, _NEIGHBOURS, 1)[:, :_NEIGHBOURS]
    return float(np.sum((y - y[nearest].mean(1)) ** 2))


def _ridge_error(x: _Rows, y: _Rows) -> float:
    strengths, axes = np.linalg.eigh(x.T @ x)
    along, errors = x @ axes, []
    for ridge in (1e-3 * len(x), 0.1 * len(x), 10.0 * len(x)):
        shrunk = along / (strengths + ridge)
        leverage = np.sum(shrunk * along, 1, keepdims=True) + 1 / len(x)
        errors.append(np.sum(((y - shrunk @ (along.T @ y)) / (1 - leverage)) ** 2))
    return float(min(errors))
