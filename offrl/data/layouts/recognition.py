"""Telling which layout a file has, and where in it the log lies."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from offrl.data.columns import Column
from offrl.data.hdf5.groups import Group
from offrl.data.layouts import d3rlpy, flat, frames, grouped, torchrl
from offrl.data.layouts.converted import read_converted
from offrl.data.layouts.minari import read_minari
from offrl.data.layouts.robomimic import read_robomimic
from offrl.data.layouts.rollout import rollout_log
from offrl.data.layouts.tianshou import read_tianshou
from offrl.data.log import Fields, Log
from offrl.data.names import (
    ESSENTIAL_ROLES,
    FLAG_ROLES,
    assign_roles,
    find_roles,
    listing,
    match_names,
    natural,
    role_of,
)
from offrl.errors import DatasetError

Holder = tuple[Group, dict[str, Column] | None]
"""A group that holds a log, and the log's columns if it is a table."""

_SPLITS = {"train", "training", "val", "valid", "validation", "eval", "test"}


def read_log(root: Group, field: Mapping[str, str]) -> Log:
    """The order matters: several libraries' files hold the flat layout's names too."""
    names = set(root.names)
    if root.attribute("offrl_format") is not None:
        return read_converted(root, field)
    if {"columns", "num_episodes", "version"} <= names:
        return d3rlpy.read_buffer(root, field)
    if {"columns", "total_size"} <= names:
        return d3rlpy.read_stacked(root)
    if "discrete_action" in names and names & {"terminals", "terminations"}:
        return d3rlpy.read_mdp_dataset(root, field)
    if (episode := _first_group(root, "episode_")) and "terminations" in episode and "truncations" in episode:
        return read_minari(root, field)
    if "data" in names and root.is_group("data") and _first_group(root.group("data"), "demo_"):
        return read_robomimic(root.group("data"), field)
    if "_meta" in names and root.attribute("maxsize") is not None:
        return read_tianshou(root, field)
    if {"_len", "is_full"} <= names and _first_group(root, "traj_"):
        return torchrl.read_checkpoint(root, field)
    keras = names & {"model_weights", "optimizer_weights", "layers"} or root.text("layer_names")
    if keras and not _holds_log(root.names, field):
        raise DatasetError("It holds the weights of a Keras model, not a log of decisions.")
    return _read_by_names(root, field)


def arrays_log(layout: str, fields: Fields, *, oriented: bool = False) -> Log:
    """Arrays with a row for each step, or a line for each environment. ``oriented`` promises that time is first."""
    flat.require_fields(fields)
    if flat.is_rollout(fields):
        return rollout_log(fields)
    return flat.flat_log(layout, fields if oriented else flat.orient(fields), oriented)


def _first_group(group: Group, prefix: str) -> Group | None:
    name = next((name for name in group.names if name.startswith(prefix) and name[len(prefix) :].isdecimal()), None)
    return group.group(name) if name and group.is_group(name) else None


def _read_by_names(root: Group, field: Mapping[str, str]) -> Log:
    if chosen := _chosen_group(root, field):
        return flat.read_attributes(_read_holder(*chosen, field), chosen[0])
    root, field = _narrowed(root, field)
    holders, passed = search(root, lambda names: _holds_log(names, field) or grouped.is_numbered(names))
    if not holders:
        # The root's own names explain what is missing, unless the user has pointed into its groups.
        fields = flat.find_fields(root, field)
        flat.require_fields(fields, passed or root.names)
        return flat.read_attributes(arrays_log("flat", fields), root)
    if len(holders) == 1:
        return flat.read_attributes(_read_holder(*holders[0], field), holders[0][0])
    places = [group.name for group, _ in holders]
    if len({part for place in places for part in place.lower().split("/")} & _SPLITS) > 1:
        parent, _, name = places[0].rpartition("/")
        example = places[0] if name.lower() in _SPLITS else f"{parent}/*"
        raise DatasetError(
            f"It holds several logs: {listing(places)}. Choose one by the path of a field, as in "
            f"--field reward={example}/rewards."
        )
    episodes = flat.orient_episodes([_episode(group, table, field) for group, table in holders])
    log = grouped.episodic_log("episodes", episodes)
    parents = {place.rpartition("/")[0] for place in places}
    if others := [name for name in passed if name[-2:-1].isdecimal() and name[:-1].rpartition("/")[0] in parents]:
        log = log.warned(f"Left out, because they hold no actions and rewards: the groups {listing(others)}.")
    return flat.read_attributes(log, holders[0][0])


