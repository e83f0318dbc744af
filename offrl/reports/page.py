"""The page: the decision first, and the engineering last."""

from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from offrl import __version__
from offrl.files import atomic_path
from offrl.reports import decision, engineering
from offrl.reports.findings import Findings
from offrl.reports.markup import name, tag
from offrl.reports.summary import first_screen

SOURCES = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(found: Findings, path: Path) -> None:
    style = Element("style")
    style.text = files(__package__).joinpath("style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": SOURCES}),
        tag("title", f"{found.run.name}: {found.verdict}"),
        style,
    )
    main = tag(
        "main",
        tag("header", "Should the policy ", name(found.run.name), " replace today's practice?"),
        first_screen(found),
        decision.sections(found),
        tag("div", tag("h2", "For the engineers"), engineering.sections(found), kind="engineering"),
        tag("footer", f"Written by offrl {__version__}."),
    )
    page = tostring(tag("html", head, tag("body", main), lang="en"), "unicode", method="html")
    with atomic_path(path) as scratch:
        scratch.write_text(f"<!doctype html>\n{page}\n", "utf-8", errors="replace")
