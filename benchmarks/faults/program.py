"""The settings of a training program, and a pair of programs that differ in one mistake."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchmarks.faults.data import Data

CAUSES = (
    "learning_rate",
    "loss",
    "activation",
    "initialization",
    "data_scale",
    "data",
    "optimizer",
    "batch_size",
    "architecture",
    "too_few_steps",
    "overfitting",
)


@dataclass(frozen=True)
class Program:
    """Names are Keras's. The "jax" loop has only dense layers, and of their options only `kernel_initializer`."""

    data: Callable[[], Data]
    loss: str | Mapping[str, Any]
    output: str | None = None  # The last layer's activation.
    loop: Literal["fit", "jax", "tensorflow"] = "fit"
    scale_inputs: bool = True
    scale_targets: bool = True  # Only those of a regression.
    prepare: Callable[..., Data] = lambda x, y: (x, y)  # The last thing done to the training data.
    front: Callable[[], list[Any]] = list  # Makes the layers before the dense ones.
    hidden: tuple[int, ...] = (32, 32)
    activation: str | None = "relu"
    dense_options: Mapping[str, Any] = field(default_factory=dict)
    dropout: float = 0.0
    optimizer: str = "adam"
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    learning_rate: float = 1e-3
    batch_size: int = 32
    epochs: int = 30
    validation_split: float = 0.0
    metrics: tuple[str, ...] = ()
    seed: int = 0


@dataclass(frozen=True)
class Pair:
    name: str
    cause: str
    description: str
    faulty: Program
    fixed: Program


def pair(name: str, cause: str, description: str, healthy: Program, **mistake: Any) -> Pair:
    """Each pair has a seed of its own, so that no two fixed runs are the same."""
    fixed = replace(healthy, seed=zlib.crc32(name.encode()) % 10_000)
    return Pair(name, cause, description, replace(fixed, **mistake), fixed)
