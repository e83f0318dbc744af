"""Whether an HDF5 array holds what it declares, in a form that can be read."""

import math
from typing import Any

import h5py
from h5py import h5d

from offrl.data.columns import as_text
from offrl.data.limits import FREE_BYTES, MAX_EXPANSION
from offrl.data.opening import Files
from offrl.errors import DatasetError


def check_storage(files: Files, handle: Any, settings: Any, label: str, size: int) -> None:
    """A file of a few kilobytes can declare terabytes, in one array or in many."""
    stored = written = handle.get_storage_size()
    if settings.get_layout() == h5d.CHUNKED:
        written = handle.get_num_chunks() * math.prod(settings.get_chunk()) * handle.dtype.itemsize
    if size > 2 * written or size > stored * MAX_EXPANSION:
        files.unbacked_bytes += size
    if files.unbacked_bytes > FREE_BYTES:
        raise DatasetError(
            f"{label} declares shape {handle.shape}, or {size:,} bytes, but only {stored:,} bytes are stored. "
            "If it was allocated in advance, resize it to the rows that were written."
        )


def require_filters(settings: Any, label: str) -> None:
    for index in range(settings.get_nfilters()):
        number, _, _, name = settings.get_filter(index)
        if not h5py.h5z.filter_avail(number):
            import hdf5plugin  # noqa: F401  # Registers Blosc, Zstandard and others.

            if not h5py.h5z.filter_avail(number):
                raise DatasetError(
                    f"{label} is compressed with filter {number} ({as_text(name)}), which is not installed. "
                    "Write it again with gzip, Blosc or Zstandard."
                )


def is_raw(handle: Any) -> bool:
    """Whether NumPy can use the stored bytes as they are."""
    return bool(handle.get_type() == h5py.h5t.py_create(handle.dtype, logical=True))
