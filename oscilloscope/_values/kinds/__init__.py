"""The kinds of value that can be recorded. Each is a module here, and an item of `KINDS`."""

import os
from collections.abc import Mapping

import numpy as np

from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.audio import AUDIO
from oscilloscope._values.kinds.contract import Json, Kind, Save, Value
from oscilloscope._values.kinds.histogram import HISTOGRAM
from oscilloscope._values.kinds.image import IMAGE
from oscilloscope._values.kinds.number import NUMBER
from oscilloscope._values.kinds.table import TABLE
from oscilloscope._values.kinds.text import TEXT

# The first that recognises a value has it. NumPy's strings are text, and its floats are arrays.
KINDS: tuple[Kind, ...] = (TEXT, ARRAY, NUMBER, HISTOGRAM, IMAGE, TABLE, AUDIO)
# Far above what can be recorded.
_MAX_JSON_DEPTH = 100


def kind_of(value: object) -> Kind | None:
    for kind in KINDS:
        if kind.recognizes(value):
            return kind
    return None


def _host_kind(value: object) -> Kind | None:
    for kind in KINDS:
        if isinstance(value, kind.host_type):
            return kind
    return None


def encode_value(value: Value, *, save: Save | None = None) -> Json:
    """Returns a host value, or dicts and lists of them, as data that strict JSON can hold.

    NaN, arrays and histograms become dicts with a key that starts with "$", so a user's own leading "$" is doubled.

    An image, audio or a table holds its file in base64, or names it if it was read from a run. With `save`, that
    function is given the name and the content of each file, and returns the path to note, as "folder/name".
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: encode_value(child, save=save) for key, child in value.items()}
    if isinstance(value, list):
        return [encode_value(child, save=save) for child in value]
    if (kind := _host_kind(value)) is None:
        return value
    return kind.encode(value) if save is None else kind.encode_to_file(value, save)


def decode_value(data: Json, *, folder: str | os.PathLike[str] | None = None) -> Value:
    """Undoes `encode_value`. Raises ValueError for what that cannot have returned. Files' paths start at `folder`."""
    try:
        return _decode(data, 0, folder)
    except (TypeError, KeyError, AttributeError, OverflowError, SyntaxError, OSError) as error:
        raise ValueError(f"This is not an encoded value: {error!r}.") from error


def _decode(data: Json, depth: int, folder: str | os.PathLike[str] | None) -> Value:
    if not isinstance(data, list | dict):
        return data
    if depth > _MAX_JSON_DEPTH:
        raise ValueError(f"The data is nested more than {_MAX_JSON_DEPTH} deep.")
    if isinstance(data, list):
        return [_decode(child, depth + 1, folder) for child in data]
    for kind in KINDS:
        if kind.tag in data:
            return kind.decode(data) if folder is None else kind.decode_from_folder(data, folder)
    return {key.removeprefix("$"): _decode(child, depth + 1, folder) for key, child in data.items()}


def summarize_value(value: Value) -> Mapping[str, float]:
    """Returns the numbers that stand for a host value in a store that holds only numbers.

    A number or an array of one entry gives `{"": number}`, a vector of up to 128 entries `{"0": ..., "1": ...}`, and a
    histogram its `summary()`. Anything else gives none.
    """
    value = value.item() if isinstance(value, np.generic) else value
    return {} if (kind := _host_kind(value)) is None else kind.summarize(value)
