"""Sounds, which are stored as WAV."""

import dataclasses
import io
import math
import wave

import numpy as np
from numpy.typing import DTypeLike

from oscilloscope._values.kinds.contract import Json, Value, check_size
from oscilloscope._values.kinds.media import MAX_ENTRIES, Media, MediaKind, check_range, held_array
from oscilloscope.arrays import Array, is_array, to_numpy
from oscilloscope.arrays._types import HostArray

_FULL_SCALE = 2**15
_MAX_RATE = 10**6


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Audio(Media):
    """A sound. A reporter gets the samples as floats, and `numpy.asarray(audio)` gives them. Its file is a 16-bit WAV.

    Attributes:
        samples: An array of shape (time,) or (time, channels), with 1 or 2 channels. They are floats from -1 to 1,
            or int16.
        rate: The samples a second.
    """

    samples: Array
    rate: int

    media_type = "audio/wav"
    _suffix = ".wav"
    _content = "samples"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        samples = self._read()
        return np.array(to_numpy(samples) if is_array(samples) else samples, dtype)

    def _shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.samples))

    def _encode(self) -> bytes:
        audio, file = AUDIO.to_host(AUDIO.check("audio", self)), io.BytesIO()
        levels = np.rint(audio.samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
        with wave.open(file, "wb") as sound:
            sound.setparams((math.prod(levels.shape[1:]), 2, audio.rate, len(levels), "NONE", ""))
            sound.writeframes(levels.astype(np.int16).tobytes())
        return file.getvalue()

    @staticmethod
    def _decode(content: bytes, shape: tuple[int, ...]) -> HostArray:
        with wave.open(io.BytesIO(content)) as sound:
            levels = np.frombuffer(sound.readframes(shape[0]), np.int16)
        return levels.reshape(shape).astype(np.float32) / _FULL_SCALE


def _check_samples(what: str, samples: HostArray) -> None:
    if samples.dtype.kind == "f":
        check_range(what, samples, -1, 1, "Scale or clip it.")
    elif samples.dtype != np.int16:
        raise TypeError(f"{what} has dtype {samples.dtype}, whose full scale is not known. Give floats or int16.")


class AudioKind(MediaKind):
    host_type = Audio
    tag = "$audio"

    def check(self, name: str, value: Audio) -> Audio:
        samples = held_array(name, value.samples, _check_samples)
        return Audio(samples, **self.check_details(name, tuple(samples.shape), value.rate))

    def check_details(self, name: str, shape: tuple[int, ...], /, rate: Value = None, **_: Value) -> dict[str, Json]:
        if not shape or not shape[0] or shape[1:] not in ((), (1,), (2,)):
            raise ValueError(
                f"The audio {name!r} has the shape {shape}. It must be (time,) or (time, channels), with 1 or 2 "
                "channels, and not empty. Give a batch as a mapping."
            )
        check_size(name, math.prod(shape), MAX_ENTRIES)
        rate = to_numpy(rate).tolist() if is_array(rate) else rate
        if type(rate) not in (int, float) or not 1 <= rate <= _MAX_RATE or rate % 1:
            raise ValueError(f"The rate of {name!r} must be a whole number from 1 to {_MAX_RATE:,}, not {rate!r}.")
        return {"rate": int(rate)}

    def to_host(self, value: Audio) -> Audio:
        samples = to_numpy(value.samples)
        _check_samples("The audio", samples)
        return Audio(samples.astype(np.float32) / (_FULL_SCALE if samples.dtype == np.int16 else 1), value.rate)


AUDIO = AudioKind()
