"""One file's log, checked and cut into episodes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from offrl.data import values
from offrl.data.actions import Actions, read_actions, read_probabilities
from offrl.data.boundaries import find_boundaries
from offrl.data.cache import Cache
from offrl.data.diagnostics import doubts_about_ends, doubts_about_parts, doubts_about_rewards
from offrl.data.following import insert_rows, use_next_observations
from offrl.data.log import Fields, Log
from offrl.data.masks import leave_out_unfit_masks, read_masks
from offrl.data.options import ReadOptions
from offrl.data.rows import arrange_rows
from offrl.data.values import Flags, Indices, Places
from offrl.errors import DatasetError


@dataclass(frozen=True, kw_only=True, eq=False)
class Episodes:
    """``S`` steps in ``E`` episodes over ``R`` rows of observations, which have not been read yet."""

    log: Log
    observations: Fields  # [R, ...]
    action_masks: Flags | None  # [R, A]
    actions: Actions  # [S]
    rewards: NDArray[np.float32]  # [S]
    action_probs: NDArray[np.float32] | None  # [S]
    terminated: Flags  # [S]
    file_rows: Indices  # [S]
    lengths: Indices  # [E]
    first_rows: Indices  # [E]
    has_final: Flags  # [E], whether the observation after the last step is there.


def cut_episodes(log: Log, options: ReadOptions, cache: Cache) -> Episodes:
    arrange_rows(log, options, cache)
    bounds = find_boundaries(log, options)
    steps = bounds.steps
    if not steps.any():
        raise DatasetError("There are no transitions: no row holds a whole step.")

    def observed_places() -> Places:
        starts = _starts(steps, bounds.ends)
        return Places(None if log.trailing else log.file_rows, log.observation_rows(starts))

    leaves = {key: values.observations(leaf, observed_places) for key, leaf in log.leaves("observation").items()}
    ends, followed, inserted = use_next_observations(log, bounds, leaves, cache)
    starts, lasts = _starts(steps, ends), np.flatnonzero(ends)
    places = Places(log.file_rows, starts)

    leave_out_unfit_masks(log, options, steps)
    actions = read_actions(log, options, steps, places)
    probabilities = read_probabilities(log, actions, steps, places)
    logged_rewards = values.scalars(log.fields["reward",])
    log.warnings += doubts_about_rewards(log, options, bounds, logged_rewards, starts)
    if not steps.all():
        logged_rewards = np.where(np.roll(steps, 1) if bounds.arrival else steps, logged_rewards, 0)
    rewards = values.rewards(log.fields["reward",].name, logged_rewards, places)
    log.warnings += doubts_about_ends(log, options, bounds, starts, lasts, places) + doubts_about_parts(leaves)

    following = log.leaves("next_observation")
    if len(inserted):
        leaves = {key: insert_rows(leaf, following[key], inserted) for key, leaf in leaves.items()}
    keep = slice(None) if steps.all() else steps
    return Episodes(
        log=log,
        observations=leaves,
        action_masks=read_masks(log, actions, steps, inserted, places),
        actions=replace(actions, values=actions.values[keep]),
        rewards=(np.roll(rewards, -1) if bounds.arrival else rewards)[keep],
        action_probs=None if probabilities is None else probabilities[keep],
        terminated=bounds.terminated[keep],
        file_rows=(np.arange(len(log)) if log.file_rows is None else log.file_rows)[keep],
        lengths=lasts - starts + 1,
        first_rows=log.observation_rows(starts) + np.searchsorted(inserted, starts),
        has_final=followed[lasts],
    )


def _starts(steps: Flags, ends: Flags) -> Indices:
    return np.flatnonzero(steps & np.roll(ends | ~steps, 1))
