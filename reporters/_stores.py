"""Finds the MLflow store that MLflow itself would use, without importing it."""

import importlib.util
import os
import sys
from pathlib import Path

import oscilloscope as osc
from reporters._credentials import public_uri
from reporters._files import PathLike

_SQLITE = "sqlite:///"


def require_mlflow(feature: str) -> None:
    if sys.modules.get("mlflow") is None and importlib.util.find_spec("mlflow") is None:
        osc.require("mlflow", "mlflow", feature)


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]) if uri.startswith(_SQLITE) else None


def as_uri(uri: PathLike) -> str:
    """The URI with any relative path made absolute, so that it means the same to a later `sync`."""
    if not isinstance(uri, str | os.PathLike):
        raise TypeError(f"tracking_uri must be a string, not a {type(uri).__name__}.")
    text = os.fspath(uri)
    if text.startswith(_SQLITE):
        if ":memory:" in text:
            raise ValueError("tracking_uri names a database in memory, which nothing else could read. Name a file.")
        return _SQLITE + os.path.abspath(text.removeprefix(_SQLITE))
    return text if ":" in text or text.startswith("databricks") else os.path.abspath(text)


def _default() -> str:
    # MLflow keeps to a file store that is already there.
    return "mlruns" if any(Path("mlruns").glob("[0-9]*/meta.yaml")) else f"{_SQLITE}mlflow.db"


def store_for_run(given: PathLike | None, earlier: str | None = None) -> str:
    """The store given, else the one that MLflow is set to, else the one that the run had, else MLflow's default."""
    # mlflow.set_tracking_uri sets the variable too.
    return as_uri(given or os.environ.get("MLFLOW_TRACKING_URI") or earlier or _default())


def is_mlflows_own(given: PathLike | None) -> bool:
    """Whether this is the store of MLflow's fluent calls, to which its active run and experiment belong."""
    return given is None or public_uri(as_uri(given)) == public_uri(store_for_run(None))


def store_for_sync(given: PathLike | None, earlier: str | None) -> str:
    """A run goes on to the store that it had. The URI that MLflow is set to may bring the credentials for it."""
    uri = store_for_run(given, earlier)
    return earlier if earlier and not given and public_uri(uri) != earlier else uri
