"""What a manager reads after the first screen: segments, outcomes, rules and the bad cases."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from offrl.config.limit import Limit
from offrl.explanations.result import RowGroup
from offrl.ope.breakdown import Effect
from offrl.printing import number, relative, rounding, span
from offrl.reports import plots
from offrl.reports.findings import Findings
from offrl.reports.markup import Child, bar, bullets, chip, columns, figure, name, section, table, tag, whisker

WORDS = {"better": "Gains", "worse": "Harmed", "higher": "Rises", "lower": "Falls", "inconclusive": "Unclear"}
FEATURES_SHOWN, COLOURS = 10, 8


def sections(found: Findings) -> Child:
    """In the page's order. One that has nothing to say is None."""
    return [
        part(found)
        for part in (frontier, segments, outcomes, forbidden, budget, capacity, behaviour, reasons, bad_cases)
    ]


def frontier(found: Findings) -> Element | None:
    if (curve := found.frontier) is None:
        return None
    heads, *rows = curve.rows()
    note = "Protection costs some of the average. This one run serves any of these weights: give it as --risk-weight."
    plot = figure(plots.image(plots.frontier, curve, found.terms), f"The mean against {curve.risk.tail}")
    return section("What protection costs", note, plot, table(heads, rows))


def segments(found: Findings) -> Element | None:
    parts, episode = found.breakdown, found.terms.episode
    if not parts.by:
        return None
    extent = [end for effect in parts.segments.values() if effect.judged for end in effect.gain_interval] or [0.0]
    rows = [(name(label), f"{x.episodes:,}", *_effect(x, extent)) for label, x in parts.segments.items()]
    heads = (name(parts.by), f"{episode.capitalize()}s", "Today", "New policy", "Gain", "Likely range", "", "")
    note: list[Child] = [name(found.terms.reward), f" per {episode}, by ", name(parts.by), " at the start."]
    note.append(" The ranges are widened to allow for the number of groups." * (parts.level > 0.95))
    effects = table(heads, rows, "effects cards")
    return section("Who gains, and who does not", note, effects, bullets(parts.notes, "note"))


def outcomes(found: Findings) -> Element | None:
    if not (effects := found.breakdown.outcomes):
        return None
    rows = [(name(text), *_effect(x, None)) for text, x in effects.items()]
    heads = (f"Per {found.terms.episode}", "Today", "New policy", "Change", "Likely range", "", "")
    note = (
        f"Each is {found.terms.total(found.gamma, found.per)}. " * found.sequential
        + "A likely range is a 95% interval."
    )
    return section("What else would change", note, table(heads, rows, "effects cards"))


def _effect(effect: Effect, extent: Sequence[float] | None) -> tuple[Child, ...]:
    """Without an ``extent``, its interval is drawn to a scale of its own."""
    before, after, gain, interval = effect.figures()
    if not effect.judged:
        return before, "", "", "", None, chip("Too few", "inconclusive")
    reach = max(map(abs, effect.gain_interval))
    drawn = whisker(effect.gain, effect.gain_interval, extent or (-reach, reach), effect.verdict)
    share = relative(effect.gain, effect.baseline)
    change = tag("span", tag("b", gain), share and tag("small", share))
    return before, after, change, interval, drawn, chip(WORDS[effect.verdict], effect.verdict)


def forbidden(found: Findings) -> Element | None:
    if not (counts := found.run.data.breaches):
        return None
    rows = [
        (name(rule), f"{x['applies'] / x['rows']:.1%} of decisions", f"{x['broken']:,} times", "never")
        for rule, x in counts.items()
    ]
    note = "These are built into the policy, wherever it is used. Every figure in this report allows for them."
    heads = ("Forbidden where", "Bears on", "Broken in the log", "By the policy")
    return section("What it will never do", note, table(heads, rows, "cards"))


def budget(found: Findings) -> Element | None:
    run, terms, spent = found.run, found.terms, found.breakdown.spending
    if not run.plan.limit:
        return None
    limit = Limit.of(run.plan.limit)
    note: list[Child] = ["The limit is ", name(run.plan.limit), f", on average per {terms.episode}."]
    note.append(spent and f" It is {spent.verdict}: the new policy comes to {spent.amount()}.")
    note.append(found.budgeted)
    if "logged" in run.budget:
        note.append(f" Today's practice came to {number(run.budget['logged'])} in the training log.")
    if not (curve := run.budget.get("curve")):
        return section("The budget", note)
    unmet = not run.budget["met"] and not any(limit.holds(x["cost"]) for x in curve)
    note.append(" No policy that the log supports meets the limit, and the nearest was taken." * unmet)
    cost = rounding(max(x["cost_interval"][1] - x["cost_interval"][0] for x in curve), limit.bound)
    chosen = [x["price"] == run.budget["price"] for x in curve]
    rows = [
        (cost(x["cost"]), found.amount(x["value"]), chip("Chosen", "higher") if taken else None)
        for x, taken in zip(curve, chosen, strict=True)
    ]
    caption = "What other budgets would earn, as training estimated"
    plot = figure(plots.image(plots.trade_off, curve, chosen, limit, terms), caption)
    return section("The budget", note, columns(plot, table((name(limit.expression), name(terms.reward), ""), rows)))


