"""Measures in custom TensorFlow loops, whose steps have the form `train_step(*args) -> dynamic_state`."""

from oscilloscope._util.optional import require

require("tensorflow", "tensorflow", "oscilloscope.adapters.tensorflow")

from oscilloscope.adapters.tensorflow._instrument import instrument  # noqa: E402
from oscilloscope.adapters.tensorflow._probe import Probe  # noqa: E402

__all__ = ["Probe", "instrument"]
