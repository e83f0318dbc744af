"""``[envs, time, ...]`` arrays, as saved from vector environments."""

import numpy as np

from offrl.data.layouts.grouped import episodic_log, padded_episodes
from offrl.data.log import Fields, Log, numbers
from offrl.data.names import FLAG_ROLES, LABEL_ROLES
from offrl.data.store import Indices
from offrl.errors import DatasetError


def rollout_log(fields: Fields) -> Log:
    if (lengths := _lengths(fields)) is not None:
        lines = {key: column for key, column in fields.items() if key[0] not in ("length", "not_done")}
        return episodic_log("episodes", padded_episodes(lines, lengths))
    leaf = next(column for key, column in fields.items() if key[0] == "observation")
    time_major = len(leaf) == len(fields["action",]) + 1 or _steps_run_down(fields)
    if time_major:
        fields = swapped(fields)
    fields = {key: column for key, column in fields.items() if key[0] not in LABEL_ROLES}
    envs, steps = fields["action",].shape[:2]
    trailing = leaf.shape[not time_major] == steps + 1
    lines = flatten(fields, envs, steps, trailing=trailing)
    ended = np.zeros((envs, steps), np.bool_)
    for role in FLAG_ROLES:
        if (role,) in fields and fields[role,].is_numeric:
            ended |= fields[role,].read().reshape(envs, steps, -1)[..., 0] == 1
    episodic = bool(ended[:, -1].all() and not ended[:, :-1].any())  # Each line is one whole episode.
    padded = not (trailing or episodic or any(key[0] == "next_observation" for key in fields))
    runs = np.full(envs, steps)
    log = Log(layout="rollout", fields=lines, runs=runs, trailing=trailing, episodic=episodic, padded=padded)
    if envs <= steps or trailing or episodic:
        return log
    return log.warned(
        f"The arrays are read as {envs:,} environments of {steps:,} steps. "
        "If time is their first axis, swap the first two axes."
    )


def _steps_run_down(fields: Fields) -> bool:
    """Whether next observations show time to be the first axis, as it is in Stable-Baselines3's buffers."""
    key, leaf = next((key, column) for key, column in fields.items() if key[0] == "observation")
    following = fields.get(("next_observation", *key[1:]))
    if following is None or following.shape != leaf.shape or min(leaf.shape[:2]) < 2:
        return False
    corner = np.s_[:16, :16]
    now, after = (np.atleast_3d(column.pick(corner)) for column in (leaf, following))
    axes = tuple(range(2, now.ndim))
    return bool((after[:-1] == now[1:]).all(axes).mean() > (after[:, :-1] == now[:, 1:]).all(axes).mean())


def _lengths(fields: Fields) -> Indices | None:
    """Where each line is one padded episode: its length, as given or from a mask of the real steps."""
    if ("length",) in fields:
        return numbers(fields["length",]).ravel().astype(np.int64)
    shape = fields["action",].shape[:2]
    ends = [fields[role,] for role in ("terminated", "done") if (role,) in fields]
    if (mask := fields.get(("not_done",))) is None or not ends or "mask" not in mask.name.lower():
        return None
    valid, ended = (numbers(column).reshape(shape) != 0 for column in (mask, ends[0]))
    # A mask that is 0 on the last step itself means "not done" instead.
    padding = (ended & valid).any() and not (valid[:, 1:] & ~valid[:, :-1]).any() and not valid.all()
    return np.count_nonzero(valid, axis=1) if padding else None


def swapped(fields: Fields) -> Fields:
    """``[time, envs, ...]`` as ``[envs, time, ...]``."""
    return {key: x.transposed([1, 0, *range(2, len(x.shape))]) if x.shape[1:] else x for key, x in fields.items()}


def flatten(fields: Fields, envs: int, steps: int, *, trailing: bool = False) -> Fields:
    """Each environment's steps, one after the other."""
    for key, column in fields.items():
        longer = trailing and key[0] in ("observation", "action_mask")
        if column.shape[:2] != (envs, steps) and not (longer and column.shape[:2] == (envs, steps + 1)):
            raise DatasetError(
                f"{column.name} has shape {column.shape}, but the actions are {envs:,} environments of "
                f"{steps:,} steps. Every field of a rollout must start with those two axes."
            )
    return {key: column.flattened() for key, column in fields.items()}
