"""One file's log, checked and cut into episodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offrl.data import values
from offrl.data.actions import Actions, read_actions, read_masks, read_probabilities
from offrl.data.boundaries import Boundaries, find_boundaries
from offrl.data.cache import Cache
from offrl.data.columns import Column
from offrl.data.diagnostics import doubts_about_ends, doubts_about_rewards
from offrl.data.following import DIFFERENT, MISSING, compare_following, insert_rows
from offrl.data.log import Fields, Log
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
        return Places(None if log.trailing else log.file_rows, _observation_rows(log, starts))

    leaves = {key: values.observations(leaf, observed_places) for key, leaf in log.leaves("observation").items()}
    ends, followed, inserted = _use_next_observations(log, bounds, leaves, cache)
    starts, lasts = _starts(steps, ends), np.flatnonzero(ends)
    places = Places(log.file_rows, starts)

    actions = read_actions(log, options, steps, places)
    probabilities = read_probabilities(log, actions, steps, places)
    logged_rewards = values.scalars(log.fields["reward",])
    log.warnings += doubts_about_rewards(log, options, bounds, logged_rewards, starts)
    if not steps.all():
        logged_rewards = np.where(np.roll(steps, 1) if bounds.arrival else steps, logged_rewards, 0)
    rewards = values.rewards(log.fields["reward",].name, logged_rewards, places)
    log.warnings += doubts_about_ends(log, options, bounds, starts, lasts, places)

    following = log.leaves("next_observation")
    if len(inserted):
        leaves = {key: insert_rows(leaf, following[key], inserted) for key, leaf in leaves.items()}
    keep = slice(None) if steps.all() else steps
    return Episodes(
        log=log,
        observations=leaves,
        action_masks=_masks(log, actions, steps, inserted, places),
        actions=Actions(actions.values[keep], actions.count, actions.base, actions.names),
        rewards=(np.roll(rewards, -1) if bounds.arrival else rewards)[keep],
        action_probs=None if probabilities is None else probabilities[keep],
        terminated=bounds.terminated[keep],
        file_rows=(np.arange(len(log)) if log.file_rows is None else log.file_rows)[keep],
        lengths=lasts - starts + 1,
        first_rows=_observation_rows(log, starts) + np.searchsorted(inserted, starts),
        has_final=followed[lasts],
    )


def _starts(steps: Flags, ends: Flags) -> Indices:
    return np.flatnonzero(steps & np.roll(ends | ~steps, 1))


def _observation_rows(log: Log, rows: Indices) -> Indices:
    if log.trailing and log.runs is not None:
        return rows + np.searchsorted(np.cumsum(log.runs), rows, side="right")
    return rows


def _use_next_observations(log: Log, bounds: Boundaries, leaves: Fields, cache: Cache) -> tuple[Flags, Flags, Indices]:
    """The ends, the steps whose outcome is known, and the rows whose next observation must be inserted."""
    following = log.leaves("next_observation")
    if not following:
        return bounds.ends, bounds.followed, np.empty(0, np.int64)
    comparison = compare_following(leaves, following)
    outcome = cache.array("comparison", comparison, large=cache.is_large(leaves.values()))
    missing, inside = outcome == MISSING, bounds.steps & ~bounds.ends
    if (missing & inside).any():
        row = int((missing & inside).argmax())
        column = next(leaf for leaf in following.values() if not values.within(leaf.read(row, row + 1)))
        raise DatasetError(
            f"{column.name}: NaN, infinite or huge values in {np.count_nonzero(missing & inside):,} rows inside "
            f"episodes; the first is {Places(log.file_rows).describe(row)}. Fill them in, or leave the field "
            "out with --field next_observation=."
        )
    if (column_of_gaps := log.fields.get(("next_missing",))) is not None:
        missing = missing | values.flags(column_of_gaps, Places())
    jumps = inside & (outcome == DIFFERENT)
    if count := np.count_nonzero(jumps):
        advice = (
            "The rows seem shuffled or interleaved: each is still a valid transition, but returns and windows "
            "need whole episodes. Name an episode column with --field episode=NAME."
            if count > inside.sum() / 2
            else "Each is read as a time limit."
        )
        log.warnings.append(
            f"In {count:,} rows with no end flag, the next observation is not the next row's observation; the "
            f"first is {Places(log.file_rows).describe(int(jumps.argmax()))}. {advice}"
        )
    ends = bounds.ends | jumps
    wanted = ends & (jumps | ~bounds.followed) & ~missing
    return ends, bounds.followed | wanted, np.flatnonzero(wanted)


def _masks(log: Log, actions: Actions, steps: Flags, inserted: Indices, places: Places) -> Flags | None:
    if (column := log.fields.get(("action_mask",))) is None:
        return None
    masks = read_masks(column, actions.count, Places() if log.trailing else places)
    rows = _observation_rows(log, np.arange(len(log)))
    if (forbidden := steps & ~masks[rows, actions.values]).any():
        row = int(forbidden.argmax())
        raise DatasetError(
            f"{column.name} forbids the logged action in {forbidden.sum():,} rows; the first is action "
            f"{actions.values[row] + actions.base}, at {places.describe(row)}. A mask must be true where an "
            "action is allowed: correct it, or leave it out with --field action_mask=."
        )
    if len(inserted):
        unknown = Column.of("", np.broadcast_to(True, masks.shape))
        finals = read_masks(log.fields.get(("next_action_mask",), unknown), actions.count, places)
        masks = np.insert(masks, inserted + 1, finals[inserted], axis=0)
    masks[~masks.any(axis=1)] = True  # Only a final observation can have no action left.
    return masks
