"""The feeding process's connection to an MLflow store, and what kind of store that is."""

import contextlib
import hashlib
import importlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import oscilloscope as osc
from reporters._common.credentials import public_uri
from reporters._mlflow import sqlite
from reporters._mlflow.errors import is_outage
from reporters._mlflow.feeder_link import Link
from reporters._mlflow.settings import folder_of_store, sqlite_file

_PROBE = "oscilloscope.probe"
_DATABASE = re.compile(r"(postgresql|mysql|mssql)(\+\w+)?:")
_MAX_TURN_SECONDS = 120


class Store:
    """An MLflow store.

    Attributes:
        uri: The tracking URI, with any credentials.
        name: The same without them.
        run_id: The run being fed, on which the kind of store is tried out.
    """

    def __init__(self, uri: str, link: Link) -> None:
        self.uri, self.name = uri, public_uri(uri)
        self.run_id = ""
        self._link = link
        self._mlflow = osc.require("mlflow", "mlflow", "An MLflow replica")
        self.entities = self._mlflow.entities
        self._client: Any = None
        self._tried = False
        self._is_file_store = sqlite_file(uri) is None and folder_of_store(uri) is not None
        is_sql = sqlite_file(uri) is not None or _DATABASE.match(uri) is not None
        self._uses_files = True if self._is_file_store else False if is_sql else None
        self._ignores_case = False if uri.startswith(("sqlite", "postgresql")) else None
        if is_sql:  # Now, while the time counts as starting up and not as MLflow's silence.
            importlib.import_module("mlflow.store.tracking.sqlalchemy_store")

    @property
    def client(self) -> Any:
        if self._client is None:
            # Only the first try counts as work, or a store that always fails would always be making progress.
            first, self._tried = not self._tried, True
            if (file := sqlite_file(self.uri)) is not None:
                with self._link.working() if first else contextlib.nullcontext():
                    sqlite.prepare(file)
                    self._client = self._connect()
            elif _DATABASE.match(self.uri):
                with self._lock(first), self._guarding_schema(first):
                    self._client = self._connect()
            else:
                self._client = self._mlflow.MlflowClient(self.uri)
        return self._client

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """A file store lets two processes create one experiment twice, so those of this machine take turns."""
        return self._lock(not self._tried) if self._is_file_store else contextlib.nullcontext()

    def _connect(self) -> Any:
        # MLflow would try to log in for 100 s, and tell no one why it cannot.
        importlib.import_module("mlflow.store.db.utils").MAX_RETRY_COUNT = 1  # type: ignore[attr-defined]
        return self._mlflow.MlflowClient(self.uri)

    @contextlib.contextmanager
    def _lock(self, is_progress: bool) -> Iterator[None]:
        owner = os.getuid() if hasattr(os, "getuid") else ""
        digest = hashlib.sha256(f"{owner}:{self.name}".encode()).hexdigest()[:16]
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"oscilloscope-{digest}.lock"))
        with self._link.working(_MAX_TURN_SECONDS) if is_progress else contextlib.nullcontext():
            lock.acquire(timeout=_MAX_TURN_SECONDS)
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _guarding_schema(self, is_progress: bool) -> Iterator[None]:
        """The first client builds the schema, which takes a while, and which a kill would leave unusable."""
        sqlalchemy = osc.require("sqlalchemy", "mlflow", "An MLflow database")

        def note(connection: Any, cursor: Any, statement: str, *_: Any) -> None:
            self._link.say(progress=is_progress, **{"fragile": True} if "CREATE TABLE" in statement else {})

        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", note)
        try:
            yield
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", note)
            self._link.say(fragile=False)

    def ignores_case(self) -> bool:
        """Whether "T" and "t" are one key to it, as in MySQL. A server does not tell what is behind it."""
        if self._ignores_case is None:
            self._ignores_case = self._keeps_both(_PROBE.upper()) is False
        return self._ignores_case

    def uses_files(self) -> bool:
        """Whether it is a file store, in which "a/b" cannot lie beside "a", and a point sent twice is held twice."""
        if self._uses_files is None:
            self._uses_files = self._keeps_both(f"{_PROBE}/below") is False
        return self._uses_files

    def _keeps_both(self, other: str) -> bool | None:
        """Tries two tags side by side, and removes them. None if the store takes no tags at all."""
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
