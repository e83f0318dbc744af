"""Finding the fields of a group by their names."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

from offrl.data.actions import SEVERAL_PARTS
from offrl.data.columns import Column, stack
from offrl.data.hdf5 import Group
from offrl.data.limits import MAX_COLUMNS, MAX_LEAVES
from offrl.data.log import Fields, Log
from offrl.data.roles import ESSENTIAL_ROLES, LABEL_ROLES, MissingFieldError, assign_roles, natural
from offrl.errors import DatasetError, listing
from offrl.schema import Key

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
    for path in (part.strip() for name in field.values() for part in name.split(",")):
        if group and path and path not in names:
            for start in (group.root, group):
                if (node := start.find(path)) is not None:
                    pointed[path] = node
    for role, chosen in assign_roles([*names, *pointed], field).items():
        nodes = {name: pointed[name] if name in pointed else get(name) for name in chosen}
        if len(chosen) == 1:
            fields |= leaves((role,), nodes[chosen[0]])
            continue
        columns = [node for node in nodes.values() if isinstance(node, Column) and len(node.shape) == 1]
        numeric = [column for column in columns if column.is_numeric]
        if len(columns) == len(nodes) and len({column.shape for column in numeric}) == 1:
            fields[role,] = stack(f"{chosen[0]}..{chosen[-1]}", numeric)
            fields |= {(role, column.name): column for column in columns if not column.is_numeric}
        else:
            for name, node in nodes.items():
                part = name.rpartition("/")[2]
                fields |= leaves((role, part.replace("next_", "").replace("_next", "")), node)
    return _settle(fields, field)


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
            found[path] = item
            continue
        if (visited := visited + len(item.names)) > MAX_LEAVES:
            raise DatasetError(f"{node.name} holds more than {MAX_LEAVES:,} arrays and groups, which is the limit.")
        for name in sorted(item.names, key=natural, reverse=True):
            pending.append(((*path, name.removeprefix("_index_")), item[name]))
    return found


def pickled(name: str, rows: int) -> Column:
    """Stands for a column that is stored as a pickle."""

    def refuse(start: int, stop: int) -> NoReturn:
        raise DatasetError(
            f"{name} is stored as a pickle, which could run code and is never loaded. Store it as numbers. "
            'For text, pandas has to_hdf(format="table").'
        )

    return Column.by_rows(f"{name} (a pickle, which is never loaded)", (rows,), object, refuse)


def require_fields(fields: Fields, names: Iterable[str]) -> None:
    roles = {key[0] for key in fields}
    if missing := [role for role in ESSENTIAL_ROLES if role not in roles]:
        raise MissingFieldError(
            f"Found no {'s and no '.join(missing)}s. The fields are {listing(names, 40)}. "
            f"Choose among them with {' '.join(f'--field {role}=NAME' for role in missing)}. "
            "Observations can be several names, with commas between."
        )
    for key, column in fields.items():
        if len(key) > 1 and not key[0].endswith("observation"):
            advice = SEVERAL_PARTS if key[0] == "action" else f"Choose one with --field {key[0]}=NAME."
            raise DatasetError(f"{column.name} is one of several parts of the field {key[0]}. {advice}")


def read_attributes(log: Log, group: Group) -> Log:
    """Add what the group, or else the file's root, says about the task."""
    for holder in (group, group.root):
        log.env_id = log.env_id or holder.text("env_id") or holder.text("env_name")
        if log.num_actions is None:
            log.num_actions = holder.integer("num_actions" if "num_actions" in holder.attribute_names else "n_actions")
    return log
