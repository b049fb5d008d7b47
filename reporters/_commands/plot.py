"""`oscilloscope plot`."""

import argparse

import oscilloscope as osc
from reporters._commands.output import output_file
from reporters._commands.runs import add_names
from reporters._commands.selection import add_chart_options, add_many_runs, comparison_of, scoring_of
from reporters._views.plot import plot_comparison

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many_runs(parser)
    parser.add_argument("-o", "--out", required=True, metavar="FILE", help=f"the picture: {', '.join(_FORMATS)}")
    add_names(parser, "plot")
    add_chart_options(parser)


def run(arguments: argparse.Namespace) -> None:
    """Draw runs over one another, with a panel for each measurement."""
    out = output_file(arguments.out, _FORMATS)
    options = arguments.names, arguments.smoothing, arguments.log_x, arguments.log_y
    figure = plot_comparison(comparison_of(arguments), scoring_of(arguments), *options)
    with osc.AtomicFile(out) as file:
        figure.savefig(file, format=out.suffix.lower()[1:])
