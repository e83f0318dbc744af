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
DECISION = (
    first_screen,
    decision.segments,
    decision.outcomes,
    decision.forbidden,
    decision.budget,
    decision.behaviour,
    decision.reasons,
    decision.bad_cases,
)
ENGINEERING = (
    engineering.evidence,
    engineering.calibration,
    engineering.departures,
    engineering.data,
    engineering.drift,
    engineering.tuning,
    engineering.learning,
    engineering.configuration,
)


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
        *(part(found) for part in DECISION),
        tag("div", tag("h2", "For the engineers"), *(part(found) for part in ENGINEERING), kind="engineering"),
        tag("footer", f"Written by offrl {__version__}."),
    )
    page = tostring(tag("html", head, tag("body", main), lang="en"), "unicode", method="html")
    with atomic_path(path) as scratch:
        scratch.write_text(f"<!doctype html>\n{page}\n", "utf-8", errors="replace")
