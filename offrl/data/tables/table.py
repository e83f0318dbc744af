"""A table with its cells read, whatever it came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from offrl.data.cells import Cells
from offrl.data.columns import index_levels
from offrl.data.limits import MAX_COLUMNS
from offrl.data.store import Indices
from offrl.errors import DatasetError

_TOTAL = re.compile(r"(?i)((grand|sub)\s?)?(totals?|sum|summe|gesamt|totale|totaal):?")


class NoRowsError(DatasetError):
    """A table has only its header."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    layout: str
    columns: Mapping[str, Cells]
    repeated: frozenset[str] = frozenset()  # Names that several columns have. Only the first of each is here.
    doubtful_marks: str = ","  # Those that could set off decimals or thousands, if no number tells.
    point_example: tuple[str, str] | None = None  # A mark that the numbers were read with, and one that shows it.
    rows: Indices | None = None  # Where they are in the file, if it has others too.
    before: int = 0  # Then, the rows of the log's earlier files.
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @classmethod
    def of(cls, layout: str, columns: list[Cells], *, whole: bool = True, **facts: Any) -> "Table":
        """Only a ``whole`` table may end in a row of totals."""
        check_width(len(columns))
        if not columns or not len(columns[0]):
            raise NoRowsError("There are no transitions: the table has 0 rows.")
        if whole and (word := _total(columns)):
            facts["warnings"] = (f"The last row is left out, since it says {word!r} and so is not a decision.",)
            columns = [cells.take(slice(-1)) for cells in columns]
        named: dict[str, Cells] = {}
        repeated = frozenset(cells.name for cells in columns if named.setdefault(cells.name, cells) is not cells)
        return cls(layout=layout, columns=named, repeated=repeated, **facts)


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DatasetError(f"There are {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")


def read_frame(frame: Any) -> Table:
    """A pandas or Polars frame. The named levels of a pandas index are columns too."""
    if hasattr(type(frame), "iloc"):
        series = [*((name, frame.index.get_level_values(name)) for name in index_levels(frame)), *frame.items()]
        return Table.of("pandas", [Cells.of(str(name), column) for name, column in series])
    frame = frame.collect() if hasattr(frame, "collect") else frame
    return Table.of("polars", [cells for name in frame.columns for cells in _members(name, frame[name])])


def _members(name: str, series: Any) -> Iterator[Cells]:
    """A Polars struct's members are columns, as they are in Parquet."""
    if not hasattr(series.dtype, "fields"):
        yield Cells.of(name, series)
        return
    for member in series.struct.fields:
        yield from _members(f"{name}.{member}", series.struct.field(member))


def _total(columns: list[Cells]) -> str | None:
    """The word with which a last row of sums starts. No other row has it, and the row holds no other text."""
    texts = [x for x in columns if x.words and x.values.ndim == 1 and x.words[x.values[-1]][:1].isalpha()]
    if len(texts) != 1 or len(cells := texts[0]) < 3 or (cells.values[:-1] == cells.values[-1]).any():
        return None
    word = (cells.words or ())[cells.values[-1]]
    return word if _TOTAL.fullmatch(word) else None
