"""What `auto` measures of the activations, without being told what they are."""

import collections
import functools
import re
from collections.abc import Callable, Mapping
from typing import cast

from measurements import attention_logit_rms, dead_units, norm, saturation, summary
from oscilloscope._scope.state import State
from oscilloscope._util.logging import logging
from oscilloscope.arrays import Array, Taps, Tree
from oscilloscope.arrays._tap_sites import Layout
from oscilloscope.auto._setup import Setup

# A path whose last part, before any repeat's number, suggests logits, which may hold a mask.
_LOGITS = re.compile(r"(logit|score|attn|attention|qk)[^/]*(/\d+)*$", re.IGNORECASE)
_MAX_REPEATS = 128


class Activations:
    """Measures those activations that can be had, and names the others once."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._lost: dict[str, str] = {}
        self._sigmoids: set[str] = set()
        self._last = ""
        self._saturation = saturation("activations", True, kind="sigmoid", paths=lambda path: path in self._sigmoids)
        self._range = summary("activations", paths=lambda path: path == self._last)
        self._logits: set[str] = set()
        self._rms = norm("activations", kind="rms", per_layer=True, paths=self._is_plain)
        self._logit_rms = attention_logit_rms("activations", per_layer=True, paths=lambda path: path in self._logits)
        dead = dead_units(per_layer=True, paths=lambda path: path not in self._lost)
        self._dead = cast(Callable[[State], Tree], dead)

    def rms(self, state: State) -> Tree:
        paths = self._paths(state)
        plain = self._rms(state) if any(map(self._is_plain, paths)) else {}
        if not self._logits:
            return plain
        both = {**plain, **self._logit_rms(state)}
        return {path: both[path] for path in paths if path in both} | both  # In the order in which they ran.

    def dead_units(self, state: State) -> Tree:
        return self._dead(state) if self._paths(state) else {}

    def saturation(self, state: State) -> Tree:
        """Only a sigmoid needs this pass. The RMS of a tanh shows as much."""
        known = self._setup.sigmoids()
        self._sigmoids = {path for path in self._paths(state) if path in known or str(path).endswith("sigmoid")}
        return self._saturation(state) if self._sigmoids else {}

    def last_range(self, state: State) -> Tree:
        """Summarises the last activation, which is usually the model's output."""
        paths = self._paths(state)
        if not paths or "float" not in (x := _like(state["activations"], paths[-1])).dtype.name:
            return {}
        self._last = paths[-1]
        self._setup.last_activation = {"path": self._last, "shape": list(tuple(x.shape)[1:])}
        return self._range(state)

    def _is_plain(self, path: str) -> bool:
        return path not in self._lost and path not in self._logits

    def _paths(self, state: State) -> list[str]:
        """Returns the paths that can be had, and notes which are logits."""
        taps = state["activations"]
        if not taps:
            raise ValueError("the step runs no Keras layer or Flax module. Mark values with osc.tap(name, x).")
        lost = taps._layout.lost | _too_often(taps._layout) if isinstance(taps, Taps) else {}
        if new := [path for path in lost if path not in self._lost]:
            self._lost |= lost
            logging.warning("auto does not record the activations %s: the first is %s", new[:12], lost[new[0]])
        paths = [path for path in taps if path not in self._lost]
        self._logits = {path for path in paths if _LOGITS.search(str(path)) and _could_be_logits(taps, path)}
        return paths


@functools.lru_cache(4)
def _too_often(layout: Layout) -> dict[str, str]:
    """Returns the paths of what runs more often than a stack has layers, as a recurrent cell does."""
    names = {path: layout.sites[layout.places[path][0]].name for path in layout.places if path in layout.repeats}
    counts = collections.Counter(names.values())
    reason = (
        "one of {:,} runs of a layer in a step, and each would be a series. Measure those that you want by `paths=`."
    )
    return {path: reason.format(counts[name]) for path, name in names.items() if counts[name] > _MAX_REPEATS}


def _like(taps: Mapping[str, Array], path: str) -> Array:
    """Returns something with an activation's shape and type, without making the step keep it."""
    return taps._layout.sites[taps._layout.places[path][0]] if isinstance(taps, Taps) else taps[path]


def _could_be_logits(taps: Mapping[str, Array], path: str) -> bool:
    x = _like(taps, path)
    return len(getattr(x, "shape", ())) > 1 and "float" in x.dtype.name
