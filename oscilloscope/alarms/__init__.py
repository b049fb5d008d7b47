"""Conditions for `MetricCallback.add_alarm`. Any function `value -> bool` is one too."""

from oscilloscope.alarms._conditions import above, below, nonfinite, plateau, spike

__all__ = ["above", "below", "nonfinite", "plateau", "spike"]
