"""Keeps the recent steps of training, and runs them again to explain an alarm."""
