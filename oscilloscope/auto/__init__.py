"""Watches a training loop with one line, recording a standard panel to a run that it opens and closes itself."""

from oscilloscope.auto._attach import jax_step, keras_callback, tensorflow_step

__all__ = ["jax_step", "keras_callback", "tensorflow_step"]
