"""Keeps the credentials in a tracking URI out of files and messages."""

import re
import urllib.parse
from typing import Any

_LOCAL = re.compile(r"(sqlite(\+\w+)?|file):")
# Up to the last "@": people paste passwords that hold "/", "#" or "@" unescaped.
_REMOTE = re.compile(r"(?P<scheme>[\w+.-]+://)?(?:(?P<user>.*)@)?(?P<place>[^?#]*)(?P<query>.*)", re.DOTALL)
# What follows "://", up to a space or the next URI, if it begins like "user:".
_AFTER_SCHEME = re.compile(r"(?<=://)(?<!file://)(?P<first>[^\s/:\[]*):(?P<rest>(?:(?!://)\S)*)")
_HOST = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:\d)|\[[\w:.]+\])(?::\d+)?"
# A port, or a template for one, and what shows that it is not the start of a password.
_PORT = re.compile(rf"""(?:\d+|\$?\{{[\w.:]*\}}|\$[A-Z_]+)(?:[/"']|[?;][\w.-]+=|,{_HOST}[,/?])""")
_DIGEST = re.compile(r"@sha\d+:[0-9a-fA-F]")
_UP_TO_HOST = re.compile(rf"[^/?#]*@(?={_HOST}[/?#])")
# A tokenizer's special tokens, and switches such as use_token=true, are no secrets.
_SECRET_QUERY = re.compile(
    r"(?i)([?&;](?!(?:bos|eos|pad|unk|sep|cls|mask)_token=)\w*(?:password|pwd|token|secret)=)"
    r"(?!(?:true|false)(?![^\s&;]))[^\s&;]+"
)


def _parts(uri: str) -> re.Match[str] | None:
    return None if _LOCAL.match(uri) or uri.startswith(("/", ".")) else _REMOTE.fullmatch(uri)


def public_uri(uri: str) -> str:
    """Returns the URI without user, password or query."""
    parts = _parts(uri)
    return uri if parts is None else (parts["scheme"] or "") + parts["place"].rstrip("/")


def _masked(match: re.Match[str]) -> str:
    """Hides "user:password" before an "@". Text that could be either a password or not is taken for one."""
    rest = match["rest"]
    if _PORT.match(rest) or (re.fullmatch(_HOST, match["first"]) and re.match(r"\d+[?#]", rest)):
        return match[0]
    digest = _DIGEST.search(rest)
    end = rest.rfind("@", 0, digest.start() if digest else None)
    # With a user already named, as in git@host:team/repo@v1, what follows the colon may be a path.
    if end < 0 or ("@" in match["first"] and "/" in rest.partition("@")[0]):
        return match[0]
    # An "@" in the path, as in host.org/repo@v1, is not the password's if a plain host name comes before it.
    if up_to_host := _UP_TO_HOST.match(rest):
        end = min(end, up_to_host.end() - 1)
    return "***" + rest[end:]


def without_passwords(item: Any) -> Any:
    """Returns plain data with the password of every URI masked. A config often names its own tracking server."""
    if isinstance(item, dict):
        return {key: without_passwords(child) for key, child in item.items()}
    if isinstance(item, list):
        return [without_passwords(child) for child in item]
    if isinstance(item, str) and "://" in item:
        return _SECRET_QUERY.sub(r"\1***", _AFTER_SCHEME.sub(_masked, item))
    return item


def scrubbed(message: str, uri: str) -> str:
    """Returns a message from MLflow or a driver with whatever it repeats of the credentials in `uri` masked."""
    parts = _parts(uri)
    if parts is not None:
        user, query = parts["user"] or "", parts["query"][1:]
        secrets = [user, query, *re.split(r"[/#?@]", user.split(":", 1)[-1])]
        secrets += [value for _, value in urllib.parse.parse_qsl(query)]
        secrets += [urllib.parse.unquote(secret) for secret in secrets]
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", message)
    return str(without_passwords(message))
