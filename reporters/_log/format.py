"""Turns records into lines of strict JSON and back. docs/run-format.md describes the result."""

import itertools
import math
from typing import Any

import numpy as np
import orjson

import oscilloscope as osc
from reporters._log.lines import MAX_LINE_BYTES

VERSION = 1
LOG_NAME = "log.jsonl"
ARTIFACTS = "artifacts"
FIRST_BYTES = b'{"kind":"start"'

Record = dict[str, Any]

# Both are far above what a writer accepts.
_MAX_DEPTH = 100
_MAX_EMPTY_ROWS = 2**20

_FIELDS: dict[str, dict[str, Any]] = {
    "values": {"step": int, "values": dict},
    "start": {"format": int},
    "params": {"params": dict},
    "event": {"step": int, "name": str, "details": dict},
    "rewind": {"step": int},
    "artifact": {"name": str},
    "dropped": {"count": int},
    "end": {"status": str},
}
_START_TEXTS: tuple[str, ...] = (
    "id",
    "name",
    "experiment",
    "experiment_id",
    "tracking_uri",
    "parent_run_id",
    "parent_log",
)
_START_TEXTS += ("mlflow_run_id", "adopted_run_id", "adopted_in", "experiment_in", "workspace")
_OPTIONAL_IN_START = {"step": int, "tags": dict} | dict.fromkeys(_START_TEXTS, str)


class NewerFormat(ValueError):
    """The log was written by a later release."""


def _spell(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def encode(item: Any) -> Any:
    """Data that strict JSON can hold. Keys that start with "$" mark the rest, so a user's own "$" is doubled."""
    if isinstance(item, float):
        return item if math.isfinite(item) else {"$float": _spell(item)}
    if isinstance(item, dict):
        return {"$" + key if key.startswith("$") else key: encode(child) for key, child in item.items()}
    if isinstance(item, list):
        return [encode(child) for child in item]
    if isinstance(item, np.ndarray):
        elements = item.ravel().tolist()
        if not np.isfinite(item).all():
            elements = [x if math.isfinite(x) else _spell(x) for x in elements]
        return {"$array": elements, "dtype": item.dtype.name, "shape": item.shape}
    if isinstance(item, osc.Histogram):
        return {"$histogram": encode(vars(item))}
    return item


def decode(item: Any, depth: int = 0) -> Any:
    """Undoes `encode`. Raises ValueError for what it cannot have written."""
    if not isinstance(item, list | dict):
        return item
    if depth > _MAX_DEPTH:
        raise ValueError(f"The data is nested more than {_MAX_DEPTH} deep.")
    if isinstance(item, list):
        return [decode(child, depth + 1) for child in item]
    if "$float" in item:
        return float(item["$float"])
    if "$array" in item:
        return _decode_array(item["$array"], item["dtype"], item["shape"])
    if "$histogram" in item:
        return _checked(osc.Histogram(**decode(item["$histogram"], depth + 1)))
    return {key.removeprefix("$"): decode(child, depth + 1) for key, child in item.items()}


def _decode_array(elements: list[Any], dtype: str, shape: list[int]) -> Any:
    """An array takes memory in proportion to its line, whatever its dtype and shape claim."""
    if type(dtype) is not str or np.dtype(dtype).kind not in "fiub":
        raise ValueError(f"{dtype!r} is not a type of number.")
    array = np.array(elements, dtype=dtype).reshape(shape)
    if not array.size and math.prod(itertools.takewhile(bool, array.shape)) > _MAX_EMPTY_ROWS:
        raise ValueError(f"An empty array has the shape {shape}.")
    return array


def _checked(histogram: osc.Histogram) -> osc.Histogram:
    counts, edges, *scalars = vars(histogram).values()
    if not (isinstance(counts, np.ndarray) and isinstance(edges, np.ndarray) and edges.shape == (counts.size + 1,)):
        raise ValueError("A histogram needs n counts and n + 1 edges.")
    if histogram.nonfinite is None or not all(x is None or isinstance(x, int | float) for x in scalars):
        raise ValueError("A histogram's statistics must be numbers.")
    return histogram


def line_of(kind: str, time: float, **fields: Any) -> bytes:
    return orjson.dumps({"kind": kind, "time": time, **encode(fields)}, option=orjson.OPT_APPEND_NEWLINE)


def values_line(step: int, time: float, flat: dict[str, Any]) -> bytes:
    values = {name: x if type(x) is float and x - x == 0 else encode(x) for name, x in flat.items()}
    record = {"kind": "values", "time": time, "step": step, "values": values}
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if len(line) > MAX_LINE_BYTES and len(flat) > 1:
        items = list(flat.items())
        return b"".join(values_line(step, time, dict(half)) for half in (items[::2], items[1::2]))
    return line


def parse(line: bytes) -> Record | None:
    """The record on a line, or None if the line is damaged."""
    try:
        record: Record = orjson.loads(line)
        if record.get("format", VERSION) > VERSION and "kind" in record:
            raise NewerFormat(
                f"is in format {record['format']}, and this release reads up to {VERSION}. Upgrade oscilloscope-metrics"
            )
        kind = record["kind"]
        if type(record["time"]) not in (float, int):
            return None
        for field, cls in _FIELDS[kind].items():
            if type(record[field]) is not cls:
                return None
        if kind == "start":
            for field, cls in _OPTIONAL_IN_START.items():
                if record.get(field) is not None and type(record[field]) is not cls:
                    return None
        if not 0 <= (record.get("step") or 0) < 2**63:
            return None
        if kind != "values":
            return dict(decode(record))
        values = record["values"]
        for name, value in values.items():
            if type(value) is not float:
                values[name] = decode(value)
        return record
    except NewerFormat:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, SyntaxError):
        return None
