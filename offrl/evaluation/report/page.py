"""The page. It is built as a tree, so every text in it is escaped when the tree is written."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from offrl import __version__
from offrl.evaluation.logs import file_names
from offrl.evaluation.online.played import number, span
from offrl.evaluation.report import plots
from offrl.evaluation.report.findings import Findings
from offrl.files import atomic_path
from offrl.training.plan import UNUSED
from offrl.training.presets import DISTRIBUTIONAL

HEADLINES = {"better": "Better than the log", "worse": "Worse than the log", "inconclusive": "Inconclusive"}
CURVES = {"score": "Score", "bellman": "Bellman loss", "cloning": "Cloning loss", "cql": "CQL penalty"}
SOURCES = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

Child = Element | str | None


def write_report(found: Findings, path: Path) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": SOURCES}),
        tag("title", f"{found.run.name}: {found.verdict}"),
        tag("style", files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    main = tag(
        "main",
        tag("header", tag("b", found.run.name), f" · {found.run.plan.algo} · acts on {found.risk}"),
        *(part(found) for part in (_verdict, _data, _learning, _returns, _calibration, _departures, _config)),
        tag("footer", f"Written by offrl {__version__}."),
    )
    page = tostring(tag("html", head, tag("body", main), lang="en"), "unicode", method="html")
    with atomic_path(path) as scratch:
        scratch.write_text(f"<!doctype html>\n{page}\n", "utf-8", errors="replace")


def _verdict(found: Findings) -> Element:
    shown = _rounding(found)

    def figure(name: str, value: str, interval: tuple[float, float] | None, note: str = "") -> Element:
        note = f"95% interval {shown(interval[0])} to {shown(interval[1])}" if interval else note
        return tag("div", name, tag("b", value), tag("small", note))

    gain = found.value - found.baseline
    figures = (
        figure("Policy", shown(found.value), found.interval),
        figure("Log", shown(found.baseline), None, f"mean {found.measure}"),
        figure("Gain", "+" * (gain > 0) + shown(gain), found.gain_interval),
    )
    return tag(
        "section",
        tag("small", "Verdict"),
        tag("h1", HEADLINES[found.verdict]),
        tag("p", f"{found.reason} ", tag("span", f"{found.evidence}.", kind="note")),
        tag("div", *figures, kind="figures"),
        _facts(found.details),
        _list(found.notes, "note"),
        kind=f"verdict {found.verdict}",
    )


def _data(found: Findings) -> Element:
    record, summary = found.run.data, found.summary
    known = summary or asdict(record)
    facts = {
        "Layout": known["layout"],
        "Environment": known["env_id"],
        "Episodes": f"{known['episodes']:,}",
        "Transitions": f"{known['transitions']:,}",
    }
    if summary:
        facts |= {
            "Truncated episodes": f"{summary['truncated']:,}",
            "Mean episode length": number(summary["lengths"]["mean"]),
            "Returns": span((summary["returns"]["min"], summary["returns"]["max"])),
            "Actions": f"{summary['num_actions']:,}, of which {sum(map(bool, summary['action_counts'])):,} occur",
            "Action probabilities": "logged" if summary["action_probs"] else "not logged",
        }
        for name, leaf in summary["observations"].items():
            kind = f"{leaf['states']:,} states" if leaf["states"] else f"{leaf['dtype']} {leaf['shape']}"
            facts[name.replace("o", "O", 1)] = kind
    sources = file_names(known["sources"]) or "Arrays in memory"
    warnings = _list(known["warnings"], "warnings")
    return _section("The data", f"{sources}." + " No warnings." * (warnings is None), _facts(facts), warnings)


def _learning(found: Findings) -> Element:
    rows = found.run.metrics()
    drawn = [_figure(plots.curve(rows, name), title) for name, title in CURVES.items() if any(name in r for r in rows)]
    note = "Losses are in scaled units. A low loss does not show that a policy is good."
    return _section(
        "Learning curves", note if drawn else "The run has no metrics.", tag("div", *drawn, kind="columns small")
    )


def _returns(found: Findings) -> Element:
    title, spread = "Return distributions", found.distribution
    if spread is None:
        return _section(title, "They need the log, which cannot be read now.")
    tails, count = spread["cvar"], len(spread["levels"])
    shown = _rounding(found)
    doubts = {level: " ({} to {})".format(*map(shown, x["interval"])) for level, x in (found.tails or {}).items()}
    rows = [
        (f"Mean of the worst {level:.0%} (CVaR)", shown(own) + doubts.get(str(level), ""), shown(log))
        for level, own, log in zip(tails["levels"], tails["policy"], tails["log"], strict=True)
    ]
    for level in (0.1, 0.25, 0.5, 0.75, 0.9):
        own, log = (shown(spread[name][round(level * count)]) for name in ("policy", "log"))
        rows.append((f"{level:.0%} quantile", own, log))
    plot = _figure(plots.returns(spread, found.measure), "Whole episodes' returns")
    note = "A curve that lies lower or further right is better. Its left end shows how bad an episode can get."
    return _section(title, note, _columns(plot, _table(("", "Policy", "Log"), rows)))


def _calibration(found: Findings) -> Element:
    result, algo = found.calibration, found.run.plan.algo
    if result is None:
        reason = "Truncation hides the real returns" if algo in DISTRIBUTIONAL else f"{algo} learns no distribution"
        return _section("Calibration", f"{reason}, so there is nothing to check.")
    rows = [
        (f"{result.levels[index]:.0%} quantile", f"{result.below[index]:.0%}", f"{result.at_or_below[index]:.0%}")
        for index in dict.fromkeys(int(level * len(result.levels)) for level in (0.05, 0.1, 0.25, 0.5, 0.75, 0.9))
    ]
    note = f"The predicted quantiles at {result.steps:,} steps, against {result.basis}. {result.means()}"
    plot = _figure(plots.calibration(result), f"Off by {result.error:.0%} on average")
    return _section("Calibration", note, _columns(plot, _table(("Predicted", "Returns below", "With ties"), rows)))


def _departures(found: Findings) -> Element:
    title, steps = "Where the policy departs from the log", found.departures
    if steps is None:
        return _section(title, "This needs the log, which cannot be read now.")
    heads = ("Logged action", "Policy's action", "Share of steps", "Its own forecast of the gain")
    rows = [
        (old, new, f"{share:.1%}", *([] if advantage is None else [f"{advantage:+.3g}"]))
        for old, new, share, advantage in steps.commonest(8)
    ]
    note = f"It takes the logged action at {(steps.logged == steps.chosen).mean():.1%} of {len(steps.logged):,} steps."
    table = _table(heads[: len(rows[0])], rows) if rows else None
    return _section(title, note, _columns(_figure(plots.actions(steps), "Actions at the log's own steps"), table))


def _config(found: Findings) -> Element:
    run = found.run
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    used = {name: value for name, value in asdict(run.plan).items() if value or name not in UNUSED}
    return _section("Configuration", f"Trained with {versions}.", _facts(used | run.data.options))


def _rounding(found: Findings) -> Callable[[float], str]:
    """To the digits that the gain's interval can support."""
    low, high = found.gain_interval or (0, 0)
    width = max(high - low, 1e-3 * abs(found.value)) or 1
    return lambda value: f"{value:z,.{max(1 - math.floor(math.log10(width)), 0)}f}"


def tag(element: str, *children: Child, kind: str | None = None, **attributes: str) -> Element:
    """``kind`` is the element's class."""
    node = Element(element, attributes | ({"class": kind} if kind else {}))
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif child and len(node):
            node[-1].tail = child
        elif child:
            node.text = child
    return node


def _section(title: str, note: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), tag("p", note, kind="note"), *children)


def _columns(*children: Child) -> Element:
    return tag("div", *children, kind="columns")


def _figure(address: str, caption: str) -> Element:
    return tag("figure", tag("figcaption", caption), tag("img", src=address, alt=caption))


def _facts(facts: Mapping[str, object]) -> Element:
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", str(v))) for k, v in facts.items() if v is not None))


def _list(items: Sequence[str], kind: str) -> Element | None:
    return tag("ul", *(tag("li", item) for item in items), kind=kind) if items else None


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Element:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", head) for head in heads)), *body)
