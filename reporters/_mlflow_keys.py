"""Gives every name a key that MLflow accepts."""

import hashlib
import posixpath
import re
from collections.abc import Hashable

_MAX_LENGTH = 250
# MLflow allows ":" except on Windows; mapping it everywhere would rename more than it helps.
_FORBIDDEN = re.compile(r"[^\w/.\- :]")


def _is_allowed(name: str) -> bool:
    tidy = posixpath.normpath(name) == name and name != "." and not name.startswith(("/", ".."))
    return tidy and len(name) <= _MAX_LENGTH and not _FORBIDDEN.search(name)


def _respelled(name: str, salt: str) -> str:
    """Slashes stay, since the dashboard groups by them, and a digest keeps apart what now looks alike."""
    digest = hashlib.sha256(f"{salt}\0{name}".encode()).hexdigest()[:8]
    parts = (re.sub(r"^\.+", "_", part) or "_" for part in _FORBIDDEN.sub("_", name).split("/"))
    return f"{'/'.join(parts)[: _MAX_LENGTH - 9]}-{digest}"


class Keys:
    """One namespace of keys. A name that MLflow allows is its own key, unless something else had that key first."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, str] = {}
        self._taken: set[str] = set()

    def of(self, name: str, kind: str = "") -> str:
        """`kind` tells apart two things of one name, such as a histogram's mean and a value called that."""
        key = self._keys.get((name, kind))
        if key is None:
            key = name if _is_allowed(name) else _respelled(name, kind)
            while key in self._taken:
                key = _respelled(name, key)
            self._keys[name, kind] = key
            self._taken.add(key)
        return key
