"""Warnings about data that loads, but may not mean what it seems to."""

from itertools import permutations

import numpy as np

from offrl.data.boundaries import Boundaries, tells_time_limits
from offrl.data.columns import Array, Column
from offrl.data.log import Fields, Log
from offrl.data.options import ReadOptions
from offrl.data.roles import TERMINATION_ROLES
from offrl.data.values import Indices, Places
from offrl.errors import listing


def doubts_about_ends(
    log: Log, options: ReadOptions, bounds: Boundaries, starts: Indices, lasts: Indices, places: Places
) -> list[str]:
    warnings = []
    lengths, terminated = lasts - starts + 1, bounds.terminated[lasts]
    if not bounds.marked.any():
        warnings.append(
            "No row is flagged in terminals or timeouts, so no episode terminates and "
            + (
                "each is read as cut off by a time limit. If the task ends, name its flag with --field terminated=NAME."
                if len(starts) > 1
                else "all rows are read as one episode. If there were resets, give --max-episode-steps."
            )
        )
    elif log.roles.isdisjoint(TERMINATION_ROLES):
        if "terminated" not in (options.field or {}):
            warnings.append(
                "The field terminals is missing, so no episode terminates and each is read as cut off by a time "
                "limit. If the task ends, name its flag with --field terminated=NAME."
            )
    elif log.runs is None and not log.episodic and not bounds.marked[lasts[-1]]:
        warnings.append(
            f"The last episode, from {places.describe(int(starts[-1]))}, has no end flag. "
            f"It is kept as a truncated episode of length {lengths[-1]:,}."
        )
    early = bounds.marked & ~log.run_ends() & np.roll(bounds.steps, -1)
    if "episode" in log.roles and not options.max_episode_steps and early.any():
        warnings.append(
            f"{early.sum():,} rows have an end flag although their value of {log.fields['episode',].name} goes on; "
            f"the first is {places.describe(int(early.argmax()))}. Each ends an episode. Check that the rows are "
            "in order, and that only an episode's last row is flagged."
        )
    if options.max_episode_steps or tells_time_limits(log) or (log.episodic and not terminated.all()):
        return warnings
    longest = np.count_nonzero(terminated & (lengths == lengths.max()))
    if longest >= 3 and longest > 1.5 * np.count_nonzero(lengths == lengths.max() - 1) and lengths.max() > 1:
        warnings.append(
            f"{longest:,} episodes terminate at exactly {lengths.max():,} steps, none is longer, and there are "
            f"no timeouts. If that is a time limit, give --max-episode-steps {lengths.max()}."
        )
    elif not log.episodic and not log.leaves("next_observation") and not log.trailing:
        limit = _hidden_limit(next(iter(log.leaves("observation").values())), starts, lengths)
        if limit:
            warnings.append(
                f"There are no timeouts, and observations jump after step {limit:,} of the longer episodes, as "
                f"at a reset. If that is a time limit, give --max-episode-steps {limit}."
            )
    return warnings


