"""The roles that a table's content suggests. Where a guess is doubtful and could change the verdict, it asks."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.expressions import ticked
from offrl.data.names import FLAG_ROLES, TERMINATION_ROLES, field_option, listing, plain
from offrl.data.options import ReadOptions
from offrl.data.tables.association import associated, ranks, unexplained
from offrl.data.tables.identifiers import (
    FEWEST_ROWS,
    codes_of,
    holds_dates,
    is_calendar,
    is_named_like_a_period,
    is_named_like_an_id,
)
from offrl.data.tables.leaks import last_labels
from offrl.data.tables.roles import Roles, as_flags
from offrl.data.tables.table import Table
from offrl.errors import Question

_VAGUE_EPISODES = ("session", "sessions", "sessionid")
_VAGUE_ENDS = ("term", "terms", "ended", "finished")
_OTHER_ENDS = ("timeout", "timeouts", "timedout", "terminal")  # Usual in RL, but in a business they may be events.
_CENSORED = re.compile(r"^(is|was)?(right)?censor|^ltfu$|losstofollow|losttofollow")
_ENDED = re.compile(
    r"^(episode_)?end$|(?<!not)(?<!non)(?<!no)(^|_)(churn|die|dea[dt]|done|closed|cancel|left|quit|exit|conver|won|resolved|finish|complete|paid|settled|"
    r"recover|discharg|terminat|ended|sold|bought|purchas|default|fail|success|(game_?)?over$)"
)
_LUCK = 1e-3  # The chance at which a flag is no longer thought to fall on last rows alone by accident.
_MOSTLY = 0.8  # Of the rows in a file that has an order of its own. In a shuffled one, a half follow any order.


def with_guesses(table: Table, roles: Roles, options: ReadOptions) -> Roles:
    """Check the vague names against the content, and fill in the time and the end from it."""
    field = options.field or {}
    _check_reward(table, roles, field)
    if options.one_step:  # Then a term, a time or a step that only its name suggests is a feature like any other.
        vague = [x for x in (*FLAG_ROLES, "env", "step", "time") if x in roles.columns and x not in field]
        unused = [x for x in vague if x not in FLAG_ROLES or plain(roles.columns[x][0]) in _VAGUE_ENDS]
        return replace(roles, columns={role: x for role, x in roles.columns.items() if role not in unused})
    if "episode" not in field:
        _check_episode(table, roles)
    if (episodes := roles.codes(table, "episode")) is None:
        _check_flags(table, roles, field, None)
        return roles
    if not {"step", "time"} & {*field, *roles.columns}:
        roles = _with_time(table, roles, episodes)
    if "time" in roles.columns and "step" not in roles.columns and "time" not in field:
        _check_direction(table, roles, episodes)
    last = _last_rows(episodes, roles.clock(table))
    _check_flags(table, roles, field, last)
    return _with_ends(table, roles, options, last)


def _last_rows(episodes: Array, clock: Array | None) -> Array:
    """Of several at the latest time, the last in the file."""
    times, latest = np.arange(len(episodes)) if clock is None else clock, np.full(episodes.max() + 1, -np.inf)
    np.fmax.at(latest, episodes, times.astype(np.float64))
    rows, last = np.flatnonzero(times == latest[episodes]), np.zeros(len(episodes), np.bool_)
    each = np.zeros(len(latest), np.int64)
    each[episodes[rows]] = rows
    last[each] = True
    return last


def _check_reward(table: Table, roles: Roles, field: Mapping[str, str]) -> None:
    """A lone letter names the reward in s, a, r. Beside other numbers, it may as well be a response or a region."""
    names = roles.columns["reward"]
    if "reward" in field or plain(names[0]) != "r":
        return
    others = [x for x in roles.free(table) if table.columns[x].words is None and not is_named_like_an_id(x)]
    if others := [x for x in others if not holds_dates(table.columns[x])]:
        choices = " or ".join(field_option("reward", name) for name in (names[0], *others[-5:]))
        raise Question(
            f"Is {names[0]} the reward? Only its letter says so, and {listing(others)} could be. Give {choices}."
        )


def _check_episode(table: Table, roles: Roles) -> None:
    owners = [name for name in roles.free(table) if is_named_like_an_id(name) and table.columns[name].values.ndim == 1]
    owners = [name for name in owners if 1 < len(np.unique(table.columns[name].values)) < len(table)]
    found = roles.columns.get("episode", [])
    if not found and "observation" in roles.columns:  # A log in RL's own terms, whose flags may cut it well enough.
        owners = [name for name in owners if _is_interleaved(table, roles, table.columns[name].groups)]
    if owners and not (found and plain(found[0]) not in _VAGUE_EPISODES):
        question = "Which column says whose row it is? The rows that share its value are read as one episode."
        _ask(question, "episode", [*owners, *found], " If each row stands alone, give --one-step.")


def _is_interleaved(table: Table, roles: Roles, owners: Array) -> bool:
    """Whether the end flags suit these owners, yet one owner's row would be read as leading to another's."""
    ended, changes = _flagged(table, roles), np.append(np.diff(owners) != 0, False)
    if "next_observation" in roles.columns or not (changes & ~ended).any():
        return False
    return bool(_last_rows(owners, roles.clock(table))[ended].all())


def _with_time(table: Table, roles: Roles, episodes: Array) -> Roles:
    """A column of dates, if nearly every row of an episode has its own."""
    dated = [x for x in roles.free(table) if holds_dates(table.columns[x]) and not table.columns[x].empty_rows.any()]
    counts = [codes_of([Cells("", episodes), table.columns[name]]).max() - episodes.max() for name in dated]
    clocks = [name for name, count in zip(dated, counts, strict=True) if 2 * count > len(episodes) - episodes.max()]
    scattered = np.count_nonzero(np.diff(episodes)) > episodes.max()
    if len(clocks) == 1:
        return roles.guess("time", clocks[0], "it holds each row's date")
    if clocks and ("observation" not in roles.columns or scattered or _falls(episodes, table.columns[clocks[0]])):
        _ask("Which column gives the order of an episode's rows?", "time", clocks)
    for name in (name for name in roles.free(table) if is_named_like_a_period(name)):
        cells = table.columns[name]
        own = cells.values.ndim == 1 and codes_of([Cells("", episodes), cells]).max() + 1 == len(episodes)
        if own and _falls(episodes, cells) > 0.3:  # A calendar's month falls now and then.
            _ask(f"An episode's rows are not in the order of {name}. Should they be?", "time", [name])
    return roles


def _falls(episodes: Array, cells: Cells) -> float:
    """The share of its changes, from one of an episode's rows in the file to the next, that are falls."""
    order = np.argsort(episodes, kind="stable")
    values = next(iter(cells.readings.values())) if cells.readings else cells.ranks
    changes = np.diff(values[order])[np.diff(episodes[order]) == 0]
    return int((changes < 0).sum()) / max(int((changes != 0).sum()), 1)


