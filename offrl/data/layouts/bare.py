"""Files that are only to be scored, and need hold nothing but observations."""

from collections.abc import Iterable, Mapping

import numpy as np

from offrl.data.columns import Column
from offrl.data.expressions import expressions_in
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import find_fields, gather, require_fields, upright
from offrl.data.layouts.grouped import episodic_log
from offrl.data.layouts.recognition import search
from offrl.data.log import Fields, Log, numbers
from offrl.data.names import MissingFieldError, find_roles, match_names

_UNUSED = ("action", "reward", "action_prob", "action_log_prob", "next_observation", "next_action_mask", "length")


def read_observations(root: Group, field: Mapping[str, str]) -> Log:
    """Observations at the root, in a group, in a table, or in a group for each episode."""

    def holds_observations(names: list[str]) -> bool:
        if "observation" in field:
            return bool(match_names(names, field["observation"]))
        return "observation" in find_roles(tuple(names))

    parts = []
    for group, table in search(root, holds_observations)[0] or [(root, None)]:
        names = group.names if table is None else list(table)
        chosen = bare_roles(names, field)
        if table is None:
            fields = upright(find_fields(group, chosen), group)
        else:
            fields = gather(names, table.__getitem__, chosen)
        parts.append(with_stand_ins(fields))
        require_fields(parts[-1], names)
    if len(parts) > 1:
        return episodic_log("observations", parts)
    return Log(layout="observations", fields=parts[0], episodic=True)


def bare_roles(names: Iterable[str], field: Mapping[str, str]) -> dict[str, str]:
    """``field``, without the roles that scoring does not use and the optional fields that the file lacks."""
    kept = {
        role: name for role, name in field.items() if role == "observation" or not name or has_field(names, role, name)
    }
    return kept | dict.fromkeys((*_UNUSED, "confounder", "weight"), "")


def has_field(names: Iterable[str], role: str, wanted: str) -> bool:
    try:
        return bool(expressions_in({role: wanted}, list(names)) or match_names(names, wanted))
    except MissingFieldError:
        return False


def with_stand_ins(fields: Fields) -> Fields:
    """Add an allowed action and a reward for each row, so that the rows can be read as any other log's."""
    rows = next((len(leaf) for key, leaf in fields.items() if key[0] == "observation" and leaf.shape), 0)
    masks = fields.get(("action_mask",))
    actions = numbers(masks).argmax(axis=-1) if masks is not None and masks.shape[1:] else np.zeros(rows, np.int64)
    return fields | {("action",): Column.of("each field", actions), ("reward",): Column.of("", np.ones(rows))}
