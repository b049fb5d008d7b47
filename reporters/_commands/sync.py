"""`oscilloscope sync`."""

import argparse

from reporters._commands.runs import add_runs, open_run, shown_path
from reporters._common.text import escaped
from reporters._mlflow_reporter import deliver
from reporters._run import DEFAULT_TIMEOUT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    parser.add_argument("--tracking-uri", metavar="URI", help="the store; default: the run's own, or else MLflow's")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="how long to go on without progress; default: %(default)g",
    )


def run(arguments: argparse.Namespace) -> None:
    """Deliver to MLflow what it lacks of runs. Safe to repeat or interrupt."""
    failures = []
    for text, log in [(text, open_run(text)) for text in arguments.runs]:
        try:
            run_id, store = deliver(text if log.url else log.path, arguments.tracking_uri, arguments.timeout)
        except ConnectionError as error:
            failures.append(f"{shown_path(log)}: {error}")
        else:
            print(escaped(f"{shown_path(log)} is MLflow run {run_id} at {store}"), flush=True)
    if failures:
        raise ConnectionError(" ".join(failures))
