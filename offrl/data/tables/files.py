"""CSV and Parquet files as tables. DuckDB scans them and reads the plain numbers.

Users' text reaches SQL only as a parameter or a quoted name.
"""

import csv
import glob
import gzip
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from offrl.cells import BLANKS, NUMBERS, Cells
from offrl.data.limits import MAX_COLUMNS
from offrl.data.tables.table import Table
from offrl.errors import DatasetError
from offrl.names import find_roles, match_names

SEPARATORS = ",;\t|"
_HEADER_ROWS = 100  # How far down the header may be.
_TITLE_ROWS = 12
_SAMPLED_ROWS = 1_000  # They say which columns hold plain numbers. One that later holds more is read again, as text.
_FETCHED_CELLS = 2**24
_MANY_ROWS = 20_000  # Above this, text is fetched as hashes, since a Python string for each cell is slow.
_PLAIN = {mark: re.compile(rf"[-+]?(0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][-+]?\d+)?") for mark in NUMBERS}
_AS_TEXT = (  # Lenient about line ends and short rows.
    "auto_detect=false, header=false, null_padding=true, strict_mode=false, parallel=false, "
    "quote='\"', escape='\"', comment='', hive_partitioning=false"
)
_YEAR = re.compile(r"(19|20)\d\d")
_NUMERIC = re.compile(r"boolean|u?(tiny|small|big|huge)int|u?integer|float|double|decimal")


@dataclass(frozen=True)
class _Top:
    """The first rows of a text file, split by one separator."""

    separator: str
    skipped: int  # The rows down to the header, and it.
    header: list[str]
    rows: list[list[str]]
    score: tuple[int, ...]


def read_csv(path: Path, field: Mapping[str, str], categories: Collection[str] = ()) -> Table:
    remedy = "Save it as CSV in UTF-8, with the same columns in every row."
    with _database(remedy) as connection:
        top = max((_top(path, separator, field) for separator in SEPARATORS), key=lambda top: top.score)
        _check_header(top)
        names = {f"c{place}": name.strip() for place, name in enumerate(top.header) if name.strip()}
        below = dict(enumerate(zip_longest(*top.rows, fillvalue="")))
        samples = {x: list(dict.fromkeys(map(str.strip, below.get(int(x[1:]), ())))) for x in names}
        example = _point_example({names[label]: sample for label, sample in samples.items()}, top.separator)
        point = example[0] if example else "." if top.separator == "," else None
        spelt = _spelt(tuple(names.values()), field, categories)
        casts = {x: _cast_id(x, y) if names[x] in spelt else _cast(x, y, point) for x, y in samples.items()}
        if not (columns := _scan(connection, path, top, names, casts)):
            return Table.of("csv", [])
        if again := {x: x for x, cells in columns.items() if cells.words is None and not _all_read(cells)}:
            columns |= _scan(connection, path, top, names, again)
    for label, sample in samples.items():
        columns[label] = replace(columns[label], blank=next((x for x in sample if x.casefold() in BLANKS), ""))
    _check_quotes(list(columns.values()), top)
    marks = "," if top.separator == "," else ".,"  # Beside other separators, 1.234 often is 1234.
    return Table.of("csv", list(columns.values()), doubtful_marks=marks, point_example=example)


def read_parquet(path: Path) -> Table:
    """A file, or a folder of the parts of one table. A struct's members are columns."""
    files = sorted(map(str, path.rglob("[!._]*.parquet"))) if path.is_dir() else [str(path)]
    with _database("Write it again.") as connection:
        sources = [glob.escape(file) for file in files]
        # Only folders inside the table's own may name a column.
        keys = {part.partition("=")[0] for part in Path(files[0]).relative_to(path).parts[:-1]}
        relation = connection.read_parquet(sources, hive_partitioning=bool(keys), union_by_name=len(files) > 1)
        relation.create_view("steps")
        stored = _stored_names(connection, sources[0])
        parts: list[tuple[str, str, Any]] = []
        for place, (label, kind) in enumerate(zip(relation.columns, relation.types, strict=True)):
            name = stored[place] if place < len(stored) else label
            if kind.id == "struct":
                parts += [(f"{name}.{x}", f"{_quoted(label)}.{_quoted(x)}", inner) for x, inner in kind.children]
            elif place < len(stored) or label in keys or not keys:
                parts.append((name, _quoted(label), kind))
        selected = {str(place): _typed(sql, kind) for place, (_, sql, kind) in enumerate(parts)}
        texts = {label for label, (sql, _) in selected.items() if sql.endswith("::VARCHAR")}
        names = {str(place): name for place, (name, _, _) in enumerate(parts)}
        columns = _fetch(connection, {label: sql for label, (sql, _) in selected.items()}, texts, names)
    return Table.of("parquet", [replace(x, kind=selected[label][1] or x.kind) for label, x in columns.items()])


