"""Which of a table's columns are its features. Where a guess could change the verdict, it asks."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.log import Use
from offrl.data.names import field_option, join_names, listing, match_names, natural, stem, typed
from offrl.data.options import ReadOptions
from offrl.data.schema import CONSTANT, Leaf, feature_order
from offrl.data.tables.features import FeatureChoice, kind_of
from offrl.data.tables.formats import check_marks
from offrl.data.tables.identifiers import ROWS_A_GROUP, identifies, is_named_like_an_id
from offrl.data.tables.leaks import Sample
from offrl.data.tables.roles import NO_FEATURES, Roles
from offrl.data.tables.table import Table
from offrl.errors import DatasetError, Question

_KINDS = {"number": "a number", "time": "a time", "text": "a category", "code": "a category", "vector": "a vector"}
_HARMS = {
    "a clock": "Later rows will lie outside the times that the policy learnt from, so give it as --field time={}",
    "an id": "The policy would learn it by heart, and new ones will not match, so consider leaving {} out",
}
_ANSWERS_SHOWN = 3


def features_like(table: Table, roles: Roles, options: ReadOptions, like: Leaf) -> FeatureChoice:
    """Those of an earlier log, each of the same kind."""
    if like.features == (CONSTANT,):
        return FeatureChoice({}, [], {}, [])
    named, following = roles.columns.get("observation", []), roles.columns.get("next_observation", [])
    listed = "observation" in (options.field or {})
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
    return FeatureChoice(kinds, [pairs[name] for name in kinds] if kinds.keys() <= pairs.keys() else [], {}, [])


def choose_features(table: Table, roles: Roles, options: ReadOptions, sample: Sample | None) -> FeatureChoice:
    """Those that were named, or else all that could be. With no ``sample``, nothing is asked."""
    declared, episodes = _declared(table, options, strict=sample is not None), roles.codes(table, "episode")
    if "observation" not in roles.columns:
        return _guess(table, roles, declared, sample, episodes)
    named, following = roles.columns["observation"], roles.columns.get("next_observation", [])
    kinds = {name: _kind(table, table.columns[name], name in declared) for name in named}
    listed = "observation" in (options.field or {})
    why = "--field observation" if listed else "its name"
    uses = {name: Use("observation", f"{why}; {_KINDS[kind]}") for name, kind in kinds.items()}
    warnings = [f"{x} is not a feature, so --categorical affects only --by {x}." for x in declared if x not in kinds]
    if sample and listed:
        warnings += _doubts_about_named(table, roles, kinds, sample, episodes)
    elif sample and not following:
        warnings += _check_usual_names(table, roles, sample)
    return FeatureChoice(kinds, following, uses | dict.fromkeys(following, Use("next_observation", why)), warnings)


def _doubts_about_named(
    table: Table, roles: Roles, kinds: Mapping[str, str], sample: Sample, episodes: Array | None
) -> list[str]:
    """The user has said that they were known in time, so these are only warnings."""
    warnings, columns = [], []
    for name, kind in ((name, kind) for name, kind in kinds.items() if kind != "vector"):
        cells = table.columns[name]
        what = "an id" if roles.columns.get("episode") == [name] else identifies(cells, kind, episodes)
        if what:
            warnings.append(f"The feature {name} looks like {what}. {_HARMS[what].format(name)}.")
        elif kind == "number" and _is_id(cells):
            warnings.append(f"The feature {name} looks like an id. Leave it out, or give --categorical {name}.")
        else:
            columns.append(cells)
    signs = sample.signs(columns).items()
    return warnings + [f"Check that the feature {name} was known before the decision: {sign}." for name, sign in signs]


def _check_usual_names(table: Table, roles: Roles, sample: Sample) -> list[str]:
    """Features that were taken for a name such as ``state``, which may mean something else."""
    named = roles.columns["observation"]
    if stages := _between_stages(table, roles, named):
        _ask(stages, [name for name in named if name not in stages])
    others = [name for name in roles.free(table) if not is_named_like_an_id(name)]
    if len(others) <= len(named) + 1:
        return []
    plain = [cells for cells in map(table.columns.__getitem__, others) if cells.values.ndim == 1 and not cells.kind]
    sign = "it is left out for want of a name such as state, yet it goes with the action and with the reward"
    if doubts := {x.name: sign for x in plain if not x.readings and sample.confounds(x, labels=False)}:
        _ask(doubts, named)
    return [
        f"Only {listing(named)} is taken as observed, for its name, and not {listing(others)}. To choose, give "
        "--field observation=NAME,NAME. To use every column that may be a feature, give --field observation=."
    ]


def _guess(
    table: Table, roles: Roles, declared: list[str], sample: Sample | None, episodes: Array | None
) -> FeatureChoice:
    """Every column without a role, but ids and clocks. They go by name, so that the table's order does not matter."""
    kinds, left, pairs = {}, {}, _next_values(table)
    for name in sorted(roles.free(table), key=lambda name: (natural(name), name)):
        cells = table.columns[name]
        if name in pairs.values():
            left[name] = "it is another column's next value"
        elif cells.kind not in ("", "time", "code") or cells.values.ndim > 1 or cells.holds_lists:
            left[name] = f"it is of type {cells.kind or 'list'}"
        elif cells.empty_rows.all():
            left[name] = "it is empty"
        elif name not in declared and _is_id(cells):
            left[name] = "it looks like an id"
        else:
            kind = _kind(table, cells, name in declared)
            if name not in declared and (what := identifies(cells, kind, episodes)):
                left[name] = f"it looks like {what}"
            elif sample and sample.is_booked(cells):
                left[name] = "it seems to be recorded after the decision"
            else:
                kinds[name] = kind
    if sample:
        _check_guesses(table, roles, list(kinds), left, sample)
    uses = {name: Use("observation", f"it has no other role; {_KINDS[kind]}") for name, kind in kinds.items()}
    uses |= {name: Use("unused", reason) for name, reason in left.items()}
    read = {name: f"the field {role} reads it" for role in roles.expressions for name in roles.columns[role]}
    left = {name: reason for name, reason in read.items() if name not in roles.columns.get("action", ())} | left
    following = [pairs[name] for name in kinds] if kinds.keys() <= pairs.keys() else []
    warning = f"No features were named, so these are used: {listing(kinds)}. "
    warning += "Each must be known before the decision is made."
    if not kinds:
        warning = "No column is left to be a feature, so the policy can only be the best single action."
    warning += " To choose, give --field observation=NAME,NAME."
    if left and not following:
        warning += f" Left out: {'; '.join(f'{name}, since {reason}' for name, reason in left.items())[:600]}."
    uses |= dict.fromkeys(following, Use("next_observation", "its name"))
    return FeatureChoice(kinds, following, uses, [warning])