def _check_direction(table: Table, roles: Roles, episodes: Array) -> None:
    """Dates only go forwards. Any other time may count down, as a match's clock does, or start again at midnight."""
    cells = table.columns[roles.columns["time"][0]]
    if is_calendar(cells) or cells.values.ndim > 1:
        return
    if not (falls := _falls(episodes, cells)) or 1 - _MOSTLY <= falls <= _MOSTLY:
        return
    ended = _flagged(table, roles)
    if not (ended.any() and any(_last_rows(episodes, x)[ended].all() for x in (None, roles.clock(table)))):
        raise Question(
            f"Does {cells.name} give the order of an episode's rows? It runs against the file's order, as a countdown "
            f"or a clock that starts again would. Give {field_option('time', cells.name)} to sort by it, or "
            "--field time= to keep the file's order."
        )


def _flagged(table: Table, roles: Roles) -> Array:
    names = [roles.columns[x][0] for x in FLAG_ROLES if roles.columns.get(x) and x not in roles.expressions]
    flags = [x for name in names if (x := as_flags(table.columns[name])) is not None]
    return np.asarray(np.any([np.zeros(len(table), np.bool_), *flags], axis=0))


def _check_flags(table: Table, roles: Roles, field: Mapping[str, str], last: Array | None) -> None:
    """Those that were taken for a name which may mean something else."""
    for role in (role for role in FLAG_ROLES if role in roles.columns and role not in field):
        name = roles.columns[role][0]
        if plain(name) not in _VAGUE_ENDS and (last is None or plain(name) not in _OTHER_ENDS):
            continue
        flags = as_flags(table.columns[name])
        if flags is None or ((flags & ~last).any() if last is not None else flags.mean() > 0.25 and len(flags) > 20):
            question = f"Does {name} say where episodes end? It is set on other rows too, or holds more than flags."
            _ask(question, role, [name])


