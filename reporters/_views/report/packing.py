"""Packs plain data and arrays into chunks, which the page unpacks only when it draws them. `data.js` is the reader."""

import base64
import hashlib
import zlib
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray


def _fits_float32(values: NDArray[np.float64]) -> bool:
    """Returns whether float32 keeps the digits that are shown, and the differences between the values."""
    if not (known := values[~np.isnan(values)]).size:
        return True
    with np.errstate(over="ignore", under="ignore"):
        errors = np.abs(known.astype(np.float32) - known)
    # Six digits are shown, or all those of a whole number, as any large one would become.
    allowed = np.where(np.abs(known) < 1e6, 1e-7 * np.abs(known), 0)
    return bool((errors <= allowed).all() and errors.max() <= 1e-5 * (np.ptp(known) or np.inf))


def _encoded(array: NDArray[Any]) -> tuple[str, float, bytes]:
    """Returns the type, the first value and the bytes of an array. Whole numbers are stored as differences."""
    values = np.asarray(array, dtype=np.float64).reshape(-1)
    differences = np.diff(values, prepend=values[:1])
    if values.size and ((values == np.rint(values)) & (np.abs(differences) < 2**31)).all():
        first, stored = float(values[0]), differences.astype("<i4")
    else:
        first, stored = 0.0, values.astype("<f4" if _fits_float32(values) else "<f8")
    # With the first bytes of all values together, then the second, it compresses far better.
    return stored.dtype.str[1:], first, stored.view(np.uint8).reshape(-1, stored.itemsize).T.tobytes()


def packed(data: object) -> bytes:
    """Returns the size of a JSON text, that text and the bytes of the arrays in it, compressed."""
    arrays = bytearray()

    def place(array: NDArray[Any]) -> object:
        kind, first, content = _encoded(array)
        arrays.extend(content)
        return {"$array": [kind, first, len(arrays) - len(content), array.size]}

    text = orjson.dumps(data, default=place)
    return zlib.compress(len(text).to_bytes(4, "little") + text + arrays, 4)


class Chunks:
    """Writes chunks into the page as they come. Equal ones are written once."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ids: dict[bytes, str] = {}

    def add(self, content: bytes, name: str | None = None) -> str:
        """Returns the id of the element that holds `content` in base64."""
        if (digest := hashlib.sha256(content).digest()) not in self._ids or name:
            self._ids[digest] = name = name or f"chunk-{len(self._ids)}"
            self._file.write(
                b'<script type="text/plain" id="%b">%b</script>\n' % (name.encode(), base64.b64encode(content))
            )
        return self._ids[digest]


class Budget:
    """Shares out bytes by weight. What one takes less, the later ones may take more."""

    def __init__(self, size: float, weight: float) -> None:
        self.left, self._weight = size, weight

    def share(self, weight: float) -> float:
        """Returns the share of the next one, which is then no longer counted."""
        share = max(0.0, self.left) * weight / max(self._weight, weight)
        self._weight -= weight
        return share

    def spend(self, size: int) -> None:
        self.left -= size
