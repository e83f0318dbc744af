"""A table with its cells read, whatever it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from offrl.cells import Cells
from offrl.data.limits import MAX_COLUMNS
from offrl.errors import DatasetError


@dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    layout: str
    columns: Mapping[str, Cells]
    repeated: frozenset[str] = frozenset()  # Names that several columns have. Only the first of each is here.
    doubtful_marks: str = ","  # Those that could set off decimals or thousands, if no number tells.
    point_example: tuple[str, str] | None = None  # A mark that the numbers were read with, and one that shows it.

    @classmethod
    def of(cls, layout: str, columns: list[Cells], **facts: Any) -> "Table":
        if len(columns) > MAX_COLUMNS:
            raise DatasetError(f"There are {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
        if not columns or not len(columns[0]):
            raise DatasetError("There are no transitions: the table has 0 rows.")
        named: dict[str, Cells] = {}
        repeated = frozenset(cells.name for cells in columns if named.setdefault(cells.name, cells) is not cells)
        return cls(layout=layout, columns=named, repeated=repeated, **facts)


def read_frame(frame: Any) -> Table:
    """A pandas or Polars frame. The named levels of a pandas index are columns too."""
    if hasattr(type(frame), "iloc"):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        series = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
        return Table.of("pandas", [Cells.of(str(name), column) for name, column in series])
    frame = frame.collect() if hasattr(frame, "collect") else frame
    return Table.of("polars", [Cells.of(name, frame[name]) for name in frame.columns])
