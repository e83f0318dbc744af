"""Which role each of a table's columns plays, by the user's word or by its name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from offrl.data.cells import Array, Cells, folded
from offrl.data.expressions import Expression, expressions_in
from offrl.data.names import FLAG_ROLES, MissingFieldError, assign_roles, listing, match_names, plain, role_of
from offrl.data.tables.identifiers import codes_of
from offrl.data.tables.table import Table

NO_FEATURES = "none"  # As the value of --field observation, unless a column has that name.
_COUNTED = re.compile(r"\D*\d+\D*|\d{4}[- ]?[A-Za-z]\d\d?")  # Such as week 8, or 2023W05.


@dataclass(frozen=True, kw_only=True, eq=False)
class Roles:
    columns: Mapping[str, list[str]]  # By role. One with an expression has the columns that it reads.
    expressions: Mapping[str, Expression]
    guessed: Mapping[str, str]  # The roles that their column's content suggested, each with the reason.
    warnings: tuple[str, ...] = ()

    def free(self, table: Table) -> list[str]:
        taken = set(self.names(*self.columns))
        return [name for name in table.columns if name not in taken]

    def names(self, *roles: str) -> list[str]:
        """The columns of those roles."""
        return [name for role in roles for name in self.columns.get(role, ())]

    def codes(self, table: Table, role: str) -> Array | None:
        """One number for each combination of the role's values. An action's spellings count as one."""
        columns = [table.columns[name] for name in self.columns.get(role, ())]
        if role == "action":
            columns = [replace(x, words=tuple(map(folded, x.words))) if x.words else x for x in columns]
        return codes_of(columns) if columns else None

    def clock(self, table: Table) -> Array | None:
        """Numbers that rise along each episode."""
        if not (names := self.columns.get("step") or self.columns.get("time")):
            return None
        clock = clock_of([table.columns[name] for name in names])
        return Cells.of("", clock).ranks if clock.dtype == object else clock.reshape(len(clock), -1)[:, 0]

    def guess(self, role: str, name: str, reason: str) -> "Roles":
        warning = f"{name} is taken as the field {role}, because {reason}. If it is not, give --field {role}=."
        columns, guessed = {**self.columns, role: [name]}, {**self.guessed, role: reason}
        return replace(self, columns=columns, guessed=guessed, warnings=(*self.warnings, warning))


def named_roles(table: Table, field: Mapping[str, str]) -> Roles:
    """The roles that the user gave, and those that the usual names suggest."""
    expressions = expressions_in(field, table.columns)
    read = {name for expression in expressions.values() for name in expression.columns.values()}
    given = {role: "" if role in expressions else name for role, name in field.items()}
    if blank := field.get("observation") == NO_FEATURES and not match_names(table.columns, NO_FEATURES):
        given["observation"] = ""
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
    if "env" not in field and "env" in columns and _is_text(table.columns[columns["env"][0]]) and not usual:
        del columns["env"]  # Such as web or android.
    if "observation" not in columns and "next_observation" not in field:
        columns.pop("next_observation", None)
    columns |= {"observation": []} if blank else {}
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


def clock_of(columns: Sequence[Cells]) -> Array:
    """Numbers that rise with time, or else the text."""
    if len(columns) > 1:
        return codes_of([Cells.of(cells.name, clock_of([cells])) for cells in columns], ordered=True)
    (cells,) = columns
    if readings := list(cells.readings.values()):
        if any((x.argsort(kind="stable") != readings[0].argsort(kind="stable")).any() for x in readings[1:]):
            raise cells.date_question()
        return readings[0]
    if not cells.text_rows.any() and not (cells.words and cells.kind):
        return cells.numbers()
    words = cells.words or ()
    counted = all(map(_COUNTED.fullmatch, words)) and len({re.sub(r"\d+", "0", word) for word in words}) == 1
    return cells.ranks if counted else cells.text()


def _is_place(cells: Cells) -> bool:
    return plain(cells.name) in ("state", "screen", "image", "feature") and _is_text(cells)


def _is_text(cells: Cells) -> bool:
    return bool(cells.text_rows.any() and np.isnan(cells.parsed).all())


def as_flags(cells: Cells) -> Array | None:
    if cells.kind or cells.values.ndim > 1 or len(cells.words or ()) > 8 or cells.text_rows.any():
        return None
    values = cells.numbers()
    parts = (values[:1_000], values)  # The first rows rule out most columns.
    return values == 1 if all(((x == 0) | (x == 1) | np.isnan(x)).all() for x in parts) else None
