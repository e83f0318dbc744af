"""Opening HDF5 files, and refusing one that is no such file, leads elsewhere or lacks what it declares."""

import errno
import io
import json
import math
import mmap
import os
import struct
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from offrl.data.columns import as_text
from offrl.data.hdf5.headers import Shortcut
from offrl.data.limits import FREE_BYTES, MAX_EXPANSION
from offrl.errors import DatasetError

HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)
"""What h5py raises for a damaged file."""

_OPEN_FILES = 32
_HEAP = b"GCOL\x01\0\0\0"
_SEARCHED_BYTES = 2**28
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with: git lfs pull",
    b"/annex/": "a git-annex pointer, not the data. Fetch that with: git annex get",
    b"<": "a web page, so the download failed. Download the file again.",
    b"MATLAB 5": "in MATLAB's older format. Save it with -v7.3.",
    b"PK": "a zip archive, such as .npz, .pt or .xlsx. Unpack it, or save the data as HDF5 or CSV.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"\x93NUMPY": "a NumPy array. Load it in Python, and use offrl.Dataset.from_arrays.",
    b"\x80": "a pickle, which could run code. If you trust it, load it and use offrl.Dataset.from_arrays.",
}


class Files:
    """The files behind one dataset. Only the most recently used are held open."""

    def __init__(self) -> None:
        self.touched: dict[Path, None] = {}
        self.allowance = 2**28  # Bytes of small arrays that may still be read in advance.
        self.unbacked_bytes = 0  # Declared by arrays that store next to nothing.
        self._shortcut: Shortcut | None = None
        self._open: dict[Path, h5py.File] = {}
        self._datasets: dict[tuple[Path, bytes], h5py.Dataset] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._datasets.clear()
        if self._shortcut:
            self._shortcut.close()
        for file in self._open.values():
            file.close()

    def note(self, path: Path) -> Path:
        self.touched[path] = None
        return path

    def open(self, path: Path) -> h5py.File:
        known, opener = path in self.touched, _open_memmaps if path.name == "meta.json" else _open
        file: h5py.File = _recall(self._open, self.note(path), lambda: opener(path))
        if not known:
            _check_heaps(path)
        return file

    def shortcut(self, path: Path) -> Shortcut:
        if self._shortcut and self._shortcut.path is not path:
            self._shortcut.close()
            self._shortcut = None
        self._shortcut = self._shortcut or Shortcut(path)
        return self._shortcut

    def dataset(self, path: Path, address: bytes, *, borrowed: bool) -> h5py.Dataset:
        def reopen() -> h5py.Dataset:
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            if borrowed:  # Otherwise HDF5 looks for its sources in the working directory.
                access.set_efile_prefix(os.fsencode(path.parent))
                access.set_virtual_prefix(os.fsencode(path.parent))
            return h5py.Dataset(h5py.h5d.open(self.open(path).id, address, access), readonly=True)

        return _recall(self._datasets, (path, address), reopen)


def _recall(held: dict[Any, Any], key: Any, make: Any) -> Any:
    # HDF5 closes a file when the last reference into it goes.
    held[key] = held.pop(key) if key in held else make()
    if len(held) > _OPEN_FILES:
        del held[next(iter(held))]
    return held[key]


def _check_heaps(path: Path) -> None:
    """HDF5 loops for ever on a heap of strings that has been partly zeroed, as by an interrupted download."""
    if not 0 < path.stat().st_size <= _SEARCHED_BYTES:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(_HEAP[:4])  # Most files have none, and without its zeros the search is quicker.
        start = start if start < 0 else content.find(_HEAP, start)
        while 0 <= start <= len(content) - 16:
            place, end = start + 16, min(len(content), start + struct.unpack_from("<Q", content, start + 8)[0])
            while place + 16 <= end:
                index, size = struct.unpack_from("<H6xQ", content, place)
                if not index and not size:
                    raise DatasetError(f"The file is damaged at byte {place:,}. Copy or write it again.")
                place += 16 + (size + 7) // 8 * 8 if index else size
            start = content.find(_HEAP, start + 16)


def _open(path: Path) -> h5py.File:
    try:
        try:
            return h5py.File(path, "r")
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            return h5py.File(path, "r", locking=False)  # Some network drives have no locks.
    except OSError as error:
        raise DatasetError(_explain(path, error)) from error


