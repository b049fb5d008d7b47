"""`oscilloscope compare`."""

import argparse

from reporters._commands.output import add_json, as_json, param_text, print_table, step_text
from reporters._commands.runs import add_names, add_runs, chosen_names, open_run
from reporters._commands.summary import Summary, point_at, run_summary
from reporters._common.params import flatten
from reporters._common.text import short_text
from reporters._read import RunLog
from reporters._views.panels import labels_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    add_names(parser, "compare")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """Show the params in which runs differ, beside their final values."""
    logs = [open_run(text) for text in arguments.runs]
    names = chosen_names(logs, arguments.names)
    params = [flatten(log.params) for log in logs]
    keys = dict.fromkeys(key for own in params for key in own)
    # By repr, since NaN is unequal to itself and True is equal to 1.
    differing = [key for key in keys if len({repr(own[key]) if key in own else None for own in params}) > 1]
    finals = [_finals(log, names) for log in logs]
    if arguments.json:
        runs = [
            run_summary(log) | {"params": {key: own[key] for key in differing if key in own}, "values": final}
            for log, own, final in zip(logs, params, finals, strict=True)
        ]
        print(as_json(runs, indent=2))
        return
    blank = [""] * len(logs)
    rows = [
        ["RUN", *labels_of(logs)],
        ["status", *(log.status for log in logs)],
        ["last step", *(step_text(log.last_step) for log in logs)],
        ["", *blank],
        ["PARAMS THAT DIFFER" if differing else "NO PARAMS DIFFER", *blank],
        *([key, *(param_text(own[key]) if key in own else "-" for own in params)] for key in differing),
        ["", *blank],
        ["FINAL VALUES", *blank],
        *([name, *(short_text(own[name]["value"]) if name in own else "-" for own in finals)] for name in names),
    ]
    print_table(rows)


def _finals(log: RunLog, names: list[str]) -> dict[str, Summary]:
    own = set(log.names)
    return {name: point_at(history, -1) for name, history in log.histories(filter(own.__contains__, names)).items()}
