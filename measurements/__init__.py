"""Ready-made measurements: each turns the training state into a value."""

from measurements._health import nonfinite, norm, param_count, update_ratio, value, zero_fraction

__all__ = ["nonfinite", "norm", "param_count", "update_ratio", "value", "zero_fraction"]