def _hidden_limit(leaf: Column, starts: Indices, lengths: Indices) -> int | None:
    """The step after which observations change far more than after the others, in a sample of the rows."""
    rows = leaf.read(0, min(50_000, 2**22 * len(leaf) // leaf.nbytes))
    if len(rows) < 30 or (rows.ndim == 1 and rows.dtype.kind != "f"):
        return None
    with np.errstate(all="ignore"):  # The values have not been checked yet.
        change = np.abs(np.diff(rows.reshape(len(rows), -1).astype(np.float64), axis=0))
        episode = np.searchsorted(starts, np.arange(len(change)), side="right") - 1
        step = np.arange(len(change)) - starts[episode] + 1
        inside = (step < lengths[episode]) & (step > 0)
        if inside.sum() < 20:
            return None
        change, step = change[inside], step[inside]
        usual = np.quantile(change, 0.9, axis=0)
        size = (change / np.where(usual > 0, usual, np.inf)).max(axis=1)
        jumps = step[size > max(1.5, 2 * float(np.median(size)))]
    if not len(jumps):
        return None
    # A limit shows as a jump at each of its multiples, and nearly never fails to.
    for limit in np.unique(jumps[jumps > 2])[:200]:
        due = np.count_nonzero(step % limit == 0)
        if due >= 2 and np.count_nonzero(jumps % limit == 0) >= max(0.8 * due, 0.25 * len(jumps)):
            # Faint jumps may pass by chance at a multiple of the limit, where few are due.
            parts = [part for part in range(3, limit) if limit % part == 0]
            seen = (part for part in parts if 2 * np.sum(jumps % part == 0) > np.sum(step % part == 0) + due)
            return int(next(seen, limit))
    return None


def doubts_about_rewards(
    log: Log, options: ReadOptions, bounds: Boundaries, rewards: Array, starts: Indices
) -> list[str]:
    if bounds.arrival:
        if count := np.count_nonzero(np.nan_to_num(rewards[starts])):
            return [
                f"Each reward is read from the row after its action, but {count:,} episodes have a reward in "
                "their first row, which is lost. If rewards lie beside their actions, give --reward-alignment step."
            ]
    elif options.autoreset == "next_step" and not log.settled:
        if count := np.count_nonzero(np.nan_to_num(rewards[~bounds.steps & ~(log.run_ends() & log.padded)])):
            return [
                f"--autoreset next_step skips the row after each end flag, but {count:,} of those rows have a "
                "reward. Is it same_step?"
            ]
    elif not (log.settled or options.reward_alignment):
        firsts = starts[1:][~bounds.ends[starts[1:]]]
        seconds = firsts[~bounds.ends[firsts + 1]] + 1
        if len(seconds) >= 5 and not rewards[firsts].any() and np.mean(rewards[seconds] != 0) > 0.8:
            return [
                "The reward after every end flag is 0, unlike the others. If that row holds the final "
                "observation, give --autoreset next_step. If each reward lies one row after its action, give "
                "--reward-alignment arrival. Otherwise give --reward-alignment step."
            ]
    return []


def doubts_about_actions(counts: Indices, base: int, base_known: bool) -> list[str]:
    unseen = np.flatnonzero(counts == 0)
    if not len(unseen):
        return ["There is only one action. If there are others, give --num-actions."] * (len(counts) == 1)
    hint = " If actions are numbered from 1, give --action-base 1." if unseen[0] == 0 and not base_known else ""
    return [
        f"{len(unseen):,} of the {len(counts):,} actions never occur in the log, so nothing can be learnt "
        f"about them: action {listing(unseen + base)}.{hint}"
    ]


def doubts_about_leaf(name: str, leaf: Array) -> list[str]:
    """Constant features. In an image, a border that never changes is normal."""
    if leaf.ndim > 2:
        return []
    constant = np.ones(leaf[0].size, np.bool_)
    first, step = leaf[:1].reshape(1, -1), max(1, 2**16 // len(constant))
    for start in range(0, len(leaf), step):
        rows = leaf[start : start + step].reshape(-1, len(constant))
        constant[constant] = (rows[:, constant] == first[:, constant]).all(axis=0)
        if not constant.any():
            return []
    where = "" if constant.all() else f" in column {listing(np.flatnonzero(constant))}"
    return [f"{name} is constant{where}, which tells a policy nothing."]


def doubts_about_parts(leaves: Fields) -> list[str]:
    """A pair such as ``obs0`` and ``obs1``, of which one is really the next observation."""
    if len(leaves) != 2 or len({leaf.shape for leaf in leaves.values()}) != 1:
        return []
    for first, second in permutations(leaves.values()):
        now, after = (leaf.read(0, min(100, len(leaf))).reshape(min(100, len(leaf)), -1) for leaf in (first, second))
        leads = (after[:-1] == now[1:]).all(axis=1) & (after[:-1] != now[:-1]).any(axis=1)
        if leads.sum() > max(3, 0.6 * len(leads)):
            return [
                f"{second.name} holds the next row of {first.name}, yet both are read as observed. If it is the "
                "next observation, name the two with --field observation=NAME --field next_observation=NAME."
            ]
    return []
