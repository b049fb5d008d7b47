"""Tells a run's URL from a path, and gives it a place on the local disk."""

import hashlib
import os
import re
from pathlib import Path

from reporters._common.credentials import public_uri

# One slash is enough, since pathlib folds the two of a URL into one.
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+):(?P<slashes>/+)(?P<rest>.*)", re.DOTALL)
# These name an MLflow store, which someone may give in place of a directory.
_NOT_BUCKETS = re.compile(r"https?|sqlite|postgresql|mysql|mssql|databricks")

_PASSWORD = re.compile(r"[^:]+://[^/:]*:.*@", re.DOTALL)


def as_url(place: object) -> str | None:
    """Returns the URL that a path or a string stands for, or None if it is no bucket's."""
    parts = _URL.fullmatch(os.fspath(place)) if isinstance(place, str | os.PathLike) else None
    if parts is None or _NOT_BUCKETS.match(parts["scheme"]):
        return None
    slashes = parts["slashes"] if len(parts["slashes"]) > 1 else "///" if parts["scheme"] == "file" else "//"
    return f"{parts['scheme']}:{slashes}{parts['rest'].rstrip('/')}"


def public_url(url: str) -> str:
    """Returns the URL without credentials or query. An "@" that follows no password is part of the run's name."""
    return public_uri(url) if url.startswith("file:") or _PASSWORD.match(url) else url.partition("?")[0].rstrip("/")


def below(url: str, name: str) -> str:
    place, mark, query = url.partition("?")
    return f"{place}/{name}{mark}{query}"


def local_name(url: str) -> Path:
    """Returns a relative folder for a run, which ends in the run's own name."""
    parent, _, name = public_url(url).rpartition("/")
    safe = re.sub(r"[\\:\0]|^\.+$", "-", name)
    return Path(hashlib.sha256(f"{parent}/{name * (safe != name)}".encode()).hexdigest()[:16], safe)


def working_directory(url: str) -> Path:
    """Returns where a run at this URL is written on this machine."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "oscilloscope")
    return Path(os.environ.get("OSCILLOSCOPE_CACHE") or cache).expanduser().absolute() / local_name(url)
