"""One file's log as episodes, with each step's values checked and put in the store's types."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data.cache import Cache
from offrl.data.cells import Array
from offrl.data.columns import Column, without_gaps
from offrl.data.episodes.boundaries import Boundaries, checked_rows, doubts_about_ends, find_boundaries
from offrl.data.episodes.gaps import unmeasured
from offrl.data.episodes.labels import Taken, check_one_for_each, in_listed_order, read_labels
from offrl.data.episodes.masks import mask_width, may_be_advice, read_masks, with_final_masks
from offrl.data.episodes.next_observations import insert_rows, with_next_observations
from offrl.data.episodes.order import in_order, in_time_order, rows_of
from offrl.data.limits import MAX_ACTIONS, MAX_MAGNITUDE
from offrl.data.log import CONTINUOUS, SEVERAL_PARTS, Fields, Log, Places, Use, numbers, scalars, within
from offrl.data.options import ReadOptions
from offrl.data.schema import Key
from offrl.data.store import Flags, Indices
from offrl.errors import DatasetError

_SAMPLE_BYTES = 2**16


@dataclass(frozen=True, kw_only=True, eq=False)
class Episodes:
    """``S`` steps in ``E`` episodes over ``R`` rows of observations, which have not been read yet."""

    observations: Fields  # [R, ...]
    action_masks: Flags | None  # [R, A]
    actions: Taken  # [S]
    rewards: NDArray[np.float32]  # [S]
    action_probs: NDArray[np.float32] | None  # [S]
    terminated: Flags  # [S]
    file_rows: Indices  # [S]
    reward_rows: Indices  # [S], the file's rows that the rewards are in.
    context: Mapping[Key, Array]  # [S], by role and name.
    lengths: Indices  # [E]
    first_rows: Indices  # [E]
    has_final: Flags  # [E], whether the observation after the last step is there.
    unmeasured: Flags  # [E], whether the record stops without the last step's outcome.
    num_states: Mapping[Key, int]  # Where the file declares them.
    layout: str
    is_table: bool
    env_id: str | None
    env_setup: str | None
    kept: Mapping[str, Array]  # [S], other columns that were asked for.
    uses: Mapping[str, Use]
    warnings: tuple[str, ...]


def cut_episodes(log: Log, options: ReadOptions, cache: Cache | None) -> Episodes:
    """Without a ``cache``, everything stays in memory."""
    uses = log.uses or _uses(log, options)
    if log.dropped is not None:
        log = replace(rows_of(log, np.flatnonzero(~log.dropped), None), dropped=None)
    log = checked_rows(_with_time(log, options), options)
    if not log.trailing and ("episode" in log.roles or (log.runs is None and log.roles & {"env", "step"})):
        log = in_order(log, cache)
    elif log.runs is None and "time" in log.roles and not (log.trailing or log.episodic):
        log = in_time_order(log, "time" in (options.field or {}), cache)
    flagged = bounds = find_boundaries(log, options)
    if not (steps := bounds.steps).any():
        raise DatasetError("There are no transitions: no row holds a whole step.")

    def observed_places() -> Places:
        return Places(None if log.trailing else log.file_rows, log.observation_rows(_starts(flagged)))

    leaves = {key: _observations(leaf, log, observed_places) for key, leaf in log.leaves("observation").items()}
    inserted, following = np.empty(0, np.int64), log.leaves("next_observation")
    if following:
        # Inside a named episode, a jump is rows that are missing.
        jumps_end = options.episode_end == "terminated" and not log.episodic
        bounds, inserted = with_next_observations(log, bounds, leaves, cache, jumps_end=jumps_end)
    starts, lasts = _starts(bounds), np.flatnonzero(bounds.ends)
    places = Places(log.file_rows, starts)
    actions, masks = _actions_and_masks(log, options, steps, places)
    probabilities = _probabilities(log, actions, steps, places)
    rewards = scalars(log.fields["reward",])
    doubts = _doubts_about_rewards(log, options, flagged, rewards, starts)
    gaps = log.roles & {"reward_gap", "compared_gap", "unmeasured"}
    unknown = unmeasured(log, bounds, places, doubts) if gaps else np.zeros(len(log), np.bool_)
    if not steps.all():
        rewards = np.where(np.roll(steps, 1) if bounds.arrival else steps, rewards, 0)
    remedy = "Correct or rescale those rewards, or remove their episodes."
    places.check(log.fields["reward",].name, rewards, remedy, -MAX_MAGNITUDE, MAX_MAGNITUDE)
    doubts += _doubts_about_outliers(log.fields["reward",].name, rewards, places)
    doubts += doubts_about_ends(log, options, bounds, starts, lasts, places) + _doubts_about_parts(leaves)
    if len(inserted):
        leaves = {key: insert_rows(leaf, following[key], inserted) for key, leaf in leaves.items()}
    first = next(iter(leaves))
    keep = slice(None) if steps.all() else steps
    file_rows = np.arange(len(log)) if log.file_rows is None else log.file_rows
    return Episodes(
        observations=leaves | {first: replace(leaves[first], features=log.features)},
        action_masks=None if masks is None else with_final_masks(log, masks, inserted, places),
        actions=replace(actions, values=actions.values[keep]),
        rewards=(np.roll(rewards, -1) if bounds.arrival else rewards)[keep].astype(np.float32),
        action_probs=None if probabilities is None else probabilities[keep],
        terminated=bounds.terminated[keep],
        file_rows=file_rows[keep],
        reward_rows=(np.roll(file_rows, -1) if bounds.arrival else file_rows)[keep],
        lengths=lasts - starts + 1,
        first_rows=log.observation_rows(starts) + np.searchsorted(inserted, starts),
        has_final=bounds.followed[lasts],
        unmeasured=unknown[lasts],
        context={key: array[keep] for key, array in _context(log).items()},
        num_states=log.num_states,
        layout=log.layout,
        is_table=log.is_table,
        env_id=log.env_id,
        env_setup=log.env_setup,
        kept={key[0]: column.read()[keep] for key, column in log.leaves("kept").items()},
        uses=uses,
        warnings=(*log.warnings, *bounds.warnings, *actions.warnings, *doubts),
    )


def _uses(log: Log, options: ReadOptions) -> dict[str, Use]:
    uses: dict[str, Use] = {}
    for (role, *path), column in log.fields.items():
        role = path[0] if role == "context" else role
        reason = f"--field {role}" if role in (options.field or {}) else "its name"
        names = [] if log.settled else [x.name for x in column.features]  # offrl's own files hold them as one array.
        uses |= dict.fromkeys(names or [column.name], Use(role, reason))
    return uses


def _with_time(log: Log, options: ReadOptions) -> Log:
    """An array of times also says when each decision was made. Among single decisions, it may be an outcome."""
    column, named = log.fields.get(("time",)), "time" in (options.field or {})
    if log.is_table or column is None or not column.is_numeric or column.shape[1:] or (options.one_step and not named):
        return log
    return replace(log, fields=log.fields | {("context", "time", "time"): column})


def _context(log: Log) -> dict[Key, Array]:
    """A matrix is a column for each of its own."""
    arrays: dict[Key, Array] = {}
    for (role, *path), column in log.leaves("context").items():
        name, values = "/".join(path), column.read().reshape(len(column), -1)
        if role != "time" or values.dtype.kind != "f" or not (np.isinf(values).any() or np.isnan(values).all()):
            arrays |= {(role, name + f"_{place}" * (values.shape[1] > 1)): x for place, x in enumerate(values.T)}
    if len(weights := [name for role, name in arrays if role == "weight"]) > 1:
        raise DatasetError(f"{' and '.join(weights[:2])} are several columns for the field weight. Choose one.")
    return arrays


def _starts(bounds: Boundaries) -> Indices:
    return np.flatnonzero(bounds.steps & np.roll(bounds.ends | ~bounds.steps, 1))


def _actions_and_masks(log: Log, options: ReadOptions, steps: Flags, places: Places) -> tuple[Taken, Flags | None]:
    declared = options.num_actions or log.num_actions
    if (column := log.fields.get(("action_mask",))) is None:
        return _actions(log, options, declared, steps, places), None
    try:
        taken = _actions(log, options, declared or mask_width(column), steps, places)
        if log.asks:  # A later log's are checked against the policy's actions.
            check_one_for_each(column, taken)
        return taken, read_masks(log, taken, steps, places)
    except DatasetError:
        if not may_be_advice(column, options):
            raise
    taken = _actions(log, options, declared, steps, places)
    warning = f"{column.name} does not fit the logged actions, so it is not used as a mask."
    return replace(taken, warnings=(warning, *taken.warnings)), None


def _actions(log: Log, options: ReadOptions, count: int | None, steps: Flags, places: Places) -> Taken:
    """One action a row. Rows that are not ``steps`` may hold anything."""
    column = log.fields["action",]
    base = options.action_base if log.action_base is None else log.action_base
    counted = bool(count or log.env_id or base is not None)  # Then a number is a place, and not a label.
    if "action_part" not in log.roles and math.prod(column.shape[1:]) != 1:
        taken = _numbered(log, column, options.num_actions, base, steps, places)
    elif "action_part" in log.roles or not column.is_numeric or not (counted or _are_places(log, steps)):
        taken = read_labels(log, count, steps, places)
        if counted and not options.actions and (written := taken.as_numbers()) is not None:  # Written as text.
            taken = _numbered(log, Column.of(column.name, written), count, base, steps, places)
    else:
        taken = _numbered(log, column, count, base, steps, places)
    return in_listed_order(taken, options, steps) if options.actions else taken


def _numbered(log: Log, column: Column, count: int | None, base: int | None, steps: Flags, places: Places) -> Taken:
    """Actions that are counted from ``base``, or one-hot."""
    if shape := tuple(size for size in column.shape[1:] if size != 1):
        values, stored_base, count = _one_hot(column, shape, steps, places), 0, count or shape[0]
    else:
        values, stored_base = scalars(column), base or 0
    if count is not None and not 1 <= count <= MAX_ACTIONS:
        raise DatasetError(f"{column.name}: {count:,} actions are declared, and the limit is {MAX_ACTIONS:,}.")
    if not steps.all():
        values = np.where(steps, values, np.int64(stored_base))
    if values.dtype.kind == "f" and (fractions := np.isfinite(values) & (values != np.floor(values))).any():
        row = int(fractions.argmax())
        raise DatasetError(
            f"{column.name} look continuous: {fractions.sum():,} of {len(values):,} are not whole numbers; "
            f"the first is {values[row]!s}, at {places.describe(row)}. {CONTINUOUS}"
        )
    remedy = f"Actions must be numbered from {stored_base}. Correct those rows, or see --action-base"
    remedy += " and --num-actions." if count else f". The limit is {MAX_ACTIONS:,} actions."
    places.check(column.name, values, remedy, stored_base, stored_base + (count or MAX_ACTIONS) - 1, whole=True)
    values = values.astype(np.int64) - stored_base
    return Taken(values, count, log.renumbered_from or base, log.action_labels, log.action_columns)


def _are_places(log: Log, steps: Flags) -> bool:
    """A table's numbers are labels. An array's are too, if they are far from 0, 1, 2 and none is a stray."""
    if log.is_table:
        return False
    values = scalars(log.fields["action",])
    values = values if steps.all() else values[steps]
    if (not np.isfinite(values).all()) if values.dtype.kind == "f" else within(values, 0, 3):
        return True
    plain = within(values, 0, MAX_ACTIONS - 1) and (values.dtype.kind != "f" or (values == np.floor(values)).all())
    counts = np.bincount(values.astype(np.int64, copy=False)) if plain else np.unique(values, return_counts=True)[1]
    used = counts[counts > 0]
    return bool(len(used) < 2 or used.min() < 2 or (2 * len(used) >= len(counts) if plain else len(used) > 100))


def _one_hot(column: Column, shape: tuple[int, ...], steps: Flags, places: Places) -> Array:
    numbers(column.rows(0, 1))
    chosen = np.empty(len(column), np.int64)
    for start, stop in column.spans():
        block = column.read(start, stop).reshape(stop - start, -1)
        valid = ((block == 1).sum(axis=1) == 1) & (np.count_nonzero(block, axis=1) == 1) & (len(shape) == 1)
        if (faulty := steps[start:stop] & ~valid).any():
            row = int(faulty.argmax())
            raise DatasetError(
                f"{column.name} has shape {column.shape} and is not one-hot: {places.describe(start + row)} "
                f"holds {np.array2string(block[row], threshold=12)}. {SEVERAL_PARTS} {CONTINUOUS}"
            )
        chosen[start:stop] = block.argmax(axis=1)
    return chosen


def _probabilities(log: Log, taken: Taken, steps: Flags, places: Places) -> NDArray[np.float32] | None:
    """The logging policy's probability of each logged action, from that or from its whole distribution."""
    role = next((role for role in ("action_prob", "action_log_prob") if (role,) in log.fields), None)
    if role is None:
        return None
    column = log.fields[role,]
    if len(column.shape) == 2 and column.shape[1] > max(1, taken.values.max()):
        check_one_for_each(column, taken)
        values = numbers(column)[np.arange(len(column)), taken.values]
    else:
        values = scalars(column)
    logarithm = role == "action_log_prob"
    values = np.where(steps, values.astype(np.float64), 0 if logarithm else 1)
    values[np.abs(values - (not logarithm)) < 1e-6] = not logarithm  # Rounding can lift a softmax above 1.
    remedy = (
        "A logged action's probability is above 0 and at most 1. "
        f"Correct the field, or leave it out with --field {role}=."
    )
    places.check(column.name, values, remedy, *((-80, 0) if logarithm else (1e-35, 1)))
    return np.asarray(np.exp(values) if logarithm else values, np.float32)


