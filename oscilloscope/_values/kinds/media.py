"""What images, audio and tables share: each is stored as a file, which is read only when its content is asked for."""

import abc
import base64
import hashlib
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from oscilloscope._values.kinds.array import checked_array
from oscilloscope._values.kinds.contract import Json, Kind, Save, Value
from oscilloscope.arrays import Array, is_ready, to_numpy
from oscilloscope.arrays._types import HostArray

# Of an image's channels or a sound's samples. A 4K screen with an alpha channel fits.
MAX_ENTRIES = 2**25
# How far rounding may take a float past the end of its range.
_SLACK = 1e-4
_FILE = re.compile(r"(?!\.\./)[^/\\\0]+/[0-9a-f]{32}\.[a-z]+")


class _Source(NamedTuple):
    """Where the content of a value that was read back is."""

    folder: Path
    file: str
    shape: tuple[int, ...]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Media(abc.ABC):
    """A dataclass whose first field, its content, is stored as a file. The log holds the other fields.

    Attributes:
        media_type: The type of that file.
    """

    media_type: ClassVar[str]
    _suffix: ClassVar[str]
    _content: ClassVar[str]
    _source: _Source | None = None

    @property
    def path(self) -> Path | None:
        """The file that holds the content, if the value was read from a run."""
        return None if self._source is None else self._source.folder / self._source.file

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the content. To ask reads no file."""
        return self._shape() if self._source is None else self._source.shape

    def to_bytes(self) -> bytes:
        """Returns the value as a file of `media_type`. That of a value read from a run is not decoded.

        Raises OSError if the run's file is missing or damaged.
        """
        if (path := self.path) is None:
            return self._encode()
        content = path.read_bytes()
        if _digest(content) != path.stem:
            raise OSError(f"{path} is damaged: it does not hold what was recorded.")
        return content

    def _read(self) -> Value:
        """Returns the content, and does not keep it."""
        fields = vars(self)
        return fields[self._content] if self._content in fields else self._decode(self.to_bytes(), self.shape)

    def _details(self) -> dict[str, Json]:
        return {key: x for key, x in vars(self).items() if key not in (self._content, "_source")}

    @classmethod
    def _of(cls, **fields: object) -> Self:
        made = object.__new__(cls)
        vars(made).update(fields)
        return made

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != self._content or self._source is None:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return vars(self).setdefault(name, self._read())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return (self.shape, self._details(), self.to_bytes()) == (other.shape, other._details(), other.to_bytes())

    def __repr__(self) -> str:
        details = "".join(f", {key}={x!r}" for key, x in self._details().items() if x is not None)
        return f"<{type(self).__name__} of {'x'.join(map(str, self.shape))}{details}>"

    @abc.abstractmethod
    def _shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _encode(self) -> bytes: ...

    @staticmethod
    @abc.abstractmethod
    def _decode(content: bytes, shape: tuple[int, ...]) -> Value: ...


class MediaKind(Kind):
    """The JSON form has the shape, the other fields, and the file: by its name, or else whole, in base64."""

    host_type: ClassVar[type[Media]]
    tag: ClassVar[str]

    @abc.abstractmethod
    def check_details(self, name: str, shape: tuple[int, ...], /, *args: Value, **details: Value) -> dict[str, Json]:
        """Returns the fields beside the content as plain data, or raises if they or the shape are not of this kind."""

    def size(self, value: Value) -> int:
        return sum(getattr(x.dtype, "itemsize", 4) * math.prod(x.shape) for x in self.arrays(value))

    def encode(self, value: Media) -> Json:
        if value._source is not None:
            return self._described(value, file=value._source.file)
        return self._described(value, base64=base64.b64encode(value.to_bytes()).decode())

    def encode_to_file(self, value: Media, save: Save) -> Json:
        content = value.to_bytes()
        return self._described(value, file=save(_digest(content) + value._suffix, content))

    def _described(self, value: Media, **content: str) -> Json:
        return {self.tag: {**content, "shape": list(value.shape), **value._details()}}

    def decode(self, data: dict[str, Json]) -> Media:
        return self.decode_from_folder(data, "")

    def decode_from_folder(self, data: dict[str, Json], folder: str | os.PathLike[str]) -> Media:
        fields, cls = data[self.tag], self.host_type
        shape = tuple(fields["shape"])
        if not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"{shape} is not a shape.")
        details = self.check_details(self.tag, shape, **fields)
        if "base64" in fields:
            return cls._of(**{cls._content: cls._decode(base64.b64decode(fields["base64"]), shape)}, **details)
        if not _FILE.fullmatch(file := fields["file"]) or not file.endswith(cls._suffix):
            raise ValueError(f"{file!r} is not a file that a run keeps a value in.")
        return cls._of(_source=_Source(Path(folder), file, shape), **details)


def held_array(name: str, content: Value, check: Callable[[str, HostArray], object]) -> Array:
    """Returns pixels or samples as a held array. `check` is given them now, unless that would wait for the device."""
    array = checked_array(name, np.asarray(content) if isinstance(content, list | tuple) else content, MAX_ENTRIES)
    if isinstance(array, str):
        raise TypeError(f"The value of {name!r} holds text where it needs an array.")
    if math.prod(array.shape) and is_ready(array):
        check(f"The value of {name!r}", to_numpy(array))
    return array


def check_range(what: str, array: HostArray, low: float, high: float, advice: str) -> None:
    least, most = float(array.min()), float(array.max())
    if not low - _SLACK <= least <= most <= high + _SLACK:
        found = "NaN" if math.isnan(least) else f"values from {least:g} to {most:g}"
        raise ValueError(f"{what} has {found}, and those of {array.dtype} must lie in [{low:g}, {high:g}]. {advice}")
