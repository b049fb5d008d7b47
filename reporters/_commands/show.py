"""`oscilloscope show`."""

import argparse
import collections
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import oscilloscope as osc
from reporters._commands.output import add_json, as_json, print_table, step_text, time_text
from reporters._commands.runs import RUN_HELP, add_names, chosen_names, open_run, shown_path
from reporters._commands.summary import Summary, run_summary, series_summary
from reporters._common.params import flatten
from reporters._common.patterns import selects
from reporters._common.text import Media, duration, event_line, short_text
from reporters._console.board import RECENT
from reporters._console.reporter import ConsoleReporter
from reporters._log.format import Record
from reporters._read import RunLog
from reporters._views.panels import families_of
from reporters._views.params import param_text
from reporters._views.scores import best_direction
from reporters._views.source import each_series

_MANY_LAYERS = 20
_POLL = 0.2
_LINE_SECONDS = 2.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    add_names(parser, "show")
    parser.add_argument("-f", "--follow", action="store_true", help="watch a live run until it ends")
    add_json(parser)
    for flag, end in (("--minimize", "least"), ("--maximize", "greatest")):
        parser.add_argument(
            flag, nargs="+", action="extend", default=[], metavar="NAME", help=f"names whose {end} value is the best"
        )


def run(arguments: argparse.Namespace) -> None:
    """Show a run's params, its last and best values, and its events."""
    log = open_run(arguments.run)
    if arguments.follow and arguments.json:
        _follow_as_json(log, arguments)
        return
    if arguments.follow and log.status == "running":
        _follow_in_console(log, arguments.names or ["*"])
        print()
    summary = _summary(log, arguments)
    if arguments.json:
        print(as_json(summary, indent=2))
    else:
        _print_summary(log, summary["values"])


def _summary(log: RunLog, arguments: argparse.Namespace) -> Summary:
    if arguments.follow and log.status == "running":  # A name may be yet to come.
        names = [name for name in log.names if _is_wanted(name, arguments)]
    else:
        names = chosen_names([log], arguments.names)
        chosen_names([log], arguments.minimize + arguments.maximize)
    values = {
        name: series_summary(series, best_direction(name, arguments.minimize, arguments.maximize))
        for name, series in log._summaries(names).items()
    }
    fields = ("mlflow_run_id", "tracking_uri", "tags", "params", "events", "damaged_lines", "dropped")
    return run_summary(log) | {field: getattr(log, field) for field in fields} | {"values": values}


def _is_wanted(name: str, arguments: argparse.Namespace) -> bool:
    return any(selects(pattern, name) for pattern in arguments.names or ["*"])


def _print_values(log: RunLog, values: dict[str, Summary]) -> None:
    def cell(point: Summary | None) -> str:
        return "-" if point is None else short_text(point["value"])

    header = ["NAME", "LAST", "STEP", "BEST", "STEP", "MIN", "MAX"]
    layers: list[list[str]] = []
    numbers, others, files = list[list[str]](), [], []
    families = families_of(list(values))
    sizes = collections.Counter(families.values())
    for name, found in values.items():
        last, best = found["last"], found["best"]
        steps = step_text(last["step"]), step_text(best and best["step"])
        if isinstance(last["value"], int | float):
            table = layers if sizes[families[name]] > _MANY_LAYERS else numbers
            table.append([name, cell(last), steps[0], cell(best), steps[1], cell(found["min"]), cell(found["max"])])
        elif isinstance(last["value"], Media):
            file = last["value"].path or Path()
            place = f"{log.url}/{file.parent.name}/{file.name}" if log.url else os.path.relpath(file)
            files.append([name, cell(last), steps[0], place])
        else:
            others.append([name, cell(last), steps[0]])
    # Apart, since long paths, text and histograms would widen the columns. The last screen is to have the loss.
    for head, rows in ((header, layers), (header, numbers), (header[:3], others), ([*header[:3], "FILE"], files)):
        if rows:
            print()
            print_table([head, *rows])


def _param_rows(log: RunLog) -> list[list[str]]:
    """Gives one row to the dozens of versions that `auto` records."""
    params = flatten(log.params)
    is_auto = params.get("environment/recorded_by") == "oscilloscope.auto"
    packages = [key for key in params if is_auto and key.startswith("environment/packages/")]
    rows = [[key, param_text(x)] for key, x in params.items() if key not in packages]
    return [*rows, ["environment/packages", f"{len(packages)} versions, which --json lists"]] if packages else rows


def _print_summary(log: RunLog, values: dict[str, Summary]) -> None:
    head = {
        "run": log.name,
        "path": shown_path(log),
        "experiment": log.experiment,
        "status": log.status,
        "last step": step_text(log.last_step),
        "started": time_text(log.started),
        "duration": duration(max(0, (log.updated or 0) - (log.started or 0))),
        "tags": ", ".join(f"{key}={value}" for key, value in log.tags.items()),
        "MLflow run": log.mlflow_run_id,
        "dropped": log.dropped and f"{log.dropped:,} records, while the disk was full",
    }
    print_table([[key, str(text)] for key, text in head.items() if text])
    if log.params:
        print()
        print_table([["PARAM", "VALUE"], *_param_rows(log)])
    _print_values(log, values)
    if log.events:
        print("\nEVENTS", *(event_line(**event) for event in log.events), sep="\n")


def _new_records(log: RunLog) -> Iterator[Record]:
    while log.status == "running":
        time.sleep(_POLL)
        yield from log.refresh()


def _follow_as_json(log: RunLog, arguments: argparse.Namespace) -> None:
    print(as_json(_summary(log, arguments)), flush=True)
    for record in _new_records(log):
        if record["kind"] == "values":
            record["values"] = {name: x for name, x in record["values"].items() if _is_wanted(name, arguments)}
        if record.get("values", True):
            print(as_json(record), flush=True)


def _recent_records(log: RunLog, patterns: list[str]) -> list[Record]:
    """Returns the first point of each name, for the time elapsed, and the last ones, for the sparklines."""
    records: list[Record] = [
        {"kind": "values", "step": int(steps[i]), "time": float(times[i]), "values": {name: values[i]}}
        for name, found in each_series([log], [x for x in log.names if any(selects(wanted, x) for wanted in patterns)])
        for steps, values, times in found.values()
        for i in (0, *range(len(steps))[1:][-RECENT:])
    ]
    return sorted(records, key=lambda record: record["step"]) + [{"kind": "event"} | event for event in log.events]


def _follow_in_console(log: RunLog, patterns: list[str]) -> None:
    with ConsoleReporter(names=patterns, file=sys.stdout, interval=_LINE_SECONDS) as console:
        for records in (_recent_records(log, patterns), _new_records(log)):
            for record in records:
                if console.dropped:
                    raise BrokenPipeError
                if record["kind"] == "values":
                    items = record["values"].items()  # To report an image would read its file.
                    values = osc.Values({name: short_text(x) if isinstance(x, Media) else x for name, x in items})
                    values.time = record["time"]
                    console.report_all(record["step"], values)
                elif record["kind"] == "event":
                    console.report_event(record["step"], record["name"], record["details"])
                elif record["kind"] == "rewind":
                    console.rewind(record["step"])
