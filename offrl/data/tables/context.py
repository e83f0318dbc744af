"""The columns of a table that its estimates must allow for, though they are no features: its time and its clusters."""

import re
from dataclasses import replace

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.columns import Column
from offrl.data.dates import as_dates
from offrl.data.log import Fields
from offrl.data.names import CONTEXT_ROLES, field_option, match_names
from offrl.data.options import ReadOptions
from offrl.data.tables.association import associated, binned, is_function_of, ranks, unexplained
from offrl.data.tables.features import kind_of
from offrl.data.tables.formats import check_marks
from offrl.data.tables.identifiers import (
    FEWEST_ROWS,
    ROWS_A_GROUP,
    calendar_seconds,
    holds_dates,
    is_calendar,
    is_named_like_a_period,
    is_named_like_a_time,
    is_named_like_an_id,
)
from offrl.data.tables.roles import Roles, clock_of
from offrl.data.tables.table import Table
from offrl.errors import DatasetError, Question

MIXED = 0.2  # The share of the actions' variance that may lie within clusters, as when a few cases cross over.
# Dates of the case's past, or of what followed the decision.
_OTHER_DATE = re.compile(
    r"(?i)birth|born|dob|open|hire|sign_?up|join|regist|since|first|last|prev|next|(?<![a-z])end|clos|expir|due|churn|cancel|ship|deliver"
    r"|paid|conver|death|discharg|updated|modified|load|export"
)
_GROUP = re.compile(
    r"(?i)(school|class(room)?|clinic|practice|hospital|ward|site|cent(re|er)|store|shop|branch|team|village|household"
    r"|city|town|district|region|market|cluster|zip|postcode|doctor|agent|teacher)([\W_]?(name|code|no|nbr|number))?"
)


def with_context(table: Table, roles: Roles, options: ReadOptions) -> Roles:
    """Fill in the time and the cluster from the content."""
    field, actions = options.field or {}, roles.codes(table, "action")
    if actions is None or actions.ndim > 1 or len(table) < FEWEST_ROWS:
        return roles
    # Otherwise the time would also order the rows, which has its own checks.
    if (options.one_step or "step" in roles.columns) and "time" not in {*field, *roles.columns}:
        roles = _with_calendar(table, roles, actions)
    episodes = np.arange(len(table)) if options.one_step else roles.codes(table, "episode")
    if episodes is None or "cluster" in field or (options.one_step and "episode" in roles.columns):
        return roles
    return _with_cluster(table, roles, actions, episodes)


def _with_calendar(table: Table, roles: Roles, actions: Array) -> Roles:
    free = [table.columns[name] for name in roles.free(table) if table.columns[name].values.ndim == 1]
    dated = [cells for cells in free if is_calendar(cells)]
    own = [cells for cells in dated if not _OTHER_DATE.search(cells.name)]
    own = [x for x in own if is_named_like_a_time(x.name)] or [x for x in own if not x.empty_rows.any()]
    if len(own) == 1:
        return roles.guess("time", own[0].name, "it holds each row's date")
    # A number that is called a time may as well be an outcome, such as a patient's survival.
    doubtful = own or [x for x in free if x.name.casefold() in ("time", "timestamp", "date") and not x.text_rows.any()]
    if "observation" in roles.columns:  # Otherwise these are features, or are asked about with them.
        others = [x for x in free if x in dated or is_named_like_a_period(x.name)]
        doubtful += [x for x in others if x not in doubtful and _pays(table, roles, slice(None), _periods(x))]
    if varied := [cells.name for cells in doubtful if _goes_with(actions, _periods(cells))]:
        choices = " or ".join(field_option("time", cells.name) for cells in doubtful)
        raise Question(
            f"Which column says when each decision was made? The actions vary with {varied[0]}, so a trend could pass "
            f"for their effect. Give {choices}, or --field time= for none. For another date that was known in time, "
            f"give {field_option('confounder', varied[0])}."
        )
    return roles


def _periods(cells: Cells) -> Array:
    return binned(next(iter(cells.readings.values())) if cells.readings else cells.ranks)


