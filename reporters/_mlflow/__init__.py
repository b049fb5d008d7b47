"""Feeds MLflow from a log, in a process of its own that `replica` starts and `feeder` runs."""
