"""`oscilloscope show`."""

import argparse
import sys
import time
from collections.abc import Iterator

import oscilloscope as osc
from reporters._commands.output import add_json, as_json, param_text, print_table, step_text, time_text
from reporters._commands.runs import RUN_HELP, add_names, chosen_names, open_run, shown_path
from reporters._commands.summary import Summary, best_direction, run_summary, series_summary
from reporters._common.params import flatten
from reporters._common.patterns import selects
from reporters._common.text import duration, event_line, short_text
from reporters._console.board import RECENT
from reporters._console.reporter import ConsoleReporter
from reporters._log.format import Record
from reporters._read import RunLog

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
        name: series_summary(history, best_direction(name, arguments.minimize, arguments.maximize))
        for name, history in log.histories(names).items()
    }
    fields = ("mlflow_run_id", "tracking_uri", "tags", "params", "events", "damaged_lines", "dropped")
    return run_summary(log) | {field: getattr(log, field) for field in fields} | {"values": values}


def _is_wanted(name: str, arguments: argparse.Namespace) -> bool:
    return any(selects(pattern, name) for pattern in arguments.names or ["*"])


def _print_values(values: dict[str, Summary]) -> None:
    def cell(point: Summary | None) -> str:
        return "-" if point is None else short_text(point["value"])

    header = ["NAME", "LAST", "STEP", "BEST", "STEP", "MIN", "MAX"]
    numbers, others = [], []
    for name, found in values.items():
        last, best = found["last"], found["best"]
        steps = step_text(last["step"]), step_text(best and best["step"])
        if isinstance(last["value"], int | float):
            numbers.append([name, cell(last), steps[0], cell(best), steps[1], cell(found["min"]), cell(found["max"])])
        else:
            others.append([name, cell(last), steps[0]])
    for rows in filter(None, (numbers, others)):  # Apart, since text and histograms would widen the numbers' columns.
        print()
        print_table([header[: len(rows[0])], *rows])


def _print_summary(log: RunLog, values: dict[str, Summary]) -> None:
    head = {
        "run": log.name,
        "path": shown_path(log.path),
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
        print_table([["PARAM", "VALUE"], *([key, param_text(x)] for key, x in flatten(log.params).items())])
    _print_values(values)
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


def _recent_records(log: RunLog) -> list[Record]:
    """Returns the first point of each name, for the time elapsed, and the last ones, for the sparklines."""
    records: list[Record] = [
        {"kind": "values", "step": int(steps[i]), "time": float(times[i]), "values": {name: values[i]}}
        for name, (steps, values, times) in log.histories().items()
        for i in (0, *range(len(steps))[1:][-RECENT:])
    ]
    return sorted(records, key=lambda record: record["step"]) + [{"kind": "event"} | event for event in log.events]


def _follow_in_console(log: RunLog, patterns: list[str]) -> None:
    with ConsoleReporter(names=patterns, file=sys.stdout, interval=_LINE_SECONDS) as console:
        for records in (_recent_records(log), _new_records(log)):
            for record in records:
                if console.dropped:
                    raise BrokenPipeError
                if record["kind"] == "values":
                    values = osc.Values(record["values"])
                    values.time = record["time"]
                    console.report_all(record["step"], values)
                elif record["kind"] == "event":
                    console.report_event(record["step"], record["name"], record["details"])
                elif record["kind"] == "rewind":
                    console.rewind(record["step"])
