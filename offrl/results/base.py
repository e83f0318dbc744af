"""What all results share. Each is the dict that its command prints with ``--json``."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from offrl.errors import ConfigError, require
from offrl.printing import in_words, number, printable
from offrl.spelling import spelt

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Mapping[Any, Mapping[str, Any]]
"""A table, by each row's label."""

SHOWN_ROWS = 20


class Result(dict[str, Any]):
    """``text`` is what the command prints without ``--json``."""

    def __init__(self, facts: Mapping[str, Any], text: str) -> None:
        super().__init__(facts)
        self.text = text

    def __repr__(self) -> str:
        return spelt("\n".join(map(printable, self.text.split("\n"))))

    def to_frame(self, part: str | None = None) -> Any:
        """One of its tables, by default the first, as a pandas frame."""
        rows = self._chosen(self._tables(), part, "table")
        pandas = require("pandas", extra="notebook", purpose="A frame")
        return pandas.DataFrame(list(rows.values()), index=list(rows))

    def plot(self, part: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """One of its plots, by default the first, on those matplotlib axes or on new ones."""
        draw = self._chosen(self._plots(), part, "plot")
        require("matplotlib", extra="notebook", purpose="A plot")
        from offrl.results.charts import drawn

        return drawn(draw, ax)

    def _tables(self) -> dict[str, Rows]:
        return {"facts": {name: {"value": x} for name, x in self.items()}}

    def _plots(self) -> dict[str, Callable[["Axes"], None]]:
        return {}

    def _html(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _repr_html_(self) -> str:
        return block(self._html())

    def _chosen(self, parts: Mapping[str, Any], part: str | None, kind: str) -> Any:
        if (name := part or next(iter(parts), "")) not in parts:
            others = f" It has {in_words(list(map(repr, parts)))}." if parts else ""
            raise ConfigError(f"This result has no {kind}{f' {part!r}' if part else ''}.{others}")
        return parts[name]


def block(inner: str) -> str:
    """The classes keep a notebook from setting the text between two dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="max-width:60em">{inner}</div>'


def paragraph(text: str) -> str:
    return f"<p>{escape(spelt(printable(text)))}</p>" if text else ""


def folded(title: str, lines: Sequence[str]) -> str:
    return f"<details><summary>{escape(title)}</summary>{''.join(map(paragraph, lines))}</details>" if lines else ""


def table(title: str, rows: Rows) -> str:
    def cell(value: Any) -> str:
        return escape(printable("" if value is None else number(value) if isinstance(value, float) else str(value)))

    keys = list(dict.fromkeys(key for row in rows.values() for key in row))
    lines = ["".join(f"<th>{cell(x)}</th>" for x in (title, *(key.replace("_", " ") for key in keys)))]
    for label, row in list(rows.items())[:SHOWN_ROWS]:
        lines.append(f"<th>{cell(label)}</th>" + "".join(f"<td>{cell(row.get(key))}</td>" for key in keys))
    more = paragraph(f"And {len(rows) - SHOWN_ROWS:,} more rows.") * (len(rows) > SHOWN_ROWS)
    return "<table>" + "".join(f"<tr>{x}</tr>" for x in lines) + f"</table>{more}"


def ranged(name: str, value: float | None, interval: Sequence[float] | None) -> dict[str, float | None]:
    low, high = interval or (None, None)
    return {name: value, "low": low, "high": high}
