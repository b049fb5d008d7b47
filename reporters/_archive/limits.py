"""Keeps a small archive from asking for much memory. `save_dict` does not compress, so its own files always pass."""

import math
import zipfile

import numpy as np

from oscilloscope.arrays import Array

_ALWAYS_READ = 64 * 2**20
_MAX_EXPANSION = 100
_ALWAYS_READ_LAYOUT = 2**20
_MAX_HEADER = 2**20


class TooLarge(Exception):
    """Says which limit an archive exceeds."""


def check_sizes(archive: zipfile.ZipFile, file_size: int, layout: str) -> None:
    members = archive.infolist()
    # Only for these two does zipfile stop at the size that a member declares.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise TooLarge("it is compressed in a way whose size cannot be checked")
    total = sum(member.file_size for member in members)
    if total > max(_ALWAYS_READ, _MAX_EXPANSION * file_size):
        raise TooLarge(
            f"its {file_size:,} bytes would expand to {total:,}, and the limit is {_MAX_EXPANSION} times its size or "
            f"{_ALWAYS_READ // 2**20} MiB, whichever is more"
        )
    limit = max(_ALWAYS_READ_LAYOUT, file_size)
    if any(member.filename.startswith(layout) and member.file_size > limit for member in members):
        raise TooLarge(f"the description of its tree would expand beyond the limit of {limit:,} bytes")


def read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Reads an array after checking its header, since NumPy would allocate whatever that claims."""
    npy = np.lib.format
    with archive.open(member) as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream, max_header_size=_MAX_HEADER)
        if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"The header of {member.filename} claims more data than it has.")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False, max_header_size=_MAX_HEADER)
