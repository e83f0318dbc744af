"""The pieces that the page is built from. It is a tree, so every text in it is escaped when the tree is written."""

from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from offrl.printing import printable

Child = Element | str | None


def tag(element: str, *children: Child, kind: str | None = None, **attributes: str) -> Element:
    """``kind`` is the element's class."""
    node = Element(element, attributes | ({"class": kind} if kind else {}))
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif child and len(node):
            node[-1].tail = (node[-1].tail or "") + printable(child)
        elif child:
            node.text = (node.text or "") + printable(child)
    return node


def name(text: str) -> Element:
    """The user's own word, set apart from the sentence around it, whichever way it is written."""
    return tag("bdi", text)


def names(texts: Sequence[str], most: int = 4, last: str = "and") -> list[Child]:
    """As "a, b and c"."""
    items: list[Child] = [*map(name, texts[:most]), *[f"{len(texts) - most:,} more"] * (len(texts) > most)]
    joins = [*[", "] * (len(items) - 2), f" {last} ", ""][-len(items) :]
    return [part for pair in zip(items, joins, strict=True) for part in pair]


def section(title: Child | list[Child], note: Child | list[Child], *children: Child) -> Element:
    return tag("section", tag("h2", *_parts(title)), tag("p", *_parts(note), kind="note"), *children)


def columns(*children: Child) -> Element:
    return tag("div", *children, kind="columns")


def figure(address: str, caption: str) -> Element:
    return tag("figure", tag("figcaption", caption), tag("img", src=address, alt=printable(caption)))


def facts(pairs: Mapping[str, object]) -> Element:
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", str(v))) for k, v in pairs.items() if v is not None))


def bullets(items: Iterable[Child | list[Child]], kind: str | None = None) -> Element | None:
    listed = [tag("li", *_parts(item)) for item in items]
    return tag("ul", *listed, kind=kind) if listed else None


def table(heads: Sequence[Child], rows: Iterable[Sequence[Child]], kind: str | None = None) -> Element:
    """On a narrow screen, a table of the kind ``cards`` gives each cell its own heading."""
    titles = [printable(head) if isinstance(head, str) else "" for head in heads]
    body = (
        tag("tr", *(tag("td", cell, **{"data-head": title}) for cell, title in zip(row, titles, strict=True)))
        for row in rows
    )
    return tag("table", tag("thead", tag("tr", *(tag("th", x) for x in heads))), tag("tbody", *body), kind=kind)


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


def _parts(text: Child | list[Child]) -> list[Child]:
    return text if isinstance(text, list) else [text]
