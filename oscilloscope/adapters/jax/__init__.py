"""Measures inside compiled JAX steps, which have the form `train_step(carry, batch) -> (carry, dynamic_state)`."""

from oscilloscope._util.optional import require

require("jax", "jax", "oscilloscope.adapters.jax")

from oscilloscope.adapters.jax._instrument import instrument  # noqa: E402
from oscilloscope.adapters.jax._scan import scan  # noqa: E402

__all__ = ["instrument", "scan"]
