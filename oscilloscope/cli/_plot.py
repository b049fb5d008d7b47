"""`oscilloscope plot`."""

import argparse

import oscilloscope as osc
from oscilloscope.cli._runs import RUN_HELP, add_names, open_run
from reporters._common.files import local_path

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("-o", "--out", required=True, metavar="FILE", help=f"the picture: {', '.join(_FORMATS)}")
    add_names(parser, "plot")
    parser.add_argument(
        "--smoothing", type=float, default=0.0, metavar="DECAY", help="of a moving average, from 0 to below 1"
    )
    parser.add_argument("--log-x", action="store_true", help="put steps on a log axis")
    parser.add_argument("--log-y", action="store_true", help="put values on a log axis")


def run(arguments: argparse.Namespace) -> None:
    """Draw runs over one another, with a panel for each measurement."""
    out = local_path(arguments.out, "file to write")
    if out.suffix.lower() not in _FORMATS:
        raise ValueError(f"--out must end in one of {', '.join(_FORMATS)}, and {out.name!r} does not.")
    first, *others = map(open_run, arguments.runs)
    figure = first.plot(
        arguments.names, others=others, smoothing=arguments.smoothing, log_x=arguments.log_x, log_y=arguments.log_y
    )
    with osc.AtomicFile(out) as file:
        figure.savefig(file, format=out.suffix.lower()[1:])
