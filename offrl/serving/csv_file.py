"""Batches of columns as one CSV file, in which text stays text."""

import csv
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.cells import FORMULA, NUMBERS, spell
from offrl.files import atomic_path


def write_csv(path: Path, batches: Iterable[Mapping[str, NDArray[Any]]], threads: int) -> None:
    """Spelling a batch's numbers takes longer than making it, so that many ``threads`` do it meanwhile."""
    with (
        atomic_path(path) as scratch,
        scratch.open("w", newline="", encoding="utf-8") as file,
        ThreadPoolExecutor(threads) as pool,
    ):
        pending = deque[Future[Any]]()
        for columns in batches:
            if not pending:  # Arrow would put every name in quotes.
                csv.writer(file, lineterminator="\n").writerow(map(_as_text, columns))
                file.flush()
            pending.append(pool.submit(_lines, columns))
            if len(pending) > threads:
                file.buffer.write(pending.popleft().result())
        for lines in pending:
            file.buffer.write(lines.result())


def _lines(columns: Mapping[str, NDArray[Any]]) -> Any:
    import pyarrow.csv  # Only a table waits for it.

    table, lines = pyarrow.table(list(map(_arrow, columns.values())), names=list(columns)), pyarrow.BufferOutputStream()
    pyarrow.csv.write_csv(table, lines, pyarrow.csv.WriteOptions(include_header=False))
    return lines.getvalue()


def _arrow(column: NDArray[Any]) -> Any:
    """Arrow would write a long id with an exponent, so a table's own numbers are spelt as it had them."""
    import pyarrow

    if column.dtype.kind in "iu" or column.dtype == np.float32:
        return pyarrow.array(column, from_pandas=True)
    cells = pyarrow.array(column, pyarrow.string() if column.dtype == object else None).dictionary_encode()
    words = [
        _as_text(x if isinstance(x, str) else spell(x) if isinstance(x, float) else str(x))
        for x in cells.dictionary.to_pylist()
    ]
    return pyarrow.array([x or None for x in words], pyarrow.string()).take(cells.indices)


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    formula = cell and cell.lstrip().startswith(FORMULA) and not NUMBERS["."].fullmatch(cell)
    return f"'{cell}" if formula else cell or ""
