"""Whether a table's numbers have decimal points or decimal commas."""

from collections.abc import Iterable
from dataclasses import replace

from offrl.cells import NUMBERS, Cells
from offrl.data.tables.table import Table
from offrl.errors import DatasetError


def with_decimal_mark(table: Table, labels: Iterable[str]) -> Table:
    """Use the mark that some number can be read with only, as in 0,5 or 1,234.5. ``labels`` are ids, not numbers."""
    examples = dict([table.point_example] if table.point_example else [])
    for name in table.columns.keys() - set(labels):
        for word, marks in _marked(table.columns[name]):
            if len(marks) == 1:
                examples.setdefault(marks[0], f"{word} in {name}")
    point = next(iter(examples), ".")
    columns = {name: replace(x, point=point) if x.words else x for name, x in table.columns.items()}
    return replace(table, columns=columns, point_example=(point, examples[point]) if examples else None)


def check_marks(table: Table, cells: Cells) -> None:
    """Refuse a column that is to be read as numbers, if its marks leave doubt."""
    for word, marks in _marked(cells):
        if table.point_example and table.point_example[0] not in marks:
            examples = dict([table.point_example, (marks[0], f"{word} in {cells.name}")])
            raise DatasetError(
                f"The table mixes decimal points ({examples['.']}) with decimal commas ({examples[',']}). "
                "Write every number the same way."
            )
        if not table.point_example and any(mark in word for mark in table.doubtful_marks):
            raise DatasetError(
                f"The mark in {word} in {cells.name} could set off decimals or thousands. "
                "Save the table with commas between cells, decimal points and no thousands separators."
            )


def _marked(cells: Cells) -> list[tuple[str, list[str]]]:
    """The numbers that hold a mark, each with the decimal marks that it can have. Text with a few has none."""
    words = cells.words or ()
    fits = [(word, [x for x in NUMBERS if NUMBERS[x].fullmatch(word)]) for word in words if "." in word or "," in word]
    numbers = [(word, marks) for word, marks in fits if marks]
    wordy = sum(word[:1].isalpha() for word in words) + len(fits) - len(numbers)
    return sorted(numbers) if 2 * wordy <= len(words) else []
