"""Ids and clocks: columns whose values will not recur, so that a policy could only learn them by heart."""

import re
from collections.abc import Sequence

import numpy as np

from offrl.data.cells import Array, Cells
from offrl.data.dates import DAY
from offrl.data.names import role_of
from offrl.data.tables.association import is_function_of

OWNERS = "user customer client account member patient subject student pupil person player visitor game run trial"
_ID = re.compile(rf"(?i:(^|[\W_])(id|uuid|guid|key)$|^({'|'.join(OWNERS.split())})(_?(id|no|number))?$)|[a-z]I[dD]$")
_INDEX = re.compile(r"(?i)unnamed: \d+|_*index(_level_\d+)?_*|row(_?(number|names|no))?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*")
_PERIOD = re.compile(r"(?i)(^|[\W_])(year|quarter|month|week|day|date|period|visit|wave|round)(_?(no|number))?$")
_MOMENT = re.compile(r"(?i)(^|[\W_])(ts|at|epoch|time|timestamp|date|created|updated)(_?ms)?$|[a-z](?-i:Date|Time)$")
# From 2000 to 2060: in a spreadsheet's days, as 20240131, and in seconds or their thousandths, millionths, billionths.
_CALENDARS = ((36_526, 58_440), (2e7, 2.06e7), *((9.4e8 * unit, 2.9e9 * unit) for unit in (1, 1e3, 1e6, 1e9)))
ROWS_A_GROUP = 30  # With so many rows for each value, an id names a shop or a clinic, which a policy could learn.
FEWEST_ROWS = 20  # In fewer, any two columns may agree by chance.


def is_named_like_an_id(name: str) -> bool:
    return bool(_ID.search(name))


def is_named_like_a_period(name: str) -> bool:
    return bool(_PERIOD.search(name))


def is_named_like_a_time(name: str) -> bool:
    return bool(_PERIOD.search(name) or _MOMENT.search(name) or role_of(name) == "time")


def holds_dates(cells: Cells) -> bool:
    """As text, or as numbers that count through the calendar. Those could be amounts, so the name must agree."""
    if cells.readings or cells.values.ndim > 1 or not is_named_like_a_time(cells.name):
        return bool(cells.readings)
    if cells.kind or cells.text_rows.any():
        return False
    low, high = (float(end.reduce(cells.numbers())) for end in (np.fmin, np.fmax))
    return any(start <= low and high <= end for start, end in _CALENDARS)


def calendar_seconds(numbers: Array) -> Array:
    """From numbers that count through the calendar in one of its ways."""
    numbers = numbers.astype(np.float64)
    kind = next(place for place, (_, end) in enumerate(_CALENDARS) if np.fmax.reduce(numbers) <= end)
    if kind == 1:
        year, month, day = (
            np.nan_to_num(x).astype(np.int64) for x in (numbers // 1e4, numbers // 100 % 100, numbers % 100)
        )
        days = (
            (12 * (year - 1970) + month - 1).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) + day - 1
        )
        return np.where(np.isnan(numbers), np.nan, float(DAY) * days)
    return np.asarray((numbers - 25_569) * DAY if kind == 0 else numbers / 1e3 ** (kind - 2))


def is_calendar(cells: Cells) -> bool:
    """Whether it holds dates, and not times of day."""
    return holds_dates(cells) and not (cells.words and cells.words[0][2:3] == ":")


def identifies(cells: Cells, kind: str, episodes: Array | None) -> str | None:
    """Whether a feature of that kind would be "a clock" or "an id"."""
    words = [word for word in (cells.words or ())[:20] if word]
    timed = all(map(_DATE.fullmatch, words or [""])) if kind == "text" else role_of(cells.name) == "time"
    if timed or holds_dates(cells):
        return "a clock"
    return "an id" if len(cells) >= FEWEST_ROWS and _names_rows(cells, kind, episodes) else None


def codes_of(columns: Sequence[Cells], *, ordered: bool = False) -> Array:
    """One number for each combination of values, from 0, and if asked in their order."""
    codes = np.zeros(len(columns[0]), np.int64)
    for cells in columns:
        ranks = cells.ranks if ordered else cells.groups
        codes = ranks if len(columns) == 1 else np.unique(codes * len(codes) + ranks, return_inverse=True)[1]
    return codes


def _names_rows(cells: Cells, kind: str, episodes: Array | None) -> bool:
    """Whether nearly every row, or every episode, has a value of its own."""
    named = is_named_like_an_id(cells.name) or _INDEX.fullmatch(cells.name)
    if kind == "number" and not named:  # Only a running number: other quantities are often distinct too.
        values = cells.numbers()
        span = float(values.max()) - float(values.min())
        return bool(span == len(values) - 1 and (np.diff(np.sort(values)) == 1).all())
    distinct = len(np.unique(cells.values) if cells.words is None else cells.words)
    if episodes is None or distinct >= 0.9 * len(cells):
        return distinct >= 0.9 * len(cells)
    return distinct >= max(0.9 * (int(episodes.max()) + 1), FEWEST_ROWS) and is_function_of(cells.values, episodes)
