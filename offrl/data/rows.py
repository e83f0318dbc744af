"""A log's rows: that every field has them all, and which of them are in use."""

import math
from dataclasses import replace

import numpy as np

from offrl.data import values
from offrl.data.cache import Cache
from offrl.data.columns import Column
from offrl.data.limits import MAX_ROW_BYTES, MAX_ROWS
from offrl.data.log import Log
from offrl.data.options import ReadOptions
from offrl.data.ordering import group_by_episode
from offrl.data.roles import TERMINATION_ROLES, MissingFieldError
from offrl.errors import DatasetError, listing

_BOUNDARY_ROLES = {*TERMINATION_ROLES, "truncated", "first", "episode", "step", "next_observation"}


def arrange_rows(log: Log, options: ReadOptions, cache: Cache) -> None:
    """Leave ``log`` with numeric observations, fields of matching lengths and each episode in one run."""
    _leave_out_text(log)
    _check_lengths(log)
    log.feature_names = next(iter(log.leaves("observation").values())).features
    if not (log.roles & _BOUNDARY_ROLES or log.episodic or options.max_episode_steps):
        raise MissingFieldError(
            "The field terminals is missing, so nothing says where episodes end. Name the flag with "
            "--field terminated=NAME or an episode column with --field episode=NAME, or give "
            "--max-episode-steps if all episodes have one length."
        )
    if log.trailing:
        return
    if log.runs is None:
        _trim_unused_tail(log)
    if "episode" in log.roles or (log.runs is None and log.roles & {"env", "step"}):
        group_by_episode(log, cache)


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
    observed = [leaf for leaf in log.leaves("observation").values() if leaf.dtype.kind == "f" or leaf.shape[1:]]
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