def _stored_dtype(column: Column) -> np.dtype[Any]:
    """The type in which observations are kept: one that torch computes with, and no wider than it needs."""
    kind, size = column.dtype.kind, column.dtype.itemsize
    if kind == "f":
        return np.dtype(np.float64 if size > 4 and _needs_double(column) else np.float32)
    if kind != "b" and len(column.shape) == 1:
        return np.dtype(np.int64)
    return np.dtype(f"i{min(8, 2 * size)}") if kind == "u" and size > 1 else column.dtype.newbyteorder("=")


def _needs_double(column: Column) -> bool:
    """Whether float32 would blur a feature, as it does a timestamp, judging by rows from the start, middle and end."""
    count = max(2, _SAMPLE_BYTES * len(column) // column.nbytes)
    for start in {0, max(0, len(column) - count) // 2, max(0, len(column) - count)}:
        rows = column.read(start, min(start + count, len(column)))
        with np.errstate(all="ignore"):  # The values have not been checked yet.
            error = np.abs(rows - rows.astype(np.float32)).max(axis=0)
            step = np.abs(np.diff(rows, axis=0)).sum(axis=0) / len(rows)
            moves = step > 1e-14 * np.abs(rows).max(axis=0)  # By more than float64's own rounding.
        if np.any((error >= 1) | (moves & (error > step / 1000))):
            return True
    return False


def _observations(column: Column, log: Log, places: Callable[[], Places]) -> Column:
    """The column in its stored type, checking each block as it is read."""
    filled = without_gaps(column, log.features)
    settled = log.features and not log.asks and column.dtype == np.float64  # By a run, whose rules need the digits.
    dtype = column.dtype if settled else _stored_dtype(filled)
    # Gaps make the check slow, and a table's features were checked as their gaps were found.
    known = log.is_table and filled is not column
    risky = not known and (column.dtype.kind == "f" or column.dtype.str[1:] == "u8")

    def convert(block: Array) -> Array:
        if risky and not within(block) and not within(without_gaps(Column.of("", block), log.features).read()):
            remedy = "Fill in or rescale those values, or remove their episodes."
            places().refuse(filled, remedy, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        return block.astype(dtype, copy=False)

    checked = column.map(convert, column.shape[1:], dtype)
    return replace(checked, location=column.location if dtype == column.dtype else None)


def _doubts_about_rewards(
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


def _doubts_about_outliers(name: str, rewards: Array, places: Places) -> list[str]:
    """A few rewards that dwarf all the others would decide every value."""
    largest = max(float(rewards.max()), -float(rewards.min()))
    far = (rewards > largest / 1000) | (rewards < -largest / 1000)
    count = np.count_nonzero(far)
    if not 0 < count <= max(3, len(rewards) // 10_000) or np.count_nonzero(rewards) < 20 * count:
        return []
    row = int(far.argmax())
    return [
        f"{name} is an outlier in {count:,} rows, up to 1,000 times any other reward or more; the first is "
        f"{rewards[row]:g}, at {places.describe(row)}. It will dominate every value, so correct it if it is a slip."
    ]


def _doubts_about_parts(leaves: Fields) -> list[str]:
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
