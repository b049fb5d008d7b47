"""Saves and loads an incident: the state before a bad step, and its batch."""

import collections
import itertools
import operator
import re
import shutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import oscilloscope as osc
from oscilloscope import logging
from oscilloscope.arrays import Array, Tree
from reporters._archive.trees import read_tree, write_tree

FOLDER = "incidents"
_ABOUT = "incident.npz"
_FORMAT = 1
_COUNTED = re.compile(r"_\d+(?![a-z\d])|:0$")


def _file_of(index: int) -> str:
    return f"argument_{index}.npz"


def save_incident(directory: Path, step: int, about: Mapping[str, Tree], arguments: Mapping[str, Tree]) -> str:
    """Returns the new folder, relative to the run. Its description comes last, so that a crash leaves no half of it."""
    names = (f"{FOLDER}/{step}{'' if n == 1 else f'.{n}'}" for n in itertools.count(1))
    name = next(name for name in names if not (directory / name).exists())
    saved: list[bool] = []
    try:
        for index, tree in enumerate(arguments.values()):
            try:
                write_tree(directory / name / _file_of(index), tree)
                saved.append(True)
            except TypeError:  # It is code or settings, such as a static argument, which the loader has too.
                if osc.arrays.leaves(tree):
                    raise
                saved.append(False)
        listed = [list(pair) for pair in zip(arguments, saved, strict=True)]
        write_tree(directory / name / _ABOUT, {**about, "format": _FORMAT, "arguments": listed})
    except BaseException:
        shutil.rmtree(directory / name, ignore_errors=True)
        raise
    return name


class Incident:
    """The state before a bad step, and its batch, as a replay saved them. `RunLog.incident` loads one.

    Attributes:
        step: The step that this state and batch lead to.
        loss: The loss that the replay got for it, or None.
        later: If the step could not be examined, `step` is an earlier one, and this has the arrays that each later
            call was given, by path, up to the one that the alarm saw.
    """

    def __init__(self, folder: Path, fetch: Callable[[str], None]) -> None:
        self._folder, self._fetch = folder, fetch
        about = self._read(_ABOUT)
        try:
            if about["format"] > _FORMAT:
                raise ValueError(f"{folder} is in format {about['format']}, which needs a later oscilloscope-metrics.")
            self.step: int = about["step"]
            self.loss: float | None = about.get("loss")
            self.later: list[dict[str, Array]] = about.get("later", [])
            self._arguments: dict[str, bool] = dict(about["arguments"])
            self._variables: list[tuple[str, Array]] = [(path, x) for path, x in about["variables"]]
        except (LookupError, TypeError) as error:
            raise ValueError(f"{folder / _ABOUT} does not describe an incident.") from error

    def _read(self, name: str, like: Tree = None) -> Tree:
        self._fetch(name)
        return read_tree(self._folder / name, like)

    def arguments(self, /, **like: Tree) -> dict[str, Tree]:
        """Returns the step's arguments by name and in order, with NumPy arrays in them.

        Under Keras they are those of `train_on_batch`. One that holds no arrays and could not be saved, such as a
        function, is left out unless it is given.

        Args:
            like: For an argument of a class of its own, such as a `TrainState` or a module, a fresh one by that name.
                What is returned is a copy of it with the saved arrays.
        """
        for name in like.keys() - self._arguments.keys():
            raise TypeError(f"The step had no argument {name!r}. {osc.did_you_mean(name, self._arguments)}")
        return {
            name: self._read(_file_of(index), like.get(name)) if is_saved else like[name]
            for index, (name, is_saved) in enumerate(self._arguments.items())
            if is_saved or name in like
        }

    def restore(self, *holders: Any) -> None:
        """Assigns the saved values to the variables of a Keras or TensorFlow step, which were made as the run's were.

        Args:
            holders: Models, optimizers, modules and variables. A compiled model brings its optimizer.
        """
        if not self._variables:
            raise TypeError("This step has no variables. Its state is among its `arguments`.")
        variables = _variables_in(holders)
        pairs, missing = _matched(self._variables, variables)
        if needed := list(dict.fromkeys(path for path, x in missing if x.size > 2)):
            raise ValueError(
                f"No variable was found for {needed[:8]}. Pass every model and optimizer that the step uses, built as "
                "they were."
            )
        # Those of a metric do not bear on the step.
        if others := [path for path, _ in missing if _plain(path).rpartition("/")[2] not in ("total", "count")]:
            logging.warning("These saved variables are not restored, since none was given for them: %s.", others)
        for variable, x in pairs:
            variable.assign(x)


def _is_optimizer(holder: object) -> bool:
    return hasattr(holder, "apply_gradients")


def _variables_in(holders: Iterable[Any]) -> list[Any]:
    """Returns them in the order in which they were made. An optimizer that has not run is built first."""
    given = [x for holder in holders for x in (holder if isinstance(holder, list | tuple) else [holder])]
    given += [x.optimizer for x in given if _is_optimizer(getattr(x, "optimizer", None))]
    optimizers = list({id(x): x for x in given if _is_optimizer(x)}.values())
    others = [x for x in given if not _is_optimizer(x)]
    for holder in (x for x in others if not (osc.arrays.is_array(x) or hasattr(x, "variables"))):
        raise TypeError(f"restore takes models, optimizers and variables, not a {type(holder).__name__}.")
    for model in (
        x for x in others if not osc.arrays.is_array(x) and not x.variables and not getattr(x, "built", True)
    ):
        raise ValueError(f"The {type(model).__name__} has no variables yet. Call it on a batch first, to build it.")
    if unbuilt := [x for x in optimizers if not getattr(x, "built", True)]:
        if len(optimizers) > 1:
            raise ValueError("With several optimizers, first call `optimizer.build(its_variables)` for each.")
        weights = (getattr(x, "trainable_variables", [x] if getattr(x, "trainable", False) else []) for x in others)
        unbuilt[0].build([x for own in weights for x in own])
    found = ([x] if osc.arrays.is_array(x) else x.variables for x in (*others, *optimizers))
    variables = list({id(x): x for own in found for x in (own() if callable(own) else own)}.values())
    return sorted(variables, key=lambda x: getattr(getattr(osc.arrays.leaves(x)[""], "handle", None), "_id", 0))


def _plain(path: str) -> str:
    """Returns a path without the numbers that Keras gives to layers, which differ from process to process."""
    return _COUNTED.sub("", path)


def _matched(
    saved: list[tuple[str, Array]], variables: list[Any]
) -> tuple[list[tuple[Any, Array]], list[tuple[str, Array]]]:
    """Pairs those that are alike in path and shape, or else in the last part of the path. Like ones go in order."""
    pairs = []
    own = [(getattr(osc.arrays.leaves(x)[""], "name", None) or x.path, x) for x in variables]
    namers: list[Callable[[str], str]] = [_plain, lambda path: _plain(path).rpartition("/")[2], str]
    for name_of in namers:
        groups: dict[Hashable, tuple[list[Any], list[Any]]] = collections.defaultdict(lambda: ([], []))
        for side, items in enumerate((saved, own)):
            for path, x in items:
                groups[name_of(path), tuple(x.shape)][side].append((path, x))
        saved, own = [], []
        for theirs, ours in groups.values():
            if sorted(path for path, _ in theirs) == sorted(path for path, _ in ours):
                theirs.sort(key=operator.itemgetter(0))
                ours.sort(key=operator.itemgetter(0))
            if len(theirs) == len(ours):
                pairs += [(variable, np.asarray(x)) for (_, x), (_, variable) in zip(theirs, ours, strict=True)]
            else:
                saved, own = saved + theirs, own + ours
    return pairs, saved
