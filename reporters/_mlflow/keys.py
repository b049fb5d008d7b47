"""Maps names to keys that an MLflow store accepts and keeps apart."""

import hashlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Hashable
from typing import Protocol

_MAX_LENGTH = 250
# The file store makes a file of each key.
_MAX_FILE_NAME_BYTES = 255
# MLflow allows ":" except on Windows; mapping it everywhere would rename more than it helps.
_FORBIDDEN = re.compile(r"[^\w/.\- ]" if os.name == "nt" else r"[^\w/.\- :]")


class StoreKind(Protocol):
    """How a store treats keys. Finding out may take requests, so it is asked only when it matters."""

    def ignores_case(self) -> bool: ...

    def uses_files(self) -> bool: ...


def _is_allowed(name: str) -> bool:
    tidy = posixpath.normpath(name) == name and name != "." and not name.startswith(("/", ".."))
    return tidy and len(name) <= _MAX_LENGTH and not _FORBIDDEN.search(name)


def _digest(name: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{name}".encode()).hexdigest()[:8]


def _respelled(name: str, salt: str) -> str:
    """Returns an allowed key, made distinct by a digest. Slashes stay, since the dashboard groups by them."""
    parts = (re.sub(r"^\.+", "_", part) or "_" for part in _FORBIDDEN.sub("_", name).split("/"))
    return f"{'/'.join(parts)[: _MAX_LENGTH - 9]}-{_digest(name, salt)}"


def _folded(key: str) -> str:
    """Returns a key as MySQL's usual collations compare it: without case, accents or trailing spaces."""
    letters = (char for char in unicodedata.normalize("NFKD", key) if not unicodedata.combining(char))
    return "".join(letters).casefold().rstrip(" ")


def _folders(key: str) -> list[str]:
    return [key[: slash.start()] for slash in re.finditer("/", key)]


class KeyMapper:
    """Maps the names of one namespace. An allowed name is its own key, unless it collides with an earlier one."""

    def __init__(self, store: StoreKind | None = None) -> None:
        self._store = store
        self._keys: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._folded: set[str] = set()
        self._folders: set[str] = set()

    def key_for(self, name: str, kind: str = "") -> str:
        """Returns a name's key. `kind` tells apart two things of one name, such as a value and a histogram's mean."""
        key = self._keys.get((name, kind))
        if key is None:
            key = self._as_file(name if _is_allowed(name) else _respelled(name, kind))
            while self._is_taken(key):
                key = self._as_file(_respelled(name, key))
            self._keys[name, kind] = key
            self._taken.add(key)
            self._folded.add(_folded(key))
            self._folders.update(_folders(key))
        return key

    def _is_taken(self, key: str) -> bool:
        store = self._store
        return key in self._taken or (
            store is not None
            and (
                (_folded(key) in self._folded and store.ignores_case()) or (key in self._folders and store.uses_files())
            )
        )

    def _as_file(self, key: str) -> str:
        """Returns a key that a file store can hold: "a/b" cannot lie beside "a", and so moves to another folder."""
        blocked = next((folder for folder in _folders(key) if folder in self._taken), None)
        too_long = any(len(part.encode()) > _MAX_FILE_NAME_BYTES for part in key.split("/"))
        if self._store is None or not (blocked or too_long) or not self._store.uses_files():
            return key
        moved = f"{blocked}-{_digest(blocked, '/')}{key[len(blocked) :]}" if blocked else key
        if too_long or len(moved) > _MAX_LENGTH:
            return f"{key.replace('/', '_')[:60]}-{_digest(key, '')}"
        return self._as_file(moved)
