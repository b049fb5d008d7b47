"""Converts params and event details to data that JSON can hold."""

import collections
import datetime
import enum
import functools
import inspect
import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Set, ValuesView
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from oscilloscope._util.checks import MAX_NAME_LENGTH
from oscilloscope._util.classes import is_a
from oscilloscope._util.logging import logging
from oscilloscope._values.config_fields import Fields, Setting, declared_fields, public_attributes, read_item
from oscilloscope._values.kinds.contract import MAX_DEPTH, MAX_SIZE
from oscilloscope.arrays._inspect import is_traced
from oscilloscope.arrays._transfer import to_numpy
from oscilloscope.arrays._types import Array
from oscilloscope.arrays.backends._objects import is_framework_dtype
from oscilloscope.arrays.backends._registry import backend_of, is_array
from oscilloscope.arrays.backends._wrappers import unwrap

# Dicts, lists, strings, numbers, booleans and None.
Json: TypeAlias = Any

# An arbitrary object may lead to all of the program's memory, so its attributes are followed only this far.
_MAX_OBJECT_DEPTH = 3
_MAX_DESCRIPTION = 1000
_MAX_NOTES_SHOWN = 5
_UNREADABLE = "<unreadable: "
# Whoever puts a client in a config does not mean to publish the credentials inside it.
SECRET_NAME = re.compile(
    r"(?i)(password|passwd|secret|credentials?|(api|access|secret|private)_?key|(^|auth_?|access_?|api_?)token)$"
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+|,? ?\b0x[0-9a-fA-F]{9,16}(?=>)")


class Plain(dict[str, Json]):
    """Converted params or details, which remember the stores they have reached."""

    def __init__(self, *args: Mapping[str, Json]) -> None:
        super().__init__(*args)
        self._receivers: list[int] = []

    def claim(self, receiver: object) -> bool:
        """Returns False if this has reached `receiver` already, by another route."""
        first = id(receiver) not in self._receivers
        self._receivers.append(id(receiver))
        return first


def plain_data(config: Setting) -> dict[str, Json]:
    """Returns a deep copy of a config as dicts, lists, strings, numbers, booleans and None.

    It takes mappings, dataclasses, namespaces, absl's `FLAGS`, the configs of OmegaConf, ml_collections, pydantic and
    attrs, objects with `to_dict()`, and any other object that has attributes. Nothing inside is refused: tuples, sets
    and arrays become lists; functions, classes, enums and dtypes their names; other objects their attributes or their
    text, without memory addresses. One warning says what had to be shortened, renamed or left out.
    """
    converter = _Converter()
    converted = converter.convert(_as_record(config), ())
    if isinstance(converted, str) and converted.startswith(_UNREADABLE) and converter.notes:
        converted = {"config": converted}
    if not isinstance(converted, dict):
        raise TypeError(f"Expected a mapping or an object with settings, not a {type(config).__name__}.")
    if notes := converter.notes:
        more = f"; and {len(notes) - _MAX_NOTES_SHOWN:,} more" if len(notes) > _MAX_NOTES_SHOWN else ""
        logging.warning("Some settings are not stored as they are: %s%s.", "; ".join(notes[:_MAX_NOTES_SHOWN]), more)
    return converted


def as_plain(config: Setting) -> Plain:
    return config if type(config) is Plain else Plain(plain_data({} if config is None else config))


class _Record:
    def __init__(self, fields: Fields) -> None:
        self.fields = fields


def _as_record(config: Setting) -> Setting:
    """Marks a whole config to be read by its attributes even where, as one setting, it would be a list or a name."""
    if isinstance(config, tuple) and hasattr(config, "_asdict"):
        return config._asdict()
    if not isinstance(config, type) and (declared_fields(config) is not None or hasattr(config, "to_dict")):
        return config
    if isinstance(config, Collection | os.PathLike | enum.Enum) or inspect.isroutine(config):
        return config
    fields = public_attributes(config)
    return _Record(fields) if fields and not isinstance(config, int | float) else config


def _name_of(item: Setting) -> str:
    """Returns the name under which a function or a class is imported."""
    module, name = getattr(item, "__module__", None), getattr(item, "__qualname__", None) or item.__name__
    return name if module in (None, "builtins", "__main__", "__mp_main__") else f"{module}.{name}"


def _is_dtype(item: type) -> bool:
    return isinstance(getattr(item, "dtype", None), np.dtype) or (item in np.sctypeDict.values())


class _Converter:
    """One conversion. `notes` says what it could not keep as it was."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._ancestors: set[int] = set()
        self._budget = 2 * MAX_SIZE
        self._object_depth = 0

    def _note(self, path: tuple[str, ...], what: str) -> None:
        self.notes.append(f"{'/'.join(path)[:80]!r} {what}")

    def _left_out(self, path: tuple[str, ...], why: str) -> str:
        self._note(path, f"is left out ({why})")
        return f"<{why}>"

    def convert(self, item: Setting, path: tuple[str, ...]) -> Json:
        self._budget -= 1
        if item is None or type(item) in (bool, float):
            return item
        if id(item) in self._ancestors:
            return self._left_out(path, "contains itself")
        self._ancestors.add(id(item))
        try:
            return self._converted(item, path)
        except Exception as error:
            return self._unreadable(path, error)
        finally:
            self._ancestors.remove(id(item))

    def _unreadable(self, path: tuple[str, ...], error: Exception) -> str:
        self._note(path, f"could not be read ({error!r:.200})")
        return f"{_UNREADABLE}{type(error).__name__}>"

    def _converted(self, item: Setting, path: tuple[str, ...]) -> Json:
        if isinstance(item, enum.Enum | np.dtype) or is_framework_dtype(item):
            return item.name
        if isinstance(item, str):
            return self._text(item, path, MAX_SIZE)
        if isinstance(item, int):
            # JSON's readers stop at 64 bits, and Python's decimal digits at 4,300.
            fits, bits = -(2**63) <= item < 2**64, item.bit_length()
            return int(item) if fits else self._text(str(int(item)) if bits < 10_000 else hex(item), path, MAX_SIZE)
        if isinstance(item, float):
            return float(item)
        if isinstance(item, type):
            return np.dtype(item).name if _is_dtype(item) else _name_of(item)
        if is_array(item):
            return self._array(unwrap(item), path)
        if (fields := item.fields if type(item) is _Record else declared_fields(item)) is not None:
            return self._mapping(fields, path)
        if callable(getattr(item, "to_dict", None)):
            return self.convert(item.to_dict(), path)
        if isinstance(item, list | tuple | collections.deque | ValuesView):
            return self._list(item, path)
        if is_a(item, "omegaconf", "Container"):
            return self._list([read_item(item, index) for index in range(len(item))], path)
        if isinstance(item, Set):  # Its own order differs from process to process.
            members = self._list(item, path)
            if isinstance(members, list):
                members.sort(key=lambda x: (0, x) if isinstance(x, int | float) and x == x else (1, repr(x)))
            return members
        return self._other(item, path)

    def _other(self, item: Setting, path: tuple[str, ...]) -> Json:
        if isinstance(item, os.PathLike):
            return self.convert(os.fsdecode(item), path)
        if isinstance(item, datetime.date | datetime.time):
            return item.isoformat()
        if isinstance(item, Future):
            return self.convert(item.result(), path) if item.done() else self._left_out(path, "not computed yet")
        if is_a(item, "absl.flags", "FlagHolder"):
            return self.convert(item.value, path)
        if is_a(item, "ml_collections", "FieldReference"):
            return self.convert(item.get(), path)
        if isinstance(item, functools.partial):
            call = {"function": item.func} | ({"args": item.args} if item.args else {})
            return self.convert(call | {"keywords": item.keywords} if item.keywords else call, path)
        if inspect.ismodule(item) or (callable(item) and isinstance(getattr(item, "__name__", None), str)):
            return self._text(_name_of(item), path, _MAX_DESCRIPTION)
        return self._object(item, path)

    def _object(self, item: Setting, path: tuple[str, ...]) -> Json:
        """Converts an object of no known type: by its `get_config()`, else by its own text, else by its attributes."""
        cls = type(item)
        fields = None
        if callable(getattr(cls, "get_config", None)):
            try:
                fields = declared_fields(item.get_config())
            except NotImplementedError:  # Keras's base classes leave it to their subclasses.
                fields = None
        if fields is None:
            if cls.__str__ is not object.__str__ or cls.__repr__ is not object.__repr__:  # type: ignore[comparison-overlap]
                text = _ADDRESS.sub("", str(item)).replace(str(id(item)), "")
                return self._text(text, path, _MAX_DESCRIPTION)
            fields = [
                (name, (lambda: "***") if SECRET_NAME.search(name) else read) for name, read in public_attributes(item)
            ]
        if not fields:
            return _name_of(cls)
        if self._object_depth >= _MAX_OBJECT_DEPTH:
            self._note(path, "is stored without its attributes")
            return _name_of(cls)
        self._object_depth += 1
        try:
            return self._mapping([("class", lambda: cls), *fields], path)
        finally:
            self._object_depth -= 1

    def _text(self, text: str, path: tuple[str, ...], limit: int) -> str:
        text = str.__str__(text)
        if not text.isascii() and (valid := text.encode(errors="backslashreplace").decode()) != text:
            self._note(path, "has lone surrogates, which are written as escapes")
            text = valid
        if len(text) > limit:
            self._note(path, f"is shortened from {len(text):,} characters")
            import hashlib  # Loading OpenSSL would be a tenth of the import time.

            text = f"{text[: limit - 12]}... {hashlib.sha256(text.encode()).hexdigest()[:8]}"
        return text

    def _array(self, array: Array, path: tuple[str, ...]) -> Json:
        if is_traced(array):
            return self._left_out(path, "traced")
        shape = tuple(array.shape)
        size = math.prod(max(1, length) for length in shape)
        if shape and (size > min(self._budget, MAX_SIZE) or len(path) + len(shape) > MAX_DEPTH):
            return self._left_out(path, f"{array.dtype.name} array of shape {shape}")
        if backend := backend_of(array):
            array = backend.decode(array)
        array = array if isinstance(array, np.ndarray) else to_numpy(array)
        if array.dtype.kind in "Mm":
            array = array.astype(str)
        elif array.dtype.kind in "fc" and array.dtype.char in "gG":  # Python has no number as long.
            array = array.astype(float if array.dtype.kind == "f" else complex)
        if array.dtype.kind in "biuf":
            self._budget -= array.size
            return array.tolist()
        return self.convert(array.tolist(), path)

    def _over_limit(self, path: tuple[str, ...], size: int) -> str | None:
        """Returns the text that stands for a container that is past the limits, or None."""
        if size and len(path) >= MAX_DEPTH:
            return self._left_out(path, f"nested more than {MAX_DEPTH} deep")
        if path and size > max(0, min(self._budget, MAX_SIZE)):
            return self._left_out(path, f"{size:,} entries, too many")
        return None

    def _list(self, items: Collection[Setting], path: tuple[str, ...]) -> Json:
        return self._over_limit(path, len(items)) or [self.convert(x, (*path, str(i))) for i, x in enumerate(items)]

    def _mapping(self, fields: Fields, path: tuple[str, ...]) -> Json:
        if (instead := self._over_limit(path, len(fields))) is not None:
            return instead
        converted = {}
        for name, (_, read) in zip(self._names([key for key, _ in fields], path), fields, strict=True):
            try:
                converted[name] = self.convert(read(), (*path, name))
            except Exception as error:
                converted[name] = self._unreadable((*path, name), error)
        # Keras marks the objects that its layers share with their addresses.
        if "registered_name" in converted:
            converted.pop("shared_object_id", None)
        return converted

    def _names(self, keys: list[object], path: tuple[str, ...]) -> Iterable[str]:
        """Yields a distinct name for each key."""
        names = [self._name(key, path) for key in keys]
        given, taken = set(names), set()
        numbers = itertools.count(2)
        for name in names:
            if name in taken:
                spelled = name
                while name in given:
                    name = f"{spelled[: MAX_NAME_LENGTH - 12]} ({next(numbers)})"
                self._note((*path, spelled), f"is the spelling of two keys, so the later is renamed {name[:80]!r}")
            taken.add(name)
            yield name

    def _name(self, key: object, path: tuple[str, ...]) -> str:
        if not isinstance(key, str):
            small = isinstance(key, int) and key.bit_length() <= 64
            key = str(key if small else self.convert(key, path[: MAX_DEPTH - 1]))
        if not key:
            self._note(path, "has an empty key, which is named '(empty)'")
        return self._text(key, (*path, key), MAX_NAME_LENGTH) or "(empty)"
