"""Where large arrays live: mapped from their own file, unpacked once to a cache, or in files that go when they do."""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from weakref import finalize

import numpy as np

from offrl.data.cells import Array
from offrl.data.columns import MEMORY_BYTES, Column, concatenate
from offrl.errors import DatasetError, OffrlError
from offrl.files import atomic_path

_VERSION = 1
_SCRATCH_BYTES = 2**28  # The least for a file, since each stays open while it is mapped.

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("OFFRL_CACHE") or Path(home, "offrl"))


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """The cache's folder, which unlike the system's temporary one is seldom in memory."""
    try:
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise DatasetError(
            f"Cannot write in {folder}: {error.strerror}. Set OFFRL_CACHE to unpack large datasets somewhere else."
        ) from error


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Cache:
    """The arrays unpacked from some files, read with some options."""

    files: list[Path]
    options: object

    def mapped(self, label: object, column: Column) -> Array:
        """The column as an array on disk. Its rows are read, and so checked, unless the cache already has them."""
        if column.location and column.location[1] % column.dtype.itemsize == 0:
            if column.dtype.kind == "f":  # Only floats can hold what no spec allows.
                for _ in column.blocks():
                    pass
            return _map(*column.location, column)
        states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(Path.stat, self.files)]
        state = _digest(_VERSION, states)
        name = _digest(self.options, label, column.shape, column.dtype)
        path = cache_folder() / _digest(self.files) / f"{state}-{name}.bin"
        if not path.is_file() or path.stat().st_size != column.nbytes:
            self._unpack(column, path, state)
        return _map(path, 0, column)

    def _unpack(self, column: Column, path: Path, state: str) -> None:
        if column.nbytes > MEMORY_BYTES // 8:
            logger.info("Unpacking %s (%.1f GB) to %s, once.", column.name, column.nbytes / 1e9, path.parent)
        try:
            with atomic_path(path) as scratch, scratch.open("wb") as file:
                for old in path.parent.glob("*.bin"):
                    if state not in old.name:  # Unpacked before the source changed.
                        old.unlink(missing_ok=True)
                if column.nbytes > (free := shutil.disk_usage(path.parent).free):
                    raise OSError(f"it needs {column.nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
                for block in column.blocks():
                    file.write(np.ascontiguousarray(block).data)
        except DatasetError:
            raise
        except OffrlError as error:
            raise DatasetError(f"{error} Set OFFRL_CACHE to unpack large datasets somewhere else.") from error


class Scratch:
    """Arrays in files with no name, so that nothing is left of them however the process ends."""

    def __init__(self) -> None:
        self._file: IO[bytes]
        self._bytes, self._used = np.empty(0, np.uint8), 0

    def mapped(self, column: Column) -> Array:
        if not (column.is_numeric and column.nbytes):
            return column.load()
        with scratch_folder() as folder:
            if self._used + column.nbytes > len(self._bytes):
                self._file, self._used = TemporaryFile(dir=folder), 0  # noqa: SIM115
                finalize(self, self._file.close)
                self._file.truncate(max(column.nbytes, _SCRATCH_BYTES))
                self._bytes = np.memmap(self._file, np.uint8, "r").view(np.ndarray)
            # Not through the map, where a full disk would kill the process.
            self._file.seek(start := self._used)
            self._file.writelines(np.ascontiguousarray(block).data for block in column.blocks())
            self._file.flush()
        self._used += column.nbytes + -column.nbytes % 64
        return self._bytes[start : start + column.nbytes].view(column.dtype).reshape(column.shape)

    def kept(self, array: Array) -> Array:
        return self.mapped(Column.of("", array))

    def joined(self, arrays: Sequence[Array]) -> Array:
        if any(array.dtype.kind not in "biuf" for array in arrays):
            return np.concatenate(arrays)
        return self.mapped(concatenate([Column.of("", array) for array in arrays]))


def _map(path: Path, offset: int, column: Column) -> Array:
    # A plain view, because every index into a np.memmap pays for its subclass.
    return np.memmap(path, column.dtype, "r", offset, column.shape).view(np.ndarray)
