"""One column of a table, and the numbers, flags and times that people write in it."""

import math
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cached_property
from itertools import count
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offrl.data import dates
from offrl.data.names import natural
from offrl.errors import DatasetError, Question

Array = NDArray[Any]

BLANKS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "-", "?", "."))
"""Among numbers, these say that there is none. Among words, they are words."""

FLAGS = dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), 1.0)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"), 0.0)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_CODES = re.compile(r"\d+( ?[;,|] ?\d+)+")
_LIST = re.compile(r"\[[-+\d\s.,eE]*\d[-+\d\s.,eE]*\]|\([-+\d\s.eE]+, [-+\d\s.,eE]+\)")
FORMULA = ("=", "+", "-", "@")
"""A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first."""


def _number_pattern(point: str, group: str) -> re.Pattern[str]:
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group} '\xa0\u202f]\d{{3}})+)"
    number = rf"({digits}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"
    return re.compile(rf"[-+\u2212]?{number}|\({number}\)|{number}-", re.ASCII)  # Ledgers write -5 as (5) or 5-.


NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
"""By decimal mark, the numbers that can be written with it. Their thousands may be grouped."""


@dataclass(frozen=True, eq=False)
class Cells:
    """Numbers, or text as its distinct words and each row's place among them. A word is parsed only once."""

    name: str
    values: Array  # Numbers, with NaN where there is none, or places in ``words``.
    words: tuple[str, ...] | None = None  # An empty cell is "".
    kind: str = ""  # "time" for seconds, "code" for numbers that are declared categories, or an unreadable type.
    blank: str = ""  # How the file writes a number that is missing.
    point: str = ""  # The decimal mark of the words, once it is settled.
    date_format: str = ""  # Likewise.
    day_first: bool | None = None  # What decides between two formats that both fit.

    @classmethod
    def of(cls, name: str, column: Any) -> "Cells":
        """From an array, a list, or a pandas or Polars series."""
        if isinstance(column, cls):
            return column
        array = np.asarray(column)
        if array.dtype.kind == "f" and "int" in str(getattr(column, "dtype", "")).lower() and loses_digits(array):
            array = np.array(column.to_list(), object)  # An empty cell has turned whole numbers into floats.
        declared = "code" if str(getattr(column, "dtype", "")) == "category" else ""
        if array.dtype.kind in "biuf":
            return cls(name, array, kind=declared)
        if array.dtype.kind in "Mm":
            since = array - np.datetime64(0, "s") if array.dtype.kind == "M" else array
            return cls(name, since / np.timedelta64(1, "s"), kind="time" * (array.dtype.kind == "M"))
        places: dict[Any, int] = defaultdict(count().__next__)
        try:
            codes = np.fromiter(map(places.__getitem__, array.ravel().tolist()), np.int32).reshape(array.shape)
        except TypeError:  # Lists cannot be keys.
            return cls.of_lists(name, array.tolist())
        items = [None if _is_absent(item) else item for item in places]
        present = [item for item in items if item is not None]
        if all(isinstance(item, Real | Decimal | np.bool_) for item in present):
            if not any(isinstance(item, int | Decimal) and abs(int(item)) > 2**53 for item in present):
                return cls(name, np.array([np.nan if x is None else float(x) for x in items])[codes], kind=declared)
        elif all(isinstance(item, date) for item in present):
            return cls(name, np.array([np.nan if x is None else dates.seconds(x) for x in items])[codes], kind="time")
        elif all(isinstance(item, tuple) for item in present):
            return cls.of_lists(name, array.tolist())
        return cls(name, codes, tuple(map(as_word, items)), declared)

    @classmethod
    def of_word(cls, word: str) -> "Cells":
        """One row with no name, as quoted text in an expression is."""
        return cls("", np.zeros(1, np.int32), (word,))

    @classmethod
    def of_lists(cls, name: str, rows: list[Any]) -> "Cells":
        """A vector for each row, if they are all alike. Otherwise they can only be quoted."""
        with suppress(ValueError, TypeError):
            return cls(name, np.array(rows, np.float64))
        return replace(cls.of(name, np.array([str(row) for row in rows], object)), kind="list or struct")

    def __len__(self) -> int:
        return len(self.values)

    def by_row(self, by_word: Any, dtype: Any = None) -> Array:
        """For each row, what ``by_word`` has for its word."""
        return np.asarray(np.asarray(by_word, dtype)[self.values])

    @cached_property
    def parsed(self) -> Array:
        """Each word as a number, or NaN."""
        return np.array([parse_number(word, self.point or ".") for word in self.words or ()], np.float64)

    @cached_property
    def text_rows(self) -> NDArray[np.bool_]:
        """Those that hold neither a number nor a blank. A column of nothing but flags has none."""
        if self.words is None:
            return np.zeros(len(self), np.bool_)
        words = [word.casefold() for word in self.words]
        letters = {word for word in words if len(word) == 1 and word in FLAGS}
        paired = letters <= {"t", "f"} or letters <= {"y", "n"}  # F and N are two codes, and not two ways to say no.
        flags = FLAGS if paired and all(x in FLAGS or x in BLANKS or x in ("0", "1") for x in words) else {}
        known = np.array([word in BLANKS or word in flags for word in words], np.bool_)
        return self.by_row(np.isnan(self.parsed) & ~known)

    @cached_property
    def empty_rows(self) -> NDArray[np.bool_]:
        """Those with no value. NA is none among numbers, and a word among words."""
        if self.words is None:
            return np.asarray(np.isnan(self.values))
        blanks = ("",) if self.text_rows.any() else BLANKS
        return self.by_row([word.casefold() in blanks for word in self.words])

    @property
    def filled_words(self) -> list[str]:
        """The words that are no blanks."""
        return [word for word in self.words or () if word.casefold() not in BLANKS]

    @property
    def holds_lists(self) -> bool:
        """Whether its words are lists of numbers."""
        return bool(self.words) and not self.kind and any(map(_LIST.fullmatch, (self.words or ())[:20]))

    def with_vectors(self) -> "Cells":
        """Text that holds a list of numbers in each cell, as JSON, NumPy or a tuple prints one, as those vectors."""
        if not self.holds_lists:
            return self
        lists = [word.strip("[]()").replace(",", " ").split() for word in self.words or ()]
        width = len(lists[self.values[0]])
        parsed = [list(map(parse_number, items)) if len(items) == width else [np.nan] * width for items in lists]
        vectors = np.array(parsed)[self.values]
        if (faulty := np.isnan(vectors).any(axis=1) & ~self.empty_rows).any() or not width:
            row = int(faulty.argmax())
            raise DatasetError(
                f"{self.name} must hold lists of numbers of one length, but row {row:,} holds {self.text()[row][:60]}."
            )
        return Cells(self.name, vectors)

    def numbers(self, remedy: str = "") -> Array:
        """One number a row, with NaN where it is blank, or an error that names the first row of text."""
        if self.words is None:
            return self.values
        if self.kind not in ("", "code"):
            raise DatasetError(f"{self.name} is of type {self.kind}, which offrl cannot use. Store it as numbers.")
        if self.text_rows.any():
            others = self.text_rows & self.by_row([word.casefold() not in FLAGS for word in self.words])
            raise self.refusal(others if others.any() else self.text_rows, remedy)
        flags = np.array([FLAGS.get(word.casefold(), np.nan) for word in self.words])
        return self.by_row(np.where(np.isnan(flags), self.parsed, flags))

    def refusal(self, faulty: Array, remedy: str = "", kind: type[DatasetError] = DatasetError) -> Exception:
        row = int(faulty.argmax())
        word = self.blank if self.words is None else self.words[self.values.flat[row]]
        return kind(
            f"{self.name} must hold numbers, but {faulty.sum():,} of its {faulty.size:,} cells do not: the first is "
            f"{repr(word[:40]) if word else 'empty'}, at row {row:,} (counting from 0 below the header). "
            f"Correct those cells or remove their rows. {remedy}".strip()
        )

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """The same number, from 0, for rows with the same id. 7.0 is 7, and Unicode forms are alike."""
        if self.words is None:
            return self.ranks
        ids = (
            x[:-2] if x.endswith(".0") and x[:-2].isdecimal() else unicodedata.normalize("NFC", x) for x in self.words
        )
        places: dict[str, int] = defaultdict(count().__next__)
        return self.by_row([places[each] for each in ids], np.int64)

    @cached_property
    def ranks(self) -> NDArray[np.int64]:
        """Each row's place among the distinct values, in their order. "day 2" comes before "day 10"."""
        if self.words is None:
            return _ranks(self.values)
        places = {word: place for place, word in enumerate(sorted(dict.fromkeys(self.words), key=natural))}
        return self.by_row([places[word] for word in self.words])

    def as_words(self) -> "Cells":
        """The same as text, with each number spelt in the one way that ``spell`` has."""
        if self.words is not None:
            return self
        show = _spell_time if self.kind == "time" else spell
        return Cells(
            self.name, _ranks(self.values).reshape(self.values.shape), tuple(map(show, np.unique(self.values)))
        )

    def take(self, rows: Array | slice) -> "Cells":
        """Those rows, without the words of the others."""
        if self.words is None:
            return replace(self, values=self.values[rows])
        used, codes = np.unique(self.values[rows], return_inverse=True)
        return replace(self, values=codes, words=tuple(self.words[place] for place in used))

    def text(self) -> Array:
        """One string a row."""
        cells = self.as_words()
        return cells.by_row(cells.words, object)

    @cached_property
    def marked(self) -> list[tuple[str, list[str]]]:
        """The numbers that hold a mark, each with the decimal marks that it can have. Text with a few has none."""
        words = () if self.date_format else self.words or ()
        fits = ((x, [mark for mark in NUMBERS if NUMBERS[mark].fullmatch(x)]) for x in words if "." in x or "," in x)
        if not (numbers := sorted((word, marks) for word, marks in fits if marks)):
            return []
        plain = sum(word.lstrip("-").isdecimal() or word.casefold() in BLANKS for word in words)
        return numbers if 2 * (len(numbers) + plain) >= len(words) and not self.holds_codes else []

    @cached_property
    def holds_codes(self) -> bool:
        """Whether its text is lists of whole numbers, as a survey's 3; 8 is. Then a lone 3 is a label too."""
        listed = [word for word in self.filled_words if not (word.isdecimal() or is_number(word))]
        return len(listed) > 1 and all(map(_CODES.fullmatch, listed))

    def with_mark(self, known: str) -> "Cells":
        """With the decimal mark that its table or its own numbers show, or else the one that is ``known``."""
        if self.point or not self.marked:
            return self
        if mark := next((marks[0] for _, marks in self.marked if len(marks) == 1), known):
            return replace(self, point=mark)
        self.check_marks(",")
        return self

    def check_marks(self, doubtful: str) -> None:
        """Refuse a number with one of those marks, since nothing has settled what they mean."""
        if word := next((word for word, _ in self.marked if any(mark in word for mark in doubtful)), None):
            raise DatasetError(
                f"The mark in {word} in {self.name} could set off decimals or thousands. "
                "Save the table with commas between cells, decimal points and no thousands separators."
            )

    def with_dates(self, form: str) -> "Cells":
        """To be read by that format. Dates such as 09.2023 or 31012024 may have been taken for numbers."""
        if self.kind == "time":
            return self
        cells = self
        if (numeric := re.sub("%.", "", form) in ("", ".")) and not self.text_rows.any():
            width, decimals = len(date(2000, 1, 1).strftime(form)), 4 * (form == dates.MONTH_DOT_YEAR)
            distinct, codes = np.unique(replace(self, point=".").numbers(), return_inverse=True)
            words = tuple("" if x != x else f"{x:0{width}.{decimals}f}" for x in distinct.tolist())
            cells = Cells(self.name, codes.reshape(self.values.shape), words)
        return replace(cells, date_format=form) if numeric or self.text_rows.any() else self

    @cached_property
    def readings(self) -> dict[str, Array]:
        """Each row's seconds, by every format that its words may have. It is empty unless they are dates."""
        if self.words is None:
            return {dates.ISO: self.values} if self.kind == "time" else {}
        words = self.filled_words if self.kind in ("", "code") else []
        found = {self.date_format: list(map(self._date, words))} if self.date_format else dates.readings(words)
        if len(found) > 1 and self.day_first is not None:
            found = {form: x for form, x in found.items() if dates.day_comes_first(form) in (None, self.day_first)}
        by_word = {form: dict(zip(words, x, strict=True)) for form, x in found.items()}
        return {form: self.by_row([x.get(word, np.nan) for word in self.words]) for form, x in by_word.items()}

    def _date(self, word: str) -> float:
        try:
            return dates.parse_as_before(word, self.date_format)
        except ValueError:
            row = int((self.values == (self.words or ()).index(word)).argmax())
            raise DatasetError(
                f"{self.name} holds {word[:40]!r} at row {row:,}, but its dates were written as {self.date_format} "
                "before. Write them so, or year first as in 2024-01-31, or give this file's own --date-format."
            ) from None

    @cached_property
    def times(self) -> Array | None:
        """Seconds, if it holds dates. Where those could be read in two ways, it asks."""
        if not self.readings:
            return None
        first, *others = self.readings.values()
        if any(not np.array_equal(first, other, equal_nan=True) for other in others):
            raise self.date_question()
        return first

    def date_question(self) -> Question:
        (day, first), (month, second), *_ = self.readings.items()
        word = self.text().flat[int((np.nan_to_num(first) != np.nan_to_num(second)).argmax())]
        return Question(
            f"Does the day or the {'year' if month[:2] == '%y' else 'month'} come first in "
            f"{self.name or 'the expression'}, as in {word}? No date there settles it. Give --date-format {day} or "
            f"--date-format {month}, or write the year first, as in 2024-01-31."
        )


