"""Logs that keep each episode apart: in a group, under a numbered name, or in a padded line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from offrl.data.columns import Column, concatenate
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import leaves, require_fields
from offrl.data.log import Fields, Log
from offrl.data.names import FLAG_ROLES, LABEL_ROLES, assign_roles, find_roles, natural
from offrl.data.store import Indices
from offrl.errors import DatasetError

_NUMBERED = re.compile(r"(.*?[^\W\d_])[_-]?([0-9]{1,18})(?:_([0-9]{1,18}))?")


def episodic_log(layout: str, episodes: Sequence[Fields], *, settled: bool = False) -> Log:
    """The episodes end to end. A flag may be one value, which then belongs to the last step."""
    for fields in episodes:
        require_fields(fields)
        for key, column in fields.items():
            if not column.shape and key[0] in ("action", "reward"):  # One step, squeezed.
                fields[key] = Column.of(column.name, column.read()[None])
            elif not column.shape and key[0] not in FLAG_ROLES:
                raise DatasetError(f"{column.name} is a single value, but must have one row for each step.")
    episodes = [fields for fields in episodes if len(fields["action",])]
    if not episodes:
        raise DatasetError("There are no transitions: no episode has a step.")
    runs = np.array([len(fields["action",]) for fields in episodes])
    trailing = any(len(column) == runs[0] + 1 for key, column in episodes[0].items() if key[0] == "observation")
    joined: Fields = {}
    log = Log(layout=layout, fields={}, runs=runs, episodic=True, trailing=trailing, settled=settled)
    for key in dict.fromkeys(key for fields in episodes for key in fields):
        columns = [fields.get(key) for fields in episodes]
        present = [column for column in columns if column is not None]
        if key[0] in FLAG_ROLES:
            joined[key] = _flags(present[0].name, columns, runs)
        elif key[0] in (*LABEL_ROLES, "length"):
            # A group may hold several episodes, which a column of its own tells apart.
            if key[0] == "episode" and [len(column) for column in present] == runs.tolist():
                joined[key] = _joined(present, runs)
        elif len(present) < len(episodes):
            lacking = episodes[columns.index(None)]["action",].name
            problem = f"{present[0].name} has no counterpart beside {lacking}"
            if key[0] in ("observation", "action_mask", "not_done"):
                raise DatasetError(f"{problem}. Every episode needs the same fields.")
            log = log.warned(f"{problem}, so that field is not used.")
        elif not present[0].is_numeric and key[0].endswith("observation"):
            joined[key] = present[0]  # It is left out, so its rows do not matter.
        else:
            longer = key[0] == "observation" or (key[0] == "action_mask" and len(present[0]) > runs[0])
            joined[key] = _joined(present, runs + (trailing and longer))
    return replace(log, fields=joined)


def _joined(columns: Sequence[Column], lengths: Indices) -> Column:
    for column, length in zip(columns, lengths.tolist(), strict=True):
        if len(column) != length:
            raise DatasetError(
                f"{column.name} has {len(column):,} rows, where its episode's actions call for {length:,}. "
                "Each field needs one row for each step, and observations may have one more in every episode."
            )
    name = re.sub(r"(?<![^\W_])(?:[0-9]+)(?=/|$)|(?<=[a-z])[0-9]+(?=/)", "*", columns[0].name, count=1)
    return replace(concatenate(columns), name=name if len(columns) > 1 else columns[0].name)


def _flags(name: str, columns: Sequence[Column | None], runs: Indices) -> Column:
    whole = []
    for column, length in zip(columns, runs.tolist(), strict=True):
        if column is None or (column.shape in ((), (1,)) and column.is_numeric):
            flags = np.zeros(length, np.bool_ if column is None else column.dtype)
            flags[-1:] = 0 if column is None else column.read()
            column = Column.of(name, flags)
        whole.append(column.reshape_rows(()) if column.shape[1:] == (1,) else column)
    return _joined(whole, runs)


def numbered_episodes(group: Group, field: Mapping[str, str]) -> list[Fields]:
    """From names such as ``rewards_3``. In ``observations_3_1``, the 1 is a part of a tuple."""
    matches = [match for name in group.names if (match := _NUMBERED.fullmatch(name))]
    roles = assign_roles(dict.fromkeys(match[1] for match in matches), field)
    keys = {stem: (role,) if len(stems) == 1 else (role, stem) for role, stems in roles.items() for stem in stems}
    episodes: dict[int, Fields] = {}
    for match in sorted(matches, key=lambda match: (int(match[2]), int(match[3] or 0))):
        if key := keys.get(match[1]):
            path = key if match[3] is None else (*key, match[3])
            episodes.setdefault(int(match[2]), {}).update(leaves(path, group[match[0]]))
    return list(episodes.values())


def is_numbered(names: Sequence[str]) -> bool:
    """Whether actions and rewards both come in numbered arrays."""
    stems = dict.fromkeys(match[1] for name in names if (match := _NUMBERED.fullmatch(name)))
    return {"action", "reward"} <= find_roles(tuple(stems)).keys()


def episodes_by_role(group: Group, roles: Mapping[str, list[str]]) -> list[Fields]:
    """From a group for each field, with an array for each episode: ``rewards/3``."""
    episodes: dict[str, Fields] = {}
    for role, (name, *_) in roles.items():
        if isinstance(holder := group[name], Group):
            for episode in holder.names:
                episodes.setdefault(episode, {}).update(leaves((role,), holder[episode]))
    return [episodes[name] for name in sorted(episodes, key=natural)]


def padded_episodes(fields: Fields, lengths: Indices) -> list[Fields]:
    """From ``[episodes, time, ...]`` arrays whose lines are padded after those lengths."""
    count, width = fields["action",].shape[:2]
    if lengths.shape != (count,) or lengths.min() < 0 or lengths.max() > width:
        raise DatasetError(f"The episodes' lengths must be {count:,} numbers from 0 to {width:,}.")
    episodes: list[Fields] = [{} for _ in range(count)]
    for key, column in fields.items():
        if column.shape[:1] != (count,):
            raise DatasetError(f"{column.name} has shape {column.shape}, but there are {count:,} episodes.")
        lines = column.flattened() if column.shape[1:] else column
        lines = Column.of(lines.name, lines.read()) if lines.nbytes < 2**26 else lines
        stride = len(lines) // count
        for index, length in enumerate(lengths.tolist()):
            episodes[index][key] = lines.rows(index * stride, index * stride + max(0, stride - width + length))
            if stride == 1:
                episodes[index][key] = lines.rows(index, index + (key[0] in FLAG_ROLES or length))
    return episodes
