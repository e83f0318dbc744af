"""The last part of the page: how the figures were made, and how the policy was trained."""

from dataclasses import asdict
from xml.etree.ElementTree import Element

from offrl.config.options import UNUSED
from offrl.data.names import listing
from offrl.evaluation.logs import file_names
from offrl.printing import number, span
from offrl.reports import plots
from offrl.reports.findings import Findings
from offrl.reports.markup import Child, bullets, chip, columns, facts, figure, name, section, table, tag

CURVES = {"score": "Score", "bellman": "Bellman loss", "cloning": "Cloning loss", "cql": "CQL penalty"}


def sections(found: Findings) -> Child:
    """In the page's order. One that has nothing to say is None."""
    return [part(found) for part in (evidence, calibration, departures, data, drift, tuning, learning, configuration)]


def evidence(found: Findings) -> Element:
    value = {"Value, 95% interval": span(found.interval) or None}
    note = f"Verdict: {found.verdict}. {found.reason}"
    return section("The estimate", note, facts({**value, **found.details}), bullets(found.notes, "note"))


def calibration(found: Findings) -> Element:
    """Over whole episodes, since small errors at each step add up."""
    title, forecast, quantiles = "Calibration", found.forecast, found.calibration
    if isinstance(forecast, str):
        return section(title, f"{forecast}, so there is nothing to check.")
    source = "The played episodes returned" if found.played else "The log puts its value at"
    range_ = f" (95% interval {span(forecast.interval)})" if forecast.interval else ""
    note = (
        f"For a whole episode, the policy's own forecast is {number(forecast.forecast)}. "
        f"{source} {number(forecast.value)}{range_}. The verdict does not rest on the forecast."
    )
    parts: list[Child] = []
    if quantiles:
        places = dict.fromkeys(int(x * len(quantiles.levels)) for x in (0.05, 0.1, 0.25, 0.5, 0.75, 0.9))
        shares = quantiles.levels, quantiles.below, quantiles.at_or_below
        caption = f"Its quantiles at {quantiles.steps:,} steps, against {quantiles.basis}"
        below = table(("Quantile", "Returns below", "With ties"), ([f"{x[at]:.0%}" for x in shares] for at in places))
        parts = [figure(plots.image(plots.calibration, quantiles), caption), below]
    elif found.own_returns and found.distribution:
        curves = {"Its own forecast": found.own_returns, "Estimated": found.distribution["policy"]}
        rows = [(f"{x}%", *(found.amount(curve[x]) for curve in curves.values())) for x in (10, 25, 50, 75, 90)]
        plot = figure(plots.image(plots.returns, curves, found.terms), "Whole returns")
        parts = [plot, table(("Quantile", *curves), rows)]
    held = [
        f"Its {float(chance):.0%} ranges held {inside:.0%} of the returns"
        + f", or {tied:.0%} with those at their ends" * (tied > inside + 0.05)
        + "."
        for chance, (inside, tied) in ((found.estimate and found.estimate.ranges) or {}).items()
    ]
    return section(title, note, tag("p", tag("b", forecast.miss())), columns(parts), bullets(held))


def departures(found: Findings) -> Element | None:
    if (changes := found.departures) is None:
        return None
    heads = ("Logged action", "Policy's action", "Share of steps", "Its own forecast of the gain")
    rows: list[list[Child]] = [
        [name(old), name(new), f"{share:.1%}", *([] if advantage is None else [f"{advantage:+.3g}"])]
        for old, new, share, advantage in changes.commonest
    ]
    kept = (changes.steps - changes.changed) / changes.steps
    note = f"It takes the logged action at {kept:.1%} of {changes.steps:,} steps."
    return section("Where the policy departs from the log", note, table(heads[: len(rows[0])], rows) if rows else None)


def data(found: Findings) -> Element:
    record, summary = found.run.data, found.summary
    known = summary or asdict(record)
    pairs = {
        "Layout": known["layout"],
        "Environment": known["env_id"],
        "Episodes": f"{known['episodes']:,}",
        "Transitions": f"{known['transitions']:,}",
    }
    if summary:
        pairs |= {
            "Truncated episodes": f"{summary['truncated']:,}",
            "Mean episode length": number(summary["lengths"]["mean"]),
            "Returns": span((summary["returns"]["min"], summary["returns"]["max"])),
            "Actions": f"{summary['num_actions']:,}, of which {sum(map(bool, summary['action_counts'])):,} occur",
            "Action probabilities": "logged" if summary["action_probs"] else "not logged",
        }
        for label, leaf in summary["observations"].items():
            kind = f"{leaf['states']:,} states" if leaf["states"] else f"{leaf['dtype']} {leaf['shape']}"
            pairs[label.replace("o", "O", 1)] = kind
    sources = file_names(known["sources"]) or "Data in memory"
    warnings = bullets(known["warnings"], "warnings")
    return section("The data", f"{sources}." + " No warnings." * (warnings is None), facts(pairs), warnings)


def drift(found: Findings) -> Element | None:
    if not (known := found.run.drift):
        return None
    changes = {"The reward": known["reward"], "The actions": known["actions"], **known["features"]}
    rows = []
    for subject, change in changes.items():
        if change and change["drifted"]:
            style = ".1%" if "share" in change["measure"] else ".4g"
            rows.append((name(subject), change["measure"], f"{change['before']:{style}}", f"{change['now']:{style}}"))
    news = {"actions": known["new_actions"]} | {f"in {column}": x for column, x in known["new_categories"].items()}
    note = f"It carries {found.run.origin} on to {known['new_steps']:,} new steps."
    note += " No drift was found." * bool(known["reward"] and not rows)
    added = bullets(f"New {where}: {listing(labels)}." for where, labels in news.items() if labels)
    return section("Since the last run", note, added, table(("Drift in", "", "Before", "Now"), rows) if rows else None)


def tuning(found: Findings) -> Element | None:
    if not (search := found.run.tuning):
        return None
    heads = ("Candidate", "Gain over the log", "Score, after noise and bias", "")
    rows = []
    for x in search["candidates"]:
        gain, score = (None if x[key] is None else found.shown(x[key], "+") for key in ("gain", "score"))
        rows.append((x["name"], gain, score, chip("Chosen", "higher") if x["chosen"] else None))
    screened = "; ".join(x["name"] for x in search["screened"])
    earlier = bullets([f"Screened before these: {screened}."], "note") if screened else None
    return section("Tuning", search["reason"], table(heads, rows) if rows else None, earlier)


def learning(found: Findings) -> Element:
    rows = found.run.metrics()
    logged = [key for key in CURVES if any(key in row for row in rows)]
    drawn = tag("div", (figure(plots.image(plots.curve, rows, x), CURVES[x]) for x in logged), kind="columns small")
    note = "Losses are in scaled units. A low loss does not show that a policy is good."
    return section("Learning curves", note if logged else "The run has no metrics.", drawn)


def configuration(found: Findings) -> Element:
    run = found.run
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    used = {key: x for key, x in asdict(run.plan).items() if x != () and (x or key not in UNUSED)}
    reading = {key: x for key, x in run.data.options.items() if key != "field"}
    roles = {f"field {role}": text.replace(",", ", ") for role, text in run.data.options.get("field", {}).items()}
    settings = {k: ", ".join(map(str, x)) if isinstance(x, tuple | list) else x for k, x in (used | reading).items()}
    risk = found.risk.words if found.cvar_level == 1 else f"cvar:{found.cvar_level:g}, one step at a time"
    note = f"Trained with {versions}. It acts on {risk}."
    return section("Configuration", note, facts(settings | roles))
