"""Which of a table's columns are its features."""

from dataclasses import dataclass

import numpy as np

from offrl.cells import Cells
from offrl.data.log import Use
from offrl.data.options import ReadOptions
from offrl.data.tables.features import kind_of
from offrl.data.tables.leaks import Outcomes, is_named_like_an_id
from offrl.data.tables.marks import check_marks
from offrl.data.tables.roles import Roles
from offrl.data.tables.table import Table
from offrl.errors import DatasetError
from offrl.names import MissingFieldError, join_names, listing, match_names, natural, stem
from offrl.schema import Leaf, feature_order

_KINDS = {"number": "a number", "time": "a time", "text": "a category", "code": "a category", "vector": "a vector"}
_ROLE_LEAKS = {
    "reward": "the reward",
    "terminated": "the end",
    "done": "the end",
    "episode": "an id",
    "time": "a clock",
}
_HARMS = {
    "a clock": "Later rows will lie outside the times that the policy learnt from",
    "an id": "The policy would learn it by heart, and new ones will not match",
    "the reward": "It is not known when the decision is made",
    "the end": "It is not known when the decision is made",
}


@dataclass(frozen=True, eq=False)
class Choice:
    kinds: dict[str, str]  # Each feature's column, in order, with its kind.
    following: list[str]  # The columns of their next values, if there are any.
    uses: dict[str, Use]
    warnings: list[str]


def choose_features(
    table: Table, roles: Roles, options: ReadOptions, like: Leaf | None, outcomes: Outcomes | None
) -> Choice:
    """Those of the log that it must be ``like``, else those that were named, else all that could be."""
    named, following = roles.columns.get("observation", []), roles.columns.get("next_observation", [])
    listed = "observation" in (options.field or {})
    if like and like.features:
        found = named if listed and named else [*dict.fromkeys(named + list(table.columns))]
        wanted = [feature.name for feature in like.features]
        try:
            order = feature_order(found, wanted)
        except DatasetError:  # Renamed columns count by their place, and aligning decides whether they may.
            order = feature_order(named or found, wanted, renamed=listed, owner="The earlier log has")
        kinds = {found[place]: feature.kind for place, feature in zip(order, like.features, strict=True)}
        for name in (name for name, kind in kinds.items() if kind == "number"):
            check_marks(table, table.columns[name])
        pairs = dict(zip(named, following, strict=False)) or _next_values(table)
        return Choice(kinds, [pairs[name] for name in kinds] if kinds.keys() <= pairs.keys() else [], {}, [])
    declared = _declared(table, options, strict=like is None)
    if not named:
        return _guess(table, roles, declared, outcomes)
    kinds = {name: _kind(table, table.columns[name], name in declared) for name in named}
    why = "--field observation" if listed else "its name"
    uses = {name: Use("observation", f"{why}; {_KINDS[kind]}") for name, kind in kinds.items()}
    warnings = [f"{x} is not a feature, so --categorical affects only --by {x}." for x in declared if x not in kinds]
    others = [name for name in roles.free(table) if not is_named_like_an_id(name)]
    if not (listed or following) and len(others) > len(named) + 1:
        warnings.append(
            f"Only {listing(named)} is taken as observed, for its name, and not {listing(others)}. To choose, give "
            "--field observation=NAME,NAME. To use every column that may be a feature, give --field observation=."
        )
    for name, kind in kinds.items():
        leak = next((x for role, x in _ROLE_LEAKS.items() if roles.columns.get(role) == [name]), None)
        # A log in RL's own terms may well hold its reward or its clock in the observation.
        if not leak and outcomes and listed and kind != "vector":
            leak = outcomes.leak(table.columns[name], kind)
        if leak:
            warnings.append(f"The feature {name} looks like {leak}, which is a leak. {_HARMS[leak]}, so leave it out.")
        elif kind == "number" and is_named_like_an_id(name):
            warnings.append(f"The feature {name} looks like an id. Leave it out, or give --categorical {name}.")
    return Choice(kinds, following, uses | dict.fromkeys(following, Use("next_observation", why)), warnings)


def _guess(table: Table, roles: Roles, declared: list[str], outcomes: Outcomes | None) -> Choice:
    """Every column without a role, unless it leaks. They go by name, so that the table's order does not matter."""
    kinds, uses, pairs = {}, {}, _next_values(table)
    for name in sorted(roles.free(table), key=lambda name: (natural(name), name)):
        cells, reason = table.columns[name], None
        if name in pairs.values():
            reason = "it is another column's next value"
        elif cells.kind not in ("", "time", "code") or cells.values.ndim > 1 or cells.holds_lists:
            reason = f"it is of type {cells.kind or 'list'}"
        elif cells.empty_rows.all():
            reason = "it is empty"
        elif name not in declared and is_named_like_an_id(name) and len(np.unique(cells.values)) > 2:
            reason = "it looks like an id"
        else:
            kind = _kind(table, cells, name in declared)
            if outcomes and name not in declared and (leak := outcomes.leak(cells, kind)):
                reason = f"it looks like {leak}"
            elif outcomes and outcomes.follows_decision(cells):
                reason = "it seems to be recorded after the decision"
        if reason:
            uses[name] = Use("unused", reason)
        else:
            kinds[name], uses[name] = kind, Use("observation", f"it has no other role; {_KINDS[kind]}")
    reasons = {x: f"the field {role} reads it" for role in roles.expressions for x in roles.columns[role]}
    reasons = {name: reason for name, reason in reasons.items() if name not in roles.columns.get("action", ())}
    reasons |= {name: use.reason for name, use in uses.items() if use.role == "unused"}
    left = "; ".join(f"{name}, since {reason}" for name, reason in reasons.items())[:600]
    if not kinds:
        raise MissingFieldError(
            f"Found no observations: no column is left to be a feature. The fields are {listing(table.columns, 40)}. "
            "Name those that were known before each decision with --field observation=NAME,NAME."
            + f" Left out: {left}."
            * bool(left)
        )
    following = [pairs[name] for name in kinds] if kinds.keys() <= pairs.keys() else []
    warning = (
        f"No features were named, so these are used: {listing(kinds)}. Each must be known before the decision is "
        "made. To choose, give --field observation=NAME,NAME." + f" Left out: {left}." * (bool(left) and not following)
    )
    return Choice(kinds, following, uses | dict.fromkeys(following, Use("next_observation", "its name")), [warning])


def _kind(table: Table, cells: Cells, declared: bool) -> str:
    if not declared:
        check_marks(table, cells)
    return "vector" if cells.values.ndim > 1 or cells.holds_lists else kind_of(cells, declared)


def _declared(table: Table, options: ReadOptions, *, strict: bool) -> list[str]:
    matches = {wanted: match_names(table.columns, join_names([wanted])) for wanted in options.categorical or ()}
    if strict and (unknown := [wanted for wanted, names in matches.items() if not names]):
        raise DatasetError(f"--categorical {unknown[0]} matches nothing. The columns are {listing(table.columns, 40)}.")
    return [name for names in matches.values() for name in names]


def _next_values(table: Table) -> dict[str, str]:
    """From ``age`` to ``next_age``, where the table has both."""
    nexts = {stem(name): name for name in table.columns if "next" in name.casefold()}
    return {name: nexts[stem(name)] for name in table.columns if "next" not in name.casefold() and stem(name) in nexts}
