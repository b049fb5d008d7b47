"""What a rule may ask of a run. Each series is read once, and only if a rule asks for it."""

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reporters._common.text import story_of
from reporters._log.reader import LogReader

_SETUP = "training_setup"
# Of a longer family, the first and last members and some between are read.
_MOST_LAYERS = 400
_SETUP_WORDS = {"loss": "loss function", "linear_fit": "relation between the inputs and the targets"}
_NAME_THE_BATCH = " If a step's arguments have unusual names, point to them with batch=."
_REMEDIES = {
    "inputs": _NAME_THE_BATCH,
    "targets": _NAME_THE_BATCH,
    "weights": " That takes a Keras model that is built before the first step, or an argument named like 'params'.",
    "output": " That takes a Sequential or Functional Keras model with one output.",
}


class NotRecorded(Exception):
    """The run lacks what a rule needs."""


class Series(NamedTuple):
    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class Evidence:
    """A run, as a rule sees it. Asking for what was not recorded ends the rule as one that could not check.

    Attributes:
        run: The run itself, for its params, events and status.
        findings: Those of the built-in rules that have run so far. A user's rule sees them all.
        replays: The events of the alarms' replays.
    """

    def __init__(self, run: LogReader) -> None:
        self.run = run
        self.findings: list[dict[str, Any]] = []
        self.replays = [x for x in run.events if "replay" in x["name"].split("/") and story_of(x["details"])]
        self._names = dict.fromkeys(run.names)
        self._read: dict[str, Series | None] = {}

    def series(self, name: str) -> Series:
        """Returns the steps and the values of a series of numbers."""
        if (found := self._numbers([name]).get(name)) is None:
            raise NotRecorded(f"the run has no numbers named {name!r}.")
        return found

    def layers(self, prefix: str) -> dict[str, Series]:
        """Returns the series below a name, such as "layer_grad_norm", by their paths."""
        if len(names := self._family(prefix)) > _MOST_LAYERS:
            names = [names[round(i)] for i in np.linspace(0, len(names) - 1, _MOST_LAYERS)]
        if not (found := self._numbers(names)):
            raise NotRecorded(f"the run has no numbers under {prefix!r}.")
        return {name.removeprefix(f"{prefix}/"): series for name, series in found.items()}

    def setup(self, key: str) -> Any:
        """Returns a part of what `auto` noted about the latest fit or loop, such as "inputs", "targets" or "loss"."""
        if not self._setups:
            raise NotRecorded("the run has no description of its data and model, which auto records.")
        if key not in (latest := self._setups[-1]):
            gaps = "".join(f" Describing {what} failed with {error}." for what, error in latest.get("gaps", {}).items())
            what = _SETUP_WORDS.get(key, key.replace("_", " "))
            raise NotRecorded(f"auto could not tell the {what} of this loop.{gaps or _REMEDIES.get(key, '')}")
        return latest[key]

    def _family(self, *prefixes: str) -> list[str]:
        """Returns the names under any of some prefixes. It reads no series."""
        starts = tuple(f"{prefix}/" for prefix in prefixes)
        if not (names := [name for name in self._names if name.startswith(starts)]):
            raise NotRecorded(f"the run has no series under {' or '.join(map(repr, prefixes))}.")
        return names

    def _numbers(self, names: Iterable[str]) -> dict[str, Series]:
        names = [name for name in names if name in self._names]
        if unread := [name for name in names if name not in self._read]:
            for name, (steps, values, _) in self.run.histories(unread).items():
                are_numbers = values.ndim == 1 and len(values) > 0 and values.dtype.kind in "fiu"
                self._read[name] = Series(steps, values.astype(np.float64)) if are_numbers else None
        return {name: found for name in names if (found := self._read[name]) is not None}

    @functools.cached_property
    def _setups(self) -> list[dict[str, Any]]:
        texts = self.run.series(_SETUP)[1] if _SETUP in self._names else ()
        return [json.loads(text) for text in texts if isinstance(text, str) and text.startswith('{"first_step"')]
