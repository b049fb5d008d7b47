"""Finds the runs and the series that a command line names."""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from oscilloscope import logging
from reporters._common.files import local_path
from reporters._common.patterns import select
from reporters._log.format import ARTIFACTS, LOG_NAME
from reporters._read import RunLog, read_run

DEFAULT_FOLDER = "runs"
RUN_HELP = "a run's directory or log file, or the name of a run under runs/"


def add_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)


def add_names(parser: argparse.ArgumentParser, verb: str) -> None:
    parser.add_argument(
        "--names", nargs="+", action="extend", metavar="NAME", help=f"names, prefixes or globs to {verb}; default: all"
    )


def shown_path(path: Path) -> str:
    """Returns a run's path as a user would type it: its directory, relative if below the working directory."""
    place = path.parent if path.name == LOG_NAME else path
    return str(place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place)


def runs_under(folder: Path) -> Iterator[RunLog]:
    """Yields the runs at any depth. One that cannot be read is skipped with a warning."""
    for parent, children, files in os.walk(folder):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if LOG_NAME in files:
            children[:] = [child for child in children if child != ARTIFACTS]
            try:
                yield read_run(parent)
            except (OSError, ValueError) as error:
                logging.warning("%s", error)


def open_run(text: str) -> RunLog:
    """Reads the run that a path names, or else the one of that name under `runs/`."""
    folder = Path(DEFAULT_FOLDER)
    if not local_path(text, "run's path").exists():
        if (folder / text / LOG_NAME).is_file():
            return read_run(folder / text)
        named = [run for run in runs_under(folder) if run.name == text]
        if len(named) > 1:
            paths = ", ".join(shown_path(run.path) for run in named[-3:])
            raise ValueError(f"{len(named)} runs are named {text!r}. Give a directory, such as one of {paths}.")
        if named:
            return named[0]
    return read_run(text)


def chosen_names(runs: Sequence[RunLog], patterns: list[str] | None) -> list[str]:
    """Returns the names, in any of the runs, that `--names` selects."""
    names = list(dict.fromkeys(name for run in runs for name in run.names))
    if patterns is None:
        return names
    return list(dict.fromkeys(name for selected in select(patterns, names).values() for name in selected))
