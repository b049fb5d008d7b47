"""Reporters store measured values, and read them back."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reporters._amend import amend_run
    from reporters._commands import add_commands
    from reporters._common.params import flatten
    from reporters._config import active_reporter, build_reporters, load_dict, report_params, save_config, save_dict
    from reporters._console.reporter import ConsoleReporter
    from reporters._incident import Incident
    from reporters._log.reader import History
    from reporters._log.reporter import JSONReporter
    from reporters._memory import MemoryReporter
    from reporters._mlflow_reporter import MLFlowReporter, MLflowReporter, sync
    from reporters._read import RunLog, read_run
    from reporters._run import Run, open_runs, start_run
    from reporters._sweep import Runs, read_runs
    from reporters._tensorboard.reporter import TensorBoardReporter
else:
    # A script uses few of these, so each module is loaded when one of its names is first asked for.
    _MODULES = {
        "_amend": ("amend_run",),
        "_commands": ("add_commands",),
        "_config": ("active_reporter", "build_reporters", "load_dict", "report_params", "save_config", "save_dict"),
        "_console.reporter": ("ConsoleReporter",),
        "_incident": ("Incident",),
        "_log.reporter": ("JSONReporter",),
        "_memory": ("MemoryReporter",),
        "_mlflow_reporter": ("MLFlowReporter", "MLflowReporter", "sync"),
        "_common.params": ("flatten",),
        "_log.reader": ("History",),
        "_read": ("RunLog", "read_run"),
        "_run": ("Run", "open_runs", "start_run"),
        "_sweep": ("Runs", "read_runs"),
        "_tensorboard.reporter": ("TensorBoardReporter",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"reporters.{module}"), name)
        raise AttributeError(f"module 'reporters' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = [
    "ConsoleReporter",
    "History",
    "Incident",
    "JSONReporter",
    "MLFlowReporter",
    "MLflowReporter",
    "MemoryReporter",
    "Run",
    "RunLog",
    "Runs",
    "TensorBoardReporter",
    "active_reporter",
    "add_commands",
    "amend_run",
    "build_reporters",
    "flatten",
    "load_dict",
    "open_runs",
    "read_run",
    "read_runs",
    "report_params",
    "save_config",
    "save_dict",
    "start_run",
    "sync",
]
