"""Parquet and Feather files as tables. A struct's members are columns."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from offrl.data.cells import Cells
from offrl.data.store import Indices
from offrl.data.tables.database import database, fetch
from offrl.data.tables.table import Table
from offrl.errors import DatasetError

PARQUET, ALL = (".parquet", ".pq"), "true"
FILE, ROW = "file_index", "file_row_number"  # DuckDB's own columns for where a row is. A table's would hide them.
_NUMERIC = re.compile(r"boolean|u?(tiny|small|big)int|u?integer|float|double|decimal")
_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL")
# These keep the files of rows that were replaced or deleted, and only their own log says which still count.
_VERSIONED = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


class Size(NamedTuple):
    files: list[int]  # The rows of each.
    columns: list[str]
    partitions: list[str]  # The columns that only the folders' names hold.

    @property
    def rows(self) -> int:
        return sum(self.files)


def parts_of(folder: Path) -> list[Path]:
    """The files of one Parquet table in parts, as Spark, Arrow and DuckDB write them. Its episodes span them."""
    if not (any(folder.glob("*=*/**/*.parquet")) or any(folder.glob("part-*.parquet"))):
        return []
    return sorted(x for x in folder.rglob("*.parquet") if x.is_file() and not _hidden(x.relative_to(folder)))


def refuse_versioned(folder: Path) -> None:
    """``folder`` may be the table, or one of its partitions."""
    for root in (folder, *folder.parents):
        for pattern, kind in _VERSIONED.items():
            if any(root.glob(pattern)):
                raise DatasetError(
                    f"{root} is {kind} table, whose folder keeps rows that were replaced or deleted. Export it as "
                    "plain Parquet, or read it with its own library and pass the data frame."
                )
        if "=" not in root.name and root.name != "data":
            return


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(PARQUET)


def size_of(paths: Sequence[Path]) -> Size:
    """From the files' footers."""
    files = _files(paths)
    with database("Write it again.") as connection:
        keys = dict.fromkeys(name for each in files.values() for name in each)
        return Size(_counts(connection, [*files]), _scan(connection, [*files], ALL).columns, [*keys])


def read_parquet(paths: Sequence[Path], condition: str = ALL) -> Table:
    """The rows that meet an SQL condition, of files or of folders of parts.

    A column that only some files have is empty in the others.
    """
    files = _files(paths)
    with database("Write it again.") as connection:
        if condition != ALL:
            return _some_rows(connection, files, condition)
        columns = _columns(connection, _scan(connection, [*files], ALL), _stored_names(connection, [*files]))
        if columns and any(files.values()):
            sizes = _counts(connection, [*files])
            columns = _with_partitions(columns, [*files.values()], np.repeat(np.arange(len(sizes)), sizes))
    return Table.of("parquet", columns)


def count_distinct(paths: Sequence[Path], names: Sequence[str]) -> int:
    """Roughly how many combinations of values those columns have."""
    with database("Write it again.") as connection:
        counted = f"approx_count_distinct(hash({', '.join(map(quoted, names))}))"
        return int(_scan(connection, [*_files(paths)], ALL, counted).fetchall()[0][0])


def _some_rows(connection: Any, files: Mapping[Path, Mapping[str, str]], condition: str) -> Table:
    if hiding := [x for x in _scan(connection, [*files], ALL).columns if x.casefold() in (FILE, ROW)]:
        raise DatasetError(f"A table that is read in parts cannot have a column called {hiding[0]}. Rename it.")
    # Columns are fetched a few at a time, and each pass would test every row again.
    _scan(connection, [*files], condition, f"*, {FILE}, {ROW}").create("chosen")
    places = connection.execute(f"SELECT {FILE}::BIGINT, {ROW} FROM chosen").fetchnumpy().values()
    (owners, rows), sizes = map(np.asarray, places), np.array(_counts(connection, [*files]))
    relation = connection.sql(f"SELECT * EXCLUDE ({FILE}, {ROW}) FROM chosen")
    if columns := _columns(connection, relation, _stored_names(connection, [*files])):
        columns = _with_partitions(columns, [*files.values()], owners)
    return Table.of("parquet", columns, whole=False, rows=rows + (sizes.cumsum() - sizes)[owners])


def _counts(connection: Any, files: Sequence[Path]) -> list[int]:
    query = "SELECT file_name, num_rows FROM parquet_file_metadata(?)"
    rows = dict(connection.execute(query, [_escaped(files)]).fetchall())
    return [rows[str(file)] for file in files]


