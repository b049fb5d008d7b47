"""Keeps the credentials in a tracking URI out of files and messages."""

import re
import urllib.parse
from typing import Any

_LOCAL = re.compile(r"(sqlite(\+\w+)?|file):")
# Up to the last "@": people paste passwords that hold "/", "#" or "@" unescaped.
_REMOTE = re.compile(r"(?P<scheme>[\w+.-]+://)?(?:(?P<user>.*)@)?(?P<place>[^?#]*)(?P<query>.*)", re.DOTALL)
_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*@")
_SECRET_QUERY = re.compile(r"(?i)([?&;]\w*(?:password|pwd|token|secret)=)[^\s&;]+")


def _parts(uri: str) -> re.Match[str] | None:
    return None if _LOCAL.match(uri) or uri.startswith(("/", ".")) else _REMOTE.fullmatch(uri)


def public_uri(uri: str) -> str:
    """The URI without user, password or query."""
    parts = _parts(uri)
    return uri if parts is None else (parts["scheme"] or "") + parts["place"].rstrip("/")


def without_passwords(item: Any) -> Any:
    """Plain data in which no URI has a password: a config often names its own tracking server."""
    if isinstance(item, dict):
        return {key: without_passwords(child) for key, child in item.items()}
    if isinstance(item, list):
        return [without_passwords(child) for child in item]
    if isinstance(item, str) and "://" in item:
        return _SECRET_QUERY.sub(r"\1***", _PASSWORD.sub("***@", item))
    return item


def scrubbed(message: str, uri: str) -> str:
    """A message from MLflow or a driver, less whatever it repeats of the credentials in `uri`."""
    parts = _parts(uri)
    if parts is not None:
        user, query = parts["user"] or "", parts["query"][1:]
        secrets = [user, query, *re.split(r"[/#?@]", user.split(":", 1)[-1])]
        secrets += [value for _, value in urllib.parse.parse_qsl(query)]
        secrets += [urllib.parse.unquote(secret) for secret in secrets]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", message)
    return str(without_passwords(message))
