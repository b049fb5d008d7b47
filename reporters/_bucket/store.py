"""The objects below one URL, through fsspec."""

import contextlib
import functools
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import oscilloscope as osc
from reporters._bucket.urls import public_url
from reporters._common.credentials import scrubbed

# S3 takes at most 10,000 parts of at least 5 MiB.
PART_BYTES, _MAX_PARTS = 2**23, 9000
_LISTING_TRIES = 5


class _LateExecutor(ThreadPoolExecutor):
    """Runs calls itself once Python is exiting. A run is often closed then, and a connection looks up its host here."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            done: Future[Any] = Future()
            try:
                done.set_result(function(*args, **kwargs))
            except Exception as error:
                done.set_exception(error)
            return done


@functools.cache
def _keep_working_at_exit(loop: Any) -> None:
    loop.set_default_executor(_LateExecutor(thread_name_prefix="fsspec"))


class Store:
    """A missing object raises FileNotFoundError, and any other failure ConnectionError. Neither holds credentials.

    Attributes:
        url: The URL without credentials.
    """

    def __init__(self, url: str) -> None:
        self.url, self._given = public_url(url), url
        fsspec = osc.require("fsspec", "buckets", "A run at a URL")
        with self._requesting(passing=(ImportError,)):
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")
        if self._fs.async_impl:
            _keep_working_at_exit(self._fs.loop)

    @contextlib.contextmanager
    def _requesting(self, key: str = "", passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except passing:
            raise
        except Exception as error:
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else ConnectionError
            cause = scrubbed(f"{type(error).__name__}: {error}", self._given)
            raise kind(f"{self.url}/{key}".rstrip("/") + f" cannot be reached ({cause})") from None

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}" if key else str(self._root)

    def _new_path(self, key: str) -> str:
        """Object stores have no folders, and asked for one would create a bucket whose name is mistyped."""
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        return self._path(key)

    def names(self, folder: str = "", kind: str = "file") -> list[str]:
        """Returns the names of the files or the directories in a folder, and none if it is missing."""
        with self._requesting(folder):
            entries = self._list(self._path(folder))
        paths = (x["name"].rstrip("/") for x in entries if x["type"] == kind)
        return sorted(path.rpartition("/")[2] for path in paths if path != self._path(folder))

    def _list(self, path: str) -> Any:
        for _ in range(_LISTING_TRIES):
            self._fs.invalidate_cache(path)
            try:
                return self._fs.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                # In a real folder, an entry that is removed during the listing raises the same.
                if self._fs.async_impl or not self._fs.isdir(path):
                    return []
        raise OSError("its entries keep vanishing")

    def get(self, key: str) -> bytes:
        with self._requesting(key):
            return bytes(self._fs.cat_file(self._path(key)))

    def get_each(self, keys: Sequence[str]) -> Iterator[bytes]:
        """Yields their contents in order, fetching several at a time."""
        if len(keys) < 2 or not self._fs.async_impl:
            yield from map(self.get, keys)
            return
        with _LateExecutor(8) as pool:
            for start in range(0, len(keys), 16):
                yield from pool.map(self.get, keys[start : start + 16])

    def open(self, key: str) -> BinaryIO:
        """Opens an object, of which only the parts that are read are fetched."""
        with self._requesting(key):
            file: BinaryIO = self._fs.open(self._path(key), "rb", block_size=2**16)
            return file

    def get_file(self, key: str, target: Path, checksum: int) -> None:
        with osc.AtomicFile(target, durable=False) as file, self.open(key) as source:
            found = 0
            while True:
                with self._requesting(key):
                    part = source.read(PART_BYTES)
                if not part:
                    break
                found = zlib.crc32(part, found)
                file.write(part)
            if found != checksum:
                raise OSError(f"{self.url}/{key} is damaged: it does not hold what was uploaded.")

    def put(self, contents: Mapping[str, bytes]) -> None:
        if contents:
            with self._requesting():
                self._fs.pipe({self._new_path(key): content for key, content in contents.items()})

    def put_file(self, key: str, file: BinaryIO, on_progress: Callable[[], None]) -> int:
        """Returns the CRC-32 of what it has uploaded."""
        size, checksum = max(PART_BYTES, os.fstat(file.fileno()).st_size // _MAX_PARTS), 0
        if len(part := file.read(size)) < size:
            self.put({key: part})
            return zlib.crc32(part)
        with self._requesting(), self._fs.open(self._new_path(key), "wb", block_size=size) as target:
            while part:
                target.write(part)
                on_progress()
                checksum, part = zlib.crc32(part, checksum), file.read(size)
        return checksum

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._requesting(key):
            self._fs.rm_file(self._path(key))
