"""Where episodes end, and why."""

from dataclasses import dataclass

import numpy as np

from offrl.data import values
from offrl.data.columns import Array
from offrl.data.log import Log
from offrl.data.options import ReadOptions
from offrl.data.roles import TERMINATION_ROLES
from offrl.data.store import spread
from offrl.data.values import Flags, Places
from offrl.errors import DatasetError


@dataclass(frozen=True, eq=False)
class Boundaries:
    """One flag a row of the log."""

    steps: Flags  # False where the row only holds an observation.
    ends: Flags  # An episode's last step.
    terminated: Flags
    marked: Flags  # An end that a flag or the step limit accounts for.
    followed: Flags  # The next row of observations holds the outcome of this step.
    arrival: bool


def find_boundaries(log: Log, options: ReadOptions) -> Boundaries:
    arrival, autoreset = _convention(log, options)
    last = log.run_ends()
    terminated, truncated = _read_flags(log, last, last if log.padded and not arrival else None)
    steps = ~last if log.padded or arrival else np.ones(len(log), np.bool_)
    if arrival:
        steps &= ~(terminated | truncated)  # A flagged row is a final observation, even at the start of a run.
        terminated, truncated = np.roll(terminated, -1), np.roll(truncated, -1)
    elif log.padded and (hidden := np.count_nonzero(terminated[last] | truncated[last])):
        log.warnings.append(
            f"A rollout's last column is read as observations only, but here it holds {hidden:,} end flags. "
            "If it holds real steps, add a column of next observations."
        )
    terminated, truncated = terminated & steps, truncated & steps
    marked = terminated | truncated
    spare_row = arrival or autoreset == "next_step"  # Each final observation has a row of its own.
    if log.layout == "rollout" and not (log.episodic or spare_row or autoreset):
        _require_convention(log, (marked & ~last) | (truncated & ~terminated))
    if options.max_episode_steps:
        terminated, marked = _apply_limit(log, options.max_episode_steps, terminated, marked, last, spare_row)
        marked &= steps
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
    return Boundaries(steps, ends, terminated & steps, marked, followed, arrival)


def _convention(log: Log, options: ReadOptions) -> tuple[bool, str | None]:
    if not log.settled:
        arrival = options.reward_alignment == "arrival" if options.reward_alignment else log.arrival
        return arrival, None if log.episodic and log.trailing else options.autoreset
    if options.autoreset or options.reward_alignment == "arrival":
        log.warnings.append("--autoreset and --reward-alignment are not used: this layout settles both.")
    return False, None


def _read_flags(log: Log, last: Flags, unused: Flags | None) -> tuple[Flags, Flags]:
    """Terminations and time limits, from whichever flags there are."""
    places = Places(log.file_rows)
    terminated, truncated, done, first = (
        values.flags(log.fields[role,], places, unused) if (role,) in log.fields else None
        for role in ("terminated", "truncated", "done", "first")
    )
    if terminated is None and (column := log.fields.get(("not_done",))) is not None:
        going = values.scalars(column)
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
    rewards = values.scalars(log.fields["reward",])
    after = rewards[np.roll(doubtful & ~log.run_ends(), 1)]
    hint = "is not always 0, which suggests same_step" if after.any() else "is always 0, which fits the last two"
    raise DatasetError(
        "This is a rollout from vector environments, and it does not say what the column after an episode's "
        "end holds. Give --autoreset same_step if it starts the next episode, --autoreset next_step if it "
        "holds the final observation (Gymnasium 1.x), or --reward-alignment arrival if each reward and flag "
        f"lies one column after its action. The reward after an end flag {hint}."
    )


def _apply_limit(
    log: Log, limit: int, terminated: Flags, marked: Flags, last: Flags, spare_row: bool
) -> tuple[Flags, Flags]:
    """Mark the time limits that the file leaves unmarked, or that it records as terminations."""
    restarts = np.roll(marked & ~last, 1) | last if spare_row else marked | last
    lengths = np.diff(np.flatnonzero(restarts), prepend=-1)
    position = spread(np.zeros_like(lengths), lengths)
    due = position % (limit + spare_row) == limit - 1
    if log.episodic and log.settled and (position >= limit + spare_row).any():
        raise DatasetError(
            f"--max-episode-steps is {limit:,}, but the file has an episode of {position.max() + 1:,} steps. "
            "It marks its own episodes, so leave the option out or raise it."
        )
    if not tells_time_limits(log) and not (due & ~marked).any() and (count := np.count_nonzero(due & marked)):
        log.warnings.append(
            f"{count:,} episodes end with a flag at exactly {limit:,} steps. "
            "They are read as time limits, not as terminations."
        )
        terminated = terminated & ~due
    return terminated, marked | due


def tells_time_limits(log: Log) -> bool:
    """Whether the log has more than one kind of end flag."""
    return "truncated" in log.roles or len(log.roles.intersection(TERMINATION_ROLES)) > 1
