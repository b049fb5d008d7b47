"""Measures a plain `model.fit` or a loop over `train_on_batch`, on the TensorFlow and JAX backends of Keras."""

from oscilloscope._util.optional import require

require("keras", "keras", "KerasCallback")

from oscilloscope.adapters.keras import _internals  # noqa: E402

if _internals.VERSION < (3, 10):
    raise ImportError(
        f"KerasCallback needs Keras 3.10 or later, but {_internals.VERSION[0]}.{_internals.VERSION[1]} is installed. "
        "Upgrade it. Models written for Keras 2 go on working with the tf-keras package beside it."
    )

from oscilloscope.adapters.keras._batches import watch  # noqa: E402
from oscilloscope.adapters.keras._callback import KerasCallback  # noqa: E402
from oscilloscope.adapters.keras._evaluate import evaluate  # noqa: E402

__all__ = ["KerasCallback", "evaluate", "watch"]
