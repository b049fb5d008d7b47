"""Measures inside JAX steps: `watch` takes a step as it is, and `instrument` and `scan` one that returns its state."""

from oscilloscope._util.optional import require

require("jax", "jax", "oscilloscope.adapters.jax")

from oscilloscope.adapters.jax._instrument import instrument  # noqa: E402
from oscilloscope.adapters.jax._observe import observe  # noqa: E402
from oscilloscope.adapters.jax._scan import scan  # noqa: E402
from oscilloscope.adapters.jax._watch import watch  # noqa: E402

__all__ = ["instrument", "observe", "scan", "watch"]
