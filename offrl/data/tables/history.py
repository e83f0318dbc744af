"""The rows that came before today's, in the log's own form and any order."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offrl.data.cells import Array, Cells, filled
from offrl.data.dates import DAY
from offrl.data.layouts.bare import has_field
from offrl.data.names import plain
from offrl.data.schema import CONSTANT, Leaf, Schema, align
from offrl.data.store import Flags, Floats, Indices, Matrix, spread
from offrl.data.tables.formats import check_marks, with_date_formats, with_decimal_mark
from offrl.data.tables.identifiers import calendar_seconds, holds_dates
from offrl.data.tables.roles import Roles, clock_of, named_roles
from offrl.data.tables.rows import copies
from offrl.data.tables.table import Table
from offrl.errors import ConfigError, DatasetError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Past:
    """What a policy sees of earlier steps beside their observations. It is made of JSON values."""

    clock: str = ""  # Whether the gaps come from "dates" or "numbers". Empty if there are none.
    final: tuple[str, ...] = ()  # The reward's columns that are empty until an episode's last row.
    arrival: bool = False  # Whether a step's reward lies in the row after its own.


class Earlier(NamedTuple):
    """Each of ``B`` rows' last ``K`` steps, oldest first. Those before an episode's start are zeros."""

    observations: Array  # [B, K, ...]
    outcomes: Matrix  # [B, K, 3], as ``Store.outcomes`` has them.
    padding: Flags  # [B, K]


class _Matched(NamedTuple):
    """Each of today's ``B`` rows follows the history's ``rows[first:stop]``."""

    then: "_Rows"
    rows: Indices
    firsts: Indices
    stops: Indices
    times: tuple[Array, Array] | None  # Today's and the history's.

    def rewards(self, past: Past, places: Indices, owners: Indices, today: Table, schema: Schema) -> Floats:
        """Of the steps at those ``places`` of its rows, which come before those of today's."""
        if not past.arrival:
            return self.then.rewards(past, self.rows[places])
        found, last = np.empty(len(places)), places + 1 == self.stops[owners]
        found[~last] = self.then.rewards(past, self.rows[places[~last] + 1])
        found[last] = _Rows.of(today, "Today's rows", schema, ["reward"], None).rewards(past, owners[last])
        return found


def earlier_steps(
    today: Table, history: Table, schema: Schema, steps: int, past: Past | None, date_format: str | None = None
) -> Earlier:
    """With no ``past``, only their observations are read."""
    then, rows, firsts, stops, times = matched = _matched(
        today, history, schema, ["action", "reward"] * bool(past), date_format
    )
    places, (leaf,) = stops[:, None] + np.arange(-steps, 0), schema.leaves
    padding = places < firsts[:, None]
    observations, outcomes = (
        np.zeros((*places.shape, *leaf.shape), leaf.dtype),
        np.zeros((*places.shape, 3), np.float32),
    )
    if not padding.all():
        used = rows[places[~padding]]
        observations[~padding] = then.observations(leaf, used)
        if past:
            rewards = matched.rewards(past, places[~padding], np.nonzero(~padding)[0], today, schema)
            outcomes[~padding, :2] = np.column_stack([then.actions(schema, used), rewards])
        if past and past.clock and times:
            moments = np.column_stack([times[1][rows[places.clip(min=0)]], times[0]])
            outcomes[~padding, 2] = np.diff(moments)[~padding] / (DAY if past.clock == "dates" else 1)
    return Earlier(observations, outcomes, padding)


def episodes_so_far(
    today: Table,
    history: Table,
    schema: Schema,
    past: Past | None,
    gamma: float,
    period: float | None,
    date_format: str | None = None,
) -> Floats:
    """``[B, 3]``, as ``Store.progress`` has it. With no ``past``, the rewards are not read."""
    _, rows, firsts, stops, times = matched = _matched(today, history, schema, ["reward"] * bool(past), date_format)
    steps, places = stops - firsts, spread(firsts, stops - firsts)
    owners = np.repeat(np.arange(len(steps)), steps)
    ages, age = (places - firsts[owners]).astype(np.float64), steps.astype(np.float64)
    if past and period and times and len(places):
        began, unit = times[1][rows[firsts.clip(max=len(rows) - 1)]], period * (DAY if past.clock == "dates" else 1)
        ages, age = (times[1][rows[places]] - began[owners]) / unit, np.where(steps > 0, times[0] - began, 0) / unit
    rewards = matched.rewards(past, places, owners, today, schema) if past and len(places) else 0 * ages
    return np.column_stack([steps, np.bincount(owners, rewards * gamma**ages, len(steps)), gamma**age])


