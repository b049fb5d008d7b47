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

from oscilloscope.cli import _demo
from oscilloscope.cli._text import escaped
from reporters import add_commands


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escaped(message)}. See {self.prog} --help.\n")


class _OneLine(python_logging.Formatter):
    def format(self, record: python_logging.LogRecord) -> str:
        return f"oscilloscope: {escaped(record.getMessage())}"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="oscilloscope", description="Look at training runs.")  # type: ignore[no-untyped-call]
    commands = parser.add_subparsers(metavar="COMMAND")
    demo = commands.add_parser("demo", help=_demo.run.__doc__, description=_demo.run.__doc__)
    demo.set_defaults(command=_demo.run)
    _demo.add_arguments(demo)
    add_commands(commands)
    return parser


def _error_message(error: Exception) -> str:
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
        print(f"oscilloscope: {escaped(_error_message(error))}", file=sys.stderr)
        return 1
    return 0
