"""Feeds MLflow from a log. `replica`, `feeder_process`, `settings` and `receipt` serve training; the rest is the feeder."""
