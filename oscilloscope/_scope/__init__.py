"""`MetricCallback`: it plans each step, evaluates what is due, and reports the values."""
