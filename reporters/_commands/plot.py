"""`oscilloscope plot`."""

import argparse

import oscilloscope as osc
from reporters._commands.output import output_file
from reporters._commands.runs import add_names, add_runs, open_run

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    parser.add_argument("-o", "--out", required=True, metavar="FILE", help=f"the picture: {', '.join(_FORMATS)}")
    add_names(parser, "plot")
    parser.add_argument(
        "--smoothing", type=float, default=0.0, metavar="DECAY", help="of a moving average, from 0 to below 1"
    )
    parser.add_argument("--log-x", action="store_true", help="put steps on a log axis")
    parser.add_argument("--log-y", action="store_true", help="put values on a log axis")


def run(arguments: argparse.Namespace) -> None:
    """Draw runs over one another, with a panel for each measurement."""
    out = output_file(arguments.out, _FORMATS)
    first, *others = map(open_run, arguments.runs)
    figure = first.plot(
        arguments.names, others=others, smoothing=arguments.smoothing, log_x=arguments.log_x, log_y=arguments.log_y
    )
    with osc.AtomicFile(out) as file:
        figure.savefig(file, format=out.suffix.lower()[1:])
