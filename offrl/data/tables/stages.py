"""A table in which each row is a whole episode of a few decisions, as trials are published, as one row for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.names import MissingFieldError, join_names, listing, match_names, plain, split_names
from offrl.data.options import ReadOptions
from offrl.data.schema import Schema
from offrl.data.store import Flags, Indices
from offrl.data.tables.formats import check_marks, with_decimal_mark
from offrl.data.tables.roles import named_roles
from offrl.data.tables.table import Table
from offrl.errors import ConfigError, DatasetError

STAGES = "stages"  # Among a schema's pins, one stage a line.
_MADE = ("stage", "decision", "action", "reward", "terminated", "episode", "action_prob")
_PASSED_ON = ("confounder", "cluster", "weight", "time")


class Stage(NamedTuple):
    features: list[str]  # Those that become known before its action.
    action: str


class Staged(NamedTuple):
    table: Table
    options: ReadOptions  # With which it is read as any other table.
    rows: Indices  # For each of its rows, that of the wide table.
    stages: Indices  # And its stage, from 0.


def stages_in(schema: Schema) -> list[str]:
    return dict(schema.pins).get(STAGES, "").splitlines()


def decisions_in(schema: Schema) -> list[str]:
    """Each stage's column of actions."""
    return [_parsed(text).action for text in stages_in(schema)]


def first_roles(stages: Sequence[str]) -> dict[str, str]:
    """The first stage's columns, by which a file's header is known."""
    features, action = _parsed(stages[0])
    return {"observation": join_names(features), "action": join_names([action])}


def stage_rules(schema: Schema) -> tuple[str, ...]:
    """For ``--forbid``, so that each stage has only its own actions."""
    return tuple(f"stage == {number} and decision != {name!r}" for number, name in enumerate(decisions_in(schema), 1))


def staged(table: Table, options: ReadOptions, known: Mapping[str, str], *, bare: bool) -> Staged:
    """A stage sees its own features, those of the earlier stages, and their actions. The reward comes at the last.

    Rows that are ``bare`` get every stage that they have reached, whether or not it has been decided.
    """
    stages, field = [_parsed(text) for text in options.stage or ()], dict(options.field or {})
    if unused := set(field) - {"episode", "reward", "action_prob", *_PASSED_ON}:
        raise ConfigError(f"--stage names the features and the actions, so leave --field {min(unused)} out.")
    table = with_decimal_mark(table, split_names(field.get("episode", "")), known)
    stages, count = _found(stages, table, bare=bare), len(table)
    blank = Cells("", np.full(count, np.nan))
    actions = [
        table.columns.get(next(iter(match_names(table.columns, join_names([x.action]))), ""), blank) for x in stages
    ]
    present = _reached(table, stages, actions) if bare else _decided(actions)
    rows, places = np.nonzero(present)
    last = np.append(np.diff(rows) > 0, True)

    def from_stage(name: str, cells: Cells, first: int) -> Cells:
        return _emptied(replace(cells.take(rows), name=name), places < first)

    features = [from_stage(x, table.columns.get(x, blank), k) for k, stage in enumerate(stages) for x in stage.features]
    earlier = [from_stage(stage.action, actions[k], k + 1) for k, stage in enumerate(stages[:-1])]
    made = [
        Cells("stage", places + 1),
        Cells("decision", places, tuple(stage.action for stage in stages)),
        Cells("terminated", last),
        Cells("episode", rows),
        Cells.of("action", np.stack([x.text() for x in actions], 1)[rows, places]),
    ]
    roles = {role: text for role, text in field.items() if role in _PASSED_ON} | {"action_prob": "", "reward": ""}
    if not bare:
        made.append(Cells("reward", np.where(last, _rewards(table, field.get("reward"), stages)[rows], 0)))
        roles["reward"] = "reward"
        if chances := _chances(table, field.get("action_prob"), len(stages)):
            made.append(Cells("action_prob", np.stack(chances, 1)[rows, places]))
            roles["action_prob"] = "action_prob"
    roles = {"time": ""} | roles | {"step": "stage", "action": "decision,action", "terminated": "terminated"}
    roles |= dict.fromkeys(("truncated", "done", "not_done", "first", "action_mask", "next_observation", "env"), "")
    roles["episode"] = field.get("episode") or "episode"
    roles["observation"] = join_names(["stage", *(x.name for x in (*features, *earlier))])
    columns = {x.name: x for x in (*(x.take(rows) for x in table.columns.values()), *made, *features, *earlier)}
    if field.get("episode"):
        columns |= {name: table.columns[name].take(rows) for name in match_names(table.columns, field["episode"])}
    categorical = [*(options.categorical or ()), *(join_names([x.name]) for x in earlier)]
    long = replace(options, field=roles, categorical=categorical, stage=None, duplicates="keep")
    return Staged(replace(table, columns=columns), long, rows, places)


