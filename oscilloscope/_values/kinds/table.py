"""Tables, which are stored as JSON."""

import collections
import dataclasses
import datetime
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import orjson

from oscilloscope._util.checks import as_text
from oscilloscope._util.classes import is_a
from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.contract import Json, Value, check_size
from oscilloscope._values.kinds.media import MAX_ENTRIES, Media, MediaKind
from oscilloscope._values.kinds.number import NUMBER
from oscilloscope.arrays import is_array, is_numeric
from oscilloscope.arrays.backends._foreign import is_array_like

Cell = bool | int | float | str | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table(Media):
    """Named columns of one length. A reporter gets them as a dict of lists, which `pandas.DataFrame` takes.

    Its file is JSON: the names under "columns", and the rows under "data". Its `shape` is (rows, columns).

    Attributes:
        columns: A mapping from name to a list or a vector, of numbers, text, dates and None. It may also be a pandas
            data frame, a list with a dict for each row, or a list of strings, which is the one column "text".
        chart: How a view may also draw it: "line" for the second column against the first, or "heatmap" for a matrix
            whose rows the first column names.
    """

    columns: Value
    chart: Literal["line", "heatmap"] | None = dataclasses.field(default=None, kw_only=True)

    media_type = "application/json"
    _suffix = ".json"
    _content = "columns"

    def _shape(self) -> tuple[int, ...]:
        columns = _by_column("table", self.columns)
        return max(map(len, columns.values()), default=0), len(columns)

    def _encode(self) -> bytes:
        columns = TABLE.to_host(TABLE.check("table", self)).columns
        cells = (
            [NUMBER.encode(x) if type(x) is float and not math.isfinite(x) else x for x in column]
            for column in columns.values()
        )
        return orjson.dumps({"columns": list(columns), "data": list(zip(*cells, strict=True))})

    @staticmethod
    def _decode(content: bytes, shape: tuple[int, ...]) -> dict[str, list[Cell]]:
        table = orjson.loads(content)
        return {
            key: [NUMBER.decode(row[index]) if type(row[index]) is dict else row[index] for row in table["data"]]
            for index, key in enumerate(table["columns"])
        }


def _is_rows(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and isinstance(x[0], str | Mapping)


def _by_column(name: str, table: Value) -> dict[str, Value]:
    if is_a(table, "pandas", "DataFrame"):
        is_labelled = any(table.index.names) or table.index.tolist() != list(range(len(table)))
        pairs = list((table.reset_index(allow_duplicates=True) if is_labelled else table).items())
    elif isinstance(table, Mapping):
        pairs = list(table.items())
    elif isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        keys = dict.fromkeys(key for row in table for key in row)
        pairs = [(key, [row.get(key) for row in table]) for key in keys]
    elif isinstance(table, list | tuple) and all(isinstance(row, str) for row in table):
        pairs = [("text", table)]
    else:
        raise TypeError(
            f"The value of {name!r} is no table. Give a mapping of columns, a data frame, or a list that holds only "
            "strings or only dicts."
        )
    columns = {as_text(_heading(key), f"A column's name in {name!r}"): column for key, column in pairs}
    if len(columns) < len(pairs):
        raise ValueError(f"Two columns of {name!r} have the same name. Rename one.")
    return columns


def _heading(key: object) -> str:
    return "/".join(filter(None, map(str, key))) if isinstance(key, tuple) else str(key)


def _check_column(name: str, column: Value) -> Value:
    is_vector = is_array_like(column) and len(getattr(column, "shape", "?")) == 1
    if not is_vector and (isinstance(column, str | bytes) or not isinstance(column, Sequence)):
        raise TypeError(f"The column {name!r} must be a list or a vector, with a cell for each row.")
    if is_a(column, "pandas", "Series") and isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        column = column.to_numpy()  # Cell by cell would take a thousand times as long.
    if is_numeric(column):
        return ARRAY.check(name, column)
    check_size(name, len(column))
    # Trees do not open this class, and so pass over the cells at once.
    return collections.UserList(x if type(x) is float else _check_cell(name, x) for x in column)


def _check_cell(name: str, cell: Value) -> Cell:
    if type(cell) in (int, bool, str):
        return as_text(cell, f"A cell of {name!r}") if type(cell) is str else NUMBER.check(name, cell)
    if isinstance(cell, np.datetime64):
        return None if np.isnat(cell) else str(cell)
    if is_array_like(cell) and not isinstance(cell, str | bytes) and getattr(cell, "shape", None) == ():
        cell = cell[()] if isinstance(cell, np.ndarray) and cell.dtype.kind == "U" else ARRAY.check(name, cell)
        cell = ARRAY.to_host(cell) if is_array(cell) and not isinstance(cell, str) else cell
    pandas = sys.modules.get("pandas")
    if cell is None or (pandas is not None and (cell is pandas.NA or cell is pandas.NaT)):
        return None
    if isinstance(cell, str | bytes):
        return as_text(cell if isinstance(cell, str) else cell.decode(errors="backslashreplace"), f"A cell of {name!r}")
    if NUMBER.recognizes(cell):
        return NUMBER.check(name, cell)
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    raise TypeError(f"The column {name!r} holds a {type(cell).__name__}. A cell is a number, a text, a date or None.")


def _characters(table: Table) -> int:
    lists = (column for column in table.columns.values() if not is_array(column))
    return sum(map(len, table.columns)) + sum(len(x) for cells in lists for x in cells if type(x) is str)


class TableKind(MediaKind):
    host_type = Table
    tag = "$table"

    def recognizes(self, value: object) -> bool:
        return isinstance(value, Table) or _is_rows(value) or is_a(value, "pandas", "DataFrame")

    def check(self, name: str, value: Value) -> Table:
        given = value if isinstance(value, Table) else Table(value)
        columns = {key: _check_column(f"{name}/{key}", x) for key, x in _by_column(name, given.columns).items()}
        if len(lengths := set(map(len, columns.values()))) > 1:
            raise ValueError(f"The columns of {name!r} differ in length: {sorted(lengths)}.")
        table = Table(columns, **self.check_details(name, (max(lengths, default=0), len(columns)), given.chart))
        check_size(name, _characters(table), MAX_ENTRIES, "characters")
        if table.chart is not None:
            for key, column in list(columns.items())[slice(2) if table.chart == "line" else slice(1, None)]:
                if not is_array(column) and any(type(x) is str for x in column):
                    raise TypeError(f"The chart of {name!r} needs numbers, and its column {key!r} holds text.")
        return table

    def check_details(self, name: str, shape: tuple[int, ...], /, chart: Value = None, **_: Value) -> dict[str, Json]:
        rows, columns = shape
        check_size(name, rows * columns, unit="cells")
        if chart is not None and (chart not in ("line", "heatmap") or columns < 2):
            raise ValueError(f'The chart of {name!r} must be "line" or "heatmap", of two columns or more.')
        return {"chart": chart}

    def size(self, value: Table) -> int:
        return _characters(value) + 8 * sum(map(len, value.columns.values()))

    def to_host(self, value: Table) -> Table:
        columns = {key: ARRAY.to_host(x).tolist() if is_array(x) else list(x) for key, x in value.columns.items()}
        return Table(columns, chart=value.chart)


TABLE = TableKind()
