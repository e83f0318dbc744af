"""Actions that the log calls by labels: names, numbers such as 0, 10 and 25, or values in several columns."""

from dataclasses import dataclass, replace

import numpy as np

from offrl.data.actions import Actions, Label, Labels, title_key
from offrl.data.cells import Array, Cells, folded, parse_number
from offrl.data.columns import Column, stack
from offrl.data.limits import MAX_ACTIONS
from offrl.data.log import CONTINUOUS, MISSING_WORDS, SEVERAL_PARTS, Log, Places
from offrl.data.names import MissingFieldError, listing, natural
from offrl.data.options import ReadOptions
from offrl.data.store import Flags, Indices
from offrl.errors import DatasetError, Question

_FEW_FRACTIONS, _ROWS_A_FRACTION = 16, 10  # More values than both allow are a continuous quantity.


@dataclass(frozen=True, eq=False)
class Taken:
    """The action that each step took, numbered from 0, and what the file says about the choices."""

    values: Indices
    count: int | None  # Unless only the largest action hints at it.
    base: int | None  # Unless nothing says where the numbers start.
    labels: Labels | None
    columns: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def as_numbers(self) -> Array | None:
        """Each step's label, if every label is one number."""
        actions = Actions(count=len(self.labels or ()), labels=self.labels)
        return None if actions.names else actions.answers[self.values]


def read_labels(log: Log, count: int | None, steps: Flags, places: Places) -> Taken:
    """The actions are the combinations that occur, sorted, unless the columns are one-hot."""
    columns, warnings = list(log.leaves("action_part").values()) or [log.fields["action",]], list[str]()
    if len(columns) > 1 and all(column.is_numeric and len(column.shape) == 1 for column in columns):
        flags, each = stack("", columns).read(), np.eye(len(columns), dtype=int)
        if (flags == each[chosen := flags.argmax(axis=1)])[steps].all():
            return Taken(chosen, max(count or 0, len(each)), 0, tuple(map(tuple, each.tolist())), log.action_columns)
    rows = np.flatnonzero(steps)
    parts = [_column(column, rows, places, warnings) for column in columns]
    codes = np.zeros(len(rows), np.int64)
    for part, labels in parts:
        codes = part if len(parts) == 1 else np.unique(codes * len(labels) + part, return_inverse=True)[1]
    examples = np.zeros(codes.max() + 1, np.int64)
    examples[codes[::-1]] = np.arange(len(codes))[::-1]
    name = ",".join(column.name for column in columns)
    if len(examples) > MAX_ACTIONS:
        raise DatasetError(f"{name} holds {len(examples):,} different actions, and the limit is {MAX_ACTIONS:,}.")
    combinations = tuple(tuple(labels[part[row]] for part, labels in parts) for row in examples)
    if (empty := (None,) * len(columns)) in combinations:
        place = places.describe(int(rows[examples[combinations.index(empty)]]))
        raise MissingFieldError(f"{name} is empty at {place}. Give every step an action.")
    if len(once := np.flatnonzero(np.bincount(codes) == 1)) and len(rows) > 50 * len(combinations):
        title = Actions(count=1, labels=(combinations[once[0]],)).titles[0]
        place = places.describe(int(rows[examples[once[0]]]))
        warnings.append(f"The action {title!r} occurs only once, at {place}. If it is a slip, correct it.")
    values = np.zeros(len(steps), np.int64)
    values[rows] = codes
    return Taken(values, max(count or 0, len(combinations)), 0, combinations, log.action_columns, tuple(warnings))


