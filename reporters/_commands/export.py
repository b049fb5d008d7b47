"""`oscilloscope export`."""

import argparse
import csv
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

import oscilloscope as osc
from reporters._commands.output import as_json, output_file
from reporters._commands.runs import add_names, add_runs, chosen_names, open_run
from reporters._common.text import escaped
from reporters._log.reader import History
from reporters._read import RunLog
from reporters._views.panels import labels_of

# None is a cell in which nothing was measured, as opposed to a NaN that was.
Cell = int | float | str | None
Row = list[Cell]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_runs(parser)
    parser.add_argument("-o", "--out", metavar="FILE", help="a .csv or .parquet file; default: CSV on standard output")
    add_names(parser, "export")
    parser.add_argument("--long", action="store_true", help="write a row for each point, not for each step")


def run(arguments: argparse.Namespace) -> None:
    """Write runs' values as CSV or Parquet."""
    out = None if arguments.out is None else output_file(arguments.out, (".csv", ".parquet"))
    logs = [open_run(text) for text in arguments.runs]
    header, rows = _table(logs, chosen_names(logs, arguments.names), arguments.long)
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


def _cells(history: History) -> list[int | float | str]:
    """Returns numbers and text as they are, and arrays and histograms as JSON."""
    values = history.values.tolist() if history.values.ndim == 1 else history.values
    return [
        x if isinstance(x, int | float | str) else as_json(x.tolist() if isinstance(x, np.ndarray) else _bins(x))
        for x in values
    ]


def _bins(histogram: osc.Histogram) -> dict[str, object]:
    return {key: np.asarray(field).tolist() for key, field in vars(histogram).items()}


def _long_rows(histories: dict[str, History]) -> Iterator[Row]:
    for name, history in histories.items():
        for step, time, cell in zip(history.steps.tolist(), history.times.tolist(), _cells(history), strict=True):
            yield [name, step, time, *((None, cell) if isinstance(cell, str) else (float(cell), None))]


def _wide_rows(histories: dict[str, History], names: list[str]) -> Iterator[Row]:
    columns = {name: dict(zip(x.steps.tolist(), _cells(x), strict=True)) for name, x in histories.items()}
    for step in sorted(set().union(*columns.values())):
        yield [step, *(columns[name].get(step) if name in columns else None for name in names)]


def _table(logs: Sequence[RunLog], names: list[str], long: bool) -> tuple[list[str], Iterator[Row]]:
    several = len(logs) > 1
    header = ["run"] * several + (["name", "step", "time", "value", "text"] if long else ["step"])
    for name in () if long else names:
        column = name
        while column in header or (column != name and column in names):  # A measurement may be called "step".
            column = f"values/{column}"
        header.append(column)

    def rows() -> Iterator[Row]:
        for log, label in zip(logs, labels_of(logs), strict=True):
            histories = log.histories(filter(set(log.names).__contains__, names))
            for row in _long_rows(histories) if long else _wide_rows(histories, names):
                yield [label, *row] if several else row

    return header, rows()


def _write_csv(file: IO[str], header: list[str], rows: Iterable[Row]) -> None:
    on_terminal = file.isatty()

    def safe(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell
        # A spreadsheet takes these for formulas, even in quotes.
        is_formula = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" * is_formula + (escaped(cell) if on_terminal else cell)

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