def _with_ends(table: Table, roles: Roles, options: ReadOptions, last: Array) -> Roles:
    """A flag that is set on last rows alone marks either the end of a case, or where its record was cut off."""
    settled, paid = {*(options.field or {}), *roles.columns}, roles.columns["reward"]
    flags = {name: as_flags(table.columns[name]) for name in (*roles.free(table), *paid)}
    ends = {name: x for name, x in flags.items() if x is not None and last[x].all() and x.any()}
    cuts = [name for name in ends if _CENSORED.search(plain(name))]
    if len(cuts) == 1 and "truncated" not in settled:
        roles = roles.guess("truncated", cuts[0], "its name says that the record is cut off there")
        del ends[cuts[0]]
    if options.episode_end or settled & {*TERMINATION_ROLES}:
        return roles
    ends = {name: x for name, x in ends.items() if last.mean() ** x.sum() < _LUCK}
    # A prize that comes only with another flag, as a sale does with a closed case, says nothing more of the end.
    covered = [x for x in paid if x in ends and any(name != x and y[ends[x]].all() for name, y in ends.items())]
    names = [name for name in ends if name not in covered]
    if len(names) > 1:
        either = f" If any of them does, give {field_option('terminated', ' or '.join(map(ticked, names)))}."
        _ask("Which column says that an episode has ended, and was not just cut off?", "terminated", names, either)
    if not names:
        _check_unmarked(table, roles, options, last)
        return roles
    name, clock = names[0], roles.clock(table)
    others = last & ~ends[name] & ~_flagged(table, roles)
    # If all other records stop where the log does, it is they that were cut off.
    late = clock is not None and others.any() and (clock[others] == np.fmax.reduce(clock)).all()
    named_like_an_end = _ENDED.search(re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower())
    if late or name in paid or "truncated" in roles.columns or named_like_an_end:
        return roles.guess("terminated", name, "it is set on last rows alone")
    raise _end_or_cut(name)


def _check_unmarked(table: Table, roles: Roles, options: ReadOptions, last: Array) -> None:
    """No flag marks an end. A status may, and so may the lack of a flag that marks the cuts."""
    if "next_observation" in roles.columns or options.max_episode_steps or "truncated" in roles.expressions:
        return
    for name in roles.free(table):
        if labels := last_labels(table.columns[name], last, roles.clock(table)):
            raise _end_or_cut(f"{ticked(name)} in ({', '.join(labels)})")
    if (cuts := roles.columns.get("truncated")) and (last & ~_flagged(table, roles)).sum() >= FEWEST_ROWS:
        raise Question(
            f"Has a case ended where its rows stop and {cuts[0]} is not set? Give --episode-end terminated if it has, "
            "or --episode-end truncated if all go on."
        )


def _end_or_cut(flag: str) -> Question:
    return Question(
        f"Does {flag} mark the end of a case, or only of its record? It holds on last rows alone. Give "
        f"{field_option('terminated', flag)} if nothing more can be earned after it. Otherwise give "
        f"{field_option('truncated', flag)}, with --episode-end terminated if all other cases have ended."
    )


def check_stops(table: Table, roles: Roles, rewards: Array) -> None:
    """With no end marked, every episode is read as cut off. That is in doubt if cuts follow a pattern."""
    if (episodes := roles.codes(table, "episode")) is None or episodes.max() < FEWEST_ROWS or rewards.ndim > 1:
        return
    clock, actions = roles.clock(table), roles.codes(table, "action")
    last, paid = _last_rows(episodes, clock), ranks(rewards)
    assert actions is not None
    if last.all() or actions.ndim > 1:
        return
    early = np.ones(len(last), np.bool_) if clock is None else clock < np.fmax.reduce(clock)
    if associated(paid, 1 * last) and unexplained(paid, 1 * last) < 0.75 * paid.var():
        sign = "last rows have other rewards than the rest"
    elif early.any() and associated(1.0 * last[early], actions[early]):
        sign = "episodes stop more often after some actions"
    else:
        return
    raise Question(
        f"Has a case ended where its rows stop? No column says so, but {sign}. Give --episode-end terminated if every "
        "case has ended, --episode-end truncated if all go on, or name the flag with --field terminated=NAME."
    )


def _ask(question: str, role: str, candidates: Iterable[str], more: str = "") -> NoReturn:
    choices = " or ".join(field_option(role, name) for name in candidates)
    raise Question(f"{question} Give {choices}, or --field {role}= for none.{more}")
