"""Images, which are stored as PNG."""

import dataclasses
import functools
import io
import math
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from oscilloscope._util.checks import as_text
from oscilloscope._util.classes import is_a
from oscilloscope._values.kinds.contract import Json, Value, check_size
from oscilloscope._values.kinds.media import MAX_ENTRIES, Media, MediaKind, check_range, held_array
from oscilloscope.arrays import Array, to_numpy
from oscilloscope.arrays._types import HostArray

MAX_BATCH = 1024
_CHANNELS = (1, 3, 4)
_GAP = 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Image(Media):
    """A picture, or a batch of them. A reporter gets the pixels as bytes, and `numpy.asarray(image)` gives them.

    Its file is a PNG, in which a batch is a grid.

    Attributes:
        pixels: An array of shape (height, width), (height, width, channels) or (batch, height, width, channels), with
            1, 3 or 4 channels: grey, RGB or RGBA. Floats run from 0 to 1, and integers from 0 to 255. It may also be a
            PIL image or a matplotlib figure, or a list of pictures of one size.
        caption: A text, or for a batch a list with one for each picture.
    """

    pixels: Array
    caption: str | Sequence[str] | None = None

    media_type = "image/png"
    _suffix = ".png"
    _content = "pixels"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(to_numpy(_as_array("image", self._read())), dtype)

    def _repr_png_(self) -> bytes:
        """Shows it in a notebook."""
        return self.to_bytes()

    def _shape(self) -> tuple[int, ...]:
        return tuple(np.shape(_as_array("image", self.pixels)))

    def _encode(self) -> bytes:
        pixels = IMAGE.to_host(IMAGE.check("image", self)).pixels
        if pixels.ndim == 4:
            size, places = _grid(pixels.shape)
            batch, pixels = pixels, np.full(size, 255, np.uint8)
            for place, picture in zip(places, batch, strict=True):
                pixels[place] = picture
        file = io.BytesIO()
        _pillow().fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "PNG")
        return file.getvalue()

    @staticmethod
    def _decode(content: bytes, shape: tuple[int, ...]) -> HostArray:
        pixels = np.array(_pillow().open(io.BytesIO(content), formats=["PNG"]))
        return (np.stack([pixels[place] for place in _grid(shape)[1]]) if len(shape) == 4 else pixels).reshape(shape)


@functools.cache
def _pillow() -> ModuleType:
    import PIL.Image

    PIL.Image.preinit()
    return PIL.Image


def _grid(shape: tuple[int, ...]) -> tuple[tuple[int, ...], Iterator[tuple[slice, slice]]]:
    """Returns the shape of the grid for a batch, and the place of each picture in it."""
    count, height, width, channels = shape
    columns = math.isqrt(count - 1) + 1
    down, across = height + _GAP, width + _GAP
    corners = ((index // columns * down, index % columns * across) for index in range(count))
    size = (math.ceil(count / columns) * down - _GAP, columns * across - _GAP, channels)
    return size, ((slice(top, top + height), slice(left, left + width)) for top, left in corners)


def _is_picture(x: object) -> bool:
    return is_a(x, "PIL.Image", "Image") or is_a(x, "matplotlib.figure", "Figure")


def _is_list_of_pictures(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and (isinstance(x[0], Image) or _is_picture(x[0]))


def _is_list_of_arrays(x: object) -> bool:
    return isinstance(x, list | tuple) and bool(x) and len(getattr(x[0], "shape", ())) >= 2


def _as_image(value: Value) -> Image:
    """Returns an `Image` as it is, and any other picture or list of pictures as one."""
    if isinstance(value, Image):
        return value
    captions = [x.caption if isinstance(x, Image) else None for x in value] if isinstance(value, list | tuple) else []
    return Image(value, ["" if x is None else x for x in captions] if any(x is not None for x in captions) else None)  # type: ignore[misc]


def _as_array(name: str, pixels: Value) -> Array:
    """Returns the pixels of a PIL image, a figure or a list of pictures, and anything else as it is."""
    if _is_list_of_pictures(pixels) or _is_list_of_arrays(pixels):
        batch = [np.atleast_3d(to_numpy(_as_array(name, x.pixels if isinstance(x, Image) else x))) for x in pixels]
        if len(forms := {f"{x.shape} {x.dtype}" for x in batch}) > 1:
            raise ValueError(f"The pictures in {name!r} differ in size or mode: {sorted(forms)}. Use a mapping.")
        return np.stack(batch)
    if is_a(pixels, "matplotlib.figure", "Figure"):  # It is drawn now, since no other thread may touch it.
        file = io.BytesIO()
        pixels.savefig(file, format="png", pil_kwargs={"compress_level": 0})
        pixels = _pillow().open(file)
    if not _is_picture(pixels):
        return pixels
    if pixels.has_transparency_data:
        return np.asarray(pixels.convert("RGBA"))
    return np.asarray(pixels if pixels.getbands() in (("1",), ("L",), ("I",), ("F",)) else pixels.convert("RGB"))


def _check_pixels(what: str, pixels: HostArray) -> None:
    if pixels.dtype not in (np.uint8, np.bool_):
        high = 1 if pixels.dtype.kind == "f" else 255
        check_range(what, pixels, 0, high, "Scale or clip it, or give bytes as uint8.")


def _check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) == 3 and shape[2] not in _CHANNELS:
        raise ValueError(
            f"The shape {shape} of the image {name!r} is ambiguous. For a batch of grey pictures give x[..., None]; "
            "if the channels come first, move them to the end."
        )
    if not 2 <= len(shape) <= 4 or 0 in shape or (len(shape) == 4 and shape[3] not in _CHANNELS):
        raise ValueError(
            f"The image {name!r} has the shape {shape}. It must be (height, width), (height, width, channels) or "
            "(batch, height, width, channels), with 1, 3 or 4 channels, and not empty."
        )
    check_size(name, math.prod(shape), MAX_ENTRIES)
    if len(shape) == 4 and shape[0] > MAX_BATCH:
        raise ValueError(f"The value of {name!r} has {shape[0]:,} pictures, and the limit is {MAX_BATCH:,}.")


class ImageKind(MediaKind):
    host_type = Image
    tag = "$image"

    def recognizes(self, value: object) -> bool:
        return isinstance(value, Image) or _is_picture(value) or _is_list_of_pictures(value)

    def check(self, name: str, value: Value) -> Image:
        _pillow()  # An import on the writer's thread could hang a process that is forked meanwhile.
        image = _as_image(value)
        pixels = held_array(name, _as_array(name, image.pixels), _check_pixels)
        return Image(pixels, **self.check_details(name, tuple(pixels.shape), image.caption))

    def check_details(self, name: str, shape: tuple[int, ...], /, caption: Value = None, **_: Value) -> dict[str, Json]:
        _check_shape(name, shape)
        caption = caption.tolist() if isinstance(caption, np.ndarray) else caption
        is_list = isinstance(caption, list | tuple) and len(shape) == 4 and len(caption) == shape[0]
        texts = list(caption) if is_list else [] if caption is None else [caption]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"The caption of {name!r} must be a string, or a list with one for each of a batch.")
        check_size(name, sum(map(len, texts)))
        texts = [as_text(text, f"The caption of {name!r}") for text in texts]
        return {"caption": texts if is_list else next(iter(texts), None)}

    def to_host(self, value: Image) -> Image:
        pixels = to_numpy(value.pixels)
        _check_pixels("The image", pixels)
        if pixels.dtype.kind in "fb":
            pixels = np.rint(pixels.astype(np.float32) * 255)
        return Image(pixels.astype(np.uint8), value.caption)


IMAGE = ImageKind()
