"""The kinds of value that can be recorded. Each is a module here, and an item of `KINDS`."""

from collections.abc import Mapping

import numpy as np

from oscilloscope._values.kinds.array import ARRAY
from oscilloscope._values.kinds.contract import Json, Kind, Value
from oscilloscope._values.kinds.histogram import HISTOGRAM
from oscilloscope._values.kinds.number import NUMBER
from oscilloscope._values.kinds.text import TEXT

# The first that recognises a value has it. NumPy's strings are text, and its floats are arrays.
KINDS: tuple[Kind, ...] = (TEXT, ARRAY, NUMBER, HISTOGRAM)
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


def encode_value(value: Value) -> Json:
    """Returns a host value, or dicts and lists of them, as data that strict JSON can hold.

    NaN, arrays and histograms become dicts with a key that starts with "$", so a user's own leading "$" is doubled.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, dict):
        return {"$" + key if key.startswith("$") else key: encode_value(child) for key, child in value.items()}
    if isinstance(value, list):
        return [encode_value(child) for child in value]
    return value if (kind := _host_kind(value)) is None else kind.encode(value)


def decode_value(data: Json) -> Value:
    """Undoes `encode_value`. Raises ValueError for what that cannot have returned."""
    try:
        return _decode(data, 0)
    except (TypeError, KeyError, AttributeError, OverflowError, SyntaxError) as error:
        raise ValueError(f"This is not an encoded value: {error!r}.") from error


def _decode(data: Json, depth: int) -> Value:
    if not isinstance(data, list | dict):
        return data
    if depth > _MAX_JSON_DEPTH:
        raise ValueError(f"The data is nested more than {_MAX_JSON_DEPTH} deep.")
    if isinstance(data, list):
        return [_decode(child, depth + 1) for child in data]
    for kind in KINDS:
        if kind.tag in data:
            return kind.decode(data)
    return {key.removeprefix("$"): _decode(child, depth + 1) for key, child in data.items()}


def summarize_value(value: Value) -> Mapping[str, float]:
    """Returns the numbers that stand for a host value in a store that holds only numbers.

    A number or an array of one entry gives `{"": number}`, a vector of up to 128 entries `{"0": ..., "1": ...}`, and a
    histogram its `summary()`. Text and other arrays give none.
    """
    value = value.item() if isinstance(value, np.generic) else value
    return {} if (kind := _host_kind(value)) is None else kind.summarize(value)
