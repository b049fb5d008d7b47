"""Turns records into lines of strict JSON and back. docs/run-format.md describes the result."""

import math
from typing import Any

import orjson

import oscilloscope as osc
from reporters._log.lines import MAX_LINE_BYTES

VERSION = 1
LOG_NAME = "log.jsonl"
ARTIFACTS = "artifacts"
FIRST_BYTES = b'{"kind":"start"'

Record = dict[str, Any]

_FIELDS: dict[str, dict[str, type]] = {
    "values": {"step": int, "values": dict},
    "start": {"format": int},
    "params": {"params": dict},
    "event": {"step": int, "name": str, "details": dict},
    "rewind": {"step": int},
    "artifact": {"name": str},
    "dropped": {"count": int},
    "end": {"status": str},
}
_OPTIONAL_IN_START: dict[str, type] = {"id": str, "step": int, "name": str, "experiment": str, "tags": dict}
# Where the run is filed in a tracking store. The log checks that these are text, and gives them no meaning.
_OPTIONAL_IN_START |= dict.fromkeys(("tracking_uri", "workspace", "experiment_id", "experiment_in", "parent_log"), str)
_OPTIONAL_IN_START |= dict.fromkeys(("parent_run_id", "mlflow_run_id", "adopted_run_id", "adopted_in"), str)


class NewerFormat(ValueError):
    """The log was written by a later release."""


def line_of(kind: str, time: float, **fields: object) -> bytes:
    return orjson.dumps({"kind": kind, "time": time, **osc.encode_value(fields)}, option=orjson.OPT_APPEND_NEWLINE)


def values_line(step: int, time: float, flat: dict[str, Any]) -> bytes:
    is_json = {float, int}.issuperset(map(type, flat.values())) and math.isfinite(sum(flat.values()))
    values = flat if is_json else {name: osc.encode_value(x) for name, x in flat.items()}
    record = {"kind": "values", "time": time, "step": step, "values": values}
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if len(line) > MAX_LINE_BYTES and len(flat) > 1:
        items = list(flat.items())
        return b"".join(values_line(step, time, dict(half)) for half in (items[::2], items[1::2]))
    return line


def parse(line: bytes) -> Record | None:
    """Returns the record on a line, or None if the line is damaged."""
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
            return dict(osc.decode_value(record))
        values = record["values"]
        for name, value in values.items():
            if type(value) is not float:
                values[name] = osc.decode_value(value)
        return record
    except NewerFormat:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, SyntaxError):
        return None
