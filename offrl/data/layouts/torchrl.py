"""TorchRL's rollouts, saved with tensordict's ``to_h5``, and its replay buffer checkpoints."""

import math
from collections.abc import Mapping

import numpy as np

from offrl.data.columns import Column
from offrl.data.hdf5.groups import Group
from offrl.data.layouts.flat import gather, require_fields
from offrl.data.layouts.grouped import episodic_log, padded_episodes
from offrl.data.layouts.rollout import flatten, swapped
from offrl.data.log import Fields, Log
from offrl.data.names import match_names, natural, role_of
from offrl.errors import DatasetError

_BOOKKEEPING = ("collector", "episode_reward", "is_init", "index", "info", "infos", "reward_to_go")
_COUNTERS = ("step_count", "traj_count", "traj_ids")
_OUTCOMES = ("reward", "terminated", "truncated", "done", "action_mask")


def read_ted(group: Group, field: Mapping[str, str]) -> Log:
    """Whatever is both at the root and under ``next`` is observed. The root's own flags are from before."""
    following = group.group("next")
    observed = _observed([name for name in group.names if name in following], field)
    observed = observed or _observed([name for name in group.names if role_of(name) == "observation"], field)
    names = [name for name in group.names if role_of(name) in ("action", "action_log_prob", "action_mask")]
    chosen = {"observation": ",".join(observed)}
    if all(name in following for name in observed):
        chosen["next_observation"] = ",".join(f"next/{name}" for name in observed)
    for role in _OUTCOMES:
        if role in following:
            chosen["next_action_mask" if role == "action_mask" else role] = f"next/{role}"
    names += [name for name in group.names if name in observed or name in field.values()]
    given = {role: name for role, name in field.items() if role != "observation"}
    fields = gather(list(dict.fromkeys(names)), group.__getitem__, chosen | given, group)
    require_fields(fields, group.names)

    shape = following.column("done" if "done" in following else "reward").shape
    batch = shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape
    if group.attribute("time_first"):
        fields, batch = swapped(fields), (shape[1], shape[0], *batch[2:])
    for _ in batch[2:]:
        fields = flatten(fields, *fields["reward",].shape[:2])
    valid = None if group.attribute("time_first") else group.find("mask" if "mask" in group else "collector/mask")
    if len(batch) < 2:
        if isinstance(labels := group.find("collector/traj_ids"), Column):
            fields["episode",] = labels
        return Log(layout="ted", fields=fields, settled=True)
    if isinstance(valid, Column) and valid.shape[: len(batch)] == batch and valid.nbytes == math.prod(batch):
        lengths = np.count_nonzero(valid.read().reshape(-1, batch[-1]), axis=1)
        return episodic_log("ted", padded_episodes(fields, lengths), settled=True)
    envs, steps = math.prod(batch[:-1]), batch[-1]
    return Log(layout="ted", fields=flatten(fields, envs, steps), runs=np.full(envs, steps), settled=True)


def _observed(names: list[str], field: Mapping[str, str]) -> list[str]:
    if "observation" in field:
        return match_names(names, field["observation"]) or [field["observation"]]
    kept = [name for name in names if name not in _BOOKKEEPING + _COUNTERS]
    return sorted((name for name in kept if role_of(name) not in (*_OUTCOMES, "action", "not_done")), key=natural)


def read_checkpoint(root: Group, field: Mapping[str, str]) -> Log:
    """Whatever has one more row than the rewards is observed."""
    remaining = None
    if not root.column("is_full").read().all():
        if "_storage_shape" in root and root.column("_storage_shape").read().size > 1:
            raise DatasetError(
                "This buffer has several axes and is not full, so its filler cannot be told from its steps. "
                "Save its contents with buffer[:].to_h5(path)."
            )
        remaining = int(root.column("_len").read().item())
    episodes: list[Fields] = []
    for name in sorted((name for name in root.names if name.startswith("traj_")), key=natural):
        if remaining is not None and remaining <= 0:
            break
        group = root.group(name)
        steps = len(group.column("reward"))
        longer = [part for part in group.names if _rows(group[part]) == steps + 1]
        fields = gather(group.names, group.__getitem__, {**field, "observation": ",".join(_observed(longer, field))})
        if remaining is not None and (remaining := remaining - steps) < 0:
            # The last written step is followed by filler, so it serves only as an observation.
            fields = {key: column.rows(0, len(column) + remaining - 1) for key, column in fields.items()}
        episodes.append(fields)
    return episodic_log("torchrl_traj", episodes, settled=True)


def _rows(node: Group | Column) -> int | None:
    while isinstance(node, Group) and node.names:
        node = node[node.names[0]]
    return len(node) if isinstance(node, Column) and node.shape else None
