"""How a table writes its numbers and dates: by what the user says, what the table shows, or what training settled."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from offrl.data import dates
from offrl.data.cells import Cells
from offrl.data.names import plain
from offrl.data.tables.identifiers import is_named_like_a_time
from offrl.data.tables.table import Table
from offrl.errors import DatasetError

_MARKS = (".", ",")


def with_decimal_mark(table: Table, labels: Iterable[str], known: Mapping[str, str]) -> Table:
    """Use the mark that some number can be read with only, as in 0,5 or 1,234.5. ``labels`` are ids, not numbers.

    Without such a number, a column is read as it is ``known`` to have been in training.
    """
    examples, labels = dict([table.point_example] if table.point_example else []), set(labels)
    for cells in (cells for name, cells in table.columns.items() if name not in labels):
        for word, marks in cells.marked:
            if len(marks) == 1:
                examples.setdefault(marks[0], f"{word} in {cells.name}")
    point, columns = next(iter(examples), ""), dict(table.columns)
    for name, cells in table.columns.items():
        before = known.get(plain(name))
        if point and before in _MARKS and before != point and all(len(marks) > 1 for _, marks in cells.marked):
            cells.check_marks(".,")  # Training and the other columns disagree, and it settles nothing itself.
        if cells.words and (mark := point or before) in _MARKS:
            columns[name] = replace(cells, point=mark)
    return replace(table, columns=columns, point_example=(point, examples[point]) if examples else None)


def check_marks(table: Table, cells: Cells) -> None:
    """Refuse a column that is to be read as numbers, if its marks leave doubt."""
    if not cells.point:
        cells.check_marks(table.doubtful_marks)
    for word, marks in cells.marked:
        if table.point_example and table.point_example[0] not in marks:
            examples = dict([table.point_example, (marks[0], f"{word} in {cells.name}")])
            raise DatasetError(
                f"The table mixes decimal points ({examples['.']}) with decimal commas ({examples[',']}). "
                "Write every number the same way."
            )


def with_date_formats(
    table: Table, clocks: Collection[str], given: str | None, known: Mapping[str, str], *, day_first: bool | None
) -> Table:
    """A column has the ``given`` format if that fits, or else the one ``known`` from training.

    Where any other could be read in two ways, the table's other dates decide, and else ``day_first``.
    """
    shown = set().union(*(dates.orders_shown(cells.words or ()) for cells in table.columns.values()))
    if given and dates.day_comes_first(given) is not None:
        shown = {bool(dates.day_comes_first(given))}
    day_first, columns = next(iter(shown)) if len(shown) == 1 else day_first, {}
    for name, cells in table.columns.items():
        timed = name in clocks or is_named_like_a_time(name)
        if given and (timed or cells.text_rows.any()) and _fits(cells, given):
            cells = cells.with_dates(given)
        elif known.get(plain(name), ".") not in _MARKS:
            cells = cells.with_dates(known[plain(name)])
        elif _holds_months(cells, timed):
            cells = cells.with_dates(dates.MONTH_DOT_YEAR)
        elif cells.words and day_first is not None:
            cells = replace(cells, day_first=day_first)
        columns[name] = cells
    return replace(table, columns=columns)


def format_of(table: Table, cells: Cells) -> str:
    """What a later table needs, to read this column alike. It is empty where nothing was in doubt."""
    if cells.words is not None and (cells.date_format or cells.text_rows.any()):
        return next(iter(cells.readings.keys() - {dates.ISO}), "") if len(cells.readings) == 1 else ""
    point = cells.point or (table.point_example or [""])[0]
    grouped = any("," in word for word, _ in cells.marked)
    return point if not cells.kind and (grouped or point == "," or "." in table.doubtful_marks) else ""


def _fits(cells: Cells, form: str) -> bool:
    if cells.values.ndim > 1 or not (dated := cells.with_dates(form)).date_format:
        return False
    return bool(dated.filled_words and dates.readings(dated.filled_words, [form]))


def _holds_months(cells: Cells, timed: bool) -> bool:
    """Whether it holds such as 09.2023, which is also a number. A leading zero or the column's name must say so."""
    padded = any(re.fullmatch(r"0\d\.\d{4}", word) for word in (cells.words or ())[:20])
    if cells.kind or cells.values.ndim > 1 or not (timed or padded) or cells.text_rows.any():
        return False
    years, months = np.modf(replace(cells, point=".").numbers()[~cells.empty_rows].astype(np.float64))
    whole = np.abs(years * 1e4 - np.round(years * 1e4)) < 0.01
    return bool(len(years) and (whole & (years >= 0.19) & (years < 0.21) & (months >= 1) & (months <= 12)).all())
