"""`oscilloscope report`."""

import argparse

import oscilloscope as osc
from reporters._commands.output import output_file
from reporters._commands.runs import add_names
from reporters._commands.selection import add_chart_options, add_many_runs, comparison_of, scoring_of
from reporters._common.text import escaped
from reporters._views.report.page import MEDIA_MEGABYTES, write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many_runs(parser)
    parser.add_argument("-o", "--out", default="report.html", metavar="FILE", help="default: report.html")
    add_names(parser, "show")
    add_chart_options(parser)
    parser.add_argument(
        "--media-mb",
        type=float,
        default=MEDIA_MEGABYTES,
        metavar="MB",
        help=f"room for images, audio, tables and text; default: {MEDIA_MEGABYTES:g}",
    )


def run(arguments: argparse.Namespace) -> None:
    """Write one HTML file with interactive charts, which works offline."""
    out, comparison = output_file(arguments.out, (".html", ".htm")), comparison_of(arguments)
    options = arguments.names, arguments.smoothing, arguments.log_x, arguments.log_y, arguments.media_mb
    with osc.AtomicFile(out) as file:
        write_report(file, comparison, scoring_of(arguments), *options)
    print(escaped(f"Wrote {arguments.out}, {out.stat().st_size / 1e6:.1f} MB."))
