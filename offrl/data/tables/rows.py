"""Rows that are not decisions of their own: copies of another, and options that were not chosen."""

from collections.abc import Iterable

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.tables.identifiers import FEWEST_ROWS, codes_of, is_named_like_an_id
from offrl.data.tables.roles import Roles, as_flags
from offrl.data.tables.table import Table
from offrl.errors import DatasetError, Question

_DISTINCT_ROWS = 100  # With fewer and no id, a small world may well repeat every one.


def copies(table: Table, names: Iterable[str] | None = None) -> Array:
    """For each row, the first that is the same in those columns, or in all."""
    firsts = np.arange(len(table))
    columns = [x for name in names or table.columns for x in table.columns[name].values.reshape(len(table), -1).T]
    # Hashing is far quicker than comparing, and leaves few rows to compare.
    rows, hashes = firsts.copy(), np.zeros(len(table), np.uint64)
    for start in range(0, len(columns), 4):
        for values in columns[start : start + 4]:
            hashes = (hashes ^ values[rows].astype(np.float64).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(32)
        ordered = np.sort(hashes)
        if 2 * len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]) < len(rows):
            rows, hashes = rows[alike := np.isin(hashes, repeats)], hashes[alike]
    if len(rows):
        groups = codes_of([Cells("", values[rows]) for values in columns])
        firsts[rows] = rows[np.unique(groups, return_index=True)[1]][groups]
    return firsts


def repeated_decisions(table: Table, roles: Roles, *, one_step: bool) -> Array:
    """As ``copies``. But if rows that share an id always share their action and reward, they are copies too.

    A join leaves such rows, with a tag or a time of loading that differs.
    """
    own, decision = np.arange(len(table)), [*roles.columns["action"], *roles.columns["reward"]]
    distinct = False
    for key in (key for key in _keys(table, roles) if one_step or len(key) > len(roles.columns.get("episode", key))):
        if ((named := copies(table, key)) == own).all():
            distinct = True
            continue
        paid, firsts = codes_of([table.columns[x] for x in roles.columns["reward"]]), copies(table, key + decision)
        telling = (named != own) & (paid != np.bincount(paid.ravel()).argmax()).reshape(len(table), -1).any(1)
        if telling.sum() >= FEWEST_ROWS and (firsts == named)[telling].mean() > 0.98:
            return firsts
    return own if distinct else copies(table)


def check_copies(table: Table, roles: Roles, firsts: Array) -> None:
    """Ask about copies where something, such as an id, tells all the other rows apart. Else they may be chance."""
    own = firsts == np.arange(len(firsts))
    if not (copied := len(np.unique(firsts[~own]))):
        return
    many = own.sum() >= _DISTINCT_ROWS and 20 * copied >= own.sum()
    keys = _keys(table, roles) + [[name] for name, x in table.columns.items() if many and x.values.ndim == 1]
    for key in keys:
        codes = codes_of([table.columns[name] for name in key])
        if 10 * (own.sum() - len(np.unique(codes[own]))) < copied:
            row = int((~own).argmax())
            raise Question(
                f"Are repeated rows decisions of their own? {(~own).sum():,} rows repeat the decision of another, even "
                f"in {','.join(key)}, as after a join; the first is row {row:,}, a copy of row {firsts[row]:,}. Copies "
                "would make the evidence seem stronger than it is. Give --duplicates drop to count each once, or "
                "--duplicates keep."
            )


def check_options(table: Table, roles: Roles) -> None:
    """Refuse a table that lists each decision's options, one a row, with a flag on the one that was taken."""
    flags = {name: x for name in roles.free(table) if (x := as_flags(table.columns[name])) is not None}
    flags = {name: x for name, x in flags.items() if FEWEST_ROWS <= 2 * x.sum() <= len(x)}
    actions = [table.columns[name] for name in roles.columns["action"]]
    clocks = roles.columns.get("step", roles.columns.get("time", []))
    for key in _keys(table, roles) if flags and actions[0].values.ndim == 1 else ():
        columns = [table.columns[name] for name in key]
        groups = codes_of(columns)
        for name in (name for name, x in flags.items() if (np.bincount(groups, x) == 1).all()):
            places = np.flatnonzero(flags[name][order := groups.argsort(kind="stable")])
            starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
            # A flag that is always on a group's first or last row marks its start or its end.
            fixed = (places == starts).all() or (places == np.append(starts[1:], len(order)) - 1).all()
            at_once = codes_of([*columns, *(table.columns[x] for x in clocks)]).max() == groups.max()
            if at_once and not fixed and codes_of([*columns, *actions]).max() + 1 == len(groups):
                raise DatasetError(
                    f"The table seems to list each decision's options: every {','.join(key)} has a row for each "
                    f"action, and {name} is set in just one. offrl needs one row for each decision. Reshape it: "
                    f"keep the rows where {name} is set, and put what the others say of their options in its columns."
                )


def _keys(table: Table, roles: Roles) -> list[list[str]]:
    """The columns that could name one decision: an id, alone or with a time."""
    ids = [[name] for name in roles.free(table) if is_named_like_an_id(name) and _is_varied(table.columns[name])]
    ids = [roles.columns["episode"], *ids] if "episode" in roles.columns else ids
    clocks = roles.columns.get("step", roles.columns.get("time"))
    return ids + [key + clocks for key in ids if clocks]


def _is_varied(cells: Cells) -> bool:
    return cells.values.ndim == 1 and len(np.unique(cells.values[:10_000])) > 2
