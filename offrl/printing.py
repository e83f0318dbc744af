"""Figures and tables for people."""

import math
import re
from collections.abc import Callable, Sequence

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def rounding(width: float, size: float = 0.0) -> Callable[..., str]:
    """Writes numbers of about that ``size`` to the digits that an interval of that ``width`` can support."""
    width = max(width, 1e-3 * abs(size)) if math.isfinite(width) else abs(size)
    places = min(max(1 - math.floor(math.log10(width or 1)), 0), 12)

    def shown(value: float, sign: str = "") -> str:
        return f"{value:{sign if round(value, places) else ''}z,.{places}f}"

    return shown


def printable(text: str) -> str:
    """A label cannot move the cursor, start a line, or turn the text after it around."""
    return _CONTROLS.sub("?", text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, without the columns that hold only their header."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
