"""Figures and tables for people."""

import math
from collections.abc import Callable, Sequence


def rounding(width: float, size: float = 0.0) -> Callable[..., str]:
    """Writes numbers of about that ``size`` to the digits that an interval of that ``width`` can support."""
    width = max(width, 1e-3 * abs(size)) if math.isfinite(width) else abs(size)
    places = min(max(1 - math.floor(math.log10(width or 1)), 0), 12)

    def shown(value: float, sign: str = "") -> str:
        return f"{value:{sign if round(value, places) else ''}z,.{places}f}"

    return shown


def printable(text: str) -> str:
    """A label cannot move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, without the columns that hold only their header."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
