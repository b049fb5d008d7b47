"""The file beside a log that says how far each MLflow store has been fed."""

import dataclasses
from pathlib import Path

import orjson

import oscilloscope as osc
from oscilloscope import logging


@dataclasses.dataclass
class Receipt:
    """How far one store has been fed. Losing it costs only time: a tag finds the run, and MLflow merges points.

    Attributes:
        store: The tracking URI, without credentials.
        run_id: The MLflow run being fed.
        token: The tag of a run about to be created, by which a retry finds it.
        previous: The MLflow run that this one replaces.
        mark: A digest of the last line whose crowded series were delivered.
        headline_mark: The same for the other series and the events.
        thinned_mark: The same for what a thinned replica holds of the crowded series.
        refused: The keys of the metrics that lack points from before a mark.
        rewinds: The times of the rewinds that the run is known to agree with.
        artifacts: For each artifact uploaded, when it was logged.
        summarized: The time of the end record for which the config and the plot were uploaded.
        arrays_after: The `mark` left by a version that sent no arrays. Those up to it take no key from another value.
        media_mark: A digest of the last line whose images, audio, tables and text were uploaded.
        page: What follows the dashboard's address in the link to the run's charts.
    """

    store: str
    run_id: str | None = None
    token: str | None = None
    previous: str | None = None
    mark: str | None = None
    refused: list[str] = dataclasses.field(default_factory=list)
    rewinds: list[float] = dataclasses.field(default_factory=list)
    artifacts: dict[str, float] = dataclasses.field(default_factory=dict)
    summarized: float | None = None
    arrays_after: str | None = None
    headline_mark: str | None = None
    thinned_mark: str | None = None
    media_mark: str | None = None
    page: str | None = None


def link_to(store: str, page: str) -> str | None:
    """Returns the link to a page of a store's own dashboard, if it has one."""
    return f"{store.rstrip('/')}/{page}" if store.startswith(("http:", "https:")) else None


def receipts_path(log: Path) -> Path:
    return log.with_name(f"{log.stem}.mlflow.json")


def read_receipts(log: Path) -> list[Receipt]:
    """Returns a receipt for each store, the most recently fed last."""
    known = {field.name for field in dataclasses.fields(Receipt)}
    try:
        entries = orjson.loads(receipts_path(log).read_text("utf-8-sig"))
        entries = [dict.fromkeys(("arrays_after", "headline_mark"), entry.get("mark")) | entry for entry in entries]
        return [Receipt(**{key: entry[key] for key in known & entry.keys()}) for entry in entries]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, AttributeError):
        logging.warning("%s is damaged, and is ignored.", receipts_path(log))
        return []


def latest_receipt(log: Path) -> Receipt | None:
    """Returns the receipt of the store most recently fed. One that never answered does not count."""
    return next((receipt for receipt in read_receipts(log)[::-1] if receipt.run_id or receipt.previous), None)


def receipt_for(log: Path, store: str) -> Receipt:
    return next((receipt for receipt in read_receipts(log) if receipt.store == store), Receipt(store))


def write_receipt(log: Path, receipt: Receipt) -> None:
    others = [other for other in read_receipts(log) if other.store != receipt.store]
    with osc.AtomicFile(receipts_path(log), durable=False) as file:
        file.write(orjson.dumps([*others, receipt], option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
