"""The commands that work on stored runs."""

import argparse
from typing import Any

from reporters._commands import compare, diagnose, export, ls, plot, report, show, sync, ui


def add_commands(commands: "argparse._SubParsersAction[Any]") -> None:
    """Adds `ui`, `ls`, `show`, `diagnose`, `plot`, `report`, `compare`, `export` and `sync` to a command line.

    `commands` is what a parser's `add_subparsers` returns. After parsing, `arguments.command(arguments)` runs the
    chosen command, which raises if it fails.
    """
    for module in (ui, ls, show, diagnose, plot, report, compare, export, sync):
        name, summary = module.__name__.rpartition(".")[2], module.run.__doc__
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(command=module.run)
        module.add_arguments(parser)
