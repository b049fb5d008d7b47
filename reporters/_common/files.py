"""Checks of paths and names, and files that appear whole or not at all."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

from reporters._common import lock
from reporters._common.credentials import public_uri

PathLike = str | os.PathLike[str]

_MAX_NAME_BYTES = 200
_PARTIAL = re.compile(r"\.[0-9a-f]+\.partial")


def local_path(path: PathLike, what: str) -> Path:
    """An absolute path, so that a later change of directory moves nothing."""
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


def inside(directory: Path, name: str, what: str) -> Path:
    """`directory/name`, for a name that may have folders in it but cannot lead outside."""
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


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "wb", opener=open_descriptor) as file:
            with contextlib.suppress(OSError):  # Without locks, `clear_partial_files` removes nothing.
                lock.hold(file.fileno())
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if os.name != "posix":
                file.close()  # Windows renames no open file.
            os.replace(partial, path)
        if durable:
            sync_directory(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def clear_partial_files(folder: Path, *, below: bool = False) -> None:
    """Removes what `replacing` left in processes that were killed, from a folder and, with `below`, those in it."""
    for file in (folder.rglob if below else folder.glob)(".*.partial"):
        if _PARTIAL.fullmatch(file.name):
            # It may be in use or gone, or another user's. An empty one may be about to be locked.
            with contextlib.suppress(OSError), open(file, "rb") as leftover:
                status = os.fstat(leftover.fileno())
                if status.st_size or time.time() - status.st_mtime > 1:
                    lock.hold(leftover.fileno(), shared=True)
                    leftover.close()
                    file.unlink()
