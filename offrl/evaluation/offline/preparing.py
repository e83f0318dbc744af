"""Which steps are judged: a log checked against the policy, cut to a size that can be afforded."""

import math
from dataclasses import replace

import numpy as np

from offrl.data.dataset import Dataset
from offrl.errors import DatasetError
from offrl.policy.observations import label
from offrl.policy.policy import Policy


def adapt(data: Dataset, policy: Policy) -> Dataset:
    """``data`` with the policy's observation parts, in its order, and its numbers for the actions."""
    logged, observations = data.logged, {}
    for field in policy.architecture.fields:
        if field.key not in logged.observations:
            found = ", ".join("/".join(("observation", *key)) for key in logged.observations)
            raise DatasetError(
                f"The policy takes {label(field)}, but the log has {found}. "
                "Give a log with the fields that it was trained on."
            )
        leaf = logged.observations[field.key]
        if leaf.shape[1:] != field.shape and not {leaf.shape[1:], field.shape} <= {(), (1,)}:
            raise DatasetError(
                f"The policy takes {label(field)} of shape {list(field.shape)}, but the log's has shape "
                f"{list(leaf.shape[1:])}. Give a log of the task that it was trained on."
            )
        observations[field.key] = leaf.reshape(len(leaf), *field.shape)
    actions, masks = logged.actions, logged.action_masks
    if data.action_names and policy.action_names and masks is None:
        if unknown := [name for name in data.action_names if name not in policy.action_names]:
            raise DatasetError(
                f"The log takes the action {unknown[0]!r}, but the policy knows only "
                f"{', '.join(map(repr, policy.action_names))}. Give a log with those actions."
            )
        actions = np.array([policy.action_names.index(name) for name in data.action_names])[actions]
    elif data.action_base != policy.action_base:
        raise DatasetError(
            f"The policy numbers its actions from {policy.action_base}, but the log was read as numbering them "
            f"from {data.action_base}. If they are the same actions, give --action-base {policy.action_base}."
        )
    elif data.num_actions > policy.num_actions or (masks is not None and masks.shape[1] != policy.num_actions):
        raise DatasetError(
            f"The policy has {policy.num_actions} actions, but the log has {data.num_actions}. Give a log of the "
            f"task that it was trained on, or train with --num-actions {data.num_actions}."
        )
    logged = replace(logged, observations=observations, actions=actions)
    return replace(data, logged=logged, num_actions=policy.num_actions)


def sample(data: Dataset, policy: Policy, *, steps: int, values: int, seed: int) -> Dataset:
    """Random whole episodes, of about ``steps`` steps and ``values`` observed numbers at most."""
    size = policy.window * sum(math.prod(field.shape) for field in policy.architecture.fields)
    budget, lengths = max(min(steps, values // size), 100), data.store.lengths
    if len(data) <= budget:
        return data
    order = np.random.default_rng(seed).permutation(len(lengths))
    # Episodes too long for twenty to fit are cut short, since an interval needs many of them.
    longest = budget // min(20, len(lengths))
    count = np.searchsorted(np.minimum(lengths[order], longest).cumsum(), budget, side="right")
    chosen = data.select(np.sort(order[:count]))
    kept = np.minimum(chosen.logged.lengths, longest)
    return replace(
        chosen,
        logged=chosen.logged.take(np.arange(len(kept)), kept),
        has_final=chosen.has_final | (kept < chosen.logged.lengths),
    )
