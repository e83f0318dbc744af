"""DuckDB, which scans a table's file and hands over its columns.

Users' text reaches SQL only as a parameter or a quoted name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from offrl.data.cells import Array, Cells, as_word
from offrl.data.limits import memory_bytes
from offrl.data.scratch import kept
from offrl.errors import DatasetError

_FETCHED_CELLS = 2**24
_FIRST_BITS = 18
ROW_BYTES = 50  # The least that a row takes in memory, even when the cells are on the disk.
_MANY_ROWS = 20_000  # Above this, text is fetched as hashes, since a Python string for each cell is slow.


@contextmanager
def database(remedy: str) -> Iterator[Any]:
    import duckdb  # A command that reads no table does not wait for it.

    with TemporaryDirectory(prefix="offrl-") as spill:
        settings: Any = {"autoinstall_known_extensions": False, "temp_directory": spill}
        try:
            with duckdb.connect(config=settings) as connection:
                connection.execute("SET enable_progress_bar = false")
                yield connection
        except RuntimeError as error:
            if isinstance(error.__context__ or error.__cause__, KeyboardInterrupt):  # DuckDB wraps Ctrl-C.
                raise KeyboardInterrupt from None
            raise
        except duckdb.Error as error:
            reason = " ".join(str(error).partition("Possible")[0].partition("LINE 1")[0].split())[:400]
            raise DatasetError(f"The table cannot be read: {reason.rstrip('.')}. {remedy}") from error


def fetch(connection: Any, selected: dict[str, str], texts: set[str], names: dict[str, str]) -> dict[str, Cells]:
    """Columns of ``steps``, several at a time."""
    rows = connection.execute("SELECT count(*) FROM steps").fetchone()[0]
    if (needed := ROW_BYTES * rows) > memory_bytes():
        raise DatasetError(
            f"Its {rows:,} rows need over {needed / 1e9:,.0f} GB of memory to be put in order. Read a share of them: "
            "give a Parquet table and --sample."
        )
    selected = {label: f"coalesce({sql}, '')" if label in texts else sql for label, sql in selected.items()}
    hashed = texts if rows > _MANY_ROWS else set()
    columns, labels, size = {}, list(selected), max(1, _FETCHED_CELLS // max(rows, 1))
    for group in (labels[start : start + size] for start in range(0, len(labels) * bool(rows), size)):
        values = (f"hash({selected[x]}) AS x{x}" if x in hashed else f"{selected[x]} AS x{x}" for x in group)
        arrays = connection.execute(f"SELECT {', '.join(values)} FROM steps").fetchnumpy()
        for label in group:
            if label in hashed:
                query = f"SELECT DISTINCT hash({selected[label]}) AS key, {selected[label]} FROM steps ORDER BY key"
                keys, words = connection.execute(query).fetchnumpy().values()
                codes = _places(keys, arrays.pop(f"x{label}"))
                columns[label] = Cells(names[label], codes, tuple(map(as_word, words)))
            else:
                columns[label] = Cells.of(names[label], _filled(arrays.pop(f"x{label}")))
            columns[label] = replace(columns[label], values=kept(columns[label].values))
    return columns


def _places(keys: Array, hashes: Array) -> Array:
    """Where each hash is among the sorted keys. Its first bits find nearly all, far sooner than a search does."""
    firsts = np.zeros(2**_FIRST_BITS, np.int32)
    firsts[keys >> (64 - _FIRST_BITS)] = np.arange(len(keys))
    places = firsts[(hashes >> (64 - _FIRST_BITS)).view(np.int64)]
    missed = np.flatnonzero(keys[places] != hashes)
    places[missed] = keys.searchsorted(hashes[missed])
    return np.asarray(places)


def _filled(array: Any) -> Any:
    if not np.ma.is_masked(array):
        return np.asarray(array)
    if array.dtype.kind in "fb" or (array.dtype.kind in "iu" and np.abs(array.filled(0)).max() < 2**53):
        return np.where(array.mask, np.float32(np.nan), array.data)
    return np.where(array.mask, None, array.data.astype(object))
