"""Summarises runs and series as plain data."""

from typing import Any

from reporters._log.reader import LogReader, SeriesSummary

# Plain data, as `--json` prints it.
Summary = dict[str, Any]


def run_summary(run: LogReader) -> Summary:
    fields = ("name", "experiment", "status", "last_step", "started", "updated")
    return {"path": run.url or str(run.path)} | {field: getattr(run, field) for field in fields}


def series_summary(series: SeriesSummary, goal: str | None) -> Summary:
    """Returns the count, and the last, least, greatest and best points. The last three are finite numbers."""
    found = {key: (point := getattr(series, key)) and point._asdict() for key in ("last", "min", "max")}
    return {"count": series.points, **found, "best": found[goal] if goal else None}
