"""Writes tables for people, and JSON for programs."""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size

import oscilloscope as osc
from reporters._common.files import local_path
from reporters._common.text import escaped


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with values spelled as in the log")


def as_json(data: object, indent: int | None = None) -> str:
    """Returns strict JSON in ASCII, which holds nothing that a terminal would obey."""
    return json.dumps(osc.encode_value(data), indent=indent, allow_nan=False)


def output_file(text: str, suffixes: Sequence[str]) -> Path:
    """Returns the path that `--out` names, which must end in one of the suffixes."""
    path = local_path(text, "file to write")
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--out must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}, and {path.name!r} does not.")
    return path


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints aligned columns, never wrapped, so that a row is one line for grep."""
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def step_text(step: int | None) -> str:
    return "-" if step is None else str(step)


def time_text(seconds: float | None) -> str:
    return "-" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
