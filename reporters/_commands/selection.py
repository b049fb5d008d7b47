"""The options by which a command chooses, orders and groups many runs."""

import argparse
from collections.abc import Sequence

from reporters._bucket.urls import as_url
from reporters._commands.runs import RUN_HELP, open_run
from reporters._common.files import local_path
from reporters._common.patterns import chosen
from reporters._log.format import LOG_NAME
from reporters._read import RunLog
from reporters._sweep import Runs, read_runs
from reporters._views.curves import Comparison
from reporters._views.groups import groups_of
from reporters._views.params import keys_of, params_of
from reporters._views.scores import Scoring, ranked
from reporters._views.source import names_of

_MANY = {"nargs": "+", "action": "extend"}


def add_selection(parser: argparse.ArgumentParser, *, groups: bool = True) -> None:
    sweeps = parser.add_argument_group("many runs")

    def add(flag: str, metavar: str | None, help: str, **options: object) -> None:
        sweeps.add_argument(flag, metavar=metavar, help=help, **options)  # type: ignore[arg-type]

    add("--where", "CONDITION", "keep the runs for which these hold: 'lr<0.1' seed=0,1", default=[], **_MANY)
    if groups:
        add("--group-by", "PARAM", "take the mean of the runs that agree in these params", **_MANY)
    add("--sort", "NAME", "order them best first by this series, or by this param")
    add("--top", "N", "keep the first N in that order; 1 picks the best", type=int)
    add("--value", None, "which value of a series counts; default: final", choices=("final", "best"), default="final")
    add("--minimize", "NAME", "names whose least value is the best", default=[], **_MANY)
    add("--maximize", "NAME", "names whose greatest value is the best", default=[], **_MANY)
    parser.set_defaults(group_by=None, x=None, band="range")


def add_many_runs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"{RUN_HELP}; or a folder of runs")
    add_selection(parser)


def add_chart_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--x", metavar="NAME", help="draw against 'time', a series or a param; default: step")
    parser.add_argument("--band", choices=("range", "std"), default="range", help="around a mean; default: range")
    parser.add_argument(
        "--smoothing", type=float, default=0.0, metavar="DECAY", help="of a moving average, from 0 to below 1"
    )
    parser.add_argument("--log-x", action="store_true", help="make the x axis logarithmic")
    parser.add_argument("--log-y", action="store_true", help="put values on a log axis")


def scoring_of(arguments: argparse.Namespace) -> Scoring:
    return Scoring(arguments.value, arguments.minimize, arguments.maximize)


def is_folder_of_runs(text: str) -> bool:
    if (url := as_url(text)) is not None:
        from reporters._bucket.mirror import is_run

        return not is_run(url)
    place = local_path(text, "run's path")
    return place.is_dir() and not (place / LOG_NAME).is_file()


def _open(text: str) -> Sequence[RunLog]:
    return (is_folder_of_runs(text) and read_runs(text)) or [open_run(text)]


def narrowed(runs: Sequence[RunLog], arguments: argparse.Namespace) -> Runs:
    """Returns the runs that the options keep, in their order."""
    if arguments.top is not None and (arguments.sort is None or arguments.top < 1):
        raise ValueError("--top needs --sort, and a number from 1 up.")
    if runs and (directed := [x for x in arguments.minimize + arguments.maximize if x != arguments.sort]):
        chosen(directed, names_of(runs) + keys_of(params_of(runs)))
    kept = Runs(runs).filter(*arguments.where)
    if arguments.sort is None or not kept:
        return kept
    order, count = ranked(kept, groups_of(kept, arguments.group_by), arguments.sort, scoring_of(arguments))
    if arguments.top is not None:
        if not count:
            raise ValueError(f"No run has a finite {arguments.value} value of {arguments.sort!r}.")
        order = order[: min(arguments.top, count)]
    return Runs(kept[run] for group in order for run in group.members)


def comparison_of(arguments: argparse.Namespace) -> Comparison:
    found = [run for text in arguments.runs for run in _open(text)]
    if not (runs := narrowed(found, arguments)):
        raise ValueError(f"None of the {len(found):,} runs has {' and '.join(arguments.where)}.")
    comparison = Comparison(runs, arguments.group_by, arguments.x, arguments.band)
    if arguments.sort is not None:
        comparison.groups.sort(key=lambda group: group.members[0])
    return comparison
