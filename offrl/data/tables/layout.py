"""A table as a ``Log``: each role's columns as numbers or labels, and the features as one matrix."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from offrl.data.cells import Array, Cells, doubts_about_ids, filled
from offrl.data.columns import Column
from offrl.data.layouts.bare import bare_roles, has_field, with_stand_ins
from offrl.data.log import MISSING_WORDS, Fields, Log, Use
from offrl.data.names import (
    CONTEXT_ROLES,
    FLAG_ROLES,
    LABEL_ROLES,
    TERMINATION_ROLES,
    MissingFieldError,
    join_names,
    listing,
    match_names,
)
from offrl.data.options import ReadOptions
from offrl.data.schema import Leaf
from offrl.data.store import Indices
from offrl.data.tables.context import read_context, with_context
from offrl.data.tables.features import read_features
from offrl.data.tables.formats import check_marks, format_of, with_date_formats, with_decimal_mark
from offrl.data.tables.guesses import check_stops, with_guesses
from offrl.data.tables.identifiers import codes_of, is_named_like_an_id
from offrl.data.tables.leaks import Sample
from offrl.data.tables.roles import NO_FEATURES, Roles, clock_of, named_roles, require_decisions
from offrl.data.tables.rows import check_copies, check_options, repeated_decisions
from offrl.data.tables.selection import choose_features, features_like
from offrl.data.tables.table import Table
from offrl.errors import DatasetError

_ROUNDED = re.compile(r"\d(\.\d+)?[eE]\+?[1-9]\d")


@dataclass(frozen=True, kw_only=True)
class Precedent:
    """What an earlier log settled. Nothing is guessed about a table that follows one."""

    leaf: Leaf | None = None
    pins: Mapping[str, str] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)  # By the plain form of each column's name.
    same: bool = False  # The table is that very log, whose fingerprint will show if it is read otherwise.


def table_log(
    table: Table, options: ReadOptions, before: Precedent, *, keep: Collection[str] | None, bare: bool
) -> Log:
    """See ``read_dataset`` for the arguments."""
    like, named = before.leaf, _named(table, options, before, bare)
    roles = named_roles(table, named)
    table = _with_formats(table, roles, options, before)
    dropped, warnings = None, list(table.warnings)
    if not bare:
        require_decisions(table, roles)
        roles = roles if like else with_guesses(table, roles, options)
        dropped = _dropped(table, roles, options, before, warnings)
        roles = roles if like else with_context(table, roles, options)
    fields = {} if bare else read_context(table, roles, options)
    warnings += roles.warnings
    patchy = _patchy_propensities(table, roles, warnings)
    unread = ("observation", "next_observation", *CONTEXT_ROLES, *patchy, *(LABEL_ROLES if options.one_step else ()))
    for role in (role for role in roles.columns if role not in unread):
        fields |= _read_role(table, roles, role, warnings)
    if not (bare or before.same):
        fields |= _unanswered(table, roles)
    marked = {*TERMINATION_ROLES, "truncated", "next_observation"} & {*named, *roles.columns}
    if not (like or bare or marked or options.one_step or options.episode_end or options.max_episode_steps):
        check_stops(table, roles, fields["reward",].read())
    kept = _kept(table, roles, keep)
    if like and like.features:
        choice = features_like(table, roles, options, like)
    else:  # A column that is kept for another use is never guessed to be a feature.
        offered = replace(roles, columns={**roles.columns, "kept": kept})
        choice = choose_features(
            table, offered, options, None if like or "arm" in named else _sample(table, roles, options, fields)
        )
    used = {*choice.kinds, *roles.names(*roles.columns)}
    if twice := table.repeated & used:
        raise DatasetError(f"More than one column is called {min(twice)!r}. Rename or remove the others.")
    warnings += choice.warnings
    fields |= read_features(table, choice, like, "observation" in roles.columns, warnings)
    for name in kept:
        cells = table.columns[name]
        fields["kept", name] = Column.of(name, cells.text() if cells.words or cells.kind == "time" else cells.values)
    uses = dict(choice.uses)
    for role, names in sorted(roles.columns.items(), key=lambda item: item[0] not in roles.expressions):
        reason = f"--field {role}" if role in named else roles.guessed.get(role, "its name")
        uses |= {} if role.endswith("observation") else dict.fromkeys(names, Use(role, reason))
    uses |= {name: Use("unused", "it is empty in some rows") for role in patchy for name in roles.columns[role]}
    chosen = {**roles.columns, "observation": list(choice.kinds) or [NO_FEATURES], "next_observation": choice.following}
    pins = {role: join_names(names) for role, names in chosen.items()}
    pins |= {role: expression.text for role, expression in roles.expressions.items() if role in pins}
    held = {feature.name for column in fields.values() for feature in column.features}
    formats = {
        name: format_of(table, table.columns[name]) for name in sorted(used - held - {*roles.names("episode", "env")})
    }
    return Log(
        layout=table.layout,
        fields=with_stand_ins(fields) if bare else fields,
        episodic=bare,
        dropped=dropped,
        action_columns=tuple(roles.columns.get("action", ["action"])),
        uses={name: uses.get(name, Use("unused", "")) for name in table.columns},
        pins={role: text for role, text in pins.items() if text and role not in patchy},
        formats={name: form for name, form in formats.items() if form},
        guessed=tuple(roles.guessed),
        asks=like is None,
        reward=roles.expressions.get("reward"),
        extras=ExtraColumns(replace(table, columns={x: y for x, y in table.columns.items() if x not in held})),
        warnings=tuple(warnings),
    )


def _named(table: Table, options: ReadOptions, before: Precedent, bare: bool) -> dict[str, str]:
    """The user's roles, and those of the earlier log that this table has too."""
    pins = {x: text for x, text in before.pins.items() if "observation" not in x and has_field(table.columns, x, text)}
    named = pins | dict(options.field or {})
    if arm := named.get("arm"):
        named = (
            {"arm": arm}
            | named
            | {"action": arm, "observation": NO_FEATURES, "action_prob": "", "next_observation": ""}
        )
    known = before.leaf and before.leaf.features
    if known and "observation" in named and not match_names(table.columns, named["observation"]):
        del named["observation"]  # Its features say better which is missing.
    return bare_roles(table.columns, named) if bare else named


