"""Tables that continue each other's episodes, as monthly exports of the same customers do, joined into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from offrl.cells import Cells
from offrl.data.tables.formats import check_marks, with_decimal_mark
from offrl.data.tables.identifiers import codes_of, is_named_like_an_id
from offrl.data.tables.table import Table
from offrl.names import LABEL_ROLES, assign_roles, listing, match_names, plain, role_of


def names_owners(episode: str) -> bool:
    """Whether the ids mean the same in every file, as a customer's does. An episode's number may start again."""
    return any(is_named_like_an_id(name) and not role_of(name) for name in episode.split(","))


def joined(tables: Sequence[Table], field: Mapping[str, str], formats: Mapping[str, str]) -> Table | None:
    """The columns that they share. None unless some episode is in several of them, at different times."""
    tables = [_spelt_as(table, tables[0]) for table in tables]
    names = [name for name in tables[0].columns if all(name in table.columns for table in tables)]
    roles = assign_roles(names, {role: x if match_names(names, x) else "" for role, x in field.items()})
    ids, clocks = roles.get("episode"), roles.get("step", roles.get("time", []))
    if not ids:
        return None
    labels = [name for role in LABEL_ROLES for name in roles.get(role, ())]
    tables = [with_decimal_mark(table, labels, formats) for table in tables]
    columns = {name: _end_to_end(tables, name, name in labels or is_named_like_an_id(name)) for name in names}
    files = Cells("", np.repeat(np.arange(len(tables)), [len(table.columns[ids[0]]) for table in tables]))

    def recur(keys: list[str]) -> bool:
        cells = [columns[name] for name in keys]
        return bool(codes_of([*cells, files]).max() > codes_of(cells).max())

    if not recur(ids) or (clocks and recur(ids + clocks)):
        return None
    warning = (
        f"Some values of {','.join(ids)} are in several files, so the files are read as one table, with its rows "
        "counted on from one file to the next."
    )
    if others := dict.fromkeys(name for table in tables for name in table.columns if name not in names):
        warning += f" Only some of the files have {listing(others)}, which is not used."
    return replace(
        tables[0],
        columns=columns,
        repeated=frozenset().union(*(table.repeated for table in tables)),
        point_example=next(filter(None, (table.point_example for table in tables)), None),
        warnings=(*(text for table in tables for text in table.warnings), warning),
    )


def _spelt_as(table: Table, first: Table) -> Table:
    """With the first table's spelling of each column's name."""
    lacking = {plain(name): name for name in first.columns if name not in table.columns}
    names = [name if name in first.columns else lacking.pop(plain(name), name) for name in table.columns]
    columns = zip(names, table.columns.values(), strict=True)
    return replace(table, columns={name: replace(cells, name=name) for name, cells in columns})


def _end_to_end(tables: Sequence[Table], name: str, label: bool) -> Cells:
    parts = [table.columns[name] for table in tables]
    spelt = [cells.words is not None for cells in parts]
    if not any(spelt):
        return replace(parts[0], values=np.concatenate([cells.values for cells in parts]))
    if label or all(spelt) or any(cells.text_rows.any() for cells in parts):
        return replace(
            Cells.of(name, np.concatenate([cells.text() for cells in parts])), kind=parts[spelt.index(True)].kind
        )
    for table in tables:
        check_marks(table, table.columns[name])
    return Cells(name, np.concatenate([cells.numbers() for cells in parts]))
