"""Shorthands for writing and reading test logs."""

import json
from pathlib import Path

import reporters


def record(reporter, steps, value=float, name="loss"):
    for step in steps:
        reporter.report(step, name, value(step))


def curve(path, name="loss"):
    steps, values = reporters.read_run(path).series(name)
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def raw(path, kind=None):
    """The records of a log, by the standard library's parser, held to strict JSON."""
    file = Path(path, "log.jsonl") if Path(path).is_dir() else Path(path)
    records = [json.loads(line, parse_constant=_refuse) for line in file.read_bytes().splitlines()]
    return [record for record in records if kind in (None, record["kind"])]
