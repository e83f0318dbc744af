"""A log's rows: that every field has them all, and the order in which they form episodes."""

import math
from dataclasses import replace

import numpy as np

from offrl.data import values
from offrl.data.cache import Cache
from offrl.data.columns import Array, Column
from offrl.data.limits import MAX_ROW_BYTES, MAX_ROWS
from offrl.data.log import Log
from offrl.data.options import ReadOptions
from offrl.data.roles import listing
from offrl.data.values import Flags, Indices, Places
from offrl.errors import DatasetError

END_ROLES = ("terminated", "truncated", "done", "not_done", "first")


def arrange_rows(log: Log, options: ReadOptions, cache: Cache) -> None:
    """Leave ``log`` with numeric observations, fields of matching lengths and each episode in one run."""
    _leave_out_text(log)
    _check_lengths(log)
    roles = {key[0] for key in log.fields}
    if not (roles & {*END_ROLES, "episode", "next_observation"} or log.episodic or options.max_episode_steps):
        raise DatasetError(
            "The field terminals is missing, so nothing says where episodes end. Name the flag with "
            "--field terminated=NAME or an episode column with --field episode=NAME, or give "
            "--max-episode-steps if all episodes have one length."
        )
    if log.runs is None and not log.trailing:
        _trim_unused_tail(log)
        if roles & {"episode", "env", "step"}:
            _group_by_episode(log, cache)


def _leave_out_text(log: Log) -> None:
    leaves = log.leaves("observation")
    text = [key for key, leaf in leaves.items() if not leaf.is_numeric or 0 in leaf.shape[1:]]
    names = listing(leaves[key].name for key in text)
    if len(text) == len(leaves):
        raise DatasetError(
            f"The observations ({names}) hold no arrays of numbers: they are text, empty or of uneven "
            "length. Encode them as numbers, or choose others with --field observation=NAME."
        )
    if text:
        log.warnings.append(f"Left out of the observations, because it is text or not numeric: {names}.")
    for key in text:
        del log.fields["observation", *key]
        log.fields.pop(("next_observation", *key), None)


def _check_lengths(log: Log) -> None:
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
        log.fields = {key: column for key, column in log.fields.items() if not key[0].startswith("next_")}
        if (masks := log.fields.get(("action_mask",))) is not None and len(masks) == len(log):
            padded = np.insert(values.numbers(masks), np.flatnonzero(log.run_ends()) + 1, 1, axis=0)
            log.fields["action_mask",] = Column.of(masks.name, padded)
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


def _trim_unused_tail(log: Log) -> None:
    """A buffer that was allocated in advance ends in rows that were never written."""
    fields = [column for key, column in log.fields.items() if key[0] != "step"]
    if not all(column.is_numeric for column in fields) or any(c.read(len(log) - 1).any() for c in fields):
        return
    used = max(map(_rows_in_use, fields))
    observed = [
        leaf for leaf in log.leaves("observation").values() if leaf.dtype.kind == "f" or leaf.shape[1:]
    ]
    # Zeros prove nothing where real observations are zero too.
    real = [leaf.read(max(0, used - 100), used) for leaf in observed] if 0 < used < len(log) - 1 else []
    if any(rows.reshape(len(rows), -1).any(axis=1).all() for rows in real):
        log.warnings.append(
            f"The last {len(log) - used:,} rows, from row {used:,}, are zero in every field. "
            "They are left out, as the unused end of a buffer."
        )
        log.fields = {
            key: replace(column.rows(0, used), location=column.location) for key, column in log.fields.items()
        }


def _rows_in_use(column: Column) -> int:
    for start, stop in reversed(list(column.spans())):
        if len(used := np.flatnonzero(column.read(start, stop).reshape(stop - start, -1).any(axis=1))):
            return start + int(used[-1]) + 1
    return 0


