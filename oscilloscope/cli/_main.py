"""Parses the command line, runs a command, and turns its failure into one line."""

import argparse
import io
import logging as python_logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import logging
from absl.flags import argparse_flags

from oscilloscope.cli import _compare, _demo, _export, _ls, _plot, _show, _sync, _ui
from reporters._common.text import literal

# Each has `add_arguments` and `run`, whose docstring is its help. They import what is heavy only when run.
_COMMANDS = {
    "demo": _demo,
    "ui": _ui,
    "ls": _ls,
    "show": _show,
    "plot": _plot,
    "compare": _compare,
    "export": _export,
    "sync": _sync,
}


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {literal(message)}. See {self.prog} --help.\n")


class _OneLine(python_logging.Formatter):
    def format(self, record: python_logging.LogRecord) -> str:
        return f"oscilloscope: {literal(record.getMessage())}"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="oscilloscope", description="Look at training runs.")  # type: ignore[no-untyped-call]
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        command.set_defaults(command=module.run)
        module.add_arguments(command)
    return parser


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    if isinstance(error, OSError | ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error}. Add --verbosity=1 for the traceback."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv`, by default `sys.argv[1:]`, names, and returns its exit status."""
    parser = _parser()
    arguments = parser.parse_args(sys.argv[1:] if argv is None else list(argv))
    if "command" not in arguments:
        parser.print_help()
        return 0
    handler = python_logging.StreamHandler()
    handler.setFormatter(_OneLine())
    python_logging.basicConfig(handlers=[handler])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if logging.level_debug():
            raise
        print(f"oscilloscope: {literal(_explained(error))}", file=sys.stderr)
        return 1
    return 0
