"""A table's cells as arrays: numbers and flags as people write them, or text."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from offrl.data.log import MISSING_WORDS
from offrl.errors import DatasetError
from offrl.names import FLAG_ROLES
from offrl.schema import Array

_MAY_BE_TEXT = ("action", "step", "time")
_WORDS = {
    1: "true t yes y wahr vrai verdadero verdadeiro vero waar",
    0: "false f no n falsch faux falso onwaar",
}
_BLANKS = (*MISSING_WORDS, "none", "-")
_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y")


def _pattern(point: str, group: str) -> str:
    """Numbers with that decimal mark, whose thousands may be grouped."""
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group} ''\x{{a0}}\x{{202f}}]\d{{3}})+)"
    return rf"[-+\x{{2212}}]?({digits}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


class Cells:
    """The columns of the table ``steps``. Users' text reaches SQL only as quoted names."""

    def __init__(
        self, connection: Any, columns: Mapping[str, str], roles: Mapping[str, str], *, semicolons: bool
    ) -> None:
        self._doubtful_marks = "[.,]" if semicolons else ","  # Where semicolons are used, 1.234 often is 1234.
        self._connection, self._columns, self._roles = connection, columns, roles

    def read(self, name: str) -> Array:
        sql, role = self._columns[name], self._roles[name]
        kind = self._kind(name)
        if role in ("episode", "env"):
            return self._text(rf"regexp_replace(CAST({sql} AS VARCHAR), '^(\d+)\.0$', '\1')")  # 7.0 is episode 7.
        if kind in ("list", "array"):
            return self._vectors(name, sql)
        if kind.startswith("timestamp") or kind == "date":
            return self._numbers(f"epoch({sql})")
        if kind not in ("varchar", "enum"):
            return _narrowed(self._numbers(sql)) if kind not in ("float", "double") else self._numbers(sql)
        return self._parse(name, f"CAST({sql} AS VARCHAR)", role)

    def _kind(self, name: str) -> str:
        return str(self._connection.sql(f"SELECT {self._columns[name]} FROM steps").types[0].id)

    def _fetch(self, sql: str) -> Array:
        return np.asarray(self._connection.execute(f"SELECT {sql} AS x FROM steps").fetchnumpy()["x"])

    def _text(self, sql: str) -> Array:
        return self._fetch(f"coalesce(CAST({sql} AS VARCHAR), '')")

    def _numbers(self, sql: str) -> Array:
        return self._fetch(f"coalesce(TRY_CAST({sql} AS DOUBLE), 'nan')")

    def _first(self, sql: str, condition: str) -> str | None:
        row = self._connection.execute(f"SELECT {sql} FROM steps WHERE {condition} LIMIT 1").fetchone()
        return None if row is None else str(row[0])

    def _vectors(self, name: str, sql: str) -> Array:
        rows = [row for (row,) in self._connection.execute(f"SELECT {sql} FROM steps").fetchall()]
        try:
            return np.array(rows, np.float64)
        except (ValueError, TypeError) as error:
            odd = next((index for index, row in enumerate(rows) if not row or len(row) != len(rows[0])), 0)
            raise DatasetError(
                f"{name} must hold lists of numbers of one length, but row {odd:,} holds {str(rows[odd])[:60]}."
            ) from error

    def _parse(self, name: str, sql: str, role: str) -> Array:
        if role not in _MAY_BE_TEXT and self._first(sql, f"{sql} LIKE '[%]' OR {sql} LIKE '(%, %)'"):
            # As JSON, NumPy or a tuple prints them.
            spaced = rf"regexp_replace(translate({sql}, '()', '[]'), '([\d.e\]])\s+([-\d\[])', '\1,\2', 'g')"
            return self._vectors(name, f"TRY_CAST({spaced} AS DOUBLE[])")
        point, written = self._decimal_mark, sql
        sql = _signed(sql)
        digits = rf"regexp_replace({sql}, '[^-+\deE{point}\x{{2212}}]', '', 'g')"
        cases = [
            f"WHEN regexp_full_match({sql}, '{_PATTERNS[point]}') THEN translate({digits}, ',\u2212', '.-')",
            f"WHEN regexp_full_match({sql}, '(?i)[-+]?inf(inity)?') THEN {sql}",
        ]
        if role not in _MAY_BE_TEXT:
            cases += [f"WHEN lower({sql}) IN {tuple(words.split())} THEN '{flag}'" for flag, words in _WORDS.items()]
        numbers = self._numbers(f"CASE {' '.join(cases)} END")
        failed = np.isnan(numbers)
        if not failed.any():
            return _narrowed(numbers)
        if role in ("step", "time") and (times := self._times(sql)) is not None:
            return times
        text = self._text(written)
        if role in FLAG_ROLES and ((numbers == 1) | (text == "")).all():
            return np.nan_to_num(numbers)  # Only the rows that end an episode were filled in.
        blank = self._fetch(f"coalesce(lower({sql}), '') IN {_BLANKS}")
        if role == "action" and (failed & ~blank).any():
            return text
        # Prices and percentages are quantities that must not be mistaken for text and left out.
        wordy = self._first(sql, rf"regexp_full_match({sql}, '[^\pL]*\d[^\pL]*( ?\pL{{1,3}})?')") is None
        if failed.all() and not blank.all() and (role in _MAY_BE_TEXT or (role.endswith("observation") and wordy)):
            return text
        if role.startswith("next_") and (failed == blank).all():
            return numbers  # An episode's last row may have none.
        row = int(failed.argmax())
        found = repr(text[row][:40]) if text[row] else "empty"
        raise DatasetError(
            f"{name} must hold numbers, but {failed.sum():,} of its {len(text):,} cells do not: the first is "
            f"{found}, at row {row:,} (counting from 0 below the header). Correct those cells or remove their rows."
        )

    def _times(self, sql: str) -> Array | None:
        """Seconds, if exactly one way of writing dates fits every cell."""
        forms = [[date + clock for clock in ("", " %H:%M", " %H:%M:%S")] for date in _DATES]
        readings = [f"TRY_CAST({sql} AS TIMESTAMP)", *(f"try_strptime({sql}, {form})" for form in forms)]
        fitting = [reading for reading in readings if self._first(sql, f"{reading} IS NULL") is None]
        return self._numbers(f"epoch({fitting[0]})") if len(fitting) == 1 else None

    @cached_property
    def _decimal_mark(self) -> str:
        """The mark that some number in the table can be read with only, as in 0,5 or 1,234.5."""
        examples: dict[str, str] = {}
        doubtful = None
        for name, sql in self._columns.items():
            if self._kind(name) != "varchar" or self._roles[name] in ("episode", "env", "time"):
                continue
            fits = {mark: f"regexp_full_match({_signed(sql)}, '{pattern}')" for mark, pattern in _PATTERNS.items()}
            for mark, other in (".,", ",."):
                only = f"contains({sql}, '{mark}') AND {fits[mark]} AND NOT {fits[other]}"
                if mark not in examples and (example := self._first(sql, only)):
                    examples[mark] = f"{example} in {name}"
            if example := self._first(
                sql, f"regexp_matches({sql}, '{self._doubtful_marks}') AND {fits['.']} AND {fits[',']}"
            ):
                doubtful = f"{example} in {name}"
        if len(examples) == 2:
            raise DatasetError(
                f"The table mixes decimal points ({examples['.']}) with decimal commas ({examples[',']}). "
                "Write every number the same way."
            )
        if doubtful and not examples:
            raise DatasetError(
                f"The mark in {doubtful} could set off decimals or thousands. "
                "Save the table with commas between cells, decimal points and no thousands separators."
            )
        return next(iter(examples), ".")


def _signed(sql: str) -> str:
    """Accountants write -5 as (5)."""
    return f"CASE WHEN {sql} LIKE '(%)' THEN '-' || {sql}[2:-2] ELSE {sql} END"


def _narrowed(numbers: Array) -> Array:
    """As integers, if they all are."""
    whole = ((numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)).all()
    return numbers.astype(np.int64) if whole else numbers