def _explain(path: Path, error: OSError) -> str:
    if isinstance(error, BlockingIOError):
        return "Another program has the file open for writing. Wait until it closes the file."
    if "already open for write" in str(error):  # A mark in the file, which outlives its writer as a lock does not.
        return (
            "The file is marked as open for writing, so its writer crashed or is still running in SWMR mode. "
            "Once it has stopped, clear the mark in a copy with: h5clear --status --increment COPY"
        )
    if error.errno:
        return f"The file cannot be opened: {os.strerror(error.errno)}."
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return "The file is empty. Download or write it again."
    if "truncated" in str(error):
        return f"The file is truncated at {path.stat().st_size:,} bytes. Download or copy it again."
    if "signature" not in str(error):
        return f"The file is damaged: {error}. Copy or write it again."
    kind = next((kind for start, kind in _SIGNATURES.items() if head.lstrip().startswith(start)), None)
    return f"The file is {kind}" if kind else "The file is not HDF5. A table's name must end in .csv, .xlsx or such."


def inside_folder(name: str, origin: Path, folder: Path, label: str, *, moved: bool = True) -> Path:
    """The file that ``origin`` refers to. ``moved`` lets an absolute path that is gone mean a neighbour."""
    path = origin.parent / name
    if moved and Path(name).is_absolute() and not path.exists():
        path = origin.parent / path.name
    # A download cache keeps the real files side by side somewhere else, and the dataset is symlinks to them.
    cached = path.parent.resolve().is_relative_to(folder.resolve()) and path.resolve().parent == origin.resolve().parent
    if not (cached or path.resolve().is_relative_to(folder.resolve())):
        raise DatasetError(
            f"{label} refers to {name}, outside the dataset's folder, and is not followed. "
            "Copy the data into the file, or link to a file in the same folder."
        )
    if not path.is_file():
        raise DatasetError(f"{label} refers to {name}, which is missing. Put it back beside {origin.name}.")
    return path


def check_storage(files: Files, handle: Any, settings: Any, label: str, size: int) -> None:
    """A file of a few kilobytes can declare terabytes, in one array or in many."""
    stored = written = handle.get_storage_size()
    if settings.get_layout() == h5py.h5d.CHUNKED:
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


def _open_memmaps(path: Path) -> h5py.File:
    """A folder that tensordict's or TorchRL's ``dumps`` wrote, as an HDF5 file whose arrays are stored externally.

    ``path`` is the folder's ``meta.json``. A buffer gives the rows that were written, oldest first.
    """
    image, folder = io.BytesIO(), path.parent
    with h5py.File(image, "w") as file:
        spans, file.attrs["time_first"] = _written(folder, json.loads(path.read_bytes())["shape"])
        for meta in folder.rglob(path.name):
            for key, entry in json.loads(meta.read_bytes()).items():
                if isinstance(entry, dict) and "dtype" in entry and entry["shape"] and not entry.get("is_nested"):
                    name = (meta.parent.relative_to(folder) / key).as_posix()
                    dtype, (rows, *shape) = np.dtype(str(entry["dtype"]).removeprefix("torch.")), entry["shape"]
                    width, kept = dtype.itemsize * math.prod(shape), spans or [(0, rows)]
                    parts = [(f"{name}.memmap", start * width, count * width) for start, count in kept if count * width]
                    file.create_dataset(name, (sum(count for _, count in kept), *shape), dtype, external=parts or None)
    return h5py.File(image, "r")


def _written(folder: Path, shape: list[int]) -> tuple[list[tuple[int, int]], bool]:
    """A buffer's rows as starts and counts, and whether its axes are time and then environments."""
    if not (storage := folder / "storage_metadata.json").is_file():
        return [], False
    steps = json.loads(storage.read_bytes())["len"]
    writer = json.loads((folder.parent / "writer" / "metadata.json").read_bytes())
    rows = min([writer.get("write_count", steps), *shape[:1]])
    if not shape or steps not in (rows, rows * math.prod(shape[1:2])) or writer["cursor"] > rows:
        raise DatasetError("The order of this buffer's steps is not known. Save them with buffer[:].to_h5(path).")
    return [(writer["cursor"], rows - writer["cursor"]), (0, writer["cursor"])], steps != rows