def _check_guesses(table: Table, roles: Roles, used: list[str], left: Mapping[str, str], sample: Sample) -> None:
    """Ask about each column whose being a feature, or not being one, could change the verdict."""
    doubts = _between_stages(table, roles, used) | sample.signs([table.columns[name] for name in used])
    for role in (role for role in ("reward", "terminated", "done") if role in roles.expressions):
        others = {name for other, names in roles.columns.items() if other not in roles.expressions for name in names}
        read = [x for x in roles.columns[role] if x not in others and not sample.follows_action(table.columns[x])]
        # One alone is the outcome itself. Of several, one may be a baseline, as in after - before.
        if len(read := [x for x in read if not table.columns[x].readings]) > 1:
            doubts |= dict.fromkeys(read, f"the field {role} is computed from it")
    ids, clocks = ([x for x, why in left.items() if why.endswith(what)] for what in ("an id", "a clock"))
    dates = [Cells(x, next(iter(table.columns[x].readings.values()))) for x in clocks if table.columns[x].readings]
    sign = "it is a date, but goes with the action and with the reward"
    doubts |= {cells.name: sign for cells in dates if sample.confounds(cells, labels=False)}
    groups = [x for x in ids if ROWS_A_GROUP * len(np.unique(table.columns[x].values)) <= len(table)]
    groups = [x for x in groups if sample.confounds(table.columns[x], labels=True)]
    doubts |= dict.fromkeys(groups, "it looks like an id, but goes with the action and with the reward")
    if doubts:
        _ask(doubts, [name for name in used if name not in doubts], groups)


def _between_stages(table: Table, roles: Roles, names: Sequence[str]) -> dict[str, str]:
    """Those that lie between numbered actions, as what a trial measures between its stages does."""
    actions, order = roles.columns["action"], list(table.columns)
    if len(actions) < 2 or len({re.sub(r"\d+", "", name) for name in actions}) > 1:
        return {}
    first, *_, last = sorted(map(order.index, actions))
    sign = f"it lies between {order[first]} and {order[last]}, so it may have been measured after {order[first]}"
    return {name: sign for name in names if first < order.index(name) < last}


def _ask(doubts: Mapping[str, str], sure: Sequence[str], codes: Sequence[str] = ()) -> None:
    def answer(known: Sequence[str]) -> str:
        option = field_option("observation", join_names([*sure, *known]) or NO_FEATURES)
        return option + "".join(f" --categorical {typed(join_names([x]))}" for x in known if x in codes)

    names = list(doubts)
    lines = [f"{'Was' if len(names) == 1 else 'Were'} {listing(names)} known before each decision was made?"]
    lines[0] += " The values cannot tell, and the verdict may depend on it."
    lines += [f"  {name}: {doubts[name]}." for name in names[:20]]
    lines.append(f"If {'it was not' if len(names) == 1 else 'none was'}, give: {answer([])}")
    if 1 < len(names) <= _ANSWERS_SHOWN:
        lines += [f"If only {name} was, give: {answer([name])}" for name in names]
    lines.append(f"If {'it was' if len(names) == 1 else 'all were'}, give: {answer(names)}")
    unseen = field_option("confounder", join_names(names))
    lines.append(
        f"If so, but the policy must not use {'it' if len(names) == 1 else 'them'}, add {unseen} to the first."
    )
    raise Question("\n".join(lines))


def _is_id(cells: Cells) -> bool:
    return is_named_like_an_id(cells.name) and len(np.unique(cells.values)) > 2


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