def filled(cells: Cells) -> Cells:
    """``cells``, if no row is empty. An id may be NA."""
    empty = cells.empty_rows if cells.words is None else cells.by_row([not x for x in cells.words])
    if empty.any():
        raise DatasetError(f"{cells.name} is missing at row {empty.argmax():,}. Fill it in, or remove the row.")
    return cells


def doubts_about_ids(cells: Cells) -> list[str]:
    if len({word.casefold() for word in cells.words or ()}) == len(set(cells.words or ())):
        return []
    return [
        f"Some values of {cells.name} differ only in letter case, and are read as different episodes. "
        "If they are the same, spell them alike."
    ]


def is_number(word: str) -> bool:
    """With either decimal mark."""
    return any(pattern.fullmatch(word) for pattern in NUMBERS.values())


def parse_number(word: str, point: str = ".") -> float:
    word = word if word.isascii() else word.translate(_FULL_WIDTH)
    if not NUMBERS[point].fullmatch(word):
        return float(word) if word.lstrip("+-").casefold() in ("inf", "infinity") else math.nan
    digits = re.sub(rf"[^-+\deE{point}]", "", word.removesuffix("-").replace("\u2212", "-"))
    return float(digits.replace(",", ".")) * (-1 if word[-1] in ")-" else 1)


