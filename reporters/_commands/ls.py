"""`oscilloscope ls`."""

import argparse
from pathlib import Path

from reporters._commands.output import add_json, as_json, print_table, step_text, time_text
from reporters._commands.runs import shown_path
from reporters._commands.selection import add_selection, narrowed
from reporters._commands.summary import run_summary
from reporters._common.text import escaped
from reporters._sweep import DEFAULT_FOLDER, read_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="where to look, at any depth; default: runs")
    add_json(parser)
    add_selection(parser, groups=False)


def run(arguments: argparse.Namespace) -> None:
    """List runs, oldest first, with their status and last step."""
    folders = arguments.folders or [DEFAULT_FOLDER]
    found = read_runs(*folders) if arguments.folders or Path(DEFAULT_FOLDER).exists() else []
    logs = narrowed(found, arguments)
    if arguments.json:
        print(as_json([run_summary(log) for log in logs], indent=2))
    elif not logs:
        print(escaped(f"There are no {'such ' * bool(found)}runs under {', '.join(folders)}."))
    else:
        rows = [
            [shown_path(x), x.name, x.experiment or "-", x.status, step_text(x.last_step), time_text(x.updated)]
            for x in logs
        ]
        print_table([["RUN", "NAME", "EXPERIMENT", "STATUS", "LAST STEP", "UPDATED"], *rows])
