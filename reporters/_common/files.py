"""Checks paths and names, and opens files for writing."""

import contextlib
import os
import re
from pathlib import Path, PureWindowsPath

from reporters._common.credentials import public_uri

PathLike = str | os.PathLike[str]

_MAX_NAME_BYTES = 200


def local_path(path: PathLike, what: str) -> Path:
    """Checks a local path and makes it absolute, so that a later change of directory moves nothing."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The {what} must be a path, not a {type(path).__name__}.")
    text = os.fspath(path)
    # One slash is enough, since pathlib folds the two of a URL into one.
    if url := re.match(r"([A-Za-z][\w+.-]+):/+", text):
        shown = public_uri(f"{url[1]}://{text[url.end() :]}")
        raise ValueError(
            f"The {what} must be a local path, not the URL {shown!r}. An MLflow server is given as tracking_uri."
        )
    if not text:
        raise ValueError(f"The {what} is empty.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def path_inside(directory: Path, name: str, what: str) -> Path:
    """Returns `directory/name`, for a name that may have folders in it but must not lead outside."""
    if not isinstance(name, str):
        raise TypeError(f"The {what} must be a string, not {name!r}.")
    parts = re.split(r"[/\\]", name)
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in parts):
        raise ValueError(f"The {what} {name[:40]!r}... is longer than {_MAX_NAME_BYTES} bytes.")
    malformed = "\0" in name or PureWindowsPath(name).drive or any(part in ("", ".", "..") for part in parts)
    if malformed or not (directory / name).resolve().is_relative_to(directory.resolve()):
        raise ValueError(f"The {what} must be a relative name that stays inside {directory}, not {name!r}.")
    return directory / name


def sync_directory(directory: Path) -> None:
    """Makes a new name in the directory survive a power cut, on the systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def reserve_standard_streams() -> None:
    """Opens the null device in place of a closed standard stream, or what native code prints would go to our file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def open_descriptor(path: PathLike, flags: int) -> int:
    """Opens a binary file for writing. It also serves as the `opener` of `open`."""
    reserve_standard_streams()
    return os.open(path, flags | getattr(os, "O_BINARY", 0), 0o666)
