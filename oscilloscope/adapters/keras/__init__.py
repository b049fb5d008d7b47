"""Measures a plain `model.fit`, on the TensorFlow and JAX backends of Keras."""

from oscilloscope._optional import require

require("keras", "keras", "KerasCallback")

from oscilloscope.adapters.keras._callback import KerasCallback  # noqa: E402
from oscilloscope.adapters.keras._evaluate import evaluate  # noqa: E402

__all__ = ["KerasCallback", "evaluate"]
