"""`oscilloscope ls`."""

import argparse
from pathlib import Path

from reporters._commands.output import add_json, as_json, print_table, step_text, time_text
from reporters._commands.runs import DEFAULT_FOLDER, runs_under, shown_path
from reporters._commands.summary import run_summary
from reporters._common.files import local_path
from reporters._common.text import escaped
from reporters._read import RunLog, read_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="*", metavar="FOLDER", help="where to look, at any depth; default: runs")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """List runs, oldest first, with their status and last step."""
    folders = arguments.folders or [DEFAULT_FOLDER]
    found: dict[Path, RunLog] = {}
    for text in folders:
        place = local_path(text, "folder")
        if arguments.folders and not place.exists():
            raise FileNotFoundError(f"There is no folder {place}.")
        found |= {log.path: log for log in ([read_run(place)] if place.is_file() else runs_under(place))}
    logs = sorted(found.values(), key=lambda log: log.started or 0)
    if arguments.json:
        print(as_json([run_summary(log) for log in logs], indent=2))
    elif not logs:
        print(escaped(f"There are no runs under {', '.join(folders)}."))
    else:
        rows = [
            [shown_path(x.path), x.name, x.experiment or "-", x.status, step_text(x.last_step), time_text(x.updated)]
            for x in logs
        ]
        print_table([["RUN", "NAME", "EXPERIMENT", "STATUS", "LAST STEP", "UPDATED"], *rows])
