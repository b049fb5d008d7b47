"""Measures in custom TensorFlow loops: `watch` takes a step as it is, and `instrument` one that returns its state."""

from oscilloscope._util.optional import require

require("tensorflow", "tensorflow", "oscilloscope.adapters.tensorflow")

from oscilloscope.adapters.tensorflow._instrument import instrument  # noqa: E402
from oscilloscope.adapters.tensorflow._probe import Probe  # noqa: E402
from oscilloscope.adapters.tensorflow._watch import watch  # noqa: E402

__all__ = ["Probe", "instrument", "watch"]