def _read_holder(group: Group, table: dict[str, Column] | None, field: Mapping[str, str]) -> Log:
    if table is not None:
        fields = flat.gather(list(table), table.__getitem__, _relative(field, group))
        flat.require_fields(fields, table)
        layout = frames.LAYOUTS.get(group.text("pandas_type") or "", "records")
        return arrays_log(layout, fields, oriented=True)
    if "next" in group and isinstance(following := group["next"], Group) and "reward" in following:
        return torchrl.read_ted(group, field)
    usual = find_roles(tuple(group.names))
    if "reward" not in usual and "reward" not in field and grouped.is_numbered(group.names):
        return grouped.episodic_log("episodes", grouped.numbered_episodes(group, field))
    if all(role in usual and role not in field and group.is_group(usual[role][0][0]) for role in ESSENTIAL_ROLES):
        return grouped.episodic_log("episodes", grouped.episodes_by_role(group, assign_roles(group.names, field)))
    fields = _episode(group, None, field) if group.name else _fields(group, field)
    if any(not column.shape for key, column in fields.items() if key[0] in FLAG_ROLES):
        return grouped.episodic_log("episodes", [flat.orient(fields)])
    return arrays_log("flat", fields)


def _fields(group: Group, field: Mapping[str, str]) -> Fields:
    fields = flat.find_fields(group, field)
    flat.require_fields(fields, (f"{group.name}/{name}".lstrip("/") for name in group.names))
    return flat.upright(fields, group)


def _episode(group: Group, table: dict[str, Column] | None, field: Mapping[str, str]) -> Fields:
    if table is not None:
        return flat.gather(list(table), table.__getitem__, field)
    fields = _fields(group, field)
    if not any(key[0] in FLAG_ROLES for key in fields):
        for name in group.attribute_names:
            if (role := role_of(name)) in FLAG_ROLES and role not in field:
                flag = Column.of(f"the attribute {name} of {group.name}", np.asarray(group.attribute(name)))
                if flag.is_numeric and flag.read().max(initial=0) <= 1:  # `finished` may also be a date.
                    fields[role,] = flag
    return fields


def _holds_log(names: list[str], field: Mapping[str, str]) -> bool:
    usual = find_roles(tuple(names))
    found = [bool(match_names(names, field[role])) if role in field else role in usual for role in ESSENTIAL_ROLES]
    return sum(found) >= 2 or ("next" in names and found[1])


def _chosen_group(root: Group, field: Mapping[str, str]) -> Holder | None:
    """The group that a path in ``--field`` points into."""
    for wanted in field.values():
        parent, _, _ = wanted.partition(",")[0].rpartition("/")
        if parent not in ("", "next") and isinstance(group := root.find(parent), Group):  # TorchRL's is a part.
            inner = _relative(field, group)
            if group.text("pandas_type") in frames.LAYOUTS:
                return group, frames.frame_columns(group)
            if _holds_log(group.names, inner):
                return group, None
    return None


def _narrowed(root: Group, field: Mapping[str, str]) -> tuple[Group, Mapping[str, str]]:
    """A path such as ``train/*/rewards`` chooses the episodes in one group."""
    for wanted in field.values():
        parent, star, _ = wanted.partition("/*/")
        if star and isinstance(group := root.find(parent), Group):
            return group, {role: name.replace(parent + star, "") for role, name in field.items()}
    return root, field


def _relative(field: Mapping[str, str], group: Group) -> dict[str, str]:
    """``field``, with paths into the group reduced to names."""
    prefix = f"{group.name}/"
    return {
        role: ",".join(part.lstrip("/").removeprefix(prefix) for part in name.split(",")) if prefix in name else name
        for role, name in field.items()
    }


def search(root: Group, wanted: Callable[[list[str]], bool]) -> tuple[list[Holder], list[str]]:
    """The outermost groups and tables whose names are ``wanted``, and what was passed on the way to them."""
    seen: set[Group] = set()
    passed: list[str] = []

    def visit(group: Group) -> Iterator[Holder]:
        if group in seen:
            return
        seen.add(group)
        if wanted(group.names):
            yield group, None
            return
        tables = [frames.frame_columns(group)] if group.text("pandas_type") in frames.LAYOUTS else []
        for name in [] if tables else sorted(group.names, key=natural):
            if name.startswith("#"):  # MATLAB's own.
                continue
            if group.is_group(name):
                inner = group.group(name)
                if not (found := list(visit(inner))):
                    passed.append(f"{inner.name}/")
                yield from found
            elif group.is_records(name):
                tables.append(frames.record_columns(group.column(name)))
            else:
                passed.append(f"{group.name}/{name}".lstrip("/"))
        for table in tables:
            if wanted(list(table)):
                yield group, table
            else:
                passed.extend(table)

    return list(visit(root)), passed
