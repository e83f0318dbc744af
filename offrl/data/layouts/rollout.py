"""``[envs, time, ...]`` arrays, as saved from vector environments."""

import math

import numpy as np

from offrl.data.columns import Column
from offrl.data.log import Fields, Log
from offrl.errors import DatasetError


def is_rollout(fields: Fields) -> bool:
    rewards, actions = fields["reward",].shape, fields["action",].shape
    if len(rewards) < 2 or rewards[1] == 1 or math.prod(rewards[2:]) != 1 or len(actions) < 2:
        return False
    leaves = [column.shape for key, column in fields.items() if key[0] == "observation"]
    if rewards[0] == 1 and all(len(shape) == 2 and shape[1] == rewards[1] for shape in leaves):
        return False  # Row vectors.
    return all(
        len(shape) > 1 and abs(shape[0] - rewards[0]) + abs(shape[1] - rewards[1]) <= 1
        for shape in (actions, *leaves)
    )


def rollout_log(fields: Fields) -> Log:
    leaf = next(column for key, column in fields.items() if key[0] == "observation")
    time_major = len(leaf) == len(fields["action",]) + 1
    if time_major:
        fields = {
            key: column.transposed([1, 0, *range(2, len(column.shape))]) if column.shape[1:] else column
            for key, column in fields.items()
        }
    fields = {
        key: column for key, column in fields.items() if key[0] not in ("episode", "env", "step", "time")
    }
    envs, steps = fields["action",].shape[:2]
    trailing = leaf.shape[not time_major] == steps + 1
    log = Log(
        layout="rollout",
        fields=flatten(fields, envs, steps, trailing=trailing),
        runs=np.full(envs, steps),
        trailing=trailing,
    )
    ended = np.zeros((envs, steps), np.bool_)
    for role in ("terminated", "truncated", "done"):
        if (role,) in fields and fields[role,].is_numeric:
            ended |= fields[role,].read().reshape(envs, steps, -1)[..., 0] == 1
    log.episodic = bool(ended[:, -1].all() and not ended[:, :-1].any())  # Each line is one whole episode.
    log.padded = not (trailing or log.episodic or log.leaves("next_observation"))
    if envs > steps and not (trailing or log.episodic):
        log.warnings.append(
            f"The arrays are read as {envs:,} environments of {steps:,} steps. "
            "If time is their first axis, swap the first two axes."
        )
    return log


def flatten(
    fields: Fields, envs: int, steps: int, *, trailing: bool = False
) -> dict[tuple[str, ...], Column]:
    """Each environment's steps, one after the other."""
    for key, column in fields.items():
        longer = trailing and key[0] in ("observation", "action_mask")
        if column.shape[:2] != (envs, steps) and not (longer and column.shape[:2] == (envs, steps + 1)):
            raise DatasetError(
                f"{column.name} has shape {column.shape}, but the actions are {envs:,} environments of "
                f"{steps:,} steps. Every field of a rollout must start with those two axes."
            )
    return {key: column.flattened() for key, column in fields.items()}