def _matched(today: Table, history: Table, schema: Schema, roles: list[str], date_format: str | None) -> _Matched:
    pins = dict(schema.pins)
    if "episode" not in pins:
        raise ConfigError("The run's log had no column of episodes, so no history can be matched. Use policy.actor().")
    labels = [role for role in ("episode", "step", "time") if role in pins]
    ends = [x for x in ("terminated", "done") if x in pins and has_field(history.columns, x, pins[x])]
    now = _Rows.of(today, "Today's rows", schema, labels, date_format)
    then = _Rows.of(history, "The history", schema, labels + ends + roles, date_format)
    owners, theirs = _episodes(now.columns("episode"), then.columns("episode"))
    rows = np.flatnonzero(np.isin(theirs, owners))
    clocks = {role: _clocks(now.columns(role), then.columns(role)) for role in labels[1:]}
    rows = rows[np.lexsort([*(x[rows] for _, x in list(clocks.values())[::-1]), theirs[rows]])]
    firsts, stops = (np.searchsorted(theirs[rows], owners, side) for side in ("left", "right"))
    known = stops > firsts
    if ends and len(rows):  # As in training, an id that goes on after its end begins a new episode.
        restarts = np.maximum.accumulate(then.flags(ends)[rows] * np.arange(1, len(rows) + 1))
        firsts = np.maximum(firsts, np.append(0, restarts)[stops])
    if len(rows):
        for role, clock in clocks.items():  # Where steps are counted, several may share a date.
            _check_earlier(pins[role], clock, rows[stops - 1], known, strictly=role == labels[1])
        _check_order(history, rows, theirs, {pins[role]: x for role, (_, x) in clocks.items()}, counted="step" in pins)
    if not known.any():
        logger.warning("The history has none of these episodes, so all are taken as new.")
    return _Matched(then, rows, firsts, stops, clocks.get("time"))


@dataclass(frozen=True, eq=False)
class _Rows:
    table: Table
    roles: Roles

    @classmethod
    def of(cls, table: Table, name: str, schema: Schema, wanted: Sequence[str], date_format: str | None) -> "_Rows":
        pins = {role: dict(schema.pins)[role] for role in wanted}
        if lacking := [
            f"{text} (the {role})" for role, text in pins.items() if not has_field(table.columns, role, text)
        ]:
            raise DatasetError(
                f"{name} must have {' and '.join(lacking)}, as the log had, to look back over an episode."
            )
        roles = named_roles(table, pins | {"observation": ""})
        written = [*schema.formats, *((x.name, x.format) for x in schema.leaves[0].features if x.format)]
        known = {plain(column): form for column, form in written}
        table = with_date_formats(table, roles.names("time", "step"), date_format, known, day_first=None)
        return cls(with_decimal_mark(table, roles.names("episode", "time"), known), roles)

    def columns(self, role: str) -> list[Cells]:
        return [filled(self.table.columns[name]) for name in self.roles.columns[role]]

    def observations(self, leaf: Leaf, rows: Indices) -> Array:
        if leaf.features == (CONSTANT,):
            return np.zeros((len(rows), *leaf.shape))
        return align(leaf, {name: cells.take(rows) for name, cells in self.table.columns.items()})

    def actions(self, schema: Schema, rows: Indices) -> Indices:
        columns = [self.table.columns[name].take(rows) for name in self.roles.columns["action"]]
        return schema.actions.numbers_in(columns, "The history holds")

    def flags(self, roles: Sequence[str]) -> Flags:
        """Whether any of those end flags is set."""
        columns, expressions = self.table.columns, self.roles.expressions
        each = (
            expressions[x].evaluate(columns.__getitem__)
            if x in expressions
            else columns[self.roles.columns[x][0]].numbers()
            for x in roles
        )
        return np.asarray(np.any([np.broadcast_to(x, len(self.table)) == 1 for x in each], 0))

    def rewards(self, past: Past, rows: Indices) -> Floats:
        columns: Mapping[str, Cells] = self.table.columns
        expression, names = self.roles.expressions.get("reward"), self.roles.columns["reward"]
        for cells in (columns[name] for name in (expression.summed if expression else names)):
            check_marks(self.table, cells)
            if plain(cells.name) not in map(plain, past.final) and cells.empty_rows[rows].any():
                raise DatasetError(
                    f"{cells.name} is empty in row {rows[cells.empty_rows[rows]].min():,} of the history (counting "
                    "from 0), and the policy looks at past rewards. Fill it in."
                )
        values = expression.evaluate(columns.__getitem__) if expression else columns[names[0]].numbers()
        values = np.nan_to_num(np.broadcast_to(values, len(self.table))[rows], posinf=np.inf, neginf=-np.inf)
        if (faulty := ~(np.abs(values) <= np.finfo(np.float32).max)).any():
            raise DatasetError(f"The reward is not finite in row {rows[faulty].min():,} of the history. Correct it.")
        return np.asarray(values)


