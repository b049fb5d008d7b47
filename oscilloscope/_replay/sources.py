"""Picks, from the stack on which an operation was traced, the line that its user would call its source."""

import functools
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_OWN = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = ("site-packages", "dist-packages")
# What only carries an operation out, and what builds models, losses and optimizers out of operations.
_ENGINES = ("jax", "jaxlib", "tensorflow", "numpy", "optree", "wrapt", "jaxtyping", "beartype", "typeguard", "einops")
_TOOLKITS = ("keras", "tf_keras", "keras_hub", "flax", "optax", "equinox", "chex", "haiku")


class Source(NamedTuple):
    """A line of code, as `file:line`."""

    line: str
    is_users: bool


@functools.cache
def _rank(file: str) -> int:
    """Returns 2 for the user's code, which may be installed too, 1 for a toolkit's, and 0 for the rest."""
    parts = Path(file).parts
    if inside := [index for index, part in enumerate(parts[:-1]) if part in _INSTALLED]:
        package = parts[inside[-1] + 1]
        is_plumbing = not {"backend", "ops", "utils"}.isdisjoint(parts[inside[-1] :]) and package in _TOOLKITS
        return 0 if package in _ENGINES or is_plumbing or file.startswith(_OWN) else 1 if package in _TOOLKITS else 2
    is_generated = "__autograph_generated_file" in file or file.startswith("<frozen") or file == "<string>"
    return 0 if is_generated or file.startswith((_OWN, _STANDARD)) else 2


def source_in(frames: Iterable[tuple[str, int]]) -> Source | None:
    """Returns the innermost line of the user's, or else of a toolkit's. The frames go outwards."""
    found = None
    for file, line in frames:
        if file.startswith(os.path.dirname(__file__)):  # Beyond it is the loop that was interrupted to replay.
            break
        if _rank(file) == 2:
            return Source(f"{file}:{line}", True)
        if _rank(file) and found is None:
            found = Source(f"{file}:{line}", False)
    return found


def better(inner: Source | None, outer: Source | None) -> Source | None:
    """Chooses between the source of an operation and that of the function or loop that it is in."""
    return outer if inner is None or (outer is not None and outer.is_users and not inner.is_users) else inner
