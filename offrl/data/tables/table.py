"""CSV and Parquet tables with one row for each decision, read by DuckDB."""

import glob
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.columns import Column
from offrl.data.layouts.bare import bare_roles, with_stand_ins
from offrl.data.layouts.flat import gather, require_fields
from offrl.data.log import Log
from offrl.data.tables.cells import Cells
from offrl.errors import DatasetError, require
from offrl.names import assign_roles, find_roles, match_names

_HEADER_ROWS = 100  # How far down the header may be.
_OWNER = re.compile(r"(?i:(^|[\W_])id$|^(user|customer|patient|subject|player|game|run|trial)$)|[a-z]I[dD]$")
# Lenient about line ends. Every row is sampled, so that none can be wider than the table and lose cells.
_AS_CELLS = (
    "header=false, all_varchar=true, null_padding=true, strict_mode=false, sample_size=-1, parallel=false, "
    "quote='\"', escape='\"', comment='', hive_partitioning=false"
)


def read_table(path: Path, field: Mapping[str, str], *, bare: bool = False) -> Log:
    """A ``bare`` table is only to be scored, and needs no actions or rewards."""
    duckdb = require("duckdb", extra="tables", purpose="Reading a table")
    if not path.stat().st_size:
        raise DatasetError("The file is empty. Download or write it again.")
    parquet = path.suffix.lower() in (".parquet", ".pq")
    settings = {"autoinstall_known_extensions": False, "temp_directory": ""}
    try:
        with duckdb.connect(config=settings) as connection:
            source = glob.escape(str(path))
            separator = "" if parquet else _separator(connection, source)
            columns = _parquet(connection, source) if parquet else _csv(connection, source, separator, field)
            field = bare_roles(columns, field) if bare else field
            if find_roles(tuple(columns)).get("not_done") == [match_names(columns, "discount")]:
                field = {"not_done": "", **field}  # In a table, a discount is more often a price cut.
            roles = {name: role for role, names in assign_roles(columns, field).items() for name in names}
            if twice := [name for name in roles if len(columns[name]) > 1]:
                raise DatasetError(f"More than one column is called {twice[0]!r}. Rename or remove the others.")
            cells = Cells(
                connection,
                {name: columns[name][0] for name in roles},
                roles,
                semicolons=separator == ";",
            )
            fields = gather(list(columns), lambda name: Column.of(name, cells.read(name)), field)
    except duckdb.Error as error:
        reason = " ".join(str(error).partition("Possible")[0].partition("LINE 1")[0].split())[:400]
        remedy = "Write it again." if parquet else "Save it as CSV in UTF-8, with the same columns in every row."
        raise DatasetError(f"The table cannot be read: {reason} {remedy}") from error
    fields = with_stand_ins(fields, columns) if bare else fields
    require_fields(fields, columns)
    for key, column in fields.items():
        # Whole numbers side by side are features, whichever way they were written.
        if key[0].endswith("observation") and len(column.shape) == 2 and column.is_numeric:
            fields[key] = replace(Column.of(column.name, column.read().astype(np.float64)), features=column.features)
    log = Log(layout="parquet" if parquet else "csv", fields=fields, episodic=bare)
    owners = [name for name in columns if name not in roles and _OWNER.search(name)]
    if owners and "episode" not in log.roles and "episode" not in field:
        return log.warned(
            "No column is taken to name the episodes, so each row is read as leading to the next. "
            f"If {owners[0]} names them, give --field episode={owners[0]}. If none does, give --field episode=."
        )
    return log


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _parquet(connection: Any, source: str) -> dict[str, list[str]]:
    """Make the table ``steps``, and give the SQL for each name. A struct's members are columns."""
    relation = connection.read_parquet(source, hive_partitioning=False)
    relation.create_view("steps")
    columns: dict[str, list[str]] = {}
    for name, kind in zip(relation.columns, relation.types, strict=True):
        if kind.id == "struct":
            columns |= {f"{name}.{part}": [f"{_quoted(name)}.{_quoted(part)}"] for part, _ in kind.children}
        else:
            columns[name] = [_quoted(name)]
    return columns


def _csv(connection: Any, source: str, separator: str, field: Mapping[str, str]) -> dict[str, list[str]]:
    """The same for text. Every line is read as cells first, since a title may come before the header."""
    connection.execute(
        f"CREATE TABLE lines AS SELECT trim(COLUMNS(*), ' \t\u00a0') FROM read_csv(?, {_AS_CELLS})",
        [source],
    )
    top = connection.execute(f"FROM lines LIMIT {_HEADER_ROWS}").fetchall()
    if not top:
        raise DatasetError("The table is empty.")
    labels = [_quoted(label) for label, *_ in connection.description]
    scores = [_header_score([cell for cell in row if cell], field) for row in top]
    place = scores.index(max(scores))
    columns: dict[str, list[str]] = {}
    for label, name in zip(labels, top[place], strict=True):
        if name:
            columns.setdefault(name, []).append(label)
    if len(columns) == 1 and len(find_roles(tuple(re.split("[,; ]", header := next(iter(columns)))))) > 2:
        raise DatasetError(
            f"The header {header[:60]!r} could not be split into columns. Put commas, semicolons or tabs between "
            "cells, and close or remove any quote that is left open."
        )
    filled = " OR ".join(f"{label} <> ''" for label in labels)
    repeated = " AND ".join(f"{label} IS NOT DISTINCT FROM ?" for label in labels)
    connection.execute(
        f"CREATE TABLE steps AS FROM lines WHERE rowid > {place} AND ({filled}) AND NOT ({repeated}) ORDER BY rowid",
        top[place],
    )
    _check_quotes(connection, separator)
    # An unquoted separator inside a cell moves the rest of its row past the header's last column.
    named = max((index for index, name in enumerate(top[place]) if name), default=len(labels))
    beyond = " OR ".join(f"{label} <> ''" for label in labels[named + 1 :]) or "false"
    if (row := connection.execute(f"SELECT min(rowid) FROM steps WHERE {beyond}").fetchone()[0]) is not None:
        raise DatasetError(
            f"Row {row:,} has more cells than the header has names. Name every column, and put quotes "
            "around cells that hold the separator."
        )
    return columns


def _separator(connection: Any, source: str) -> str:
    return str(connection.execute(f"SELECT Delimiter FROM sniff_csv(?, {_AS_CELLS})", [source]).fetchone()[0])


def _check_quotes(connection: Any, separator: str) -> None:
    """A quote that is never closed swallows the following rows, up to the next quote, into one cell."""
    labels = [_quoted(label) for label in connection.table("steps").columns]
    swallowed = " OR ".join(
        f"(contains({label}, chr(10)) AND len(split({label}, $1)) >= {max(3, len(labels))})" for label in labels
    )
    if (
        row := connection.execute(f"SELECT min(rowid) FROM steps WHERE {swallowed}", [separator]).fetchone()[0]
    ) is not None:
        raise DatasetError(f"A cell in row {row:,} opens a quote that runs on over later rows. Close or remove it.")


def _header_score(names: list[str], field: Mapping[str, str]) -> tuple[int, int]:
    roles = {role for role, wanted in field.items() if match_names(names, wanted)} | {*find_roles(tuple(names))}
    # One lone cell that reads like a role, such as an action called "a", does not make a header.
    return len(roles) if len(roles) > 1 or "observation" in roles else 0, len(names)
