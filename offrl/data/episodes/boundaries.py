"""Which rows of a log are steps, where its episodes end, and why."""

import math
from dataclasses import dataclass, replace

import numpy as np

from offrl.data.cells import Array
from offrl.data.columns import Column
from offrl.data.limits import MAX_ROW_BYTES, MAX_ROWS
from offrl.data.log import Log, Places, flags, numbers, scalars
from offrl.data.names import TERMINATION_ROLES, MissingFieldError, listing
from offrl.data.options import ReadOptions
from offrl.data.store import Flags, Indices, spread
from offrl.errors import DatasetError

_BOUNDARY_ROLES = {*TERMINATION_ROLES, "truncated", "first", "episode", "step", "next_observation"}


@dataclass(frozen=True, eq=False)
class Boundaries:
    """One flag a row of the log."""

    steps: Flags  # False where the row only holds an observation.
    ends: Flags  # An episode's last step.
    terminated: Flags
    marked: Flags  # An end that a flag or the step limit accounts for.
    followed: Flags  # The next row of observations holds the outcome of this step.
    arrival: bool
    warnings: tuple[str, ...]


def checked_rows(log: Log, options: ReadOptions) -> Log:
    """``log`` with numeric observations, fields of matching lengths and no unused tail."""
    log = _with_matching_lengths(_without_text(log))
    log = replace(log, features=next(iter(log.leaves("observation").values())).features)
    if options.one_step:
        log = _one_step(log)
    told = options.max_episode_steps or options.episode_end == "truncated"
    if not (told or log.episodic or log.roles & _BOUNDARY_ROLES):
        raise MissingFieldError(
            "The field terminals is missing, so nothing says where episodes end. Name the flag with --field "
            "terminated=NAME or an episode column with --field episode=NAME. Or give --max-episode-steps if all have "
            "one length, --one-step if each row is one, or --episode-end truncated if the log is one that goes on."
        )
    return log if log.trailing or log.runs is not None else _without_unused_tail(log)


def _one_step(log: Log) -> Log:
    if log.trailing or log.padded:
        raise DatasetError("--one-step needs one row for each decision, but here some rows hold only observations.")
    unused = (*_BOUNDARY_ROLES, "env", "time", "next_missing", "next_action_mask")
    fields = {key: column for key, column in log.fields.items() if key[0] not in unused}
    fields["terminated",] = Column.of("--one-step", np.ones(len(log), np.bool_))
    return replace(log, fields=fields, arrival=False)


def _without_text(log: Log) -> Log:
    leaves = log.leaves("observation")
    text = [key for key, leaf in leaves.items() if not leaf.is_numeric or 0 in leaf.shape[1:]]
    names = listing(leaves[key].name for key in text)
    if len(text) == len(leaves):
        raise DatasetError(
            f"The observations ({names}) hold no arrays of numbers: they are text, empty or of uneven "
            "length. Encode them as numbers, or choose others with --field observation=NAME."
        )
    kept = {key: x for key, x in log.fields.items() if not (key[0].endswith("observation") and key[1:] in text)}
    warning = f"Left out of the observations, because it is text or not numeric: {names}."
    return replace(log, fields=kept).warned(warning) if text else log


def _with_matching_lengths(log: Log) -> Log:
    for column in log.fields.values():
        if not column.shape:
            raise DatasetError(f"{column.name} is a single value, but must have one row for each step.")
        if len(column) > MAX_ROWS or math.prod(column.shape[1:]) * column.dtype.itemsize > MAX_ROW_BYTES:
            raise DatasetError(
                f"{column.name} has shape {column.shape}. The limits are {MAX_ROWS:,} rows "
                f"and {MAX_ROW_BYTES >> 20} MiB a row."
            )
    actions, spare = log.fields["action",], log.trailing * (1 if log.runs is None else len(log.runs))
    if log.trailing:
        fields = {key: column for key, column in log.fields.items() if not key[0].startswith("next_")}
        if (masks := log.fields.get(("action_mask",))) is not None and len(masks) == len(log):
            padded = np.insert(numbers(masks), np.flatnonzero(log.run_ends()) + 1, 1, axis=0)
            fields["action_mask",] = Column.of(masks.name, padded)
        log = replace(log, fields=fields)
    for key, column in log.fields.items():
        if len(column) != len(log) + spare * (key[0] in ("observation", "action_mask")):
            raise DatasetError(
                f"{column.name} has {len(column):,} rows, but {actions.name} has {len(log):,}. Every field needs "
                "one row for each step, or the rows are misaligned. Find the step where a row went missing."
            )
    if not len(log):
        raise DatasetError("There are no transitions: every field has 0 rows.")
    leaves, following = log.leaves("observation"), log.leaves("next_observation")
    for key, leaf in leaves.items() if following else ():
        if key not in following or following[key].shape != leaf.shape or not following[key].is_numeric:
            found = listing(f"{column.name} {column.shape}" for column in following.values())
            raise DatasetError(
                f"The next observations ({found}) do not match {leaf.name} {leaf.shape}. "
                "Choose them with --field next_observation=NAME, or leave them out with an empty NAME."
            )
    return log


