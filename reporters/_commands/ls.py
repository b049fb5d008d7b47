"""`oscilloscope ls`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from reporters._commands.output import add_json, as_json, print_table, step_text, time_text
from reporters._commands.runs import shown_path
from reporters._commands.selection import add_selection, narrowed, scoring_of
from reporters._commands.summary import run_summary
from reporters._common.text import escaped, short_text
from reporters._read import RunLog
from reporters._sweep import DEFAULT_FOLDER, read_runs
from reporters._views.params import param_or_series, param_text, params_of
from reporters._views.scores import Scoring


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
        rows = [["RUN", "NAME", "EXPERIMENT", "STATUS", "LAST STEP", "UPDATED"]] + [
            [shown_path(x), x.name, x.experiment or "-", x.status, step_text(x.last_step), time_text(x.updated)]
            for x in logs
        ]
        if arguments.sort is not None:
            column = _sorted_by(logs, arguments.sort, scoring_of(arguments))
            rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
        print_table(rows)


def _sorted_by(logs: Sequence[RunLog], by: str, scoring: Scoring) -> list[str]:
    """Returns the heading and the cells of the column that the runs are in order of."""
    name, is_param = param_or_series(by, logs)
    if is_param:
        return [name, *(param_text(own[name]) if name in own else "-" for own in params_of(logs))]
    scores = scoring.numbers(logs, [name]).get(name, {})
    return [name, *(short_text(scores[run]) if run in scores else "-" for run in range(len(logs)))]
