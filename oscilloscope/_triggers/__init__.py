"""Triggers decide when a measurement runs."""
