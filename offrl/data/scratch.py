"""A large table's arrays on the disk while it is read, in files with no name, so that nothing is ever left of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from offrl.data.cache import cache_folder
from offrl.data.cells import Array
from offrl.data.columns import Column
from offrl.errors import DatasetError

FILE_BYTES = 2**27  # The least for a file, since each stays open while it is mapped.


class _Scratch:
    def __init__(self, files: ExitStack) -> None:
        self._file: IO[bytes]
        self._files, self._bytes, self._used = files, np.empty(0, np.uint8), 0

    def mapped(self, column: Column) -> Array:
        if self._used + column.nbytes > len(self._bytes):
            self._files.close()  # The last file now goes when its arrays do.
            cache_folder().mkdir(parents=True, exist_ok=True)  # The system's temporary folder may be in memory.
            self._file, self._used = self._files.enter_context(TemporaryFile(dir=cache_folder())), 0  # noqa: SIM115
            self._file.truncate(max(column.nbytes, FILE_BYTES))
            self._bytes = np.memmap(self._file, np.uint8, "r").view(np.ndarray)
        # Not through the map, where a full disk would kill the process.
        self._file.seek(start := self._used)
        self._file.writelines(np.ascontiguousarray(block).data for block in column.blocks())
        self._file.flush()
        self._used += column.nbytes + -column.nbytes % 64
        return self._bytes[start : start + column.nbytes].view(column.dtype).reshape(column.shape)


_scratch = ContextVar[_Scratch | None]("scratch", default=None)


@contextmanager
def on_disk(wanted: bool) -> Iterator[None]:
    """If ``wanted``, ``loaded`` and ``kept`` give read-only arrays that are mapped from the cache's folder."""
    with ExitStack() as files:
        token = _scratch.set(_Scratch(files) if wanted else None)
        try:
            yield
        finally:
            _scratch.reset(token)


def loaded(column: Column) -> Array:
    if (scratch := _scratch.get()) is None or not (column.is_numeric and column.nbytes):
        return column.load()
    try:
        return scratch.mapped(column)
    except OSError as error:
        raise DatasetError(
            f"Cannot write in {cache_folder()}: {error.strerror}. Set OFFRL_CACHE to unpack large datasets elsewhere."
        ) from error


def kept(array: Array) -> Array:
    """The same values. One that is read-only is mapped already."""
    return loaded(Column.of("", array)) if _scratch.get() and array.flags.writeable else array
