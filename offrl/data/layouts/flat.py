"""One array for each field, found by its name: D4RL's layout, and the basis of all the others."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np
from h5py import check_enum_dtype

from offrl.data.cells import Cells
from offrl.data.columns import Column, stack
from offrl.data.expressions import Expression, expressions_in
from offrl.data.hdf5.groups import Group
from offrl.data.limits import MAX_COLUMNS, MAX_LEAVES
from offrl.data.log import SEVERAL_PARTS, Fields, Log
from offrl.data.names import (
    CONTEXT_ROLES,
    ESSENTIAL_ROLES,
    FLAG_ROLES,
    LABEL_ROLES,
    MissingFieldError,
    assign_roles,
    listing,
    natural,
    split_names,
)
from offrl.data.schema import Key
from offrl.errors import DatasetError

_IN_INFOS = {"action_mask": "action_mask", "truncated": "TimeLimit.truncated"}


def upright(fields: Fields, group: Group) -> Fields:
    """MATLAB's axes are always reversed, whatever their lengths."""
    if not group.is_matlab:
        return fields
    return {key: column.transposed() if column.shape[1:] else column for key, column in fields.items()}


def find_fields(group: Group, field: Mapping[str, str]) -> Fields:
    """The group's fields, and those that Gymnasium keeps among its infos."""
    fields = gather(group.names, group.__getitem__, field, group)
    for info in ("infos", "info"):
        if info in group and group.is_group(info):
            extras = group.group(info)
            for role, name in _IN_INFOS.items():
                if (role,) not in fields and role not in field and name in extras:
                    fields |= leaves((role,), extras[name])
    return fields


def gather(
    names: list[str], get: Callable[[str], Group | Column], field: Mapping[str, str], group: Group | None = None
) -> Fields:
    """The fields among some names, with families of columns stacked into vectors.

    Given their ``group``, a name in ``field`` may also be a path from it, or else from the file's root.
    """
    if len(names) > MAX_COLUMNS:
        raise DatasetError(f"There are {len(names):,} fields side by side, and the limit is {MAX_COLUMNS:,}.")
    fields: Fields = {}
    pointed: dict[str, Group | Column] = {}
    for path in (part for name in field.values() for part in split_names(name)):
        if group and path and path not in names:
            for start in (group.root, group):
                if (node := start.find(path)) is not None:
                    pointed[path] = node
    for expression in expressions_in(field, [*names, *pointed]).values() if field else ():
        pointed[expression.text] = _computed(expression, get)
    for role, chosen in assign_roles([*names, *pointed], field).items():
        nodes = {name: pointed[name] if name in pointed else get(name) for name in chosen}
        if role in CONTEXT_ROLES:
            fields |= {
                key: x for name, node in nodes.items() for key, x in leaves(("context", role, name), node).items()
            }
            continue
        if len(chosen) == 1:
            fields |= leaves((role,), nodes[chosen[0]])
            continue
        columns = [node for node in nodes.values() if isinstance(node, Column) and len(node.shape) == 1]
        numeric = [decoded(role, column) for column in columns if column.is_numeric]
        if len(columns) == len(nodes) and len({column.shape for column in numeric}) == 1:
            fields[role,] = stack(f"{chosen[0]}..{chosen[-1]}", numeric)
            fields |= {(role, column.name): column for column in columns if not column.is_numeric}
        else:
            for name, node in nodes.items():
                part = name.rpartition("/")[2]
                fields |= leaves((role, part.replace("next_", "").replace("_next", "")), node)
    return _settle(fields, field)


def _computed(expression: Expression, get: Callable[[str], Group | Column]) -> Column:
    columns = {name: get(name) for name in expression.columns.values()}
    arrays = {name: decoded("reward", x).read() for name, x in columns.items() if isinstance(x, Column)}
    if len(arrays) < len(columns) or len({array.shape for array in arrays.values()}) != 1:
        raise DatasetError(f"The expression {expression.text!r} needs one or more arrays, all of one shape.")
    values = expression.evaluate(lambda name: Cells.of(name, arrays[name].ravel()))
    for name in expression.summed:  # In an array, NaN is a fault and not an empty cell.
        values = np.where(Cells.of(name, arrays[name].ravel()).empty_rows, np.nan, values)
    return Column.of(expression.text, values.reshape(next(iter(arrays.values())).shape))


