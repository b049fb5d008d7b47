"""Watch a model train: named measurements, each a trigger and a function of the training state."""

import sys

from oscilloscope import alarms, arrays
from oscilloscope._reporting.background import BackgroundReporter
from oscilloscope._reporting.processes import Process, current_process
from oscilloscope._reporting.reporter import ForwardingReporter, Reporter, ReportRefused
from oscilloscope._scope.callback import MetricCallback
from oscilloscope._scope.measurement import Stateful
from oscilloscope._scope.state import State, lazy
from oscilloscope._triggers.builtin import (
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
from oscilloscope._triggers.trigger import Moment, Trigger
from oscilloscope._util.checks import did_you_mean
from oscilloscope._util.files import AtomicFile
from oscilloscope._util.logging import logging
from oscilloscope._util.optional import require
from oscilloscope._values.kinds import decode_value, encode_value, summarize_value
from oscilloscope._values.kinds.audio import Audio
from oscilloscope._values.kinds.histogram import Histogram
from oscilloscope._values.kinds.image import Image
from oscilloscope._values.kinds.table import Table
from oscilloscope._values.plain import plain_data
from oscilloscope._values.snapshot import Values
from oscilloscope._values.steps import as_step
from oscilloscope.arrays._taps import tap

# Pickled histograms name the module by this path.
sys.modules["oscilloscope._histogram"] = sys.modules[Histogram.__module__]

__all__ = [
    "AtomicFile",
    "Audio",
    "BackgroundReporter",
    "ForwardingReporter",
    "Histogram",
    "Image",
    "MetricCallback",
    "Moment",
    "Process",
    "ReportRefused",
    "Reporter",
    "State",
    "Stateful",
    "Table",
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
    "decode_value",
    "did_you_mean",
    "encode_value",
    "epoch_end",
    "every",
    "every_seconds",
    "lazy",
    "log_spaced",
    "logging",
    "never",
    "plain_data",
    "require",
    "summarize_value",
    "tap",
]
