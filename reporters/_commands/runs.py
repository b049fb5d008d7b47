"""Finds the runs and the series that a command line names."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from reporters._bucket.urls import as_url
from reporters._common.files import local_path
from reporters._common.patterns import chosen
from reporters._log.format import LOG_NAME
from reporters._log.reader import LogReader
from reporters._read import RunLog, read_run
from reporters._sweep import DEFAULT_FOLDER, runs_under
from reporters._views.source import names_of

RUN_HELP = "a run's directory, log file or URL, or the name of a run under runs/"


def add_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)


def add_names(parser: argparse.ArgumentParser, verb: str) -> None:
    parser.add_argument(
        "--names", nargs="+", action="extend", metavar="NAME", help=f"names, prefixes or globs to {verb}; default: all"
    )


def shown_path(run: LogReader) -> str:
    """Returns a run's place as a user would type it: its URL, or its directory, relative if below the working one."""
    if run.url is not None:
        return run.url
    path = run.path
    place = path.parent if path.name == LOG_NAME else path
    return str(place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place)


def open_run(text: str) -> RunLog:
    """Reads the run that a path names, or else the one of that name under `runs/`."""
    folder = Path(DEFAULT_FOLDER)
    if as_url(text) is None and not local_path(text, "run's path").exists():
        if (folder / text / LOG_NAME).is_file():
            return read_run(folder / text)
        named = [run for run in runs_under(folder) if run.name == text]
        if len(named) > 1:
            paths = ", ".join(shown_path(run) for run in named[-3:])
            raise ValueError(f"{len(named)} runs are named {text!r}. Give a directory, such as one of {paths}.")
        if named:
            return named[0]
    return read_run(text)


def chosen_names(runs: Sequence[LogReader], patterns: list[str] | None) -> list[str]:
    """Returns the names, in any of the runs, that `--names` selects."""
    return chosen(patterns, names_of(runs))
