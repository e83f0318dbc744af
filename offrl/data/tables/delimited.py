"""CSV and other delimited text as a table. DuckDB scans it, and reads the plain numbers.

DuckDB's own sniffer takes a title for the header and guesses the order of dates, so it is not used.
"""

import csv
import glob
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from offrl.data.cells import BLANKS, NUMBERS, Cells, is_number, loses_digits
from offrl.data.limits import MAX_LINE_BYTES
from offrl.data.names import find_roles, match_names
from offrl.data.tables.database import database, fetch
from offrl.data.tables.table import Table, check_width
from offrl.errors import DatasetError

SEPARATORS = ",;\t|"
_HEADER_ROWS = 100  # How far down the header may be.
_TITLE_ROWS = 12
_SAMPLED_ROWS = 1_000  # They say which columns hold plain numbers. One that later holds more is read again, as text.
_PLAIN = {mark: re.compile(rf"[-+]?(0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][-+]?\d+)?") for mark in NUMBERS}
_AS_TEXT = (  # Lenient about line ends and short rows.
    "auto_detect=false, header=false, null_padding=true, strict_mode=false, parallel=false, "
    f"quote='\"', escape='\"', comment='', hive_partitioning=false, max_line_size={MAX_LINE_BYTES}"
)
_YEAR = re.compile(r"(19|20)\d\d")


@dataclass(frozen=True)
class _Top:
    """The first rows of a text file, split by one separator."""

    separator: str
    skipped: int  # The rows down to the header, and it.
    header: list[str]
    rows: list[list[str]]
    score: tuple[int, ...]


def read_csv(path: Path, field: Mapping[str, str], spelt: Collection[str] = ()) -> Table:
    """From plain UTF-8. The columns in ``spelt`` keep their cells as they are written."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))  # The wrong separator makes a row one cell.
    with database("Save it with the same columns in every row.") as connection:
        top = max((_top(path, separator, field) for separator in SEPARATORS), key=lambda top: top.score)
        _check_header(top)
        names = {f"c{place}": name.strip() for place, name in enumerate(top.header) if name.strip()}
        below = dict(enumerate(zip_longest(*top.rows, fillvalue="")))
        samples = {x: list(dict.fromkeys(map(str.strip, below.get(int(x[1:]), ())))) for x in names}
        example = _point_example({names[label]: sample for label, sample in samples.items()}, top.separator)
        point = example[0] if example else "." if top.separator == "," else None
        labels = _spelt(tuple(names.values()), field, spelt)
        casts = {x: _cast_id(x, y) if names[x] in labels else _cast(x, y, point) for x, y in samples.items()}
        if not (columns := _scan(connection, path, top, names, casts)):
            return Table.of("csv", [])
        # A cell that was no plain number is infinite, and so is found with the long ids.
        if again := {x: x for x, cells in columns.items() if cells.words is None and loses_digits(cells.values)}:
            columns |= _scan(connection, path, top, names, again)
    for label, sample in samples.items():
        columns[label] = replace(columns[label], blank=next((x for x in sample if x.casefold() in BLANKS), ""))
    _check_quotes(list(columns.values()), top)
    marks = "," if top.separator == "," else ".,"  # Beside other separators, 1.234 often is 1234.
    return Table.of("csv", list(columns.values()), doubtful_marks=marks, point_example=example)


def _top(path: Path, separator: str, field: Mapping[str, str]) -> _Top:
    """A title may come before the header, which is the row that names the most roles, or else the first full one."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = list(islice(filter(None, csv.reader(file, delimiter=separator)), _SAMPLED_ROWS))
        except csv.Error:  # A quote that is never closed, which the scan reports.
            file.seek(0)
            rows = list(islice(filter(None, csv.reader(file, delimiter=separator, quotechar=None)), _HEADER_ROWS))
    if not any(cell.strip() for row in rows for cell in row):
        raise DatasetError("The table is empty. Download or write it again.")
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows[:_HEADER_ROWS]]
    # The header is not far below the first full row. Where the separator splits nothing, the first row will do.
    reach = next(place for place, count in enumerate(filled) if 2 * count >= max(filled)) + _TITLE_ROWS
    scores = [_header_score(row, field) for row in rows[: reach if max(filled) > 1 else 3]]
    place = scores.index(max(scores))
    header, below = rows[place], [row for row in rows[place + 1 :] if row != rows[place]]
    even = sum(len(row) == len(header) for row in below) * (len(header) > 1)
    return _Top(separator, place + 1, header, below, (*scores[place][:2], even, len(header)))


def _header_score(row: list[str], field: Mapping[str, str]) -> tuple[int, int, int]:
    cells = [cell.strip() for cell in row if cell.strip()]
    names = [cell for cell in cells if not is_number(cell)]
    roles = {role for role, wanted in field.items() if match_names(names, wanted)} | {*find_roles(tuple(names))}
    # One lone cell that reads like a role, such as an action called "a", does not make a header.
    return len(roles) if len(roles) > 1 or "observation" in roles else 0, len(names) == len(cells) > 1, len(cells)


