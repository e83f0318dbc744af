"""Rows that a column assigns to episodes, brought into order."""

import math
from dataclasses import replace
from typing import NoReturn

import numpy as np

from offrl.data.cache import Cache
from offrl.data.cells import Cells, doubts_about_ids, filled
from offrl.data.columns import Column, is_large
from offrl.data.log import Log, end_flags, scalars
from offrl.data.schema import Key
from offrl.data.scratch import kept
from offrl.data.store import Flags, Indices
from offrl.errors import DatasetError, Question


def in_order(log: Log, cache: Cache | None) -> Log:
    """Each episode's rows together, in the order of their steps, and episodes in the file's order."""
    warnings: list[str] = []
    label, log = _labels(log, warnings), replace(log, episodic="episode" in log.roles)
    order = np.argsort(label, kind="stable")
    clock = log.fields.get(("step",), log.fields.get(("time",)))
    breaks, restarts = np.diff(label[order]) != 0, False
    clock = clock if clock is not None and math.prod(clock.shape[1:]) == 1 else None
    if clock is not None and log.episodic:
        order = _by_clock(log, clock, label, order, breaks, warnings)
    if clock is not None and clock.is_numeric and ("step",) in log.fields:
        breaks, restarts = _step_breaks(log, clock, order, breaks, warnings)
    elif clock is None and (np.diff(order) != 1).any():
        if _each_stretch_ends(log, label):  # Numbers that were used again, as in logs joined end to end.
            order, breaks = np.arange(len(log)), np.diff(label) != 0
        elif log.episodic:
            warnings.append(
                f"Rows that share a value of {log.fields['episode',].name} are not adjacent. They are read as "
                "one episode, in the file's order. Name a column to order them by with --field step=NAME."
            )
    runs = np.diff(np.flatnonzero(np.append(breaks, True)), prepend=-1) if breaks.any() else log.runs
    log = replace(log, runs=runs, episodic=log.episodic or restarts, warnings=(*log.warnings, *warnings))
    return _reordered(log, order, cache)


def in_time_order(log: Log, named: bool, cache: Cache | None) -> Log:
    """A log with no episode column, oldest row first. A time that was not ``named`` may be a countdown."""
    clock = log.fields["time",]
    if not clock.is_numeric or clock.shape[1:] or np.isnan(clock.read()).any():
        return log if not named or (np.diff(_cells(clock).ranks) >= 0).all() else _refuse_text(clock)
    times = clock.read().astype(np.float64)
    falls = np.diff(times) < 0
    if not (falls & ~end_flags(log)[:-1]).any():  # It rises, or starts again with each episode.
        return log
    order = np.argsort(times, kind="stable") if (np.diff(times) > 0).any() else np.arange(len(log))[::-1]
    if not named or ((np.diff(times) > 0).any() and (np.diff(times[order]) == 0).any()):
        doubt = (
            f"{clock.name} falls at row {log.file_row(int(falls.argmax()) + 1):,}, and no column names the episodes. "
            "Name one with --field episode=NAME, or keep the file's order with --field time=."
        )
        if named:
            raise DatasetError(f"Several rows share a time, so their order is in doubt: {doubt}")
        doubt += f" To sort the rows by it, give --field time={clock.name}."
        if log.asks and "next_observation" not in log.roles and not _ends_in_order(end_flags(log)):
            raise Question(f"In which order do the rows come? {doubt}")
        return log.warned(doubt)
    return _reordered(log.warned(f"The rows were put in the order of {clock.name}."), order, cache)


def _reordered(log: Log, order: Indices, cache: Cache | None) -> Log:
    if (np.diff(order) == 1).all():
        return log
    return rows_of(log, order, cache if is_large(log.fields.values()) else None)


def rows_of(log: Log, rows: Indices, cache: Cache | None) -> Log:
    rows = kept(rows)
    fields = {key: _take(key, column, rows, cache) for key, column in log.fields.items()}
    return replace(log, file_rows=rows if log.file_rows is None else log.file_rows[rows], fields=fields)


def _labels(log: Log, warnings: list[str]) -> Indices:
    """For each row, the first row with the same run, environment and episode."""
    ends = log.run_ends()
    label: Indices = np.cumsum(ends) - ends
    for column in (log.fields[role,] for role in ("env", "episode") if role in log.roles):
        ranks = (cells := _cells(column)).groups
        warnings += doubts_about_ids(cells)
        if label.any():
            ranks = np.unique(label * len(log) + ranks, return_inverse=True)[1]
        firsts = np.full(ranks.max() + 1, len(log))
        np.minimum.at(firsts, ranks, np.arange(len(log)))
        label = firsts[ranks]
    return label


