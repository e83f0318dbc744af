"""Which role each of a table's columns plays, and why. Where that cannot be told, the error is a question."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from offrl.cells import Array, Cells
from offrl.data.options import ReadOptions
from offrl.data.tables.leaks import is_named_like_an_id
from offrl.data.tables.table import Table
from offrl.errors import DatasetError
from offrl.expressions import Expression, expressions_in
from offrl.names import FLAG_ROLES, TERMINATION_ROLES, MissingFieldError, assign_roles, listing, plain, role_of

_VAGUE_EPISODES = ("session", "sessions", "sessionid")
_VAGUE_ENDS = ("term", "terms", "ended", "finished")
_PERIOD = re.compile(r"(?i)(^|[\W_])(year|quarter|month|week|day|date|period|visit|wave|round)(_?(no|number))?$")
_COUNTED = re.compile(r"\D*\d+\D*|\d{4}[- ]?[A-Za-z]\d\d?")  # Such as week 8, or 2023Q1.
_LUCK = 1e-3  # The chance at which a flag is no longer thought to fall on last rows alone by accident.


@dataclass(frozen=True, kw_only=True, eq=False)
class Roles:
    columns: Mapping[str, list[str]]  # By role. One with an expression has the columns that it reads.
    expressions: Mapping[str, Expression]
    guessed: Mapping[str, str]  # The roles that their column's content suggested, each with the reason.
    warnings: tuple[str, ...] = ()

    def free(self, table: Table) -> list[str]:
        taken = {name for names in self.columns.values() for name in names}
        return [name for name in table.columns if name not in taken]

    def guess(self, role: str, name: str, reason: str) -> "Roles":
        warning = f"{name} is taken as the field {role}, because {reason}. If it is not, give --field {role}=."
        columns, guessed = {**self.columns, role: [name]}, {**self.guessed, role: reason}
        return replace(self, columns=columns, guessed=guessed, warnings=(*self.warnings, warning))


def named_roles(table: Table, field: Mapping[str, str]) -> Roles:
    """The roles that the user gave, and those that the usual names suggest."""
    expressions = expressions_in(field, table.columns)
    read = {name for expression in expressions.values() for name in expression.columns.values()}
    given = {role: "" if role in expressions else name for role, name in field.items()}
    # In a table, a discount is more often a price cut, and a length a measurement.
    unlikely = {x for x in table.columns if plain(x) in ("discount", "discounts") or role_of(x) == "length"}
    unlikely |= {name for name in read if role_of(name) in FLAG_ROLES}
    for role in {role_of(name) for name in unlikely} - {*given, None}:
        if all(name in unlikely for name in table.columns if role_of(name) == role):
            given[str(role)] = ""
    columns = assign_roles(table.columns, given)
    usual = [table.columns[name] for name in columns.get("observation", ())]
    if "observation" not in field and len(usual) == 1 and _is_place(usual[0]) and "next_observation" not in columns:
        del columns["observation"]  # Such as the state in an address: one feature among others.
    vague = ("t", "steps") if field.get("time") else ("steps",) * ("observation" not in columns)
    if "step" not in field and plain(columns.get("step", [""])[0]) in vague:
        del columns["step"]  # Such as a temperature, or the steps that were walked.
    if "observation" not in columns and "next_observation" not in field:
        columns.pop("next_observation", None)
    columns |= {role: list(expression.columns.values()) for role, expression in expressions.items()}
    return Roles(columns=columns, expressions=expressions, guessed={})


def require_decisions(table: Table, roles: Roles) -> None:
    if not (missing := [role for role in ("action", "reward") if role not in roles.columns]):
        return
    free = [table.columns[name] for name in roles.free(table)]
    plausible = {
        "action": [x.name for x in free if x.values.ndim == 1 and 1 < len(np.unique(x.values[:10_000])) <= 30],
        "reward": [x.name for x in free if x.values.ndim == 1 and x.words is None and not x.kind],
    }
    raise MissingFieldError(
        f"Found no {'s and no '.join(missing)}s. The fields are {listing(table.columns, 40)}. Choose among them with "
        f"{' '.join(f'--field {role}=NAME' for role in missing)}, "
        f"or in Python with field={dict.fromkeys(missing, 'NAME')}."
        + "".join(f" The {role} could be {listing(plausible[role], 10)}." for role in missing if plausible[role])
    )


def with_guesses(table: Table, roles: Roles, options: ReadOptions) -> Roles:
    """Check the vague names against the content, and fill in the time and the end from it."""
    if options.one_step:
        return roles
    field, open_features = options.field or {}, "observation" not in roles.columns
    if "episode" not in field:
        roles = _checked_episode(table, roles, open_features)
    episodes = (
        codes_of([table.columns[name] for name in roles.columns["episode"]]) if "episode" in roles.columns else None
    )
    if episodes is not None and not {"step", "time"} & {*field, *roles.columns}:
        roles = _with_time(table, roles, episodes, open_features)
    vague = [(x, roles.columns[x][0]) for x in FLAG_ROLES if x in roles.columns and x not in field]
    vague = [(role, name) for role, name in vague if plain(name) in _VAGUE_ENDS]
    unended = not {*TERMINATION_ROLES} & {*field, *roles.columns} and not options.episode_end
    last = _last_rows(table, roles, episodes) if episodes is not None and (vague or unended) else None
    for role, name in vague:
        flags = _flags(table.columns[name])
        if flags is None or ((flags & ~last).any() if last is not None else flags.mean() > 0.25 and len(flags) > 20):
            _ask(
                f"Does {name} say where episodes end? It is set on many other rows, or holds more than flags.",
                role,
                [name],
            )
    return _with_end(table, roles, last, open_features) if unended and last is not None else roles


def codes_of(columns: Sequence[Cells], *, ordered: bool = False) -> Array:
    """One number for each combination of values, from 0, and if asked in their order."""
    codes = np.zeros(len(columns[0]), np.int64)
    for cells in columns:
        ranks = cells.ranks if ordered else cells.groups
        codes = ranks if len(columns) == 1 else np.unique(codes * len(codes) + ranks, return_inverse=True)[1]
    return codes


def clock_of(columns: Sequence[Cells]) -> Array:
    """Numbers that rise with time, or else the text."""
    if len(columns) > 1:
        return codes_of([Cells.of(cells.name, clock_of([cells])) for cells in columns], ordered=True)
    (cells,) = columns
    if not cells.text_rows.any() and not (cells.words and cells.kind):
        return cells.numbers()
    if cells.times is not None:
        return cells.times
    words = cells.words or ()
    counted = all(map(_COUNTED.fullmatch, words)) and len({re.sub(r"\d+", "0", word) for word in words}) == 1
    return cells.ranks if counted else cells.text()


def _is_place(cells: Cells) -> bool:
    return plain(cells.name) in ("state", "screen", "image", "feature") and _is_text(cells)


def _is_text(cells: Cells) -> bool:
    return bool(cells.text_rows.any() and np.isnan(cells.parsed).all())


def _checked_episode(table: Table, roles: Roles, open_features: bool) -> Roles:
    owners = [name for name in roles.free(table) if is_named_like_an_id(name) and table.columns[name].values.ndim == 1]
    owners = [name for name in owners if 1 < len(np.unique(table.columns[name].values)) < len(table.columns[name])]
    found = roles.columns.get("episode", [])
    if not owners or (found and plain(found[0]) not in _VAGUE_EPISODES):
        return roles
    if found or open_features:
        question = "Which column says whose row it is? The rows that share its value are read as one episode."
        _ask(question, "episode", [*owners, *found], " If each row stands alone, give --one-step.")
    warning = (
        "No column is taken to name the episodes, so each row is read as leading to the next. "
        f"If {owners[0]} names them, give --field episode={owners[0]}. If none does, give --field episode=."
    )
    return replace(roles, warnings=(*roles.warnings, warning))


def _with_time(table: Table, roles: Roles, episodes: Array, open_features: bool) -> Roles:
    """A column of dates, if nearly every row of an episode has its own."""
    dated = [name for name in roles.free(table) if table.columns[name].times is not None]
    dated = [name for name in dated if not table.columns[name].empty_rows.any()]
    counts = [codes_of([Cells("", episodes), table.columns[name]]).max() - episodes.max() for name in dated]
    clocks = [name for name, count in zip(dated, counts, strict=True) if 2 * count > len(episodes) - episodes.max()]
    scattered = np.count_nonzero(np.diff(episodes)) > episodes.max()
    if len(clocks) > 1 and (open_features or scattered):
        _ask("Which column gives the order of an episode's rows?", "time", clocks)
    if len(clocks) == 1:
        return roles.guess("time", clocks[0], "it holds each row's date")
    if periods := [x for x in roles.free(table) if _PERIOD.search(x) and _would_reorder(table.columns[x], episodes)]:
        if open_features:
            _ask(f"An episode's rows are not in the order of {periods[0]}. Should they be?", "time", periods)
        warning = (
            f"An episode's rows are not in the order of {periods[0]}. To sort them, give --field time={periods[0]}."
        )
        return replace(roles, warnings=(*roles.warnings, warning))
    return roles


def _would_reorder(cells: Cells, episodes: Array) -> bool:
    """Whether each row of an episode has a value of its own, and these fall somewhere in the file's order."""
    if cells.values.ndim > 1 or codes_of([Cells("", episodes), cells]).max() + 1 < len(episodes):
        return False
    order = np.argsort(episodes, kind="stable")
    falls = (np.diff(cells.ranks[order]) < 0)[np.diff(episodes[order]) == 0]
    return bool(len(falls) and falls.mean() > 0.3)  # A calendar's month falls now and then.