def _parsed(text: str) -> Stage:
    features, colon, action = text.rpartition(":")
    if not colon or len(names := split_names(action)) != 1 or not names[0]:
        raise ConfigError(
            f'--stage lists the new features, a colon and one action, as in "age,score:drug"; got {text!r}.'
        )
    return Stage(list(filter(None, split_names(features))), names[0])


def _found(stages: Sequence[Stage], table: Table, *, bare: bool) -> list[Stage]:
    """With the features as the table spells them. Rows that are only scored may lack the later stages' columns."""
    found = []
    for place, stage in enumerate(stages):
        matches = {name: match_names(table.columns, join_names([name])) for name in (*stage.features, stage.action)}
        needed = list(matches) if not bare else [] if place else stage.features
        if lacking := [name for name in needed if not matches[name]]:
            kind = DatasetError if place == 0 and lacking[0] != stage.action else MissingFieldError
            raise kind(f"Stage {place + 1} needs {listing(lacking)}. The columns are {listing(table.columns, 40)}.")
        found.append(stage._replace(features=[x for name in stage.features for x in matches[name] or [name]]))
    names = [plain(name) for stage in found for name in (*stage.features, stage.action)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{twice[0]} is listed twice. Give each column once, at the stage where it becomes known.")
    if taken := [name for name in names if name in map(plain, _MADE)]:
        raise DatasetError(f"With --stage, offrl makes a column called {taken[0]} itself. Rename the table's.")
    return found


def _decided(actions: Sequence[Cells]) -> Flags:
    """``[R, S]``. An episode may end early."""
    present = ~np.stack([x.empty_rows for x in actions], 1)
    if (faulty := np.diff(present * 1, prepend=1, axis=1) > 0).any() or not present[:, 0].all():
        row, place = np.argwhere(~present & (np.roll(faulty, -1, 1) | (np.arange(len(actions)) == 0)))[0]
        raise MissingFieldError(
            f"{actions[place].name} is empty in row {row:,}. Only an episode's last stages may lack their action. If "
            "nothing was done, write that, such as none."
        )
    return present


def _reached(table: Table, stages: Sequence[Stage], actions: Sequence[Cells]) -> Flags:
    """``[R, S]``: the earlier actions are known, and some of the stage's own features, if it has any."""
    reached = [np.ones(len(table), np.bool_)]
    for stage, action in zip(stages[1:], actions, strict=False):
        lacking = [name for name in stage.features if name not in table.columns]
        if 0 < len(lacking) < len(stage.features):
            raise DatasetError(
                f"Deciding {stage.action} needs {listing(lacking)} too. Add that, or leave its stage out."
            )
        known = [~table.columns[name].empty_rows for name in stage.features if not lacking]
        reached.append(reached[-1] & ~action.empty_rows & (np.any(known, 0) | (not stage.features)))
    return np.stack(reached, 1)


def _emptied(cells: Cells, empty: Flags) -> Cells:
    if cells.words is None:
        return replace(cells, values=np.where(empty, np.nan, cells.values)) if empty.any() else cells
    words = (
        tuple(dict.fromkeys((*cells.words, ""))) if len(set(cells.words)) == len(cells.words) else (*cells.words, "")
    )
    return replace(cells, values=np.where(empty, words.index(""), cells.values), words=words).take(slice(None))


def _rewards(table: Table, wanted: str | None, stages: Sequence[Stage]) -> Array:
    others = dict.fromkeys(("observation", "action", "episode", "step"), "")
    roles = named_roles(table, others | ({"reward": wanted} if wanted else {}))
    names = roles.columns.get("reward", [])
    if not (expression := roles.expressions.get("reward")) and (len(names) != 1 or not (wanted or len(names[0]) > 1)):
        raise MissingFieldError("Which column is the outcome at the end of the stages? Give --field reward=NAME.")
    if not expression and any(names[0] in stage.features for stage in stages):
        raise ConfigError(f"{names[0]} is the outcome, so no stage may see it. Leave it out of --stage.")
    for cells in (
        table.columns[name] for name in ((*expression.summed, *expression.compared) if expression else names)
    ):
        check_marks(table, cells)
        if cells.empty_rows.any():
            raise cells.refusal(
                cells.empty_rows, "If the outcome is unknown there, remove those rows.", MissingFieldError
            )
    values = expression.evaluate(table.columns.__getitem__) if expression else table.columns[names[0]].numbers()
    return np.broadcast_to(values, len(table))


def _chances(table: Table, wanted: str | None, count: int) -> list[Array]:
    names = (
        [x for name in split_names(wanted) for x in match_names(table.columns, join_names([name]))] if wanted else []
    )
    if wanted and len(names) != count:
        raise MissingFieldError(f"With --stage, --field action_prob names a column for each of the {count} stages.")
    return [table.columns[name].numbers() for name in names]