def _with_cluster(table: Table, roles: Roles, actions: Array, episodes: Array) -> Roles:
    """The coarsest group of episodes that were given their action together or, in small groups, that are alike."""
    firsts, found = np.empty(episodes.max() + 1, np.int64), []
    firsts[episodes[::-1]] = np.arange(len(episodes))[::-1]
    for cells in (table.columns[name] for name in (*roles.free(table), *roles.names("time"))):
        named = is_named_like_an_id(cells.name) or _GROUP.fullmatch(cells.name) or cells.name in roles.names("time")
        # Under any other name it must be no feature, and no amount.
        if cells.values.ndim > 1 or not (named or ("observation" in roles.columns and _holds_labels(cells))):
            continue
        if not is_function_of(cells.values, episodes) or cells.empty_rows.any():
            continue
        groups, taken = cells.groups[firsts], actions[firsts]
        sizes, usual = np.bincount(groups), 1.0 * (taken == np.bincount(taken).argmax())
        if not len(np.unique(taken)) < len(sizes) < len(firsts) - FEWEST_ROWS or not (
            named or 4 * sizes.max() < len(firsts)
        ):
            continue
        if unexplained(usual, groups) < MIXED * usual.var() and _goes_with(taken, groups):
            found.append((len(sizes), cells.name, "episodes that share it got the same action"))
        elif (
            is_named_like_an_id(cells.name)
            and ROWS_A_GROUP * len(sizes) > len(table)
            and (_goes_with(taken, groups) or _pays(table, roles, firsts, groups))
        ):
            found.append((len(sizes), cells.name, "episodes that share it are alike"))
    return roles.guess("cluster", *min(found)[1:]) if found else roles


def _holds_labels(cells: Cells) -> bool:
    return cells.words is not None or not (cells.values[:1_000] % 1).any()


def _pays(table: Table, roles: Roles, rows: Array | slice, groups: Array) -> bool:
    paid = (table.columns[name].ranks[rows] for name in roles.columns["reward"])
    return any(x.ndim == 1 and associated(ranks(x), groups) for x in paid)


def _goes_with(actions: Array, groups: Array) -> bool:
    return any(associated(1.0 * (actions == x), groups) for x in np.argsort(-np.bincount(actions))[:8])


def read_context(table: Table, roles: Roles, options: ReadOptions) -> Fields:
    """Labels as text, dates as such, and all else as numbers."""
    if options.one_step and "cluster" not in {*(options.field or {}), *roles.columns}:
        roles = replace(roles, columns={**roles.columns, "cluster": roles.names("episode")})
    declared = {x for wanted in options.categorical or () for x in match_names(table.columns, wanted)}
    arrays = {
        (role, name): _values(table, table.columns[name], role, name in declared)
        for role in CONTEXT_ROLES
        for name in roles.names(role)
    }
    clocks = [table.columns[name] for name in roles.names("time")]
    # Among single decisions, a time that only its name suggests must hold dates.
    if clocks and (not options.one_step or "time" in (options.field or {}) or is_calendar(clocks[0])):
        times = _times(clocks)
        if times is None and options.one_step:
            raise DatasetError(
                f"{clocks[0].name} does not hold dates or numbers, so its order is in doubt. Give its --date-format, "
                f"or name it with {field_option('confounder', clocks[0].name)} --field time=."
            )
        arrays |= {} if times is None else {("time", ",".join(roles.names("time"))): times}
    return {("context", *key): Column.of(key[1], array) for key, array in arrays.items()}


def _values(table: Table, cells: Cells, role: str, declared: bool) -> Array:
    if cells.values.ndim > 1:
        raise DatasetError(f"{cells.name} holds a list in each row, but a {role} has one value a row.")
    if role in ("cluster", "arm") or declared:
        return cells.text()
    check_marks(table, cells)
    kind = "number" if role in ("weight", "gamma") else kind_of(cells, False)
    if kind == "time" and cells.times is not None:
        return cells.times
    return cells.numbers() if kind == "number" and not is_named_like_an_id(cells.name) else cells.text()


def _times(columns: list[Cells]) -> Array | None:
    """None if they have no known order."""
    cells, clock = columns[0], clock_of(columns)
    if clock.dtype == object or clock.ndim > 1 or np.isinf(clock).any() or np.isnan(clock).all():
        return None
    if len(columns) > 1 or (cells.text_rows.any() and not cells.readings):  # Such as week 8.
        return np.array(["-".join(parts) for parts in zip(*(x.text() for x in columns), strict=True)], object)
    if cells.readings or holds_dates(cells):
        return as_dates(clock if cells.readings else calendar_seconds(clock))
    return clock
