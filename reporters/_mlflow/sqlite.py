"""Creates an MLflow SQLite store so that neither a kill nor a rival process can leave it unusable."""

import contextlib
import os
import sqlite3
import time
from pathlib import Path

import filelock

import oscilloscope as osc
from reporters._mlflow.settings import sqlite_uri

_QUIET_SECONDS = 15
_MAX_TURN_SECONDS = 600
_POOL = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS"


def _is_complete(file: Path) -> bool:
    """MLflow adds its default experiment once the schema is whole."""
    if not file.exists():
        return False
    try:
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=5)) as database:
            return database.execute("SELECT 1 FROM experiments LIMIT 1").fetchone() is not None
    except sqlite3.Error as error:
        if "no such table" not in str(error):
            raise  # MLflow would retry a locked or foreign file for minutes.
        return False


def _create(file: Path) -> None:
    draft = file.with_name(f"{file.name}.draft")
    for leftover in (draft, Path(f"{draft}-journal")):
        leftover.unlink(missing_ok=True)
    pool = os.environ.get(_POOL)
    os.environ[_POOL] = "NullPool"  # So that no connection stays open: Windows renames no open file.
    try:
        osc.require("mlflow", "mlflow", "An MLflow store").MlflowClient(sqlite_uri(draft)).search_experiments()
    finally:
        del os.environ[_POOL]
        os.environ.update({} if pool is None else {_POOL: pool})
    if not file.exists():
        os.replace(draft, file)
    draft.unlink(missing_ok=True)


def prepare(file: Path) -> None:
    """Builds a missing store under another name, and renames it when it is whole."""
    if _is_complete(file):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{file}.lock", timeout=_MAX_TURN_SECONDS):
        if not file.exists():
            _create(file)
        # The user's own MLflow calls may be creating it, and they take no lock.
        while not _is_complete(file) and abs(time.time() - file.stat().st_mtime) < _QUIET_SECONDS:
            time.sleep(0.2)