@contextmanager
def _database(remedy: str) -> Iterator[Any]:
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
        except (duckdb.Error, UnicodeDecodeError, gzip.BadGzipFile, EOFError) as error:
            reason = " ".join(str(error).partition("Possible")[0].partition("LINE 1")[0].split())[:400]
            raise DatasetError(f"The table cannot be read: {reason.rstrip('.')}. {remedy}") from error


def _top(path: Path, separator: str, field: Mapping[str, str]) -> _Top:
    """A title may come before the header, which is the row that names the most roles, or else the first full one."""
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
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
    names = [cell for cell in cells if not any(pattern.fullmatch(cell) for pattern in NUMBERS.values())]
    roles = {role for role, wanted in field.items() if match_names(names, wanted)} | {*find_roles(tuple(names))}
    # One lone cell that reads like a role, such as an action called "a", does not make a header.
    return len(roles) if len(roles) > 1 or "observation" in roles else 0, len(names) == len(cells) > 1, len(cells)


def _check_header(top: _Top) -> None:
    names = [name.strip() for name in top.header if name.strip()]
    if len(top.header) > MAX_COLUMNS:
        raise DatasetError(f"There are {len(top.header):,} columns, and the limit is {MAX_COLUMNS:,}.")
    if len(names) == 1 and len(find_roles(tuple(re.split("[,; ]", names[0])))) > 2:
        raise DatasetError(
            f"The header {names[0][:60]!r} could not be split into columns. Put commas, semicolons or tabs between "
            "cells, and close or remove any quote that is left open."
        )
    numbers = [name for name in names if any(pattern.fullmatch(name) for pattern in NUMBERS.values())]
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
    return usual.union(
        *(match_names(names, x) for x in (*categories, *(field[role] for role in roles if role in field)))
    )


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


def _all_read(cells: Cells) -> bool:
    """Whether every cell was a plain number, and no long id has lost digits."""
    return not (np.abs(cells.values) >= 2**53).any()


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
    return _fetch(connection, {x: x for x in casts}, {x for x, sql in casts.items() if sql == x}, names)


def _fetch(connection: Any, selected: dict[str, str], texts: set[str], names: dict[str, str]) -> dict[str, Cells]:
    """Columns of ``steps``, several at a time."""
    rows = connection.execute("SELECT count(*) FROM steps").fetchone()[0]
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
                codes = keys.searchsorted(arrays.pop(f"x{label}")).astype(np.int32)
                columns[label] = Cells(names[label], codes, tuple(map(str.strip, words)))
            else:
                columns[label] = Cells.of(names[label], _filled(arrays.pop(f"x{label}")))
    return columns


def _filled(array: Any) -> Any:
    if not np.ma.is_masked(array):
        return np.asarray(array)
    if array.dtype.kind in "fb" or (array.dtype.kind in "iu" and np.abs(array).max() < 2**53):
        return array.astype(np.result_type(array.dtype, np.float32)).filled(np.nan)
    return np.where(array.mask, None, array.data)


def _check_quotes(columns: list[Cells], top: _Top) -> None:
    """A quote that is never closed swallows the following rows, up to the next quote, into one cell."""
    for cells in columns:
        for place, word in enumerate(cells.words or ()):
            # In prose, a space follows each comma.
            if "\n" in word and len(re.findall(f"[{top.separator}](?! [^\\W\\d])", word)) + 1 >= max(
                3, len(top.header)
            ):
                row = int((cells.values == place).argmax())
                raise DatasetError(f"A cell in row {row:,} opens a quote that runs on over later rows. Close it.")


def _typed(sql: str, kind: Any) -> tuple[str, str]:
    """SQL that gives a Parquet column as numbers, lists or text, and the ``kind`` of its cells."""
    if kind.id.startswith("timestamp") or kind.id == "date":
        return f"epoch({sql})", "time"
    if kind.id in ("list", "array") or _NUMERIC.fullmatch(kind.id):
        return sql, ""
    return f"{sql}::VARCHAR", "" if kind.id in ("varchar", "enum", "uuid", "null") else str(kind).partition("(")[0]


def _stored_names(connection: Any, source: str) -> list[str]:
    """The columns' own names. DuckDB renames those that differ only in letter case."""
    names, inner = [], 0
    for name, children in connection.execute("SELECT name, num_children FROM parquet_schema(?)", [source]).fetchall()[
        1:
    ]:
        if not inner:
            names.append(name)
        inner += (children or 0) - bool(inner)
    return names


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
