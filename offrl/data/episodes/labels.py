"""Actions that the log calls by labels: names, numbers such as 0, 10 and 25, or values in several columns."""

from collections.abc import Sequence

import numpy as np

from offrl.cells import Cells, folded, parse_number
from offrl.data.columns import Column
from offrl.data.limits import MAX_ACTIONS
from offrl.data.log import CONTINUOUS, MISSING_WORDS, SEVERAL_PARTS, Flags, Indices, Places
from offrl.errors import DatasetError
from offrl.names import MissingFieldError, listing, natural
from offrl.schema import Actions, Label, Labels, title_key

_FEW_FRACTIONS, _ROWS_A_FRACTION = 16, 10  # More values than both allow are a continuous quantity.


def read_labels(columns: Sequence[Column], steps: Flags, places: Places, warnings: list[str]) -> tuple[Indices, Labels]:
    """Each row's place among the combinations that occur, and those combinations, sorted."""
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
    return values, combinations


def in_order(labels: Labels, listed: Sequence[str], name: str) -> tuple[Indices, Labels]:
    """Each of ``labels``' places among those that the user ``listed``, and the listed ones, logged or not."""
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
    return np.array([keys.index(key) for key in logged]), tuple(ordered)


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
