"""One array for each field: D4RL's layout, offrl's own, and most that are made by hand."""

import json
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from offrl.data.columns import Column
from offrl.data.hdf5 import Group
from offrl.data.layouts.fields import find_fields, read_attributes, require_fields
from offrl.data.layouts.rollout import is_rollout, rollout_log
from offrl.data.log import Fields, Log
from offrl.data.roles import FLAG_ROLES
from offrl.errors import DatasetError

FORMAT_VERSION = 1


def read_converted(root: Group, field: Mapping[str, str]) -> Log:
    """A file that offrl wrote. Its actions count from 0 and its conventions are settled."""
    if (version := root.integer("offrl_format")) != FORMAT_VERSION:
        raise DatasetError(
            f"It is in version {version} of offrl's format, from a newer release; this one reads version "
            f"{FORMAT_VERSION}. Upgrade offrl."
        )
    # Names that were chosen in the source mean nothing here.
    fields = find_fields(root, {role: name for role, name in field.items() if not name or name in root})
    require_fields(fields, root.names)
    names = tuple(map(str, json.loads(root.text("feature_names") or "[]")))
    if (column := fields.get(("observation",))) is not None and column.shape[1:] == (len(names),):
        fields["observation",] = replace(column, features=names)
    if "next_missing" in root:
        fields["next_missing",] = root.column("next_missing")
    log = read_attributes(Log(layout="flat", fields=fields, settled=True, action_base=0), root)
    log.renumbered_from = root.integer("original_action_base")
    if "action_names" in root:
        log.action_names = tuple(root.column("action_names").read().tolist())
    log.num_states = {tuple(key): int(count) for key, count in json.loads(root.text("num_states") or "[]")}
    return log


def flat_log(layout: str, fields: Fields, *, oriented: bool = False) -> Log:
    """``oriented`` promises that time is the first axis."""
    require_fields(fields, [column.name for column in fields.values()])
    if is_rollout(fields):
        return rollout_log(fields)
    log = Log(layout=layout, fields=fields if oriented else orient(fields))
    leaves = list(log.leaves("observation").values())
    if not all(column.shape for column in log.fields.values()):
        return log
    _read_episode_list(log)
    if not oriented and len(log) > 1 and (square := [c for c in leaves if c.shape == (len(log), len(log))]):
        log.warnings.append(
            f"{square[0].name} has as many columns as rows, so either axis could be time. The first is used. "
            "If the file is from R, check that its features are not transposed."
        )
    if log.runs is None and all(len(leaf) == len(log) + 1 for leaf in leaves):
        ends = [log.fields[role,] for role in FLAG_ROLES if (role,) in log.fields]
        labels = log.fields.get(("episode",))
        log.trailing = not any(end.read(0, len(log) - 1).any() for end in ends) and (
            labels is None or len(np.unique(labels.read())) == 1
        )
    return log


def _read_episode_list(log: Log) -> None:
    """Boundaries given as one number for each episode: its length, its first row or the row after its last."""
    for role in ("length", "first", "done"):
        column = log.fields.get((role,))
        if column is None or not column.is_numeric or not 0 < len(column) < len(log):
            continue
        listed = column.read().ravel().astype(np.int64)
        edges = np.cumsum(listed) if role == "length" else listed if role == "done" else np.append(listed[1:], len(log))
        runs = np.diff(edges, prepend=0)
        if edges[-1] == len(log) and runs.min() > 0 and (role != "first" or listed[0] == 0):
            log.runs, log.episodic = runs, True
            del log.fields[role,]
        elif role == "length":
            log.warnings.append(f"{column.name} adds up to {edges[-1]:,}, not {len(log):,}, and is not used.")
    log.fields.pop(("length",), None)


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
