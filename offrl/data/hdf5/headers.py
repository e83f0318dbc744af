"""A shortcut to small, plain arrays, for files that hold many thousands of them.

HDF5 takes far longer to open such an array than to read it. Its header (version 1 in the HDF5 file format
specification) says in a few bytes where the values lie. Any other header is left to HDF5.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offrl.data.cells import Array

_SPACE, _TYPE, _LAYOUT = 1, 3, 8
_HARMLESS = (0, 4, 5, 12, 18)  # Padding, fill values, attributes and the time of writing.
_SHARED = 2
_HEADER_BYTES = 1024


class Plain(NamedTuple):
    shape: tuple[int, ...]
    encoded_type: bytes
    content: bytes


class Shortcut:
    """Learns each type from an array that HDF5 has read, and only if both find the same bytes."""

    def __init__(self, path: Path) -> None:
        self.path, self._file, self._size = path, path.open("rb"), path.stat().st_size
        self._dtypes: dict[bytes, np.dtype[Any]] = {}

    def close(self) -> None:
        self._file.close()

    def read(self, address: int, limit: int) -> Array | None:
        """The array whose header is at that address, if it is plain, of a known type and within ``limit`` bytes."""
        plain = self._parse(address, limit)
        if plain is None or (dtype := self._dtypes.get(plain.encoded_type)) is None:
            return None
        fits = math.prod(plain.shape) * dtype.itemsize == len(plain.content)
        return np.ndarray(plain.shape, dtype, bytearray(plain.content)) if fits else None

    def learn(self, address: int, array: Array) -> None:
        plain = self._parse(address, array.nbytes)
        if plain and plain.shape == array.shape and plain.content == array.tobytes():
            self._dtypes[plain.encoded_type] = array.dtype

    def _bytes(self, start: int, count: int) -> bytes:
        self._file.seek(min(start, self._size))
        return self._file.read(count)

    def _parse(self, address: int, limit: int) -> Plain | None:
        header, messages, place = self._bytes(address, _HEADER_BYTES), {}, 16
        try:
            version, size = struct.unpack_from("<B7xI", header)
            while version == 1 and place < 16 + size:
                kind, length, flags = struct.unpack_from("<HHB", header, place)
                if kind not in _HARMLESS:
                    messages[None if flags & _SHARED else kind] = header[place + 8 : place + 8 + length]
                place += 8 + length
            if messages.keys() != {_SPACE, _TYPE, _LAYOUT}:
                return None
            space_version, rank = struct.unpack_from("BB", messages[_SPACE])
            shape = struct.unpack_from(f"<{rank}Q", messages[_SPACE], 8)
            layout_version, layout, start, count = struct.unpack_from("<BBQQ", messages[_LAYOUT])
        except struct.error:
            return None
        if (space_version, layout_version, layout) != (1, 3, 1) or not 0 < count <= min(limit, self._size - start):
            return None
        return Plain(shape, messages[_TYPE], self._bytes(start, count))
