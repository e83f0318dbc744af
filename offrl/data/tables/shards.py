"""Tables that continue each other's episodes, as monthly exports of the same customers do, joined into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from offrl.data.cells import Cells
from offrl.data.names import LABEL_ROLES, assign_roles, listing, match_names, plain, role_of
from offrl.data.scratch import kept
from offrl.data.store import Flags
from offrl.data.tables.formats import check_marks, with_decimal_mark
from offrl.data.tables.identifiers import is_named_like_an_id
from offrl.data.tables.rows import copies
from offrl.data.tables.table import Table


def joined(
    tables: Sequence[Table], field: Mapping[str, str], formats: Mapping[str, str], *, one_step: bool
) -> Table | None:
    """The columns that they share. None unless an episode goes on from one to another, or they overlap."""
    tables = [_spelt_as(table, tables[0]) for table in tables]
    names = [name for name in tables[0].columns if all(name in table.columns for table in tables)]
    roles = assign_roles(names, {role: x if match_names(names, x) else "" for role, x in field.items()})
    ids, clocks = roles.get("episode", []), roles.get("step", roles.get("time", []))
    uneven = any(len({table.columns[name].values.shape[1:] for table in tables}) > 1 for name in names)
    if uneven or not (names and (ids or one_step)):
        return None
    labels = [name for role in LABEL_ROLES for name in roles.get(role, ())]
    tables = [with_decimal_mark(table, labels, formats) for table in tables]
    columns = {name: _end_to_end(tables, name, name in labels or is_named_like_an_id(name)) for name in names}
    whole, files = replace(tables[0], columns=columns), np.repeat(np.arange(len(tables)), list(map(len, tables)))

    def recurring(keys: list[str]) -> Flags:
        """The rows that repeat one of an earlier file in those columns."""
        return np.asarray(files[copies(whole, keys)] != files)

    # A customer's id means the same in every file. An episode's number may start again, and its steps then do too.
    lasting = "step" in roles or any(is_named_like_an_id(name) and not role_of(name) for name in ids)
    continued = False
    if ids and lasting:
        owners = copies(whole, ids)
        # If numbers start again, nearly all that recur repeat a step. A few that do are only slips.
        restarting = len(np.unique(owners[recurring(ids + clocks)])) if clocks else 0
        continued = len(np.unique(owners[files[owners] != files])) > 2 * restarting
    if not continued and recurring(names).sum() <= (0 if one_step else 0.9 * recurring(ids + clocks).sum()):
        return None
    shared = f"values of {','.join(ids)}" if continued else "rows"
    warning = (
        f"Some {shared} are in several files, so the files are read as one table, with its rows counted on from one "
        "file to the next."
    )
    if others := dict.fromkeys(name for table in tables for name in table.columns if name not in names):
        warning += f" Only some of the files have {listing(others)}, which is not used."
    rows = [table.before + table.rows for table in tables if table.rows is not None]
    return replace(
        whole,
        rows=np.concatenate(rows) if rows else None,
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
        return replace(parts[0], values=kept(np.concatenate([cells.values for cells in parts])))
    if label or all(spelt) or any(cells.text_rows.any() for cells in parts):
        text = Cells.of(name, np.concatenate([cells.text() for cells in parts]))
        return replace(text, values=kept(text.values), kind=parts[spelt.index(True)].kind)
    for table in tables:
        check_marks(table, table.columns[name])
    return Cells(name, np.concatenate([cells.numbers() for cells in parts]))
