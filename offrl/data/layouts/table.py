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
from offrl.data.layouts.cells import Cells
from offrl.data.layouts.fields import gather, require_fields
from offrl.data.log import Log
from offrl.data.roles import assign_roles, find_roles, match_names
from offrl.errors import DatasetError, require

_HEADER_ROWS = 100  # How far down the header may be.
_OWNER = re.compile(r"(?i:(^|[\W_])id$|^(user|customer|patient|subject|player|game|run|trial)$)|[a-z]I[dD]$")
# Lenient about line ends. Every row is sampled, so that none can be wider than the table and lose cells.
_AS_CELLS = (
    "header=false, all_varchar=true, null_padding=true, strict_mode=false, sample_size=-1, parallel=false, "
    "comment='', hive_partitioning=false"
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
            columns = _parquet(connection, source) if parquet else _csv(connection, source, field)
            field = bare_roles(columns, field) if bare else field
            roles = {name: role for role, names in assign_roles(columns, field).items() for name in names}
            if twice := [name for name in roles if len(columns[name]) > 1]:
                raise DatasetError(f"More than one column is called {twice[0]!r}. Rename or remove the others.")
            cells = Cells(
                connection,
                {name: columns[name][0] for name in roles},
                roles,
                semicolons=not parquet and _has_semicolons(connection, source),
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
        log.warnings.append(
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


def _csv(connection: Any, source: str, field: Mapping[str, str]) -> dict[str, list[str]]:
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
    filled = " OR ".join(f"{label} <> ''" for label in labels)
    repeated = " AND ".join(f"{label} IS NOT DISTINCT FROM ?" for label in labels)
    connection.execute(
        f"CREATE TABLE steps AS FROM lines WHERE rowid > {place} AND ({filled}) AND NOT ({repeated}) ORDER BY rowid",
        top[place],
    )
    # An unquoted separator inside a cell moves the rest of its row past the header's last column.
    named = max((index for index, name in enumerate(top[place]) if name), default=len(labels))
    beyond = " OR ".join(f"{label} <> ''" for label in labels[named + 1 :]) or "false"
    if (row := connection.execute(f"SELECT min(rowid) FROM steps WHERE {beyond}").fetchone()[0]) is not None:
        raise DatasetError(
            f"Row {row:,} has more cells than the header has names. Name every column, and put quotes "
            "around cells that hold the separator."
        )
    return columns


def _has_semicolons(connection: Any, source: str) -> bool:
    return bool(connection.execute(f"SELECT Delimiter = ';' FROM sniff_csv(?, {_AS_CELLS})", [source]).fetchone()[0])


def _header_score(names: list[str], field: Mapping[str, str]) -> tuple[int, int]:
    roles = {role for role, wanted in field.items() if match_names(names, wanted)} | {*find_roles(tuple(names))}
    # One lone cell that reads like a role, such as an action called "a", does not make a header.
    return len(roles) if len(roles) > 1 or "observation" in roles else 0, len(names)