def in_listed_order(taken: Taken, options: ReadOptions, steps: Flags) -> Taken:
    """With the actions that the user listed, logged or not. Words name the actions of a log that numbers them."""
    listed, name = list(options.actions or ()), ",".join(taken.columns)
    count = max(options.num_actions or 0, len(listed))
    if not taken.labels:
        numbers, values = np.unique(np.where(steps, taken.values, taken.values[steps][0]), return_inverse=True)
        taken = replace(taken, values=values, labels=tuple((x,) for x in (numbers + (taken.base or 0)).tolist()))
        if np.isnan(list(map(parse_number, listed))).all() and numbers[-1] < len(listed):
            taken = replace(taken, labels=tuple((listed[number],) for number in numbers))
    labels = taken.labels or ()
    keys = [title_key(title) for title in listed]
    if twice := [title for place, title in enumerate(listed) if keys.index(keys[place]) < place]:
        raise DatasetError(f"--actions lists {twice[0]!r} twice. List each action once.")
    titles = Actions(count=len(labels), labels=labels).titles
    logged = dict(zip(map(title_key, titles), labels, strict=True))
    if unlisted := [title for title in titles if title_key(title) not in keys]:
        raise DatasetError(f"{name} holds {listing(map(repr, unlisted))}, which --actions does not list. Add it.")
    width, ordered = len(labels[0]), []
    texts = [any(isinstance(row[place], str) for row in labels) for place in range(width)]
    for key, title in zip(keys, listed, strict=True):
        if len(words := title.split("/") if width > 1 else [title]) != width and key not in logged:
            raise DatasetError(f"--actions lists {title!r}, but an action has {width} parts, as in {titles[0]!r}.")
        ordered.append(logged.get(key) or tuple(map(_label, words, texts)))
    values = np.array([keys.index(key) for key in logged])[taken.values]
    return replace(taken, values=values, count=count, base=0, labels=tuple(ordered))


def check_one_for_each(column: Column, taken: Taken) -> None:
    """With more columns than the log has labels, nothing says which belong to actions that it never took."""
    labels = taken.labels or ()
    if labels and column.shape[-1] > len(labels) and labels != tuple((place,) for place in range(len(labels))):
        raise Question(
            f"Which action is each of the {column.shape[-1]} columns of {column.name} for? The log takes only "
            f"{listing(Actions(count=len(labels), labels=labels).titles)}. List them all, in order, with --actions."
        )


def sort_key(labels: tuple[Label, ...]) -> list[tuple[float, list[str | int]]]:
    return [(0, natural(x.casefold())) if isinstance(x, str) else (-np.inf if x is None else x, []) for x in labels]


def _column(column: Column, rows: Indices, places: Places, warnings: list[str]) -> tuple[Indices, list[Label]]:
    """Spellings that differ only in case or spaces are one label."""
    cells = Cells.of(column.name, column.read().reshape(-1)[rows])
    if cells.kind or cells.values.ndim > 1:
        raise DatasetError(f"{column.name} must hold one number or name for each step. {SEVERAL_PARTS}")
    truths, cells = cells.values.dtype == np.bool_, cells.as_words()
    spellings = cells.words or ()

    def first(word: str) -> str:
        return places.describe(int(rows[(cells.values == spellings.index(word)).argmax()]))

    words = [x for x, number in zip(spellings, cells.parsed, strict=True) if x and not np.isfinite(number)]
    blanks = [word for word in words if word.casefold() in MISSING_WORDS or word.lstrip("-") == "inf"]
    for blank in blanks:
        if blanks == words:
            raise MissingFieldError(f"{column.name} is {blank} at {first(blank)}. Give every step an action.")
        warnings.append(
            f"{blank!r}, first at {first(blank)}, is read as the name of an action and not as a missing one."
        )
    if 0 < len(words) < sum(map(bool, spellings)):
        warnings.append(f"{column.name} holds {words[0]!r} among numbers, so the numbers are read as names too.")
    fractions = [] if words else [x for x, number in zip(spellings, cells.parsed, strict=True) if number % 1 > 0]
    if len(fractions) > max(_FEW_FRACTIONS, min(len(rows) // _ROWS_A_FRACTION, 1000)):
        raise DatasetError(
            f"{column.name} look continuous: {len(spellings):,} different values in {len(rows):,} rows, such as "
            f"{fractions[0]}, at {first(fractions[0])}. {CONTINUOUS}"
        )
    labels: dict[str, Label] = {}
    for _, spelling in sorted(zip(-np.bincount(cells.values), spellings, strict=True), key=lambda pair: pair[0]):
        label = spelling == "True" if truths else _label(spelling, bool(words))
        if labels.setdefault(folded(spelling), label) != label:
            warnings.append(f"The action {spelling!r} is read as {labels[folded(spelling)]!r}.")
    order = {key: place for place, key in enumerate(sorted(labels, key=lambda key: sort_key((labels[key],))))}
    return np.array([order[folded(word)] for word in spellings])[cells.values], [labels[key] for key in order]


def _label(word: str, text: bool) -> Label:
    if not word or text or np.isnan(number := parse_number(word)):
        return word or None
    return int(word) if word.isdecimal() else int(number) if number % 1 == 0 else number
