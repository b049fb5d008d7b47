"""Finds the store, workspace, experiment and run that MLflow itself would use, without importing it."""

import importlib.util
import os
import re
import sys
import urllib.parse
from pathlib import Path
from typing import Any

import oscilloscope as osc
from reporters._common.credentials import public_uri
from reporters._common.files import PathLike
from reporters._log.format import Record

_SQLITE = "sqlite:///"
_TAKEN = "_OSCILLOSCOPE_TAKEN_RUN_ID"
_SQLITE_IS_DEFAULT_SINCE = (3, 7)
_PATHS_ARE_QUOTED_SINCE = (2, 1)


def require_mlflow(feature: str) -> None:
    if sys.modules.get("mlflow") is None and importlib.util.find_spec("mlflow") is None:
        osc.require("mlflow", "mlflow", feature)


def _is_at_least(package: str, file: str, version: tuple[int, int]) -> bool:
    """Reads the version from the package's source, since importing it is slow. One that is missing counts as new."""
    spec = importlib.util.find_spec(package)
    source = Path(spec.origin).with_name(file) if spec and spec.origin else None
    text = source.read_text("utf-8") if source and source.exists() else ""
    found = re.search(r'^(?:VERSION|__version__) = "(\d+)\.(\d+)', text, re.MULTILINE)
    return found is None or (int(found[1]), int(found[2])) >= version


def _quotes_paths() -> bool:
    return _is_at_least("sqlalchemy", "__init__.py", _PATHS_ARE_QUOTED_SINCE)


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(_SQLITE):
        return None
    path = uri.removeprefix(_SQLITE).partition("?")[0]
    return Path(urllib.parse.unquote(path) if "%" in path and _quotes_paths() else path)


def sqlite_uri(file: PathLike) -> str:
    path = os.path.abspath(file)
    if re.search(r"%[0-9A-Fa-f]{2}|\?", path) and _quotes_paths():
        path = path.replace("%", "%25").replace("?", "%3F")
    return _SQLITE + path


def folder_of_store(uri: str) -> Path | None:
    """Returns the folder that a SQLite file or a file store lies in, or None for any other store."""
    if (file := sqlite_file(uri)) is not None:
        return file.parent
    if uri.startswith("file:"):
        from urllib.request import url2pathname

        return Path(url2pathname(urllib.parse.urlsplit(uri).path)).parent
    return Path(uri).parent if os.path.isabs(uri) else None


def served_artifacts(uri: str) -> str | None:
    """Returns where a dashboard that was started beside this store keeps the artifacts that it serves."""
    folder = folder_of_store(uri)
    return os.environ.get("MLFLOW_ARTIFACTS_DESTINATION") or (None if folder is None else str(folder / "mlartifacts"))


def as_uri(uri: PathLike) -> str:
    """Returns the URI with any relative path made absolute, so that it means the same to a later `sync`."""
    if not isinstance(uri, str | os.PathLike):
        raise TypeError(f"tracking_uri must be a string, not a {type(uri).__name__}.")
    text = os.fspath(uri)
    if (file := sqlite_file(text)) is not None:
        if ":memory:" in text:
            raise ValueError("tracking_uri names a database in memory, which nothing else could read. Name a file.")
        return sqlite_uri(file) + "".join(text.partition("?")[1:])
    if re.match("file:[^/]", text):
        return Path(os.path.abspath(text.removeprefix("file:"))).as_uri()
    if re.match(r"[\w+.-]{2,}:|databricks|.*://", text):
        return text
    path = os.path.abspath(text)
    return Path(path).as_uri() if "%" in path else path  # MLflow unquotes even a plain path.


def _default_store() -> str:
    # MLflow keeps to a file store that is already there.
    has_file_store = any(Path("mlruns").glob("[0-9]*/meta.yaml"))
    if has_file_store or not _is_at_least("mlflow", "version.py", _SQLITE_IS_DEFAULT_SINCE):
        return "mlruns"
    return f"{_SQLITE}mlflow.db"


def _loaded(module: str, name: str) -> Any:
    """Returns an attribute of one of MLflow's modules if the user has imported it, or else None."""
    return getattr(sys.modules.get(module), name, None)


def _chosen_store() -> str | None:
    # mlflow.set_tracking_uri sets the variable too, but goes before it if that is changed later.
    variable = os.environ.get("MLFLOW_TRACKING_URI")
    get_tracking_uri = _loaded("mlflow", "get_tracking_uri")
    return get_tracking_uri() if variable and get_tracking_uri else variable


def store_for_run(given: PathLike | None, earlier: str | None = None) -> str:
    """Returns the store given, else the one that MLflow is set to, else the run's earlier one, else the default."""
    return as_uri(given or _chosen_store() or earlier or _default_store())


def _chosen_workspace() -> str | None:
    of_context = _loaded("mlflow.utils.workspace_context", "get_request_workspace")
    return of_context() if of_context else os.environ.get("MLFLOW_WORKSPACE", "").strip() or None


def workspace_for(uri: str, metadata: Record) -> str | None:
    """Returns the run's own workspace if this is its own store, or else the one that MLflow is set to."""
    own = metadata.get("workspace") if metadata.get("tracking_uri") == public_uri(uri) else None
    return own or _chosen_workspace()


def chosen_experiment(given: PathLike | None) -> dict[str, str | None]:
    """Returns the start record's fields for the experiment that MLflow is set to. An id holds only in its store."""
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    identity = os.environ.get("MLFLOW_EXPERIMENT_ID") if _is_fluent_store(given) else None
    # mlflow.set_experiment goes before both variables, and sets the second.
    if identity and (active := _loaded("mlflow.tracking.fluent", "_active_experiment_id")):
        name, identity = None, active
    store = public_uri(store_for_run(None)) if identity else None
    return {"experiment": name, "experiment_id": identity, "experiment_in": store}


def active_run_id(given: PathLike | None) -> str | None:
    """Returns the MLflow run that is active on this thread."""
    active_run = _loaded("mlflow", "active_run")
    active = active_run() if active_run and _is_fluent_store(given) else None
    return None if active is None else str(active.info.run_id)


def assigned_run_id(given: PathLike | None) -> str | None:
    """Returns the MLflow run that a launcher, such as `mlflow run`, has made for this process."""
    assigned = os.environ.get("MLFLOW_RUN_ID")
    return assigned if assigned and assigned != os.environ.get(_TAKEN) and _is_fluent_store(given) else None


def mark_taken(run_id: str) -> None:
    """Makes later runs, of child processes too, new ones. MLFLOW_RUN_ID stays, for the user's own MLflow calls."""
    os.environ[_TAKEN] = run_id


def _is_fluent_store(given: PathLike | None) -> bool:
    """Returns whether this is the store of MLflow's fluent calls, where its active run and experiment belong."""
    return given is None or public_uri(as_uri(given)) == public_uri(store_for_run(None))


def store_for_sync(given: PathLike | None, earlier: str | None) -> str:
    """Returns the store given, or else the run's own. The URI that MLflow is set to may bring its credentials."""
    uri = store_for_run(given, earlier)
    return earlier if earlier and not given and public_uri(uri) != earlier else uri
