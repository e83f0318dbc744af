"""The pieces that the page is built from. It is a tree, so every text in it is escaped when the tree is written."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

from offrl.printing import printable

Child: TypeAlias = "Element | str | Iterable[Child] | None"  # None and "" are left out.


def tag(element: str, *children: Child, kind: str | None = None, **attributes: str) -> Element:
    """``kind`` is the element's class."""
    node = Element(element, attributes | ({"class": kind} if kind else {}))
    _append(node, children)
    return node


def _append(node: Element, child: Child) -> None:
    if isinstance(child, Element):
        node.append(child)
    elif not isinstance(child, str):
        for part in child or ():
            _append(node, part)
    elif len(node):
        node[-1].tail = (node[-1].tail or "") + printable(child)
    else:
        node.text = (node.text or "") + printable(child)


def name(text: str) -> Element:
    """The user's own word, set apart from the sentence around it, whichever way it is written."""
    return tag("bdi", text)


def names(texts: Sequence[str], most: int = 4, last: str = "and") -> list[Child]:
    """As "a, b and c"."""
    items: list[Child] = [*map(name, texts[:most]), *[f"{len(texts) - most:,} more"] * (len(texts) > most)]
    joins = [*[", "] * (len(items) - 2), f" {last} ", ""][-len(items) :]
    return [part for pair in zip(items, joins, strict=True) for part in pair]


def section(title: Child, note: Child, *children: Child) -> Element:
    return tag("section", tag("h2", title), tag("p", note, kind="note"), children)


def columns(*children: Child) -> Element:
    return tag("div", children, kind="columns")


def figure(address: str, caption: str) -> Element:
    return tag("figure", tag("figcaption", caption), tag("img", src=address, alt=printable(caption)))


def facts(pairs: Mapping[str, object]) -> Element:
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", str(v))) for k, v in pairs.items() if v is not None))


def bullets(items: Iterable[Child], kind: str | None = None) -> Element | None:
    listed = [tag("li", item) for item in items]
    return tag("ul", *listed, kind=kind) if listed else None


def table(heads: Sequence[Child], rows: Iterable[Sequence[Child]], kind: str | None = None) -> Element:
    """On a narrow screen, a table of the kind ``cards`` gives each cell its own heading."""
    titles = [printable(head) if isinstance(head, str) else "" for head in heads]
    body = ([tag("td", x, **{"data-head": title}) for x, title in zip(row, titles, strict=True)] for row in rows)
    head = tag("thead", tag("tr", (tag("th", x) for x in heads)))
    return tag("table", head, tag("tbody", (tag("tr", cells) for cells in body)), kind=kind)


def chip(text: str, kind: str) -> Element:
    return tag("span", text, kind=f"chip {kind}")


def bar(share: float) -> Element:
    return tag("div", tag("i", style=f"width:{share:.1%}"), kind="bar")


def whisker(value: float, interval: Sequence[float], extent: Sequence[float], kind: str) -> Element:
    """A dot with its interval, against a line at zero, on an axis that takes in zero and the ``extent``."""
    low, high = min(*extent, 0), max(*extent, 0)
    left, right, dot, zero = (4 + 92 * (x - low) / (high - low or 1) for x in (*interval, value, 0))
    marks = (
        tag("i", kind="zero", style=f"left:{zero:.1f}%"),
        tag("i", kind="span", style=f"left:{left:.1f}%;width:{right - left:.1f}%"),
        tag("i", kind="dot", style=f"left:{dot:.1f}%"),
    )
    return tag("div", *marks, kind=f"whisker {kind}")