def capacity(found: Findings) -> Element | None:
    if (curve := found.capacity) is None:
        return None
    note: list[Child] = [f"At most {curve.share:.1%} of the decisions get ", name(curve.expression)]
    note.append(f", and they are those that gain most. The policy would give it to {curve.wanted:.1%}. The gain above ")
    note.append("allows for this. The sections on how it decides, below, show the policy without a capacity.")
    rows = [
        (
            tag("span", f"{x['share']:.1%} ", chip("Yours", "higher") if x["share"] == curve.share else None),
            found.shown(x["gain"], "+"),
            span(x["gain_interval"], found.shown, "+"),
            number(x["slot_worth"]),
        )
        for x in curve.levels
    ]
    caption = "The gain at each capacity. A slot's worth is the policy's own forecast, for the next case in line"
    plot = figure(plots.image(plots.capacity, curve.levels, curve.share, found.terms), caption)
    return section(
        "What capacity is worth", note, columns(plot, table(("Share", "Gain", "Likely range", "One more slot"), rows))
    )


def behaviour(found: Findings) -> Element | None:
    if (told := found.explanation) is None:
        return None
    common = told.everyone.commonest(COLOURS)

    def stack(shares: Sequence[float]) -> Element:
        cells = []
        for place, action in enumerate(common):
            if (share := shares[action]) >= 0.001:
                label, title = f"{share:.0%}" * (share >= 0.12), f"{told.actions[action]}: {share:.1%}"
                cells.append(tag("i", label, kind=f"c{place}", style=f"width:{share:.2%}", title=title))
        return tag("div", cells, kind="stack")

    def row(group: RowGroup, title: Child) -> tuple[Child, ...]:
        return title, f"{group.share:.0%}", stack(group.logged), stack(group.policy)

    rows = [row(told.everyone, tag("b", "All decisions"))]
    for groups in told.groups.values():
        rows += [row(x, tag("span", x.title, kind="first" * (x is groups[0]))) for x in groups]
    keys = [tag("span", tag("i", kind=f"c{place}"), name(told.actions[x])) for place, x in enumerate(common)]
    keys += [tag("span", tag("i"), f"{len(told.actions) - COLOURS:,} others")] * (len(told.actions) > COLOURS)
    legend = tag("p", name(" / ".join(found.run.architecture.schema.actions.columns)), keys, kind="legend")
    note = "Each bar splits the logged decisions of one kind by the action that they got, or would get."
    heads = ("Where", "Share", "Today", "New policy")
    return section("Who gets which action", note, legend, table(heads, rows, "mix"))


def reasons(found: Findings) -> Element | None:
    if (told := found.explanation) is None:
        return None
    largest, shown = max(told.importance.values()), found.amount
    ranked = [(name(x), bar(share / largest), f"{share:.0%}") for x, share in told.importance.items()]
    weights = tag("div", tag("h3", "What it goes by"), table(("", "", "Weight"), ranked[:FEATURES_SHOWN], "weights"))
    note = "A feature's weight is how much the decisions would suffer if it were unknown."
    if not told.rules:
        return section("How it decides", note, columns(weights), bullets(told.notes, "note"))
    listed = [tag("li", f"{x.sentence} ", tag("small", f"({x.rows.share:.0%} of decisions)")) for x in told.rules]
    worth = f"They agree with the policy in {told.agreement:.0%} of decisions."
    if own := told.estimate:
        likely = span(own.gain_interval, shown, "+")
        worth += f" Followed by themselves, they would gain {shown(own.gain, '+')} (likely {likely})"
        worth += ", which is not conclusive." if own.verdict == "inconclusive" else "."
    if spent := told.spending:
        worth += f" Under them, the budget's limit is {spent.verdict}: it comes to {spent.amount()}."
    rules = tag("div", tag("h3", "A few rules that come near it"), tag("ol", listed), tag("p", worth))
    return section("How it decides", note, tag("div", weights, rules, kind="uneven"), bullets(told.notes, "note"))


def bad_cases(found: Findings) -> Element:
    title, spread, shown, terms = "The bad cases", found.distribution, found.amount, found.terms
    if spread is None:
        return section(title, "They need the log, which cannot be read now.")
    tails, count = spread["cvar"], len(spread["levels"])
    doubts = {level: f" ({span(x['interval'], shown)})" for level, x in (found.tails or {}).items()}
    rows: list[tuple[Child, ...]] = [
        (f"The worst {level:.0%} average", shown(log), tag("span", shown(own), tag("small", doubts.get(str(level)))))
        for level, own, log in zip(tails["levels"], tails["policy"], tails["log"], strict=True)
    ]
    for level in (0.1, 0.25, 0.5, 0.75, 0.9):
        place = round(level * count)
        rows.append((f"{level:.0%} are at or below", shown(spread["log"][place]), shown(spread["policy"][place])))
    curves = {"Today": spread["log"], "New policy": spread["policy"]}
    plot = figure(plots.image(plots.returns, curves, terms), f"How {terms.reward} is spread over {terms.episode}s")
    note = f"An average can hide {terms.episode}s that do badly. A curve that lies further right is better."
    heads = (f"{terms.episode.capitalize()}s", "Today", "New policy")
    return section(title, note, columns(plot, table(heads, rows)))
