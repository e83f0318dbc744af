"""Actions that were logged as text."""

import re

import numpy as np

from offrl.data.columns import Column, as_text
from offrl.data.log import MISSING_WORDS, SEVERAL_PARTS, Flags, Places
from offrl.errors import DatasetError
from offrl.names import natural
from offrl.schema import Array

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def numbered(column: Column, steps: Flags, places: Places, warnings: list[str]) -> tuple[Array, tuple[str, ...] | None]:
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