def _settle(fields: Fields, field: Mapping[str, str]) -> Fields:
    """Go by shape where a name alone misleads."""
    if ("reward",) in fields:
        steps = fields["reward",].shape
    else:
        steps = next((column.shape[:1] for key, column in fields.items() if key[0] == "observation"), ())
    mask = fields.get(("not_done",))
    if mask is not None and "not_done" not in field and math.prod(mask.shape) != math.prod(steps):
        del fields["not_done",]
        if "mask" in mask.name.lower() and len(mask.shape) > 1 and "action_mask" not in field:
            fields.setdefault(("action_mask",), mask)
    for role, mask_role in (("observation", "action_mask"), ("next_observation", "next_action_mask")):
        if (role, "action_mask") in fields and "action_mask" not in field:
            fields.setdefault((mask_role,), fields[role, "action_mask"])
    if (lengths := fields.get(("length",))) is not None and lengths.shape in ((), steps):
        del fields["length",]
    # A count of episodes or a list of their names can be called what a column would be.
    return {
        key: column
        for key, column in fields.items()
        if key[0] not in LABEL_ROLES or key[0] in field or (len(key) == 1 and max(steps, default=0) in column.shape)
    }


def leaves(key: Key, node: Group | Column) -> Fields:
    """Every array at or under a node."""
    found: Fields = {}
    pending, visited = [(key, node)], 0
    while pending:
        path, item = pending.pop()
        if isinstance(item, Column):
            found[path] = decoded(key[0], item)
            continue
        if (visited := visited + len(item.names)) > MAX_LEAVES:
            raise DatasetError(f"{node.name} holds more than {MAX_LEAVES:,} arrays and groups, which is the limit.")
        for name in sorted(item.names, key=natural, reverse=True):
            pending.append(((*path, name.removeprefix("_index_")), item[name]))
    return found


def decoded(role: str, column: Column) -> Column:
    """A factor as its names, unless its codes serve as states. R's NA and pandas' NaT as NaN."""
    dtype, shape = column.dtype, column.shape[1:]
    if dtype.kind not in "iu" or not column.shape:
        return column
    levels = check_enum_dtype(dtype) or {}
    factor = min(levels.values(), default=0) == 1  # An enum from 0 holds an environment's own numbers.
    if factor and role in ("action", "reward", "column"):
        names = {code: name for name, code in levels.items()}
        return column.map(np.vectorize(lambda code: names.get(code, ""), "O"), shape, object)
    if factor or levels.keys() == {"FALSE", "TRUE", "NA"}:
        missing = 0 if factor else levels["NA"]
    elif dtype.kind == "i" and dtype.itemsize >= 4 and role != "action":  # No action may be negative anyway.
        missing = -(2 ** (8 * dtype.itemsize - 1))
    else:
        return column
    if not any((block == missing).any() for block in column.blocks()):
        return column
    return column.map(lambda rows: np.where(rows == missing, np.nan, rows), shape, np.float64)


def pickled(name: str, rows: int) -> Column:
    """Stands for a column that is stored as a pickle."""

    def refuse(start: int, stop: int) -> NoReturn:
        raise DatasetError(
            f"{name} is stored as a pickle, which could run code and is never loaded. Store it as numbers. "
            'For text, pandas has to_hdf(format="table").'
        )

    return Column.by_rows(f"{name} (a pickle, which is never loaded)", (rows,), object, refuse)


def require_fields(fields: Fields, names: Iterable[str] | None = None) -> None:
    """``names`` are what the user could choose among, if that is more than the fields."""
    roles = {key[0] for key in fields}
    if missing := [role for role in ESSENTIAL_ROLES if role not in roles]:
        names = [column.name for column in fields.values()] if names is None else names
        raise MissingFieldError(
            f"Found no {'s and no '.join(missing)}s. The fields are {listing(names, 40)}. "
            f"Choose among them with {' '.join(f'--field {role}=NAME' for role in missing)}. "
            "Observations can be several names, with commas between."
        )
    for key, column in fields.items():
        if len(key) > 1 and not key[0].endswith(("observation", "context")):
            advice = SEVERAL_PARTS if key[0] == "action" else f"Choose one with --field {key[0]}=NAME."
            raise DatasetError(f"{column.name} is one of several parts of the field {key[0]}. {advice}")