def _files(paths: Sequence[Path]) -> dict[Path, dict[str, str]]:
    """Each with the values that its folders' names give."""
    return {x: _partition(x.relative_to(path)) for path in paths for x in (parts_of(path) if path.is_dir() else [path])}


def _escaped(files: Sequence[Path]) -> list[str]:
    return [glob.escape(str(file)) for file in files]


def _scan(connection: Any, files: Sequence[Path], condition: str, selected: str = "*") -> Any:
    connection.execute("SET VARIABLE sources = ?", [_escaped(files)])
    # DuckDB would also take columns from the names of the folders above the table.
    options = f"hive_partitioning = false, union_by_name = {len(files) > 1}"
    return connection.sql(f"SELECT {selected} FROM read_parquet(getvariable('sources'), {options}) WHERE {condition}")


def read_feather(path: Path) -> Table:
    from pyarrow import ArrowException, feather  # A command that reads no such file does not wait for it.

    try:
        arrow = feather.read_table(path)
    except ArrowException as error:
        raise DatasetError(f"The table cannot be read as Feather: {error}. Write it again.") from error
    with database("Write it again.") as connection:
        numbered = arrow.rename_columns([f"c{place}" for place in range(arrow.num_columns)])
        return Table.of("feather", _columns(connection, connection.from_arrow(numbered), arrow.column_names))


def _columns(connection: Any, relation: Any, stored: Sequence[str]) -> list[Cells]:
    """``stored`` has the names of the first columns."""
    relation.create_view("steps")
    parts: list[tuple[str, str, Any]] = []
    for place, (label, kind) in enumerate(zip(relation.columns, relation.types, strict=True)):
        name = stored[place] if place < len(stored) else label
        if kind.id == "struct":
            parts += [(f"{name}.{x}", f"{quoted(label)}.{quoted(x)}", inner) for x, inner in kind.children]
        else:
            parts.append((name, quoted(label), kind))
    selected = {str(place): _typed(sql, kind) for place, (_, sql, kind) in enumerate(parts)}
    texts = {label for label, (sql, _) in selected.items() if sql.endswith("::VARCHAR")}
    names = {str(place): name for place, (name, _, _) in enumerate(parts)}
    columns = fetch(connection, {label: sql for label, (sql, _) in selected.items()}, texts, names)
    return [replace(cells, kind=selected[label][1] or cells.kind) for label, cells in columns.items()]


def _hidden(relative: Path) -> bool:
    """As Spark has it: a leading dot or underscore, unless that starts the name of a partition's column."""
    return any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in relative.parts)


def _partition(relative: Path) -> dict[str, str]:
    pairs = (part.partition("=") for part in relative.parts[:-1] if "=" in part)
    return {unquote(name): "" if value in _NO_VALUE else unquote(value) for name, _, value in pairs}


def _with_partitions(columns: list[Cells], keys: Sequence[Mapping[str, str]], parts: Indices) -> list[Cells]:
    """With a column for each key in the folders' names, unless the files hold it too. ``parts`` has each row's file."""
    held = {cells.name for cells in columns}
    for name in dict.fromkeys(name for each in keys for name in each if name not in held):
        by_part = Cells.of(name, np.array([each.get(name, "") for each in keys], object))
        columns = [*columns, replace(by_part, values=by_part.values[parts]).take(slice(None))]
    return columns


def _typed(sql: str, kind: Any) -> tuple[str, str]:
    """SQL that gives a Parquet column as numbers, lists or text, and the ``kind`` of its cells."""
    if kind.id.startswith("timestamp") or kind.id == "date":
        return f"epoch({sql})", "time"
    if kind.id == "interval":
        return f"epoch({sql})", ""
    if kind.id == "decimal" and dict(kind.children)["scale"] == 0 and dict(kind.children)["precision"] > 15:
        return f"{sql}::VARCHAR", ""  # A warehouse's ids, which a double would round.
    if kind.id in ("list", "array") or _NUMERIC.fullmatch(kind.id):
        return sql, ""
    return f"{sql}::VARCHAR", "" if kind.id in ("varchar", "enum", "uuid", "null") else str(kind).partition("(")[0]


def _stored_names(connection: Any, files: Sequence[Path]) -> list[str]:
    """The first file's own names for its columns. DuckDB renames those that differ only in letter case."""
    names, inner = [], 0
    _root, *nodes = connection.execute(
        "SELECT name, num_children FROM parquet_schema(?)", _escaped(files[:1])
    ).fetchall()
    for name, children in nodes:
        if not inner:
            names.append(name)
        inner += (children or 0) - bool(inner)
    return names


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
