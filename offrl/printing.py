"""Figures and tables for people."""

import math
import re
from collections.abc import Callable, Sequence

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def number(value: float, sign: str = "") -> str:
    """To four figures, or whole with commas from a thousand on. A ``sign`` of "+" marks a positive one."""
    return f"{value:{sign},.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:{sign}.4g}"


def span(interval: Sequence[float] | None, shown: Callable[..., str] = number, sign: str = "") -> str:
    """As "1 to 3", or nothing if there is no interval."""
    return " to ".join(shown(end, sign) for end in interval or ())


def relative(change: float, baseline: float) -> str:
    """As "(+5%)" after a space, or nothing if the baseline is too near zero for that to mean much."""
    return f" ({change / baseline:+z.{int(abs(change) < baseline / 10)}%})" if abs(change) < 3 * baseline else ""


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


def aligned(rows: Sequence[Sequence[str]], *, header: bool = True) -> list[str]:
    """A table's lines, without the columns that hold nothing below any ``header``."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True) if any(column[header:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def rounded_up(count: float) -> int:
    """To two figures."""
    unit = 10 ** max(math.floor(math.log10(count)) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def in_words(names: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