def _with_formats(table: Table, roles: Roles, options: ReadOptions, before: Precedent) -> Table:
    clocks, given = roles.names("time", "step"), options.date_format
    table = with_date_formats(table, clocks, given, before.formats, day_first=before.same or None)
    texts = [x for x in table.columns.values() if given and x.words and (x.name in clocks or x.readings)]
    if texts and not before.leaf and not any(cells.date_format for cells in table.columns.values()):
        raise DatasetError(f"--date-format {given} fits no column: {texts[0].name} holds {texts[0].text()[0]!r}.")
    return with_decimal_mark(table, roles.names("episode", "env", "time"), before.formats)


def _dropped(table: Table, roles: Roles, options: ReadOptions, before: Precedent, warnings: list[str]) -> Array | None:
    """The rows that repeat an earlier one, if they are to be left out."""
    if not before.same:
        check_options(table, roles)
    if options.duplicates == "keep" or (before.same and not options.duplicates):
        return None
    firsts = repeated_decisions(table, roles, one_step=bool(options.one_step))
    if options.duplicates == "drop":
        if (dropped := firsts != np.arange(len(table))).any():
            warnings.append(f"{dropped.sum():,} rows repeat another, and are left out.")
        return np.asarray(dropped)
    check_copies(table, roles, firsts)
    return None


def _unanswered(table: Table, roles: Roles) -> Fields:
    """Empty cells of a column that the reward compares. Beside one label they mean no, and beside several, unknown."""
    names = roles.expressions["reward"].compared if "reward" in roles.expressions else ()
    columns = [table.columns[name] for name in names if name not in roles.columns["action"]]
    columns = [x for x in columns if x.empty_rows.any() and len(np.unique(x.groups[~x.empty_rows])) > 1]
    return {("compared_gap", cells.name): Column.of(cells.name, cells.empty_rows) for cells in columns}


def _patchy_propensities(table: Table, roles: Roles, warnings: list[str]) -> list[str]:
    """The roles of propensities that only some rows have, as when a log goes back to before they were recorded."""
    patchy = []
    for role in ("action_prob", "action_log_prob"):
        for cells in (table.columns[name] for name in roles.columns.get(role, ()) if role not in roles.expressions):
            if (empty := cells.empty_rows.reshape(len(cells), -1).any(axis=1)).any():
                patchy.append(role)
                warnings.append(
                    f"{cells.name} is empty in {empty.sum():,} of {len(cells):,} rows, first in row "
                    f"{empty.argmax():,}, so it is not used and the propensities are estimated."
                )
    return patchy


