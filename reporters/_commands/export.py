"""`oscilloscope export`."""

import argparse
import csv
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

import oscilloscope as osc
from reporters._commands.output import as_json, output_file
from reporters._commands.runs import add_names, chosen_names
from reporters._commands.selection import add_many_runs, comparison_of, is_folder_of_runs, scoring_of
from reporters._common.text import escaped, spreadsheet_safe
from reporters._views import tables

# None is a cell in which nothing was measured, as opposed to a NaN that was.
Cell = int | float | str | None
Row = list[Cell]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many_runs(parser)
    parser.add_argument("-o", "--out", metavar="FILE", help="a .csv or .parquet file; default: CSV on standard output")
    add_names(parser, "export")
    layout = parser.add_mutually_exclusive_group()
    layout.add_argument("--long", action="store_true", help="write a row for each point, not for each step")
    layout.add_argument(
        "--summary", action="store_true", help="write a row for each run, with its final or best values"
    )
    parser.add_argument("--params", action="store_true", help="add a column for each param")
    parser.add_argument("--x", metavar="NAME", help="'time' or a series, to add as a column and to take means along")


def run(arguments: argparse.Namespace) -> None:
    """Write runs' values as CSV or Parquet."""
    out = None if arguments.out is None else output_file(arguments.out, (".csv", ".parquet"))
    header, rows = _table(arguments)
    if out is None:
        _write_csv(sys.stdout, header, rows)
        return
    with osc.AtomicFile(out) as file:
        if out.suffix.lower() == ".parquet":
            _write_parquet(file, header, rows)
        else:
            text = io.TextIOWrapper(file, "utf-8", newline="")
            _write_csv(text, header, rows)
            text.detach()


def _cell(value: Any) -> Cell:
    """Returns numbers and text as they are, and anything else as JSON."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, osc.Histogram):
        return as_json({key: np.asarray(field).tolist() for key, field in vars(value).items()})
    return as_json(value.tolist() if isinstance(value, np.ndarray) else value)


def _table(arguments: argparse.Namespace) -> tuple[list[str], Iterator[Row]]:
    comparison = comparison_of(arguments)
    names = chosen_names(comparison.runs, arguments.names)
    if arguments.summary:
        header, rows = tables.summary(comparison, names, scoring_of(arguments))
    elif comparison.is_grouped:
        header, rows = tables.means(comparison, names)
    else:
        # A script must find the column however many runs a folder or a filter happens to give.
        with_run = len(arguments.runs) > 1 or is_folder_of_runs(arguments.runs[0])
        options = {"long": arguments.long, "with_run": with_run, "with_params": arguments.params}
        header, rows = tables.points(comparison, names, **options)
        if arguments.long:
            return _with_text_apart(header, ([*map(_cell, row)] for row in rows))
    return header, ([*map(_cell, row)] for row in rows)


def _with_text_apart(header: list[str], rows: Iterable[Row]) -> tuple[list[str], Iterator[Row]]:
    """Splits the column "value", so that it holds only floats."""
    at = header.index("value")

    def split(row: Row) -> Row:
        cell = row[at]
        return [*row[:at], *((float(cell), None) if isinstance(cell, int | float) else (None, cell)), *row[at + 1 :]]

    return [*header[: at + 1], "text", *header[at + 1 :]], map(split, rows)


def _write_csv(file: IO[str], header: list[str], rows: Iterable[Row]) -> None:
    on_terminal = file.isatty()

    def safe(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        return escaped(spreadsheet_safe(cell)) if on_terminal else spreadsheet_safe(cell)

    writer = csv.writer(file)
    writer.writerow(map(safe, header))
    writer.writerows(map(safe, row) for row in rows)


def _write_parquet(file: IO[bytes], header: list[str], rows: Iterable[Row]) -> None:
    parquet = osc.require("pyarrow.parquet", "tables", "Exporting to Parquet")
    arrow = osc.require("pyarrow", "tables", "Exporting to Parquet")

    def column(cells: Sequence[Cell]) -> object:
        kinds = set(map(type, cells)) - {type(None)}
        if str in kinds or not kinds:
            return arrow.array([None if x is None else str(x) for x in cells], arrow.string())
        if len(kinds) > 1 or (kinds == {int} and any(isinstance(x, int) and x >= 2**63 for x in cells)):
            return arrow.array([None if x is None else float(x) for x in cells])
        return arrow.array(cells)

    columns = list(zip(*rows, strict=True)) or [()] * len(header)
    parquet.write_table(arrow.table([column(cells) for cells in columns], names=header), file)