def spell(number: Any) -> str:
    """A number as a word: 10 and 10.0 alike, a float32 with the digits that it was written with, and NaN as none."""
    if isinstance(number, bool | np.bool_):
        return str(number)
    return "" if number != number else str(number + 0).removesuffix(".0")


def folded(word: str) -> str:
    """What two spellings of one label have in common: case, spaces, Unicode form and a full stop do not count."""
    if word[-1:].isdecimal() and len(word) < 16 and not math.isnan(number := parse_number(word)):
        return spell(number)
    letters = " ".join(unicodedata.normalize("NFKC", unguarded(word)).casefold().replace("\0", "").split())
    letters = letters[:-1] if letters[-1:] == "." and letters[-2:-1].isalpha() else letters
    return {"true": "1", "false": "0"}.get(letters, letters)


def level_key(word: str) -> str:
    """As ``folded``, but the digits of a code all count: 01234 is not 1234, and 1.10 is not 1.1."""
    return word.removesuffix(".0") if word.replace(".", "", 1).isdecimal() and word.isascii() else folded(word)


def _is_absent(item: Any) -> bool:
    return item is None or type(item).__name__ in ("NAType", "NaTType") or bool(item != item)


def as_word(item: Any) -> str:
    if isinstance(item, bytes):
        item = item.decode(errors="replace")
    return "" if item is None else spell(item) if isinstance(item, float) else unguarded(str(item).strip())


def unguarded(word: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it."""
    return word[1:] if word[:1] == "'" and word[1:2] in FORMULA else word


def loses_digits(values: Array) -> bool:
    """Whether float64 could not hold every whole number of that size."""
    return bool((np.abs(values) >= 2**53).any())


def _spell_time(seconds: float) -> str:
    if math.isnan(seconds):
        return ""
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")


def _ranks(values: Array) -> NDArray[np.int64]:
    """Codes and steps are small whole numbers, which counting ranks far sooner than sorting does."""
    if values.dtype.kind == "i" and values.size and 0 <= values.min() <= values.max() < values.size:
        return np.asarray(np.cumsum(np.bincount(values.ravel()) > 0)[values] - 1)
    distinct = np.unique(values)
    return distinct.searchsorted(values) if len(distinct) < 2**12 else np.unique(values, return_inverse=True)[1]