def read_attributes(log: Log, group: Group) -> Log:
    """Add what the group, or else the file's root, says about the task."""
    env_id, count = log.env_id, log.num_actions
    for holder in (group, group.root):
        env_id = env_id or holder.text("env_id") or holder.text("env_name")
        if count is None:
            count = holder.integer("num_actions" if "num_actions" in holder.attribute_names else "n_actions")
    return replace(log, env_id=env_id, num_actions=count)


def is_rollout(fields: Fields) -> bool:
    rewards, actions = fields["reward",].shape, fields["action",].shape
    if len(rewards) < 2 or rewards[1] == 1 or math.prod(rewards[2:]) != 1 or len(actions) < 2:
        return False
    leaves = [column.shape for key, column in fields.items() if key[0] == "observation"]
    if rewards[0] == 1 and all(len(shape) == 2 and shape[1] == rewards[1] for shape in leaves):
        return False  # Row vectors.
    return all(
        len(shape) > 1 and abs(shape[0] - rewards[0]) + abs(shape[1] - rewards[1]) <= 1 for shape in (actions, *leaves)
    )


def flat_log(layout: str, fields: Fields, oriented: bool) -> Log:
    """Unless it was known to be ``oriented``, the time axis of a square array is in doubt."""
    log = Log(layout=layout, fields=fields)
    observed = list(log.leaves("observation").values())
    if not all(column.shape for column in log.fields.values()):
        return log
    log = _with_episode_list(log)
    if not oriented and len(log) > 1 and (square := [c for c in observed if c.shape == (len(log), len(log))]):
        log = log.warned(
            f"{square[0].name} has as many columns as rows, so either axis could be time. The first is used. "
            "If the file is from R, check that its features are not transposed."
        )
    if log.runs is None and all(len(leaf) == len(log) + 1 for leaf in observed):
        ends = [log.fields[role,] for role in FLAG_ROLES if (role,) in log.fields]
        labels = log.fields.get(("episode",))
        single = labels is None or len(np.unique(labels.read())) == 1
        return replace(log, trailing=single and not any(end.read(0, len(log) - 1).any() for end in ends))
    return log


def _with_episode_list(log: Log) -> Log:
    """Boundaries given as one number for each episode: its length, its first row or the row after its last."""
    fields = {key: column for key, column in log.fields.items() if key != ("length",)}
    for role in ("length", "first", "done"):
        column = log.fields.get((role,))
        if column is None or not column.is_numeric or not 0 < len(column) < len(log):
            continue
        listed = column.read().ravel().astype(np.int64)
        edges = np.cumsum(listed) if role == "length" else listed if role == "done" else np.append(listed[1:], len(log))
        runs = np.diff(edges, prepend=0)
        if edges[-1] == len(log) and runs.min() > 0 and (role != "first" or listed[0] == 0):
            log = replace(log, runs=runs, episodic=True)
            fields.pop((role,), None)
        elif role == "length":
            log = log.warned(f"{column.name} adds up to {edges[-1]:,}, not {len(log):,}, and is not used.")
    return replace(log, fields=fields)


def orient_episodes(episodes: list[Fields]) -> list[Fields]:
    """Time first in each. One episode may be as long as it is wide, but time is the axis that varies between them."""
    for key in episodes[0]:
        shapes = {fields[key].shape for fields in episodes if key in fields}
        if len({shape[1:] for shape in shapes}) > 1 and len({shape[:-1] for shape in shapes}) == 1:
            episodes = [fields | {key: fields[key].transposed()} if key in fields else fields for fields in episodes]
    return [orient(fields) for fields in episodes]


def orient(fields: Fields) -> Fields:
    """Time first. R, Julia and MATLAB store axes in reverse, which the length of the rewards reveals."""
    shape = fields["reward",].shape
    if not shape:
        return fields
    row_vector = len(shape) == 2 and shape[0] == 1
    steps = shape[-1] if row_vector else shape[0]

    def turned(column: Column) -> Column:
        if len(column.shape) < 2 or column.shape[-1] not in (steps, steps + 1):
            return column
        fits = len(column) in (steps, steps + 1) and not (row_vector and steps > 1 and column.shape[-1] == steps)
        return column if fits else column.transposed()

    return {key: turned(column) for key, column in fields.items()}