def _last_rows(table: Table, roles: Roles, episodes: Array) -> Array:
    names = roles.columns.get("step") or roles.columns.get("time")
    clock = clock_of([table.columns[name] for name in names]) if names else np.arange(len(episodes))
    order = np.lexsort((Cells.of("", clock).ranks if clock.dtype == object else clock.ravel(), episodes))
    last = np.zeros(len(order), np.bool_)
    last[order[np.append(np.diff(episodes[order]) != 0, True)]] = True
    return last


def _with_end(table: Table, roles: Roles, last: Array, open_features: bool) -> Roles:
    """A flag that is set on last rows alone."""
    flags = {name: _flags(table.columns[name]) for name in roles.free(table)}
    ends = [name for name, x in flags.items() if x is not None and last[x].all() and last.mean() ** x.sum() < _LUCK]
    if ends and not open_features:
        warning = f"{ends[0]} is set on last rows alone. If it ends episodes, give --field terminated={ends[0]}."
        return replace(roles, warnings=(*roles.warnings, warning))
    if len(ends) > 1:
        either = f' If any of them does, give --field "terminated={" or ".join(map(_ticked, ends))}".'
        _ask("Which column says that an episode has ended?", "terminated", ends, either)
    return roles.guess("terminated", ends[0], "it is set on last rows alone") if ends else roles


def _flags(cells: Cells) -> Array | None:
    if cells.kind or cells.values.ndim > 1 or len(cells.words or ()) > 8 or cells.text_rows.any():
        return None
    values = np.nan_to_num(cells.numbers())
    return values == 1 if ((values == 0) | (values == 1)).all() else None


def _ticked(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else f"`{name}`"


def _ask(question: str, role: str, candidates: Iterable[str], more: str = "") -> NoReturn:
    choices = " or ".join(f"--field {role}={name}" for name in candidates)
    raise DatasetError(f"{question} Give {choices}, or --field {role}= for none.{more}")