def _group_by_episode(log: Log, cache: Cache) -> None:
    """Bring each episode's rows together, in the order of their steps, and episodes in the file's order."""
    labels = [_ranks(log.fields[role,]) for role in ("env", "episode") if (role,) in log.fields]
    label = _first_seen(labels[0] * len(log) + labels[-1]) if labels else np.zeros(len(log), np.int64)
    log.episodic = ("episode",) in log.fields
    order = np.argsort(label, kind="stable")
    clock = log.fields.get(("step",), log.fields.get(("time",)))
    breaks = np.diff(label[order]) != 0
    if clock is not None and math.prod(clock.shape[1:]) == 1:
        order, breaks = _follow_clock(log, clock, label, order, breaks)
    elif (np.diff(order) != 1).any():
        if _each_stretch_ends(log, label):  # Numbers that were used again, as in logs joined end to end.
            order, breaks = np.arange(len(log)), np.diff(label) != 0
        elif log.episodic:
            log.warnings.append(
                f"Rows that share a value of {log.fields['episode',].name} are not adjacent. They are read as "
                "one episode, in the file's order. Name a column to order them by with --field step=NAME."
            )
    log.runs = np.diff(np.flatnonzero(np.append(breaks, True)), prepend=-1)
    if (np.diff(order) != 1).any():
        log.file_rows = order
        large = cache.is_large(log.fields.values())
        log.fields = {
            key: _take(
                cache.array(("unordered", key), column, large=large and column.is_numeric), column, order
            )
            for key, column in log.fields.items()
        }


def _follow_clock(
    log: Log, clock: Column, label: Indices, order: Indices, breaks: Flags
) -> tuple[Indices, Flags]:
    times, counts = _ranks(clock), ("step",) in log.fields and clock.is_numeric
    by_time = np.lexsort((times, label))
    repeats = (np.diff(times[by_time]) == 0) & ~breaks
    if log.episodic and not (counts and repeats.any()):
        if clock.dtype.kind in "OSU" and (by_time != order).any():
            raise DatasetError(
                f"{clock.name} is text that does not rise along each episode, so the order of the steps is in "
                "doubt. Use numbers or dates as 2024-01-31, or keep the file's order with --field step= --field time=."
            )
        order = by_time
    if not counts:
        return order, breaks
    numbers = values.scalars(clock).astype(np.float64)[order]
    change = np.diff(numbers)
    if np.count_nonzero(change[~breaks] == 1) * 2 < np.count_nonzero(change[~breaks] > 0):
        return order, breaks | (log.episodic & (change < 0))  # It measures time, and does not count steps.
    if log.episodic and (twice := ~breaks & (change == 0) & ~_flagged(log)[order][:-1]).any():
        raise DatasetError(
            f"{clock.name} is {numbers[twice.argmax()]:g} twice in one episode, at "
            f"{Places(order).describe(int(twice.argmax()) + 1)}. Remove the duplicate row, or correct its step."
        )
    if (gaps := ~breaks & (change > 1) & ~_flagged(log)[order][:-1]).any():
        log.warnings.append(
            f"{clock.name} skips ahead in {gaps.sum():,} places, first after "
            f"{Places(order).describe(int(gaps.argmax()))}. Steps seem to be missing, so episodes are cut "
            "there. If none is, give --field step=."
        )
    restarts = change < 0
    log.episodic |= bool(restarts.any())
    return order, breaks | gaps | restarts


def _flagged(log: Log) -> Flags:
    flagged = np.zeros(len(log), np.bool_)
    for role in END_ROLES[:3]:
        if (role,) in log.fields:
            flagged |= values.flags(log.fields[role,], Places())
    return flagged


def _each_stretch_ends(log: Log, label: Indices) -> bool:
    return bool(_flagged(log)[:-1][np.diff(label) != 0].all())


def _ranks(column: Column) -> Indices:
    """Each row's place among the column's distinct values."""
    cells = values.scalars(column) if column.is_numeric or column.shape[1:] else column.read()
    cells = cells.astype(str) if cells.dtype.kind == "O" else cells
    if (missing := cells == "" if cells.dtype.kind == "U" else cells != cells).any():
        raise DatasetError(f"{column.name} is missing at row {missing.argmax():,}. Fill it in on every row.")
    return np.unique(cells, return_inverse=True)[1]


def _first_seen(labels: Indices) -> Indices:
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return firsts[inverse]


def _take(array: Array, column: Column, order: Indices) -> Column:
    return Column.by_rows(
        column.name, column.shape, column.dtype, lambda start, stop: array[order[start:stop]]
    )
