"""The columns of a table that are not features, kept as they were read."""

from dataclasses import dataclass, replace

from offrl.data.cells import Cells
from offrl.data.store import Indices
from offrl.data.tables.formats import check_marks
from offrl.data.tables.table import Table
from offrl.errors import DatasetError


@dataclass(frozen=True, eq=False)
class ExtraColumns:
    table: Table

    @property
    def names(self) -> list[str]:
        return list(self.table.columns)

    def cells(self, name: str, rows: Indices, outcome_rows: Indices | None) -> Cells:
        cells = self.table.columns[name]
        if name in self.table.repeated:
            raise DatasetError(f"More than one column is called {name!r}. Rename or remove the others.")
        if cells.values.ndim > 1:
            raise DatasetError(f"{name} holds a list in each row. Choose a column with one value a row.")
        check_marks(self.table, cells)
        return replace(cells, values=cells.values[rows if outcome_rows is None else outcome_rows])
