"""Ready-made measurements: each turns the training state into a value."""

from measurements._health import value

__all__ = ["value"]
