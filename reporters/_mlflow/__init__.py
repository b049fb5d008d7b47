"""Copies a log to MLflow.

In the training process, a `Replica` starts and supervises the feeder: a process of its own, whose loop is in `feeder`.
There, `RemoteRun` finds the MLflow run, and a `Sender` each delivers its metrics, params, tags, status and artifacts.
"""