def _without_unused_tail(log: Log) -> Log:
    """A buffer that was allocated in advance ends in rows that were never written."""
    fields = [column for key, column in log.fields.items() if key[0] != "step"]
    if not all(column.is_numeric for column in fields) or any(c.read(len(log) - 1).any() for c in fields):
        return log
    used = max(map(_rows_in_use, fields))
    observed = [leaf for leaf in log.leaves("observation").values() if leaf.dtype.kind == "f" or leaf.shape[1:]]
    # Zeros prove nothing where real observations are zero too.
    real = [leaf.read(max(0, used - 100), used) for leaf in observed] if 0 < used < len(log) - 1 else []
    if not any(rows.reshape(len(rows), -1).any(axis=1).all() for rows in real):
        return log
    kept = {key: replace(column.rows(0, used), location=column.location) for key, column in log.fields.items()}
    return replace(log, fields=kept).warned(
        f"The last {len(log) - used:,} rows, from row {used:,}, are zero in every field. "
        "They are left out, as the unused end of a buffer."
    )


def _rows_in_use(column: Column) -> int:
    for start, stop in reversed(list(column.spans())):
        if len(used := np.flatnonzero(column.read(start, stop).reshape(stop - start, -1).any(axis=1))):
            return start + int(used[-1]) + 1
    return 0


def find_boundaries(log: Log, options: ReadOptions) -> Boundaries:
    warnings = []
    arrival = not log.settled and (options.reward_alignment == "arrival" if options.reward_alignment else log.arrival)
    autoreset = None if log.settled or (log.episodic and log.trailing) else options.autoreset
    if log.settled and (options.autoreset or options.reward_alignment == "arrival"):
        warnings.append("--autoreset and --reward-alignment are not used: this layout settles both.")
    last = log.run_ends()
    terminated, truncated = _read_flags(log, last, last if log.padded and not arrival else None)
    steps = ~last if log.padded or arrival else np.ones(len(log), np.bool_)
    if arrival:
        steps &= ~(terminated | truncated)  # A flagged row is a final observation, even at the start of a run.
        terminated, truncated = np.roll(terminated, -1), np.roll(truncated, -1)
    elif log.padded and (hidden := np.count_nonzero(terminated[last] | truncated[last])):
        warnings.append(
            f"A rollout's last column is read as observations only, but here it holds {hidden:,} end flags. "
            "If it holds real steps, add a column of next observations."
        )
    terminated, truncated = terminated & steps, truncated & steps
    marked = terminated | truncated
    cut = flags(log.fields["truncated",], Places(), last) if options.episode_end and "truncated" in log.roles else False
    spare_row = arrival or autoreset == "next_step"  # Each final observation has a row of its own.
    if log.layout == "rollout" and not (log.episodic or spare_row or autoreset):
        _require_convention(log, (marked & ~last) | (truncated & ~terminated))
    if limit := options.max_episode_steps:
        due = _at_limit(log, limit, marked, last, spare_row)
        if not _tells_time_limits(log) and not (due & ~marked).any() and (count := np.count_nonzero(due & marked)):
            warnings.append(
                f"{count:,} episodes end with a flag at exactly {limit:,} steps. "
                "They are read as time limits, not as terminations."
            )
            terminated = terminated & ~due
        marked, cut = (marked | due) & steps, cut | due
    if spare_row:
        spare = np.roll(marked & ~last, 1)
        if not arrival and (clash := spare & marked).any():
            raise DatasetError(
                f"--autoreset next_step says that the row after an end flag holds no step, but "
                f"{Places(log.file_rows).describe(int(clash.argmax()))} has a flag too. Is it same_step?"
            )
        steps = steps & ~spare
    ends = steps & (marked | last | ~np.roll(steps, -1))
    followed = ~last | log.trailing
    if not spare_row:  # After a reset, the next row belongs to the next episode.
        followed &= ~marked | (last & (autoreset is None))
    if options.episode_end:  # Flags that say otherwise win.
        marked = marked | ends
        terminated = terminated | (ends & ~np.roll(cut, -arrival) & (options.episode_end == "terminated"))
    return Boundaries(steps, ends, terminated & steps, marked, followed, arrival, tuple(warnings))


