"""Turns records into lines of strict JSON and back. docs/run-format.md describes the result."""

import math
from typing import Any

import numpy as np
import orjson

import oscilloscope as osc

VERSION = 1
LOG_NAME = "log.jsonl"
FIRST_BYTES = b'{"kind":"start"'

Record = dict[str, Any]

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
_START_TEXTS = ("id", "name", "experiment", "experiment_id", "tracking_uri", "parent_run_id", "parent_log")
_OPTIONAL_IN_START = {"step": int, "tags": dict, "mlflow_run_id": str} | dict.fromkeys(_START_TEXTS, str)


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


def decode(item: Any) -> Any:
    if isinstance(item, list):
        return [decode(child) for child in item]
    if not isinstance(item, dict):
        return item
    if "$float" in item:
        return float(item["$float"])
    if "$array" in item:
        return np.array(item["$array"], dtype=item["dtype"]).reshape(item["shape"])
    if "$histogram" in item:
        return osc.Histogram(**decode(item["$histogram"]))
    return {key.removeprefix("$"): decode(child) for key, child in item.items()}


def line_of(kind: str, time: float, **fields: Any) -> bytes:
    return orjson.dumps({"kind": kind, "time": time, **encode(fields)}, option=orjson.OPT_APPEND_NEWLINE)


def values_line(step: int, time: float, flat: dict[str, Any]) -> bytes:
    values = {name: x if type(x) is float and x - x == 0 else encode(x) for name, x in flat.items()}
    record = {"kind": "values", "time": time, "step": step, "values": values}
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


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
            if type(value) is dict:
                values[name] = decode(value)
        return record
    except NewerFormat:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return None
