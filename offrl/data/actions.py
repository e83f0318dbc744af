"""Actions, however they were logged, as numbers from 0, and their probabilities."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from offrl.data.columns import Array, Column, as_text
from offrl.data.limits import MAX_ACTIONS
from offrl.data.log import Log
from offrl.data.options import ReadOptions
from offrl.data.roles import natural
from offrl.data.values import Flags, Indices, Places, numbers, scalars
from offrl.errors import DatasetError

CONTINUOUS = "offrl learns discrete actions: bin continuous ones into a few numbered choices first."
SEVERAL_PARTS = (
    "An action with several parts is not one discrete action: combine the parts into one number, "
    "for example with numpy.ravel_multi_index."
)
MISSING_WORDS = ("", "na", "n/a", "#n/a", "nan", "null")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True, eq=False)
class Actions:
    values: Indices
    count: int | None  # Unless only the largest action hints at it.
    base: int
    names: tuple[str, ...] | None


def read_actions(log: Log, options: ReadOptions, steps: Flags, places: Places) -> Actions:
    """One action a row. Rows that are not ``steps`` may hold anything."""
    column = log.fields["action",]
    masks = log.fields.get(("action_mask",))
    count = options.num_actions or log.num_actions or (masks.shape[-1] if masks is not None else None)
    shape = tuple(size for size in column.shape[1:] if size != 1)
    stored_base = next(base for base in (log.action_base, options.action_base, 0) if base is not None)
    base, names = stored_base if log.renumbered_from is None else log.renumbered_from, log.action_names
    if column.dtype.kind in "OSU" and not shape:
        values, names = _named(column, steps, places, log.warnings)
        if names:
            base, stored_base, count = 0, 0, max(count or 0, len(names))
    elif shape:
        values, stored_base = _one_hot(column, shape, steps, places), 0
        count = options.num_actions or shape[0]
    else:
        values = scalars(column)
    if count is not None and not 1 <= count <= MAX_ACTIONS:
        raise DatasetError(f"{column.name}: {count:,} actions are declared, and the limit is {MAX_ACTIONS:,}.")
    if not steps.all():
        values = np.where(steps, values, np.int64(stored_base))
    if values.dtype.kind == "f" and (fractions := np.isfinite(values) & (values != np.floor(values))).any():
        row = int(fractions.argmax())
        raise DatasetError(
            f"{column.name} look continuous: {fractions.sum():,} of {len(values):,} are not whole numbers; "
            f"the first is {values[row]!s}, at {places.describe(row)}. {CONTINUOUS}"
        )
    remedy = f"Actions must be numbered from {stored_base}. Correct those rows, or see --action-base"
    remedy += " and --num-actions." if count else f". The limit is {MAX_ACTIONS:,} actions."
    places.check(column.name, values, remedy, stored_base, stored_base + (count or MAX_ACTIONS) - 1, whole=True)
    return Actions(values.astype(np.int64) - stored_base, count, base, names)


def _one_hot(column: Column, shape: tuple[int, ...], steps: Flags, places: Places) -> Array:
    numbers(column.rows(0, 1))
    chosen = np.empty(len(column), np.int64)
    for start, stop in column.spans():
        block = column.read(start, stop).reshape(stop - start, -1)
        valid = ((block == 1).sum(axis=1) == 1) & (np.count_nonzero(block, axis=1) == 1) & (len(shape) == 1)
        if (faulty := steps[start:stop] & ~valid).any():
            row = int(faulty.argmax())
            raise DatasetError(
                f"{column.name} has shape {column.shape} and is not one-hot: {places.describe(start + row)} "
                f"holds {np.array2string(block[row], threshold=12)}. {SEVERAL_PARTS} {CONTINUOUS}"
            )
        chosen[start:stop] = block.argmax(axis=1)
    return chosen


def _named(column: Column, steps: Flags, places: Places, warnings: list[str]) -> tuple[Array, tuple[str, ...] | None]:
    """Names are numbered in sorted order. Spellings that differ only in case or spaces are one name."""
    cells = column.read().ravel()
    if not all(isinstance(cell, str | bytes) for cell in cells):
        raise DatasetError(f"{column.name} must hold one number or name for each step. {SEVERAL_PARTS}")
    seen: dict[str | bytes, int] = {}
    codes = np.array([seen.setdefault(cell, len(seen)) for cell in cells[steps].tolist()], np.int64)
    spellings = [as_text(cell).strip() for cell in seen]
    words = [spelling for spelling in spellings if not _NUMBER.fullmatch(spelling)]
    blanks = [word for word in words if word.casefold() in MISSING_WORDS]
    for blank in blanks:
        place = places.describe(int(np.flatnonzero(steps)[(codes == spellings.index(blank)).argmax()]))
        if not blank or blanks == words:
            raise DatasetError(f"{column.name} is {blank or 'empty'} at {place}. Give every step an action.")
        warnings.append(f"{blank!r}, first at {place}, is read as the name of an action and not as a missing one.")
    values = np.zeros(len(cells))
    if not words:
        values[steps] = np.array([float(spelling) for spelling in spellings])[codes]
        return values, None
    if len(words) < len(spellings):
        warnings.append(f"{column.name} holds {words[0]!r} among numbers, so the numbers are read as names too.")
    names: dict[str, str] = {}
    for spelling in spellings:
        if names.setdefault(spelling.casefold(), spelling) != spelling:
            warnings.append(f"The action {spelling!r} is read as {names[spelling.casefold()]!r}.")
    number = {name: index for index, name in enumerate(sorted(names, key=natural))}
    values[steps] = np.array([number[spelling.casefold()] for spelling in spellings])[codes]
    return values, tuple(names[name] for name in number)


def read_probabilities(log: Log, actions: Actions, steps: Flags, places: Places) -> NDArray[np.float32] | None:
    """The logging policy's probability of each logged action, from that or from its whole distribution."""
    role = next((role for role in ("action_prob", "action_log_prob") if (role,) in log.fields), None)
    if role is None:
        return None
    column = log.fields[role,]
    if len(column.shape) == 2 and column.shape[1] > max(1, actions.values.max()):
        values = numbers(column)[np.arange(len(column)), actions.values]
    else:
        values = scalars(column)
    logarithm = role == "action_log_prob"
    values = np.where(steps, values.astype(np.float64), 0 if logarithm else 1)
    values[np.abs(values - (not logarithm)) < 1e-6] = not logarithm  # Rounding can lift a softmax above 1.
    remedy = (
        "A logged action's probability is above 0 and at most 1. "
        f"Correct the field, or leave it out with --field {role}=."
    )
    places.check(column.name, values, remedy, *((-80, 0) if logarithm else (1e-35, 1)))
    return np.asarray(np.exp(values) if logarithm else values, np.float32)
