"""`oscilloscope compare`."""

import argparse
from collections import Counter

from reporters._commands.output import add_json, as_json, print_table, step_text
from reporters._commands.runs import add_names, chosen_names
from reporters._commands.selection import add_many_runs, comparison_of, scoring_of
from reporters._commands.summary import Summary, run_summary
from reporters._common.text import short_text
from reporters._log.reader import LogReader
from reporters._views.curves import Comparison
from reporters._views.params import differing, param_text, params_of
from reporters._views.scores import Scoring, Spread

# The rows under each heading. The first has none.
Sections = dict[str, list[list[str]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many_runs(parser)
    add_names(parser, "compare")
    parser.add_argument("--rows", action="store_true", help="print a row for each run, not a column")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    """Show the params in which runs differ, beside their final or best values."""
    comparison = comparison_of(arguments)
    names = chosen_names(comparison.runs, arguments.names)
    data, sections = (_groups if comparison.is_grouped else _runs)(comparison, names, scoring_of(arguments))
    if arguments.json:
        print(as_json(data, indent=2))
    elif arguments.rows:
        print_table(list(zip(*(row for rows in sections.values() for row in rows), strict=True)))
    else:
        table, blank = sections.pop(""), [""] * len(data)
        for heading, rows in sections.items():
            table += [["", *blank], [heading, *blank], *rows]
        print_table(table)


def _runs(comparison: Comparison, names: list[str], scoring: Scoring) -> tuple[list[Summary], Sections]:
    logs, params = comparison.runs, params_of(comparison.runs)
    keys, values = differing(params), [dict[str, Summary]() for _ in logs]
    for name, points in scoring.points(logs, names).items():
        for run, point in points.items():
            values[run][name] = point._asdict()
    data = [
        run_summary(log) | {"params": {key: own[key] for key in keys if key in own}, "values": points}
        for log, own, points in zip(logs, params, values, strict=True)
    ]
    return data, {
        "": [
            ["RUN", *comparison.labels],
            ["status", *(log.status for log in logs)],
            ["last step", *(step_text(log.last_step) for log in logs)],
        ],
        "PARAMS THAT DIFFER" if keys else "NO PARAMS DIFFER": [
            [key, *(param_text(own[key]) if key in own else "-" for own in params)] for key in keys
        ],
        f"{scoring.value.upper()} VALUES": [
            [name, *(short_text(own[name]["value"]) if name in own else "-" for own in values)] for name in names
        ],
    }


def _spread_text(spread: Spread, members: int) -> str:
    text = short_text(spread.mean) + (f" +/- {spread.std:.2g}" if spread.runs > 1 else "")
    return text if spread.runs == members else f"{text} ({spread.runs} of {members})"


def _unfinished_text(runs: list[LogReader]) -> str:
    """Describes the runs that have not finished, whose last values count as final ones."""
    left = [run for run in runs if run.status != "finished"]
    if len(left) == 1:
        return f"1 {left[0].status} at step {step_text(left[0].last_step)}"
    return ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in left).items())


def _groups(comparison: Comparison, names: list[str], scoring: Scoring) -> tuple[list[Summary], Sections]:
    groups, found = comparison.groups, scoring.numbers(comparison.runs, names)
    spreads = {name: [Spread.of(scores, group.members) for group in groups] for name, scores in found.items()}
    data = [
        {
            "params": group.params,
            "runs": [run_summary(comparison.runs[run]) for run in group.members],
            "values": {name: found[index]._asdict() for name, found in spreads.items()},
        }
        for index, group in enumerate(groups)
    ]
    sizes = [len(group.members) for group in groups]
    unfinished = [_unfinished_text([comparison.runs[run] for run in group.members]) for group in groups]
    return data, {
        "": [
            ["GROUP", *(group.label for group in groups)],
            ["runs", *map(str, sizes)],
            *([["not finished", *(text or "-" for text in unfinished)]] if any(unfinished) else []),
        ],
        f"{scoring.value.upper()} VALUES: MEAN +/- STD": [
            [name, *map(_spread_text, found, sizes)] for name, found in spreads.items()
        ],
    }
