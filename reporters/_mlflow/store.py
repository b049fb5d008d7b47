"""The feeder's connection to an MLflow store, and what kind of store that is."""

import contextlib
import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

import oscilloscope as osc
from reporters._common.credentials import public_uri
from reporters._mlflow import sqlite
from reporters._mlflow.errors import is_outage
from reporters._mlflow.parent_link import ParentLink
from reporters._mlflow.settings import folder_of_store, sqlite_file

# MLflow's own classes, which cannot be named without importing it.
MlflowClient = Any
MlflowRun = Any

_PROBE = "oscilloscope.probe"
_DATABASE = re.compile(r"(postgresql|mysql|mssql)(\+\w+)?:")
_LOCK_TIMEOUT = 120


class Store:
    """An MLflow store.

    Attributes:
        uri: The tracking URI, with any credentials.
        name: The same without them.
        run_id: The run being fed. The kind of store is probed on it too.
    """

    def __init__(self, uri: str, link: ParentLink) -> None:
        self.uri, self.name = uri, public_uri(uri)
        self.run_id = ""
        self._link = link
        self._mlflow = osc.require("mlflow", "mlflow", "An MLflow replica")
        self._client: MlflowClient = None
        self._tried = False
        self._is_file_store = sqlite_file(uri) is None and folder_of_store(uri) is not None
        is_sql = sqlite_file(uri) is not None or _DATABASE.match(uri) is not None
        self._uses_files = True if self._is_file_store else False if is_sql else None
        self._ignores_case = False if uri.startswith(("sqlite", "postgresql")) else None
        if is_sql:  # Now, while the time counts as starting up and not as MLflow's silence.
            importlib.import_module("mlflow.store.tracking.sqlalchemy_store")

    @property
    def client(self) -> MlflowClient:
        if self._client is None:
            # Only the first try counts as work, or a store that always fails would always be making progress.
            first, self._tried = not self._tried, True
            if (file := sqlite_file(self.uri)) is not None:
                with self._link.slow_work() if first else contextlib.nullcontext():
                    sqlite.prepare(file)
                    self._client = self._connect()
            elif _DATABASE.match(self.uri):
                with self._lock(first), self._reporting_schema(first):
                    self._client = self._connect()
            else:
                self._client = self._mlflow.MlflowClient(self.uri)
        return self._client

    def log_batch(self, **items: Iterable[tuple[object, ...]]) -> None:
        """Sends `metrics`, `params` or `tags` to the run, each as the arguments of MLflow's class for it."""
        entities = self._mlflow.entities
        classes = {"metrics": entities.Metric, "params": entities.Param, "tags": entities.RunTag}
        batch = {kind: [classes[kind](*item) for item in given] for kind, given in items.items()}
        self.client.log_batch(self.run_id, **batch, synchronous=True)

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """Locks a file store against this machine's other processes, since two could create one experiment twice."""
        return self._lock(not self._tried) if self._is_file_store else contextlib.nullcontext()

    def _connect(self) -> MlflowClient:
        # MLflow would try to log in for 100 s, and tell no one why it cannot.
        importlib.import_module("mlflow.store.db.utils").MAX_RETRY_COUNT = 1  # type: ignore[attr-defined]
        return self._mlflow.MlflowClient(self.uri)

    @contextlib.contextmanager
    def _lock(self, is_progress: bool) -> Iterator[None]:
        owner = os.getuid() if hasattr(os, "getuid") else ""
        digest = hashlib.sha256(f"{owner}:{self.name}".encode()).hexdigest()[:16]
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"oscilloscope-{digest}.lock"))
        with self._link.slow_work(_LOCK_TIMEOUT) if is_progress else contextlib.nullcontext():
            lock.acquire(timeout=_LOCK_TIMEOUT)
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _reporting_schema(self, is_progress: bool) -> Iterator[None]:
        """Reports the creation of a database's schema, which is slow, and which a kill would leave unusable."""
        sqlalchemy = osc.require("sqlalchemy", "mlflow", "An MLflow database")

        def on_statement(connection: object, cursor: object, statement: str, *_: object) -> None:
            self._link.send(progress=is_progress)
            if "CREATE TABLE" in statement:
                self._link.send(creating_schema=True)

        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", on_statement)
        try:
            yield
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", on_statement)
            self._link.send(creating_schema=False)

    def ignores_case(self) -> bool:
        """Returns whether "T" and "t" are one key, as in MySQL. A server does not tell what is behind it."""
        if self._ignores_case is None:
            self._ignores_case = self._keeps_both(_PROBE.upper()) is False
        return self._ignores_case

    def uses_files(self) -> bool:
        """Returns whether it is a file store, which cannot hold "a/b" beside "a", and keeps duplicate points."""
        if self._uses_files is None:
            self._uses_files = self._keeps_both(f"{_PROBE}/below") is False
        return self._uses_files

    def _keeps_both(self, other: str) -> bool | None:
        """Returns whether the store keeps two probe tags apart, or None if it takes no tags. It removes them."""
        written = []
        try:
            for key in (_PROBE, other):
                self.client.set_tag(self.run_id, key, key)
                written.append(key)
            tags = self.client.get_run(self.run_id).data.tags
            return all(tags.get(key) == key for key in written)
        except Exception as error:
            if is_outage(error):
                raise
            return False if written else None
        finally:
            for key in written:
                with contextlib.suppress(self._mlflow.exceptions.MlflowException):  # The two may be one.
                    self.client.delete_tag(self.run_id, key)
