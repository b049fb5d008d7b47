"""Reporters store measured values, and read them back."""

from reporters._config import active_reporter, build_reporters, load_dict, report_params, save_config, save_dict
from reporters._console import ConsoleReporter
from reporters._json import JSONReporter
from reporters._memory import MemoryReporter
from reporters._mlflow import MLFlowReporter, MLflowReporter, sync
from reporters._params import flatten
from reporters._read import History, RunLog, read_run
from reporters._run import Run, start_run
from reporters._tensorboard import TensorBoardReporter

__all__ = [
    "ConsoleReporter",
    "History",
    "JSONReporter",
    "MLFlowReporter",
    "MLflowReporter",
    "MemoryReporter",
    "Run",
    "RunLog",
    "TensorBoardReporter",
    "active_reporter",
    "build_reporters",
    "flatten",
    "load_dict",
    "read_run",
    "report_params",
    "save_config",
    "save_dict",
    "start_run",
    "sync",
]