def _read_role(table: Table, roles: Roles, role: str, warnings: list[str]) -> Fields:
    columns = [table.columns[name] for name in roles.columns[role]]
    name = roles.expressions[role].text if role in roles.expressions else ",".join(roles.columns[role])
    for cells in columns if role not in ("episode", "env", "time") else ():
        check_marks(table, cells)
    if role in LABEL_ROLES:
        if role in ("step", "time"):
            return {(role,): Column.of(name, clock_of(list(map(filled, columns))))}
        for cells in columns:
            _check_digits(cells)
        warnings += [doubt for cells in columns for doubt in doubts_about_ids(filled(cells))]
        return {(role,): Column.of(name, codes_of(columns))}
    if role == "action":  # A trial's arm is its action, and may be empty in the rows from before the trial.
        return _read_actions([Cells(name, columns[0].groups)] if "arm" in roles.columns else columns)
    if role in roles.expressions:
        summed = roles.expressions[role].summed
        values = np.broadcast_to(roles.expressions[role].evaluate(table.columns.__getitem__, warnings), len(table))
        columns = [table.columns[name] for name in summed]
    elif len(columns) > 1 and role in ("reward", *FLAG_ROLES):
        raise DatasetError(f"{name} are several columns for the field {role}. Choose one, or join them with + or 'or'.")
    else:
        numbers = [cells.with_vectors().numbers() for cells in columns]
        values = np.nan_to_num(np.stack(numbers, -1) if len(numbers) > 1 else numbers[0], posinf=np.inf, neginf=-np.inf)
    fields: Fields = {(role,): Column.of(name, values)}
    for cells in (cells for cells in columns if cells.empty_rows.any() and not role.startswith("next_")):
        if role == "reward":  # Whether it may be empty depends on where episodes end.
            fields["reward_gap", cells.name] = Column.of(cells.name, cells.empty_rows)
        elif role not in FLAG_ROLES or not (cells.empty_rows | (cells.numbers() == 1)).all():  # Filled in where true.
            raise cells.refusal(cells.empty_rows, kind=MissingFieldError)
    return fields


def _check_digits(cells: Cells) -> None:
    """A spreadsheet or a float rounds a long id, after which several cases share one."""
    floats = cells.values.dtype.kind == "f" and (np.abs(cells.values) * np.finfo(cells.values.dtype).eps > 2).any()
    if floats or all(map(_ROUNDED.fullmatch, (cells.words or ("",))[:100])):
        raise DatasetError(
            f"{cells.name} holds ids that have lost their last digits, such as {cells.take(slice(1)).text()[0]}, so "
            "different episodes would be taken for one. Export the column again, as text."
        )


def _read_actions(columns: Sequence[Cells]) -> Fields:
    parts = {}
    for cells in map(Cells.with_vectors, columns):
        words = [word for word in cells.words or () if word.casefold() not in MISSING_WORDS]
        named = cells.kind == "time" or np.isnan(replace(cells, words=tuple(words)).parsed).any()
        values = cells.text() if named and cells.kind in ("", "code", "time") else cells.numbers()
        if len(columns) == 1 and values.dtype.kind == "f" and np.isnan(values).any():
            raise cells.refusal(np.isnan(values), kind=MissingFieldError)
        parts[cells.name] = Column.of(cells.name, values)
    first = next(iter(parts.values()))
    return {("action",): first} | {("action_part", name): column for name, column in parts.items() if len(parts) > 1}


def _sample(table: Table, roles: Roles, options: ReadOptions, fields: Fields) -> Sample | None:
    if ("reward",) not in fields or fields["reward",].shape[1:] or fields["action",].shape[1:]:
        return None
    flags = {role: fields[role,].read() == 1 for role in FLAG_ROLES if (role,) in fields}
    ended = flags.get("terminated", flags.get("done", np.zeros(len(table), np.bool_))).reshape(len(table), -1)[:, 0]
    episodes, actions, clock = roles.codes(table, "episode"), roles.codes(table, "action"), None
    assert actions is not None
    if options.one_step:
        episodes, ended = np.arange(len(table)), np.ones(len(table), np.bool_)
    elif episodes is None:
        episodes = ended.cumsum() - ended
    else:
        clock = roles.clock(table)
    return Sample.of(episodes, clock, actions, fields["reward",].read(), ended, len(table.columns))


def _kept(table: Table, roles: Roles, keep: Collection[str] | None) -> list[str]:
    if keep is None:
        return []
    names = list(dict.fromkeys(roles.names("episode", "step", "time", "cluster")))
    if "episode" not in roles.columns:
        names += filter(is_named_like_an_id, roles.free(table))
    for wanted in keep:
        if not (found := match_names(table.columns, wanted)):
            raise DatasetError(f"There is no column {wanted!r}. The columns are {listing(table.columns, 40)}.")
        names += found
    return names


@dataclass(frozen=True, eq=False)
class ExtraColumns:
    """The columns that are not features, kept as they were read."""

    table: Table

    @property
    def names(self) -> list[str]:
        return list(self.table.columns)

    def cells(self, name: str, rows: Indices, outcome_rows: Indices | None) -> Cells:
        cells = self.table.columns[name]
        if name in self.table.repeated:
            raise DatasetError(f"More than one column is called {name!r}. Rename or remove the others.")
        if cells.values.ndim > 1:
            raise DatasetError(f"{name} holds a list in each row. Choose a column with one value a row.")
        check_marks(self.table, cells)
        return replace(cells, values=cells.values[rows if outcome_rows is None else outcome_rows])