def _by_clock(log: Log, clock: Column, label: Indices, order: Indices, breaks: Flags, warnings: list[str]) -> Indices:
    """The order within each episode."""
    times = _cells(clock).ranks
    by_time, flagged = np.argsort(label * (times.max() + 1) + times, kind="stable"), end_flags(log)
    if ("step",) not in log.fields and len(ties := np.flatnonzero((np.diff(times[by_time]) == 0) & ~breaks)):
        warnings.append(
            f"{len(ties):,} rows repeat the {clock.name} of another row of their episode; the first is row "
            f"{log.file_row(by_time[ties[0] + 1]):,}, after row {log.file_row(by_time[ties[0]]):,}. Both are kept."
        )
    if (by_time == order).all():
        return order
    if ("step",) in log.fields and (repeats := (np.diff(times[by_time]) == 0) & ~breaks).any():
        falls = (np.diff(times[order]) < 0) & ~breaks
        if (falls & ~flagged[order][:-1] & (times[order][1:] > 0)).any():
            _refuse_repeat(clock, log.file_row(by_time[repeats.argmax() + 1]))
        return order  # Episodes share a number, and each counts its steps from the start.
    if (flagged[by_time][:-1] & ~breaks).any() and not (flagged[order][:-1] & ~breaks).any():
        return order  # The flags agree with the file's order, so the column means something else.
    if not clock.is_numeric:
        _refuse_text(clock)
    warnings.append(f"The rows of each episode were put in the order of {clock.name}.")
    return by_time


def _step_breaks(log: Log, clock: Column, order: Indices, breaks: Flags, warnings: list[str]) -> tuple[Flags, bool]:
    """Where the step's number starts again or skips, and whether it ever starts again."""
    numbers = scalars(clock).astype(np.float64)[order]
    change = np.diff(numbers)
    inside = ~breaks & ~end_flags(log)[order][:-1]
    back = ~breaks & (change <= 0) & (change % 1 == 0) & (numbers[1:] > numbers.min())
    if not log.episodic and back.any():
        warnings.append(
            f"{clock.name} repeats or falls without starting again, first after row "
            f"{log.file_row(order[back.argmax()]):,}. "
            "If episodes are interleaved, name their column with --field episode=NAME. If not, give --field step=."
        )
    if np.count_nonzero(change[inside] == 1) * 2 < np.count_nonzero(change[inside] != 0):
        return breaks, False  # It does not count steps.
    if log.episodic and (twice := ~breaks & (change == 0) & (inside | (numbers[1:] > numbers.min()))).any():
        _refuse_repeat(clock, log.file_row(order[twice.argmax() + 1]))
    if (gaps := inside & (change > 1)).any():
        warnings.append(
            f"{clock.name} skips ahead in {gaps.sum():,} places, first after row "
            f"{log.file_row(order[gaps.argmax()]):,}. "
            "Steps seem to be missing, so episodes are cut there. If none is, give --field step=."
        )
    return breaks | gaps | (change < 0), bool((change < 0).any())


def _refuse_text(clock: Column) -> NoReturn:
    raise DatasetError(
        f"{clock.name} is text that does not rise along each episode, so the order of the steps is in doubt. "
        "If it holds dates, give their format, such as --date-format %d%b%Y. Or use numbers, or dates as 2024-01-31, "
        "or keep the file's order with --field step= --field time=."
    )


def _refuse_repeat(clock: Column, row: int) -> NoReturn:
    raise DatasetError(
        f"{clock.name} at row {row:,} repeats a step of the same episode. Remove the duplicate row or correct "
        "it. If the column does not number steps, give --field step=."
    )


def _ends_in_order(flagged: Flags) -> bool:
    """Whether the flags show that the file runs forwards, or that its order does not matter."""
    return bool(flagged[-1] and (flagged.all() or not flagged[:-1].any()))


def _each_stretch_ends(log: Log, label: Indices) -> bool:
    return bool(end_flags(log)[:-1][np.diff(label) != 0].all())


def _cells(column: Column) -> Cells:
    return filled(Cells.of(column.name, scalars(column) if column.is_numeric or column.shape[1:] else column.read()))


def _take(key: Key, column: Column, order: Indices, cache: Cache | None) -> Column:
    array = cache.mapped(("unordered", key), column) if cache and column.is_numeric else column.load()
    shape = (len(order), *column.shape[1:])
    taken = Column.by_rows(column.name, shape, column.dtype, lambda start, stop: array.take(order[start:stop], 0))
    return replace(taken, features=column.features)