def _check_header(top: _Top) -> None:
    names = [name.strip() for name in top.header if name.strip()]
    check_width(len(top.header))
    if len(names) == 1 and len(find_roles(tuple(re.split("[,; ]", names[0])))) > 2:
        raise DatasetError(
            f"The header {names[0][:60]!r} could not be split into columns. Put commas, semicolons or tabs between "
            "cells, and close or remove any quote that is left open."
        )
    numbers = list(filter(is_number, names))
    titles = numbers == list(map(str, range(len(numbers)))) or all(map(_YEAR.fullmatch, numbers))
    if not top.score[0] and not titles:
        raise DatasetError(
            f"The table seems to have no header row: it starts with {top.separator.join(names)[:60]!r}. Add a first "
            "line that names each column, and then choose among them with --field action=NAME --field reward=NAME."
        )


def _point_example(samples: Mapping[str, list[str]], separator: str) -> tuple[str, str] | None:
    """The decimal mark, if a column of numbers in the sample can be read with no other."""
    for mark, other in (".,", ",.") if separator == "," else (",.", ".,"):
        for name, sample in samples.items():
            shown = next((x for x in sample if mark in x and not NUMBERS[other].fullmatch(x)), None)
            if shown and all(NUMBERS[mark].fullmatch(x) or x.casefold() in BLANKS for x in sample):
                return mark, f"{shown} in {name}"
    return None


def _spelt(names: tuple[str, ...], field: Mapping[str, str], categories: Collection[str]) -> set[str]:
    """The columns of labels, in which 1.10 may not be 1.1, and none is a word."""
    roles = ("episode", "env", "action")
    usual = {name for role in roles for family in find_roles(names).get(role, ()) for name in family}
    named = (*categories, *(field[role] for role in roles if role in field))
    return usual.union(*(match_names(names, wanted) for wanted in named))


def _cast_id(label: str, sample: list[str]) -> str:
    """As ``_cast``, for whole numbers that lose nothing of their spelling."""
    if not all(cell.isdecimal() and _PLAIN["."].fullmatch(cell) for cell in filter(None, sample)) or not any(sample):
        return label
    number = f"TRY_CAST({label} AS BIGINT)"
    return f"CASE WHEN {label} IS NULL THEN 'nan'::DOUBLE WHEN {number}::VARCHAR = {label} THEN {number} ELSE 'inf' END"


def _cast(label: str, sample: list[str], point: str | None) -> str:
    """SQL for a column of plain numbers, with infinity where a cell is anything else. Other columns stay text."""
    blanks = {cell for cell in sample if cell.casefold() in BLANKS}
    cells = [cell for cell in sample if cell not in blanks]
    if not cells or not all(map(_PLAIN[point or "."].fullmatch, cells)):
        return label
    number = f"""TRY_CAST({f"replace({label}, ',', '.')" if point == "," else label} AS DOUBLE)"""
    doubts = [] if point == "." else [f"contains({label}, '.')"]
    doubts += [f"({label} >= '00' AND {label} < '0:')"] * all(cell.isdecimal() for cell in cells)  # A kept id: 007.
    otherwise = "'inf'" if blanks <= {""} else f"if(list_contains({sorted(blanks)}, {label}), 'nan'::DOUBLE, 'inf')"
    cases = "".join(f" WHEN {doubt} THEN {otherwise}" for doubt in doubts)
    return f"CASE WHEN {label} IS NULL THEN 'nan'::DOUBLE{cases} ELSE coalesce({number}, {otherwise}) END"


def _scan(connection: Any, path: Path, top: _Top, names: dict[str, str], casts: dict[str, str]) -> dict[str, Cells]:
    """The rows below the header, without empty ones and repeats of the header."""
    named = int(list(names)[-1][1:]) + 1
    labels = [f"c{place}" for place in range(named + 2)]
    compared = list(names)[-3:]
    # Past this it spills to the disk, so that memory holds a large table only once.
    connection.execute(f"SET memory_limit = '{600 + 10 * named}MB'")
    # An unquoted separator inside a cell moves the rest of its row past the header's last column.
    beyond = f"trim(concat({', '.join(labels[named:])})) <> ''"
    connection.execute(
        f"CREATE OR REPLACE TABLE steps AS SELECT {', '.join(f'{sql} AS {x}' for x, sql in casts.items())}, "
        f"{beyond} AS beyond FROM (FROM read_csv(?, delim=?, columns={dict.fromkeys(labels, 'VARCHAR')}, {_AS_TEXT}) "
        f"OFFSET {top.skipped}) WHERE CASE WHEN {compared[-1]} > '!' THEN true "
        f"ELSE trim(concat({', '.join(labels)}), ' \t') <> '' END "
        f"AND NOT ({' AND '.join(f'{label} IS NOT DISTINCT FROM ?' for label in compared)})",
        [glob.escape(str(path)), top.separator, *(top.header[int(label[1:])] for label in compared)],
    )
    if (row := connection.execute("SELECT min(rowid) FROM steps WHERE beyond").fetchone()[0]) is not None:
        raise DatasetError(
            f"Row {row:,} has more cells than the header has names. Name every column, and put quotes "
            "around cells that hold the separator."
        )
    return fetch(connection, {x: x for x in casts}, {x for x, sql in casts.items() if sql == x}, names)


def _check_quotes(columns: list[Cells], top: _Top) -> None:
    """A quote that is never closed swallows the following rows, up to the next quote, into one cell."""
    separators = re.compile(rf"[{top.separator}](?! [^\W\d])")  # In prose, a space follows each comma.
    for cells in columns:
        for place, word in enumerate(cells.words or ()):
            if "\n" in word and len(separators.findall(word)) + 1 >= max(3, len(top.header)):
                row = int((cells.values == place).argmax())
                raise DatasetError(f"A cell in row {row:,} opens a quote that runs on over later rows. Close it.")