def _episodes(now: Sequence[Cells], then: Sequence[Cells]) -> tuple[Indices, Indices]:
    """One number for each episode, the same in both."""
    codes = np.zeros(len(now[0]) + len(then[0]), np.int64)
    for pair in zip(now, then, strict=True):
        parts = [x.as_words() for x in pair]
        words = [list(x.words or ()) for x in parts]
        # An id may have lost its zeros on one side, as it does in pandas. They count only where they tell two apart.
        bare = [[x.lstrip("0") if x.isdecimal() else x for x in side] for side in words]
        words = bare if all(len({*x}) == len({*y}) for x, y in zip(bare, words, strict=True)) else words
        places = np.concatenate([parts[0].values, parts[1].values + len(words[0])])
        own = Cells("", places, (*words[0], *words[1])).groups
        codes = np.unique(codes * (own.max() + 1) + own, return_inverse=True)[1]
    return codes[: len(now[0])], codes[len(now[0]) :]


def _clocks(now: Sequence[Cells], then: Sequence[Cells]) -> tuple[Array, Array]:
    """Numbers that rise with time, on one scale for both. Dates are seconds."""
    own = [_moments(x[0]) for x in (now, then)] if len(now) == 1 else [None, None]
    if own[0] is not None and own[1] is not None:
        return own[0], own[1]
    joined = [Cells.of(x.name, np.concatenate([x.text(), y.text()])) for x, y in zip(now, then, strict=True)]
    ranks = Cells.of("", clock_of(joined)).ranks
    return ranks[: len(now[0])], ranks[len(now[0]) :]


def _moments(cells: Cells) -> Array | None:
    if cells.times is not None:
        return cells.times
    if cells.text_rows.any():
        return None
    return calendar_seconds(cells.numbers()) if holds_dates(cells) else cells.numbers().astype(np.float64)


def _check_earlier(name: str, clock: tuple[Array, Array], lasts: Indices, known: Flags, *, strictly: bool) -> None:
    """Each of today's rows that is ``known`` in the history follows that one of its ``lasts``."""
    (now, then), late = clock, np.greater_equal if strictly else np.greater
    if len(faulty := np.flatnonzero(known & late(then[lasts], now))):
        raise DatasetError(
            f"By {name}, row {lasts[faulty[0]]:,} of the history is not earlier than the decision in row "
            f"{faulty[0]:,} (both counting from 0). A policy may see only the past: leave such rows out of the history."
        )


def _check_order(history: Table, rows: Indices, theirs: Indices, clocks: Mapping[str, Array], *, counted: bool) -> None:
    """The ``rows`` are sorted. Two at one time keep their order, as in training, unless one is a copy of the other."""
    together = np.diff(theirs[rows]) == 0
    for place, (name, clock) in enumerate(clocks.items()):
        rise = np.diff(clock[rows])
        faulty = together & (rise <= 0 if counted and not place else rise < 0)
        if (tied := together & (rise == 0)).any():
            faulty |= tied & (copies(history)[rows[1:]] != rows[1:])
        if faulty.any():
            first, second = rows[faulty.argmax() :][:2]
            raise DatasetError(
                f"Rows {first:,} and {second:,} of the history (counting from 0) are of one episode, and {name} does "
                "not put them in order. Keep one row for each decision."
            )
