"""Creates an MLflow SQLite store so that neither a kill nor another process can leave it unusable."""

import contextlib
import os
import sqlite3
import tempfile
import time
from pathlib import Path

import filelock

import oscilloscope as osc
from reporters._mlflow.settings import sqlite_uri

_QUIET_SECONDS = 15
_LOCK_TIMEOUT = 600
_POOL = "MLFLOW_SQLALCHEMYSTORE_POOLCLASS"


def _is_complete(file: Path) -> bool:
    """Returns whether the store has an experiment: MLflow adds the default one once the schema is whole."""
    if not file.exists():
        return False
    try:
        with contextlib.closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=5)) as database:
            return database.execute("SELECT 1 FROM experiments LIMIT 1").fetchone() is not None
    except sqlite3.Error as error:
        if "no such table" not in str(error):
            raise  # MLflow would retry a locked or foreign file for minutes.
        return False


def _empty_store() -> bytes:
    """Returns the content of a new store, which MLflow builds in a temporary folder."""
    pool = os.environ.get(_POOL)
    os.environ[_POOL] = "NullPool"  # So that no connection stays open: Windows removes no open file.
    try:
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "store.draft")
            osc.require("mlflow", "mlflow", "An MLflow store").MlflowClient(sqlite_uri(draft)).search_experiments()
            return draft.read_bytes()
    finally:
        del os.environ[_POOL]
        os.environ.update({} if pool is None else {_POOL: pool})


def prepare(file: Path) -> None:
    """Creates the store if it is missing, and waits while another process is creating it."""
    if _is_complete(file):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{file}.lock", timeout=_LOCK_TIMEOUT):
        if not file.exists():
            content = _empty_store()
            # The user's own MLflow calls may be creating it too, and they take no lock.
            with osc.AtomicFile(file, overwrite=False) as new:
                new.write(content)
        while not _is_complete(file) and abs(time.time() - file.stat().st_mtime) < _QUIET_SECONDS:
            time.sleep(0.2)
