"""Adapters turn a training loop into steps and state. Import `keras`, `tensorflow` or `jax`, or write your own."""

from oscilloscope.adapters._driver import Driver

__all__ = ["Driver"]
