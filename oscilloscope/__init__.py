"""Watch a model train: named measurements, each a trigger and a function of the training state."""

from oscilloscope import alarms, arrays
from oscilloscope._background import BackgroundReporter
from oscilloscope._callback import MetricCallback
from oscilloscope._checks import as_step
from oscilloscope._combinators import ForwardingReporter
from oscilloscope._histogram import Histogram
from oscilloscope._logging import logging
from oscilloscope._measurement import Stateful
from oscilloscope._optional import require
from oscilloscope._plain import plain_data
from oscilloscope._processes import Process, current_process
from oscilloscope._reporter import Reporter, ReportRefused
from oscilloscope._state import State, lazy
from oscilloscope._trigger import Moment, Trigger
from oscilloscope._triggers import (
    at,
    at_end,
    at_last_step,
    between,
    budget,
    epoch_end,
    every,
    every_seconds,
    log_spaced,
    never,
)
from oscilloscope._values import Values

__all__ = [
    "BackgroundReporter",
    "ForwardingReporter",
    "Histogram",
    "MetricCallback",
    "Moment",
    "Process",
    "ReportRefused",
    "Reporter",
    "State",
    "Stateful",
    "Trigger",
    "Values",
    "alarms",
    "arrays",
    "as_step",
    "at",
    "at_end",
    "at_last_step",
    "between",
    "budget",
    "current_process",
    "epoch_end",
    "every",
    "every_seconds",
    "lazy",
    "log_spaced",
    "logging",
    "never",
    "plain_data",
    "require",
]
