"""Tells MLflow's outages from its refusals."""

import re
from collections.abc import Iterator

_OUTAGE_CODES = {"TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED"}
_OUTAGE_STATUSES = (408, 429, 502, 503, 504)
# With retries off, the HTTP client leaves the status only in its message.
_OUTAGE_TEXT = re.compile(rf"too many ({'|'.join(map(str, _OUTAGE_STATUSES))}) error responses")
# By name, since requests, urllib3, SQLAlchemy and the cloud clients each have their own.
_OUTAGE_CLASS = re.compile(r"Connection\w*Error|Timeout|ProtocolError|OperationalError|InterfaceError")
_REFUSAL_CODES = {
    "BAD_REQUEST",
    "CUSTOMER_UNAUTHORIZED",
    "INVALID_PARAMETER_VALUE",
    "INVALID_STATE",
    "PERMISSION_DENIED",
    "RESOURCE_DOES_NOT_EXIST",
    "UNAUTHENTICATED",
}
# Database drivers raise the same class for these as for a server that is down.
_DATABASE_REFUSAL = re.compile(
    r"authentication failed|no password supplied|no pg_hba\.conf entry|Access denied|Unknown database|command denied"
    r'|(role|database) "[^"]*" does not exist|is not a database|readonly database'
)


class Refusal(Exception):
    """The store will not accept this, however often it is asked."""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> object:
    return getattr(getattr(error, "response", None), "status_code", None)


def is_refusal(error: Exception) -> bool:
    """Returns whether the store has refused, so that waiting cannot help."""
    return (
        isinstance(error, Refusal | ImportError)
        or getattr(error, "error_code", None) in _REFUSAL_CODES
        or _status(error) in (400, 401, 403, 413)
        or _DATABASE_REFUSAL.search(str(error)) is not None
    )


def is_outage(error: Exception) -> bool:
    """Returns whether the store is down or busy. Some errors, such as a 500, count as neither this nor a refusal."""
    return not is_refusal(error) and any(
        getattr(link, "error_code", None) in _OUTAGE_CODES
        or _status(link) in _OUTAGE_STATUSES
        or _OUTAGE_TEXT.search(str(link))
        or any(_OUTAGE_CLASS.search(cls.__name__) for cls in type(link).__mro__)
        for link in _chain(error)
    )