def _read_flags(log: Log, last: Flags, unused: Flags | None) -> tuple[Flags, Flags]:
    """Terminations and time limits, from whichever flags there are."""
    places = Places(log.file_rows)
    terminated, truncated, done, first = (
        flags(log.fields[role,], places, unused) if (role,) in log.fields else None
        for role in ("terminated", "truncated", "done", "first")
    )
    if (column := log.fields.get(("not_done",))) is not None and column.is_numeric:
        _check_discounts(column, places)
    if terminated is None and column is not None:
        going = scalars(column)
        if done is None or _marks_terminations(column.name, going, done):
            places.check(column.name, going, "It must be 0 where an episode terminates, and at most 1.", 0, 1)
            terminated = going == 0
    if terminated is None and done is not None:
        # If every time limit is also done, then done is the union of both.
        terminated = done if truncated is None or (truncated & ~done).any() else done & ~truncated
    ended = np.zeros(len(log), np.bool_)
    for flag in (truncated, done, None if first is None else np.roll(first, -1) & ~last):
        if flag is not None:
            ended |= flag
    return np.zeros_like(ended) if terminated is None else terminated, ended


def _check_discounts(column: Column, places: Places) -> None:
    going = scalars(column)
    if len(rows := np.flatnonzero((going > 0) & (going < min(np.fmax.reduce(going), 1)))):
        raise DatasetError(
            f"{column.name} varies from step to step: it is {going[rows[0]]:g} at {places.describe(int(rows[0]))}, and "
            f"{np.fmax.reduce(going):g} elsewhere. If it is each step's own discount, give --field "
            f"gamma={column.name} --field not_done=, and flag the terminations in another field."
        )


def _marks_terminations(name: str, going: Array, done: Flags) -> bool:
    """Beside ``done``, a mask may be about something else, and a discount may be the constant gamma."""
    stops, name = going == 0, name.lower().rpartition("/")[2]
    if "mask" not in name and "discount" not in name:
        return True
    if stops.any():
        return not (stops & ~done).any()
    return "discount" in name and bool((going == 1).all())


def _require_convention(log: Log, doubtful: Flags) -> None:
    if not doubtful.any() or log.leaves("next_observation"):
        return
    rewards = scalars(log.fields["reward",])
    after = rewards[np.roll(doubtful & ~log.run_ends(), 1)]
    hint = "is not always 0, which suggests same_step" if after.any() else "is always 0, which fits the last two"
    raise DatasetError(
        "This is a rollout from vector environments, and it does not say what the column after an episode's "
        "end holds. Give --autoreset same_step if it starts the next episode, --autoreset next_step if it "
        "holds the final observation (Gymnasium 1.x), or --reward-alignment arrival if each reward and flag "
        f"lies one column after its action. The reward after an end flag {hint}."
    )


def _at_limit(log: Log, limit: int, marked: Flags, last: Flags, spare_row: bool) -> Flags:
    """The steps at which the time limit falls, whether the file leaves them unmarked or records terminations."""
    restarts = np.roll(marked & ~last, 1) | last if spare_row else marked | last
    lengths = np.diff(np.flatnonzero(restarts), prepend=-1)
    position = spread(np.zeros_like(lengths), lengths)
    due: Flags = position % (limit + spare_row) == limit - 1
    if log.episodic and log.settled and (position >= limit + spare_row).any():
        raise DatasetError(
            f"--max-episode-steps is {limit:,}, but the file has an episode of {position.max() + 1:,} steps. "
            "It marks its own episodes, so leave the option out or raise it."
        )
    return due


def _tells_time_limits(log: Log) -> bool:
    """Whether the log has more than one kind of end flag."""
    return "truncated" in log.roles or len(log.roles.intersection(TERMINATION_ROLES)) > 1


def doubts_about_ends(
    log: Log, options: ReadOptions, bounds: Boundaries, starts: Indices, lasts: Indices, places: Places
) -> list[str]:
    warnings = []
    lengths, terminated = lasts - starts + 1, bounds.terminated[lasts]
    if options.episode_end:
        pass  # The user has said how episodes end.
    elif not bounds.marked.any():
        reading = "all rows are read as one episode. If there were resets, give --max-episode-steps."
        if len(starts) > 1:
            reading = "each is read as cut off by a time limit. If the task ends, name its flag with "
            reading += "--field terminated=NAME, or give --episode-end terminated."
        warnings.append(f"No row is flagged in terminals or timeouts, so no episode terminates and {reading}")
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
    told = options.max_episode_steps or options.episode_end or options.stage or _tells_time_limits(log)
    if told or (log.episodic and not terminated.all()):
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
