"""Turns records into lines of strict JSON and back. docs/run-format.md describes the result."""

import math
from pathlib import Path
from typing import Any

import orjson

import oscilloscope as osc
from reporters._log.lines import MAX_LINE_BYTES

# A log is in format 1 until a line names a file. That line says so, and makes a reader of format 1 ask for an upgrade.
BASE_VERSION, VERSION = 1, 2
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


def is_json(flat: dict[str, Any]) -> bool:
    """Returns whether these values are all finite numbers, which need no encoding."""
    return {float, int}.issuperset(map(type, flat.values())) and math.isfinite(sum(flat.values()))


def values_line(step: int, time: float, values: dict[str, Any], names_files: bool = False) -> bytes:
    """Returns the line for values that are encoded already, or several if one would be too long."""
    record = {"kind": "values", "time": time, "step": step, "values": values}
    if names_files:
        record["format"] = VERSION
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    if len(line) > MAX_LINE_BYTES and len(values) > 1:
        items = list(values.items())
        return b"".join(values_line(step, time, dict(half), names_files) for half in (items[::2], items[1::2]))
    return line


def parse(line: bytes, folder: Path | None = None) -> Record | None:
    """Returns the record on a line, or None if the line is damaged. `folder` is the log's."""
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
                values[name] = osc.decode_value(value, folder=folder)
        return record
    except NewerFormat:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, SyntaxError):
        return None
