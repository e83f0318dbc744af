"""The ways in which people write dates, as formats for ``strptime``. A time with no zone is taken as UTC."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Any

import numpy as np
from numpy.typing import NDArray

ISO, QUARTER, MONTH_DOT_YEAR = "ISO 8601", "quarter", "%m.%Y"

DAY = 86_400  # Seconds.
_LOCAL = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%y", "%m-%d-%y"),
    *("%Y/%m/%d", "%Y-%m-%d", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", QUARTER),
)
_YEAR_FIRST = ("%y/%m/%d", "%y-%m-%d", "%y.%m.%d")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATE_LIKE = re.compile(r"(?i)\d[-/.: q]\w|[a-z][- ]\d")
_QUARTER = re.compile(r"(?i)Q([1-4])[-/ ]?(\d{4})|(\d{4})[-/ ]?Q([1-4])")
_TWO_PARTS = re.compile(r"(\d\d?)[-/](\d\d?)[-/]\d\d")


def seconds(moment: date) -> float:
    moment = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def as_dates(seconds: NDArray[Any]) -> NDArray[np.datetime64]:
    return (seconds.astype(np.float64) * 1e6).astype("datetime64[us]")


def parse(word: str, form: str) -> float:
    """Seconds, or ``ValueError``. A time of day may follow the format."""
    if form == ISO:
        return seconds(datetime.fromisoformat(f"1970-01-01 {word}" if word[2:3] == ":" else word.removesuffix(" UTC")))
    if form == QUARTER and (match := _QUARTER.fullmatch(word)):
        return seconds(date(int(match[2] or match[3]), 3 * int(match[1] or match[4]) - 2, 1))
    for clock in _CLOCKS:
        if not clock or (form + clock).count(":") == word.count(":"):
            with suppress(ValueError, re.error):
                return seconds(datetime.strptime(word, form + clock))
    raise ValueError(word)


def readings(words: Sequence[str], forms: Iterable[str] | None = None) -> dict[str, list[float]]:
    """The words' seconds by each format that fits them all. By default, any usual format may."""
    if forms is None:
        if not words or not all(map(_DATE_LIKE.search, words[:5])):
            return {}
        yearless = any(re.fullmatch(r"\D+-0\d", word) for word in words)  # Sep-03 is likelier a day than 2003.
        usual = readings(words, [ISO]) or readings(words, (x for x in _LOCAL if not (yearless and x == "%b-%y")))
        # Most dates with a short year could have it first. That is likely only if it makes them far closer together.
        span = min((max(x) - min(x) for x in usual.values()), default=math.inf)
        return usual | {form: x for form, x in readings(words, _YEAR_FIRST).items() if 4 * (max(x) - min(x)) < span}
    found = {}
    for form in forms:
        with suppress(ValueError):
            found[form] = [parse(word, form) for word in words]
    return found


def parse_as_before(word: str, form: str) -> float:
    """By a column's settled format. A date in another is taken if it leaves no doubt, and does not contradict it."""
    with suppress(ValueError):
        return parse(word, form)
    found = {
        values[0]
        for other, values in readings([word]).items()
        if not (_TWO_PARTS.match(word) or re.match(r"(0?\d|1[012])\.\d\d?\.", word))
        or day_comes_first(form) in (None, day_comes_first(other))
    }
    if len(found) != 1:
        raise ValueError(word)
    return found.pop()


def day_comes_first(form: str) -> bool | None:
    """None unless the format starts with both as numbers."""
    return {"%d%m": True, "%m%d": False}.get(re.sub("[^%A-Za-z]", "", form)[:4])


def orders_shown(words: Sequence[str]) -> set[bool]:
    """True if some date must have its day first, as 13/01/2024 must, and False if some must have it second."""
    if not any(map(_TWO_PARTS.match, words[:5])):
        return set()
    pairs = {match.groups() for match in map(_TWO_PARTS.match, words) if match}
    return {int(first) > 12 for first, second in pairs if (int(first) > 12) != (int(second) > 12)}
