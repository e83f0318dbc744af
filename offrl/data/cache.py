"""Where large arrays live: mapped from their own file, or unpacked once to a cache."""

import hashlib
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offrl.data.cells import Array
from offrl.data.columns import MEMORY_BYTES, Column
from offrl.errors import DatasetError, OffrlError
from offrl.files import atomic_path

_VERSION = 1

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("OFFRL_CACHE") or Path(home, "offrl"))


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


def _map(path: Path, offset: int, column: Column) -> Array:
    # A plain view, because every index into a np.memmap pays for its subclass.
    return np.memmap(path, column.dtype, "r", offset, column.shape).view(np.ndarray)
